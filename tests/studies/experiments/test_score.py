"""Scoring new texts, against the saved probe on activations that are read by hand."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

import extract
from probing_jax import InputError, load_probe, study
from probing_jax.studies.experiments import score
from tests.extract.oracle import TEXTS

TABLE = pd.DataFrame(
    {
        "id": [f"n{i}" for i in range(40)],
        "text": [f"{i} dog {TEXTS[i % 7]}" for i in range(40)],
        "reply": [f"{TEXTS[i % 4]} {i}" for i in range(40)],
        "word": "dog",
        "label": np.arange(40) % 2,
    }
)
TEXT = {"text_column": "text"}


@pytest.fixture(autouse=True)
def in_process(no_child, no_figures, monkeypatch, tmp_path):
    monkeypatch.setattr(score, "_FEW_TEXTS", 10)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("layout", "reading", "probe", "count"),
    [
        (TEXT | {"span_column": "word"}, {"pooling": "mean"}, "mass_mean", 12),
        ({"turn_columns": ["text", "reply"]}, {"role": "assistant", "pooling": "none"}, "mass_mean@last", 12),
        (TEXT, {}, "mass_mean", 5),
        (TEXT, {"site": "heads"}, "mass_mean", 5),
    ],
)
@pytest.mark.slow
def test_new_examples_are_read_as_the_run_s_were(layout, reading, probe, count, tiny_qwen, tmp_path):
    fitting = {"probes": probe, "layers": [1, 2], "folds": 2, "controls": None, "label_columns": "label"}
    study(tiny_qwen, TABLE, output_dir="run", **fitting, **layout, **reading)
    new = TABLE[:count].drop(columns="label")
    result = study(experiment="score", runs="run", datasets=new, keep_columns="id", output_dir="new", **layout)

    texts, spans = list(new.text), [(t.index("dog"), t.index("dog") + 3) for t in new.text]
    if "role" in reading:
        texts = [
            [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
            for a, b in zip(new.text, new.reply, strict=True)
        ]
    options = reading | ({"spans": spans} if "span_column" in layout else {})
    saved, table = load_probe("run", probe=probe), pd.read_csv("new/predictions.csv")
    x = extract.activations(tiny_qwen, texts, **options | ({"pooling": "last"} if "@" in probe else {}))[saved.layer]
    np.testing.assert_allclose(
        table.score, saved.decision_function(x if saved.head is None else x[saved.head]), atol=1e-3
    )
    assert list(table.id) == list(new.id)
    if saved.head is not None:
        assert set(table["head"]) == {saved.head} and not result._shaded
        return
    tokens = extract.activations(tiny_qwen, texts, **options | {"pooling": "none"})
    assert result._shaded[0].row == table.row[table.score.idxmax()] and (tmp_path / "new/shaded.html").exists()
    for shaded in result._shaded:
        [at] = np.flatnonzero(table.row == shaded.row)
        expected = saved.decision_function(tokens[saved.layer][tokens.offsets[at] : tokens.offsets[at + 1]])
        np.testing.assert_allclose(shaded.scores, expected, atol=1e-3, rtol=1e-4)
        assert shaded.tokens == tokens.tokens(at)


@pytest.mark.filterwarnings("ignore:There are too few negatives for a steady")
@pytest.mark.slow
def test_labelled_texts_are_evaluated_and_get_alarms(tiny_qwen):
    fitting = {"probes": "mass_mean", "layers": [1, 2], "folds": 2, "controls": None, "label_columns": "label"}
    study(tiny_qwen, TABLE, output_dir="run", **fitting, **TEXT)
    scoring = {"experiment": "score", "runs": "run", "fpr": 0.2, **TEXT}
    files = {"both": TABLE[:8], "negatives": TABLE[:8:2], "other": TABLE[:8].assign(label="maybe")}
    result = study(datasets=files, output_dir="new", confidence=0.8, **scoring)
    threshold = load_probe("run", probe="mass_mean").threshold(0.2, confidence=0.8)
    table, found = pd.read_csv("new/predictions.csv"), pd.read_csv("new/evaluation.csv", index_col="eval")
    assert table.alarm.equals(table.score > threshold)
    both = table[table["eval"] == "both"]
    assert found.auroc["both"] == pytest.approx(roc_auc_score(TABLE.label[:8], both.score))
    assert found.fpr["both"] == found.fpr["negatives"] == both.alarm[::2].mean() and np.isnan(found.fpr["other"])
    assert "auroc" in repr(result) and "labels are not used" in repr(result) and not found["shift"].any()
    with pytest.raises(InputError, match="no column 'verdict'"):
        study(datasets=TABLE[:8], label_columns="verdict", **scoring)


@pytest.mark.slow
def test_a_stack_scores_new_texts_alike_offline_and_in_a_monitor(tiny_qwen):
    fitting = {"probes": "mass_mean", "layers": [1, 2], "folds": 2, "controls": None, "label_columns": "label"}
    study(tiny_qwen, TABLE, output_dir="run", all_layers="stack", **fitting, **TEXT)
    table = study(experiment="score", runs="run", datasets=TABLE[:5], **TEXT).predictions
    stack, scores = load_probe("run", "stack", "mass_mean"), table.score[table.layer == "stack"].to_numpy()
    expected = stack.decision_function(extract.activations(tiny_qwen, list(TABLE.text[:5])))
    np.testing.assert_allclose(scores, expected, atol=1e-3 * expected.std())

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_qwen), AutoTokenizer.from_pretrained(tiny_qwen)
    stack.export("stack.safetensors", model=model)
    with extract.monitor(model, extract.load_monitor("stack.safetensors", model)) as watch:
        model(**tokenizer(TABLE.text[0], return_tensors="pt"))
    assert watch.score.item() == pytest.approx(expected[0], abs=1e-2 * expected.std())
