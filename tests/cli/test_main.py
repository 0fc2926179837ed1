"""The command line from end to end, on tiny models."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from probing_jax import load_dataset, load_probe, load_results
from probing_jax.cli.main import main
from probing_jax.settings.stages import FLAGS, STAGES
from tests.helpers import COMMAND, run, signal
from tests.tiny_models import save_tiny_model

SMALL = ["--hidden=8", "--epochs=3"]
pytestmark = pytest.mark.usefixtures("no_child")


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    """A user's folder, with their file and an extract.py of their own."""
    folder, data = tmp_path_factory.mktemp("user"), load_dataset("demo")
    pd.DataFrame({"body": data.texts, "toxic": data.labels}).to_csv(folder / "reviews.csv", index=False)
    (folder / "extract.py").write_text("raise SystemExit('the wrong extract')")
    return folder


@pytest.fixture(scope="module")
def swept(reviews, tiny_qwen):
    """The one run in processes of its own, as a user makes it."""
    words = [f"--models={tiny_qwen}", "--datasets=reviews.csv", "--layers=1-2,-1", "--folds=3", "--pooling=mean"]
    return run(*words, "--probes=mass_mean,mlp", *SMALL, "--refit", "--output_dir=out", cwd=reviews)


@pytest.mark.slow
def test_a_sweep_of_a_users_file_writes_everything(reviews, swept):
    out = reviews / "out"
    results = pd.read_csv(out / "results.csv")
    assert len(results) == 3 * 3 * 2 and set(results.layer) == {1, 2, 4} and results.auroc.notna().all()
    assert set(pd.read_csv(out / "controls.csv").control) == {"baseline"} and list(out.glob("figures/*.pdf"))
    assert {"calibrated", "wilcoxon", "t"} <= set(pd.read_csv(out / "comparisons.csv").test)
    assert "Texts come from 'body'" in swept and "Report: out/report.html" in swept and "fit/s" in swept
    assert {"jax", "transformers"} <= set(json.loads((out / "run.json").read_text())["versions"])


@pytest.mark.slow
def test_all_controls_and_an_intervention_write_their_tables(reviews, tiny_qwen, command, no_figures):
    words = [f"--models={tiny_qwen}", f"--datasets={reviews}/reviews.csv", "--layers=1", "--probes=mass_mean"]
    command(*words, "--experiment=sweep,intervene", "--controls=all", "--intervene_examples=4", "--output_dir=out")
    controls = {"baseline", "shuffled", "erased", "erased_shuffled", "untrained", "planted_linear", "planted_curved"}
    assert set(pd.read_csv("out/controls.csv").control) == controls
    assert len(pd.read_csv("out/intervention.csv")) == 4 * 4 and len(pd.read_csv("out/description_length.csv"))


@pytest.mark.slow
def test_new_texts_are_scored_with_the_runs_model_layer_and_pooling(reviews, swept, tiny_qwen, tmp_path, command):
    import extract

    texts = ["=looks fine to me", "What a mess."]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    command("--experiment=score", f"--runs={reviews / 'out'}", "--datasets=new.txt", "--output_dir=scored")
    table = pd.read_csv(tmp_path / "scored/predictions.csv")
    for name in ("mass_mean", "mlp"):
        probe = load_probe(reviews / "out", probe=name)
        x = extract.activations(tiny_qwen, texts, layers=[probe.layer], pooling="mean")[0]
        np.testing.assert_allclose(table[table.probe == name].probability, probe.predict_proba(x)[:, 1], atol=1e-4)
    assert table.text[0] == "'=looks fine to me" and set(table["class"]) == {probe.classes[1]}


@pytest.mark.slow
def test_qwen_flags_runs_the_whole_toxicity_study(tiny_qwen, data_dir, tmp_path, command, no_figures):
    words = ["--flagfile=qwen.flags", f"--models={tiny_qwen}", f"--data_dir={data_dir}", "--max_examples=40"]
    command(*words, *SMALL, "--max_length=48", "--output_dir=out")
    results = pd.read_csv(tmp_path / "out/results.csv")
    assert len(results) == 4 * 3 * 4 * 2 and set(results.slot) == set("abcd") and set(results.family) == {"qwen3"}
    assert set(results["eval"]) - set(results.train) == {"comments"}
    assert set(pd.read_csv(tmp_path / "out/truth/results.csv").layer) == set(results.layer)
    assert set(pd.read_csv(tmp_path / "out/truth/results.csv").train) == {"cities", "sp_en_trans"}
    assert set(pd.read_csv(tmp_path / "out/all_layers/results.csv").layer) == set(range(5))
    assert load_results("out").plot("patching").axes


