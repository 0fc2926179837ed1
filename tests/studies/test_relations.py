"""Two spans and trees, from a model to the report."""

import shutil

import numpy as np
import pandas as pd
import pytest

import extract
from probing_jax import Bilinear, InputError, load_dataset, load_probe, load_results, sweep
from probing_jax.activations.layers import Activations
from probing_jax.probes.inputs import side_by_side
from tests.tiny_models import tiny_model, tiny_tokenizer
from tests.trees import conllu, treebank

RECORDS = treebank(30)


@pytest.mark.parametrize("site", ["residual", "heads"])
def test_a_pairs_vector_is_its_spans_side_by_side_and_each_span_is_stored_once(site):
    data = load_dataset(RECORDS, label_columns="upos", second_span_column="head")
    model = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "site": site, "pooling": "mean", "max_length": 20}
    with pytest.warns(UserWarning):
        x = extract.activations(texts=data, **model)
        first, second = (
            extract.activations(texts=data.texts, spans=s, **model) for s in (data.spans, data.second_spans)
        )
    np.testing.assert_array_equal(x.kept, np.intersect1d(first.kept, second.kept))
    halves = [np.asarray(each)[..., np.isin(each.kept, x.kept), :] for each in (first, second)]
    np.testing.assert_allclose(x, np.concatenate(halves, axis=-1), atol=1e-5)
    np.testing.assert_allclose(x.select([1])[0, ..., 3:5, :], np.asarray(x)[1, ..., 3:5, :])
    place = (1, 0) if site == "heads" else (1,)
    np.testing.assert_allclose(Activations(x).span(1).read(*place), halves[1][place], atol=1e-5)
    np.testing.assert_array_equal(side_by_side(x, (0, 1), 2)[0][:, : x.shape[-1]], x[0, *place[1:]])
    assert np.load(x.path / "activations.npy").shape[-2] <= sum(len(record["head"]) for record in RECORDS)
    with pytest.raises(InputError, match="gives one vector"):
        extract.activations(texts=data, **model | {"site": "residual", "pooling": "none"})


@pytest.mark.slow
def test_only_a_bilinear_probe_sees_a_match_and_the_report_says_which_span_suffices():
    rng, y = np.random.default_rng(0), np.arange(600) % 2
    first, second = rng.normal(size=(2, 600, 8))
    x = np.hstack([first, np.where(y[:, None], first + 0.3 * second, second)]) * 10 + 50
    table = {"text": [f"a{i} b{i}" for i in range(600)], "a": "a", "b": "b", "label": y}
    data = load_dataset(pd.DataFrame(table), span_column="a", second_span_column="b", label_columns="label")
    options = {"folds": 2, "controls": ["single_span"], "group_copies": "none"}
    match = sweep(x, data, ["mass_mean", Bilinear([8])], **options)
    assert match.best_layer("bilinear").score > 0.88 and match.best_layer("mass_mean").score < 0.6
    assert "No, it takes both." in repr(match)
    held = match.examples["fold"] == 0
    saved = match.probe("bilinear", fold=0)
    np.testing.assert_allclose(saved.decision_function(x[held]), match.scores("bilinear")[0, held], atol=1e-3)
    np.testing.assert_allclose(saved.module(x), saved.decision_function(x), atol=1e-3)
    x[:, 8] += 100 * y
    with pytest.warns(UserWarning, match="the second span alone"):
        alone = sweep(x, data, ["mass_mean"], **options)
    assert "Yes, the second." in repr(alone)
    assert [each.facts["span"] for each in alone.findings if each.kind == "one_span_suffices"] == ["second"]


@pytest.mark.slow
def test_trees_from_flags_lose_whole_sentences_resume_and_parse_new_ones(command, no_figures, tiny_qwen, tmp_path):
    (tmp_path / "bank").mkdir()
    for part, records in (("train", RECORDS[:18]), ("dev", RECORDS[18:])):
        (tmp_path / "bank" / f"{part}.conllu").write_text(conllu(records))
    flags = [f"--models={tiny_qwen}", "--datasets=bank", "--task=tree", "--folds=official", "--layers=0,1"]
    flags += ["--probes=distance", "--rank=2,4", "--epochs=2", "--max_length=24"]
    printed = command(*flags, "--output_dir=out")
    assert "lost a part of their sentence" in printed
    assert "UUAS" in command(*flags, "--pooling=none", "--controls=none", "--output_dir=tokens")
    assert "UUAS vs distance(rank=2)" in printed and "chain (baseline)" in printed and "an untrained one" in printed
    result = load_results("out")
    scored = load_dataset("bank", task="tree").take(result.examples["row"])
    whole = [len(record["head"]) for record in RECORDS[18:] if " ".join(record["tokens"]) in scored.texts]
    assert len(scored) == sum(whole) and 0 < len(whole) < 12

    shutil.rmtree(next((tmp_path / "out" / "probes").glob("*/layer_001")))
    (tmp_path / "out" / "scores.npz").unlink()
    command(*flags, "--output_dir=out")
    pd.testing.assert_frame_equal(load_results("out").table, result.table)

    (tmp_path / "new.txt").write_text("the dog saw a cat.\nred")
    command("--experiment=score", "--runs=out", "--datasets=new.txt", "--probes=distance(rank=4)", "--output_dir=new")
    parsed = pd.read_csv("new/predictions.csv")
    assert parsed["word"].tolist() == ["the", "dog", "saw", "a", "cat", ".", "red"] and parsed["prediction"][6] == 0
    x = extract.activations(tiny_qwen, ["the dog saw a cat."] * 5, spans=[(0, 3), (4, 7), (8, 11), (12, 13), (14, 17)])
    assert load_probe("out", probe="distance(rank=4)").parse(x).tolist() == parsed["prediction"][:5].tolist()
