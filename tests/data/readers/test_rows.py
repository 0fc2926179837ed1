import numpy as np
import pandas as pd
import pytest

from probing_jax.data.loading import load_dataset
from probing_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

TEXTS = [f"remark number {i}" for i in range(24)]
SCORES = np.random.default_rng(0).normal(10, 3, 24).round(2)
FLAGS = [0, 1, 1] * 8
BOOKKEEPING = {
    **dict.fromkeys(["is_test", "isTrain", "in test set", "test", "held-out", "val_mask", "meta.is_dev"], [0, 1] * 12),
    **dict.fromkeys(["fold", "cv_fold", "kfold", "fold_2", "thread_id", "uuid"], [0, 0, 1] * 8),
    "part": ["train", "test"] * 12,
}


@pytest.mark.parametrize("name", BOOKKEEPING)
def test_a_split_fold_or_id_is_a_label_only_when_named(name):
    table = {"text": TEXTS, name: BOOKKEEPING[name]}
    with pytest.raises(InputError, match="no filled column of labels"):
        load_dataset(table)
    with pytest.raises(InputError, match="hold the labels: 'north', 'east'"):
        load_dataset(table | {"north": SCORES, "east": -SCORES})
    assert load_dataset(table, label_columns=name).label_names == (name,)


def test_a_name_that_only_sounds_like_a_split_is_a_label_or_asked_about():
    assert load_dataset({"text": TEXTS, "passes_test": FLAGS}).label_names == ("passes_test",)
    with pytest.raises(InputError, match="'is_valid', 'year'"):
        load_dataset({"text": TEXTS, "is_valid": FLAGS, "year": SCORES})
    lone = {"is_valid": FLAGS, "eval": SCORES, "test": ["pass", "fail"] * 12, "rank": range(1, 25), "topicId": FLAGS}
    for name, cells in lone.items():
        assert load_dataset({"text": TEXTS, name: cells}).label_names == (name,)


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_a_yes_no_column_is_not_guessed_against_the_task(task):
    with pytest.raises(InputError, match="'grade', 'checked'"):
        load_dataset({"text": TEXTS, "grade": [1, 2, 3] * 8, "checked": FLAGS}, task=task)


def test_a_split_with_a_typing_error_is_not_dropped_silently():
    with pytest.warns(UserWarning, match="'split' is not used.*row 23"):
        assert load_dataset({"text": TEXTS, "label": FLAGS, "split": ["train"] * 23 + ["tset"]}).split is None


@pytest.mark.parametrize("seed", range(18))
def test_unrelated_columns_their_order_and_blank_rows_change_nothing(write, seed):
    rng = np.random.default_rng(seed)
    clean = pd.DataFrame({"remark": TEXTS, "verdict": [FLAGS, list("TFN") * 8, 1.7e9 + SCORES][seed % 3]})
    frame = clean.assign(**{name: BOOKKEEPING[name] for name in rng.choice(list(BOOKKEEPING), 3).tolist()})
    frame = frame.astype(object).reindex(sorted([*range(24), *rng.uniform(0, 24, 3)])).fillna({"verdict": "skipped"})
    data = load_dataset(write("a.csv", frame[rng.permutation(frame.columns)].to_csv(index=False)))
    assert data.fingerprint == load_dataset(clean).fingerprint
    assert data.rows.tolist() == np.flatnonzero(frame["remark"].notna()).tolist()


def test_a_class_that_deduplication_empties_is_gone():
    table = {"text": list("abcdee"), "label": ["spam", "wanted", "spam", "wanted", "odd", "rare"]}
    data = load_dataset(table, deduplicate=True)
    assert (data.task, data.classes, data.labels.tolist()) == ("binary", ("wanted", "spam"), [1, 0, 1, 0])
    assert load_dataset(table, deduplicate=True, task="multiclass").classes == ("spam", "wanted")


@pytest.mark.parametrize(
    ("labels", "position", "extra"),
    [
        (SCORES, 24, [("Total", SCORES.sum().round(2))]),
        (SCORES, 24, [("TOTAL:", SCORES.sum()), ("Mean score (n=24)", SCORES.mean()), ("Max", SCORES.max())]),
        (SCORES, 24, [("Whole catalogue", SCORES.sum().round(1))]),
        (SCORES, 24, [("Mean", SCORES.mean()), ("Source: a survey", None)]),
        (SCORES, 24, [("All books", SCORES.sum()), ("Source: a survey", None)]),
        (SCORES, 24, [("Average rating", SCORES.mean()), ("Std. dev.", SCORES.std())]),
        (SCORES, 0, [("Grand_Total", SCORES.sum())]),
        (SCORES, 12, [("Subtotal", SCORES[:12].sum())]),
        ([1, 2, 3] * 8, 24, [("Average", 2)]),
        (FLAGS, 24, [("Sum", 16), ("Mean", 0.67)]),
        (list("abc") * 8, 24, [("Total", 24)]),
    ],
)
def test_totals_and_means_are_left_out_with_a_warning(labels, position, extra):
    rows = [{"text": text, "score": label} for text, label in zip(TEXTS, labels, strict=True)]
    clean = load_dataset(rows)
    rows[position:position] = [{"text": text, "score": label} for text, label in extra]
    with pytest.warns(UserWarning, match=f"sum up the other rows: '{extra[0][0]}"):
        assert load_dataset(rows).fingerprint == clean.fingerprint


