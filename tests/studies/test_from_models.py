"""Several sites, poolings and revisions in one study; heads, tokens, spans, conversations and the untrained model."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import extract
from extract import tasks
from probing_jax import InputError, ProbingWarning, load_dataset, load_probe, load_results, study, sweep, transfer
from tests.models.hub import snapshot
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

DATA = load_dataset("demo").take(range(100))
QUICK = {"probes": "mass_mean", "controls": None}
pytestmark = pytest.mark.usefixtures("command", "no_figures")


@pytest.fixture(scope="module")
def loaded():
    return {"models": tiny_model(), "tokenizer": tiny_tokenizer(), **QUICK}


def alone(loaded, data=DATA, **settings):
    x = extract.activations(loaded["models"], data, loaded["tokenizer"], **settings)
    return sweep(x, data, "mass_mean")


def assert_same_scores(result, other):
    np.testing.assert_allclose(result.scores("mass_mean"), other.scores("mass_mean"), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_sites_and_poolings_are_read_in_one_pass_and_each_resumes_by_itself(loaded, monkeypatch):
    done, run = [], tasks.run
    monkeypatch.setattr(tasks, "run", lambda task, *a, **k: done.append(task) or run(task, *a, **k))
    asked = loaded | {"datasets": DATA, "site": ["mlp", "heads"], "pooling": ["mean", -2], "layers": [1, 2]}
    result = study(**asked, output_dir="out", cache_dir="cache")
    assert done.count("extract") == 1 and len(result.table) == (2 + 2 * 4) * 2 * 5
    for site, pooling in (("mlp", "mean"), ("heads", "-2")):
        part = result.select(site=site, pooling=pooling)
        assert_same_scores(part, alone(loaded, site=site, pooling=pooling, layers=[1, 2]))
    best, probe = part.best_layer(), load_probe("out", probe="mass_mean", site="heads", pooling="-2")
    assert (probe.layer, probe.head) == (best.layer, best.head)

    shutil.rmtree(next(Path("out").glob("probes/*heads_mean*/layer_001")))
    pd.testing.assert_frame_equal(study(**asked, output_dir="out", cache_dir="cache").table, result.table)
    assert len(list(Path("out").glob("probes/*/layer_*"))) == 4 * 2


@pytest.mark.slow
def test_token_probes_run_only_on_tokens_and_shade_texts_by_the_fold_that_held_them_out(loaded):
    asked = loaded | {"datasets": DATA, "layers": 1, "probes": ["mass_mean", "mass_mean@last"]}
    result = study(**asked, pooling=["last", "none"], output_dir="out")
    pooled, tokens = (result.select(pooling=pooling) for pooling in ("last", "none"))
    assert set(pooled.table.probe) == {"mass_mean"}
    np.testing.assert_allclose(tokens.scores("mass_mean@last"), pooled.scores("mass_mean"), rtol=1e-3, atol=1e-3)
    for found in (load_results("out").select(pooling="none"), alone(loaded, pooling="none", layers=[1])):
        shaded = [text for text in found._run.real[0].shaded if text.probe == "mass_mean"]
        assert len(shaded) >= 4
        for text in shaded:
            assert "".join(text.tokens) == DATA.texts[text.row] and text.label == DATA.classes[DATA.labels[text.row]]
            assert text.scores.mean() == pytest.approx(tokens.scores("mass_mean")[0, text.row], abs=1e-2)


@pytest.mark.slow
def test_revisions_are_probed_as_each_checkpoint_would_be_alone(hub_cache, command):
    for seed in range(2):
        save_tiny_model(snapshot(hub_cache, f"step{seed}", str(seed) * 40), seed=seed)
    result = study("some/model", DATA, revision=["step0", "step1"], output_dir="out", **QUICK)
    assert set(result.table.model) == {"some/model"} and set(result.table.revision) == {"step0", "step1"}
    second = {"models": tiny_model(seed=1), "tokenizer": tiny_tokenizer()}
    assert_same_scores(result.select(revision="step1"), alone(second))


def test_the_untrained_control_is_the_same_sweep_of_seeded_random_weights(tiny_qwen):
    result = study(tiny_qwen, DATA, layers=[1, 2], pooling="mean", probes="mass_mean", controls="untrained", seed=3)
    x = extract.activations(tiny_qwen, DATA, layers=[1, 2], pooling="mean", untrained=1_000_003)
    np.testing.assert_allclose(result.controls.auroc, sweep(x, DATA, "mass_mean", seed=3).table.auroc)
    assert not np.allclose(result.controls.auroc, result.table.auroc)


@pytest.mark.slow
def test_models_that_lose_different_spans_are_scored_on_those_that_all_kept(loaded):
    texts = [f"{'so ' * (i % 10)}it is w{i}" for i in range(100)]
    table = {"text": texts, "word": [f"w{i}" for i in range(100)], "label": np.arange(100) // 10 % 2}
    data, models = load_dataset(table, span_column="word"), {"qwen": loaded["models"], "bert": tiny_model("bert")}
    x = {
        name: extract.activations(loaded["models"], data, loaded["tokenizer"], max_length=length, layers=[1])
        for name, length in {"short": 20, "long": 23}.items()
    }
    kept = x["short"].kept
    assert 50 < len(kept) < len(x["long"].kept) < 100
    with pytest.warns(ProbingWarning, match="not scored for any model"):
        both = sweep(x, data, "mass_mean")
    short, long = (both.select(model=name).examples for name in x)
    assert list(short.row) == list(kept) and short.equals(long)

    words = extract.activations(loaded["models"], data, loaded["tokenizer"], max_length=20, layers=[1], pooling="none")
    across = transfer({"a": (words, data.labels), "b": (words, data.labels[kept])}, "mass_mean@last", eval_rows="all")
    assert list(across.select(train="b", eval="a").examples.row) == list(kept)

    result = study(**loaded | {"models": models}, datasets=data, max_length=20, layers=1)
    assert_same_scores(result.select(model="qwen"), both.select(model="short"))
    assert "are left out" in str(result.warnings) and result.complete


@pytest.mark.slow
def test_class_files_of_conversations_need_no_datasets(command, tiny_qwen):
    for label, name in enumerate(("kind", "rude")):
        replies = [text for text, y in zip(DATA.texts, DATA.labels, strict=True) if y == label]
        chats = [[{"role": "user", "content": "Well?"}, {"role": "assistant", "content": text}] for text in replies]
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    flags = ["--class_files=kind.jsonl,rude.jsonl", "--role=assistant", "--probes=mass_mean", "--output_dir=out"]
    assert "100 conversations" in command("--flagfile=demo.flags", f"--models={tiny_qwen}", "--layers=1", *flags)
    data = load_dataset(class_files=["kind.jsonl", "rude.jsonl"])
    x = extract.activations(tiny_qwen, data, role="assistant", layers=[1])
    assert_same_scores(load_results("out"), sweep(x, data, "mass_mean"))


def test_a_dry_run_sizes_every_dump(tiny_qwen):
    def megabytes(**flags):
        message = study(tiny_qwen, "demo", dry_run=True, **flags).message
        return float(re.search(r"disk for activations ([\d.]+) MB", message)[1]), message

    rows = 5 * 300 * 4 / 1e6
    many, message = megabytes(site=["heads", "neurons"], pooling=["mean", "last"], controls="untrained")
    assert many == pytest.approx(rows * (32 + 48) * 2 * 2, abs=0.05) and "400 fits (5 layers of 4 heads" in message
    tokens = sum(map(len, load_dataset("demo").texts)) / 4
    assert megabytes(pooling="none", storage="bfloat16")[0] == pytest.approx(tokens * 5 * 32 * 2 / 1e6, rel=0.15)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"probes": "attention"}, "Add none to --pooling"),
        ({"probes": "attention", "pooling": ["none", "mean"]}, "No probe is left for pooling mean"),
        ({"probes": "ccs"}, "needs contrast pairs"),
        ({"revision": ["a", "b"]}, "Only a hub model has revisions"),
        ({"role": "assistant"}, "role"),
        ({"experiment": "intervene", "pooling": ["mean", "last"]}, "one --site and one --pooling"),
        ({"controls": "control_task"}, "has no words"),
        ({"keep_columns": "id"}, "no column 'id'"),
        ({"device_map": "gpu"}, "device_map"),
    ],
)
def test_what_cannot_work_is_refused_in_a_dry_run(given, message, tiny_qwen):
    with pytest.raises(InputError, match=message):
        study(tiny_qwen, DATA, dry_run=True, **given)


def test_a_dry_run_refuses_to_patch_an_encoder():
    with pytest.raises(InputError, match="next-token logits"):
        study(save_tiny_model("bert", "bert"), experiment="patching", dry_run=True)