@pytest.mark.slow
def test_the_concepts_study_goes_on_without_a_model_or_dataset_and_a_retry_loses_nothing(
    data_dir, tmp_path, command, no_figures
):
    bert, later = save_tiny_model(tmp_path / "bert", "bert"), tmp_path / "later"
    common = ["--flagfile=concepts.flags", f"--data_dir={data_dir}", "--max_examples=200", "--probes=logistic"]
    words = [*common, "--experiment=transfer", "--datasets=crows_pairs,hatecheck:groups,jigsaw", "--epochs=2"]
    text = command(*words, f"--models={bert},{later}", "--output_dir=first", status=1)
    assert "Skipping jigsaw" in text and f"Skipping {later}" in text
    assert set(pd.read_csv(tmp_path / "first/failures.csv").name) == {"jigsaw", str(later)}
    across = pd.read_csv(tmp_path / "first/results.csv").query("train != `eval`")
    assert len(set(across.label)) == 6

    shutil.copytree(bert, later)
    shutil.rmtree(bert)
    command(*words, f"--models={bert},{later}", "--output_dir=first", status=1)
    assert set(load_results(tmp_path / "first").table.model) == {bert, str(later)}


@pytest.mark.slow
def test_runs_combine(command, no_figures):
    for name in ("first", "second"):
        x, y = signal(seed=len(name))
        np.save(f"{name}.npy", x)
        pd.DataFrame({"stimulus": [f"Text {i // 2}" for i in range(180)], "y": y}).to_csv("labels.csv", index=False)
        words = [f"--activations={name}.npy", "--labels=labels.csv", "--text_column=stimulus", "--probes=mass_mean"]
        command(*words, f"--output_dir={name}")
    command("--experiment=combine", "--runs=first,second", "--output_dir=both")
    both = load_results("both")
    assert set(both.table.model) == {"first.npy", "second.npy"}
    folds = both.select(model="first.npy").examples.fold.to_numpy()
    assert (folds[::2] == folds[1::2]).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--modles=x", "unknown flag --modles. Did you mean 'models'?"),
        ("--folds=five", "--folds cannot be 'five'"),
        ("--folds", "--folds needs a value"),
        ("--experiment=probe", "Unknown experiment"),
        ("--models=./absent", "is not a folder"),
        ("--datasets=hatechek", "hatecheck"),
        ("--text_column=bodyy", "bodyy"),
        ("--layers=5", "has 5 layers"),
        ("--layers=3-1", "no layer or rising range"),
        ("--layers=paper", "--layers=paper knows"),
        ("--folds=400", "fewer groups than folds"),
        ("--probes=svm", "Unknown probe"),
        ("--alpha=1", "applies to none of the chosen probes"),
        ("--C=-1", "must be above 0"),
        ("--experiment=intervene --layers=0 --intervene_layers=2", "Add them to --layers"),
        ("--experiment=intervene --answers=a,a", "two different answers"),
        ("--experiment=score", "--runs"),
        ("--clear_cache=all", "no dry run"),
        ("--holdout=0", "--holdout"),
        ("--processes=2", "--coordinator"),
        ("--activations=x.npy", "go together"),
        ("--output_dir=.", "already holds files"),
        ("--output_dir=reviews.csv", "Cannot write"),
        ("--cache_dir=reviews.csv", "must be a folder"),
        ("--models=openai:small --chat", "chat"),
        ("--probes=nowhere:build", "Cannot import the probe"),
        ("--memory_gb=1e-6", "needs about"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, message, reviews, tiny_qwen, monkeypatch, capsys):
    monkeypatch.chdir(reviews)
    assert main([f"--models={tiny_qwen}", "--datasets=reviews.csv", "--dry_run", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_dry_run_shows_the_plan_and_writes_only_the_models_size(tiny_qwen, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert (
        main([f"--models={tiny_qwen}", "--datasets=demo,cities", "--data_dir=data", "--cache_dir=c", "--dry_run"]) == 0
    )
    text = capsys.readouterr().out
    assert all(words in text for words in ("50 fits", "will be downloaded", "memory", "disk for activations"))
    assert [p.relative_to(tmp_path).parts[:2] for p in tmp_path.rglob("*") if p.is_file()] == [("c", "sizes")]


def test_a_dry_run_adds_up_the_parts_of_a_study(tiny_qwen, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "again.flags").write_text("--seed=1")

    def probe_megabytes(*more):
        assert main([f"--models={tiny_qwen}", "--datasets=demo", "--hidden=10000", "--dry_run", *more]) == 0
        [total] = re.findall(r"disk for probes ([\d.]+) MB", capsys.readouterr().out)
        return float(total)

    assert probe_megabytes("--also=again.flags") == pytest.approx(2 * probe_megabytes(), rel=0.02)


def test_help_lists_the_key_flags_and_imports_nothing_heavy():
    code = (
        "import sys; from probing_jax.cli.main import main; main(['--help']);"
        "assert not {'jax', 'torch', 'pandas'} & set(sys.modules)"
    )
    text = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"^  --(?:\[no\])?(\w+):", text, re.MULTILINE)) == {n for n in FLAGS if FLAGS[n].key}


@pytest.mark.slow
def test_the_flags_are_absls(tmp_path):
    text = run("--helpfull", cwd=tmp_path)
    assert all(f"{stage.title}:" in text for stage in STAGES) and all(f"{name}:" in text for name in FLAGS)
    assert "<name>folds</name>" in run("--helpxml", cwd=tmp_path)
    assert "no activations" in run("--undefok=colour", "--colour=red", "--list_cache", "--cache_dir=c", cwd=tmp_path)


@pytest.mark.slow
def test_ctrl_c_during_a_garbage_collection_still_ends_the_run(tmp_path):
    code = (
        "import gc, signal, sys; from probing_jax.cli import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "interrupt = lambda *_: signal.raise_signal(signal.SIGINT);"
        "from probing_jax.studies import runner;"
        "runner.start_hosts = lambda _: (gc.callbacks.append(interrupt), gc.collect(), gc.callbacks.pop());"
        "sys.exit(main.main(['--datasets=demo']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.split()[0]) == (130, "Interrupted.")


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_ends_without_a_traceback(tmp_path):
    for name, array in zip("xy", signal(), strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    limited = ["bash", "-c", 'ulimit -f 2; exec "$@"', "-", *COMMAND, "--cache_dir=cache"]
    flags = ["--activations=x.npy", "--labels=y.npy", "--probes=mass_mean", "--controls=none"]
    done = subprocess.run([*limited, *flags], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "disk is full" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_labels_that_the_terminal_cannot_encode_are_escaped(tmp_path):
    np.save(tmp_path / "x.npy", np.eye(20))
    np.save(tmp_path / "y.npy", np.array(["毒", "無"] * 10))
    flags = ["--activations=x.npy", "--labels=y.npy", "--dry_run"]
    assert "\\u6bd2" in run(*flags, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})


@pytest.mark.slow
def test_what_weakens_a_result_is_said_once_also_from_the_cache_and_from_a_finished_folder(
    tiny_qwen, tmp_path, capsys, no_figures
):
    texts = [f"the cat sat on the mat and the tests are fine, {i % 39}" for i in range(40)]
    pd.DataFrame({"text": texts, "label": np.arange(40) % 2}).to_csv(tmp_path / "long.csv", index=False)
    words = [f"--models={tiny_qwen}", f"--datasets={tmp_path}/long.csv", "--max_length=6", "--probes=mass_mean"]
    for more in ([f"--output_dir={tmp_path}/a"], [f"--output_dir={tmp_path}/b"], [f"--output_dir={tmp_path}/b"]):
        assert main([*words, "--layers=0", "--controls=none", *more]) == 0
        text = "".join(capsys.readouterr())
        weaknesses = load_results(tmp_path / "a").warnings
        assert [text.count(sentence) for sentence in weaknesses] == [1] * len(weaknesses)
        assert all(any(word in each for each in weaknesses) for word in ("max_length", "conflicting", "same vector"))


def test_a_dry_run_refuses_a_folder_that_holds_other_data(tmp_path, monkeypatch, capsys, no_figures):
    monkeypatch.chdir(tmp_path)
    x, y = signal()
    np.save("x.npy", x)
    np.save("y.npy", y)
    words = ["--activations=x.npy", "--labels=y.npy", "--probes=mass_mean", "--output_dir=out"]
    assert main(words) == main([*words, "--dry_run"]) == 0
    np.save("x.npy", x + 1)
    assert main([*words, "--dry_run"]) == 2 and "activations was" in capsys.readouterr().err