def test_a_total_may_be_titled_in_the_column_of_ids():
    with pytest.warns(UserWarning, match="sum up the other rows"):
        data = load_dataset({"id": [*range(24), "Mean"], "text": [*TEXTS, 24], "score": [*SCORES, SCORES.mean()]})
    assert data.texts == TEXTS


def test_examples_that_only_sound_like_totals_stay():
    words = [f"word{i}" for i in range(24)]
    for texts, labels in [
        ([*TEXTS[:23], "Total waste of money"], SCORES),
        ([*TEXTS[:22], "Mean", TEXTS[23]], FLAGS),
        (["Average", *TEXTS[1:]], SCORES),
        ([*words[:5], "total", "mean", *words[7:]], SCORES),
    ]:
        assert load_dataset({"text": texts, "score": labels}).texts == texts


def test_a_footer_among_many_classes_is_warned_of():
    with pytest.warns(UserWarning, match="one example.*'today'.*row 24"):
        load_dataset({"text": [*TEXTS, "Exported"], "label": [*list("abc") * 8, "today"]})


def test_a_reply_that_is_not_read_shows_as_conflicting_labels():
    table = {"prompt": np.repeat(TEXTS[:12], 2), "reply": [12, 13] * 12, "label": [1, 0] * 12}
    with pytest.warns(UserWarning, match="24 of 24 rows.*--text_format"):
        assert "Not used: 'reply'." in load_dataset(table).notes


def test_naming_the_texts_settles_a_doubt_about_other_texts():
    table = {"prompt": TEXTS, "reply": TEXTS[::-1], "label": FLAGS}
    with pytest.warns(UserWarning, match="and not 'reply'"):
        load_dataset(table)
    assert load_dataset(table, text_column="prompt").warnings == ()


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("part", ["tr", "VA", "te", "Training"], ["train", "dev", "test", "train"]),
        ("part", ["train", "eval", "test", "held-out"], ["train", "dev", "test", "test"]),
        ("is_test", [True, False, "no", 1], ["test", "train", "train", "test"]),
        ("isTrain", [1, 0, 0, 1], ["train", "test", "test", "train"]),
    ],
)
def test_a_named_column_gives_the_split(name, cells, expected):
    data = load_dataset({"text": TEXTS, "label": FLAGS, name: cells * 6}, split_column=name)
    assert data.split.tolist() == expected * 6


@pytest.mark.parametrize("cells", [["train", "tset"], ["train", None], [0, 1]])
def test_an_unclear_split_is_asked_about(cells):
    with pytest.raises(InputError, match=r"row [01]: 'part', the split_column"):
        load_dataset({"text": TEXTS, "label": FLAGS, "part": cells * 12}, split_column="part")


def test_the_other_columns_follow_their_rows():
    table = {
        "id": ["007", "008", "009"],
        "text": ["a", "", "c"],
        "y": [0, 1, 1],
        "n": [5, 6, 7],
        "who": [None, "x", "z"],
    }
    found = {name: cells.tolist() for name, cells in load_dataset(table).take([1, 0]).columns.items()}
    assert found == {"id": ["009", "007"], "n": [7, 5], "who": ["z", ""]}


def test_lists_of_numbered_topics_are_labels():
    assert load_dataset({"text": TEXTS, "topics": [["1.1"], ["1.2", "2.1"]] * 12}).label_names == ("1.1", "1.2", "2.1")


@pytest.mark.parametrize("stray", [-1, 0.5])
def test_a_lone_number_among_two_classes_is_refused(stray):
    with pytest.raises(InputError, match=f"row 23: the label '{stray}' occurs only here"):
        load_dataset({"text": TEXTS, "label": [*FLAGS[1:], stray]})


@pytest.mark.parametrize("task", [None, "regression"])
def test_lists_of_measurements_are_regression_targets(task):
    points = np.stack([SCORES, -SCORES], axis=1)
    np.testing.assert_array_equal(load_dataset({"text": TEXTS, "at": points.tolist()}, task=task).labels, points)
