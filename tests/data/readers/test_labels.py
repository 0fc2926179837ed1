"""Several labels in a cell, paths to labels, and the choice among columns."""

import cProfile
import json

import numpy as np
import pandas as pd
import pytest

from probing_jax.data.loading import load_dataset
from probing_jax.data.targets import as_targets
from probing_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

TEXTS = [f"remark number {i}" for i in range(12)]
TOPICS = [["late post"], ["cost"], ["kid's toy"], ["cost", "late post"], ["kid's toy", "cost"], ["cost"]] * 2
NAMES = ("cost", "kid's toy", "late post")
MARKS = [[name in row for name in NAMES] for row in TOPICS]


@pytest.mark.parametrize(
    "spell", ["#".join, "|".join, "; ".join, ",".join, str, json.dumps, np.array, lambda row: f"[{', '.join(row)}]"]
)
def test_joined_labels_are_several_labels(write, spell):
    data = load_dataset(write("a.csv", pd.DataFrame({"text": TEXTS, "label": map(spell, TOPICS)}).to_csv()))
    assert (data.task, data.label_names, data.labels.tolist()) == ("multilabel", NAMES, MARKS)


@pytest.mark.parametrize("cells", [TOPICS, ["#".join(row) for row in TOPICS]])
def test_one_of_several_labels_can_be_the_positive_class(cells):
    data = load_dataset({"text": TEXTS, "label": cells}, positive="Cost")
    assert (data.task, data.labels.tolist()) == ("binary", ["cost" in row for row in TOPICS])


def test_joined_ids_are_told_from_decimal_commas_by_the_task():
    cells = ["8", "2", "8,11", "11", "2,8", None]
    with pytest.raises(InputError, match=r"'8,11'.*to multilabel.*to regression"):
        as_targets(cells)
    targets = as_targets(cells, "multilabel")
    assert (targets.label_names, targets.values[2].tolist()) == (("11", "2", "8"), [1, 0, 1])
    assert np.isnan(targets.values[5]).all()
    assert as_targets(cells, "regression").values[2, 0] == 8.11
    for measured in (["1,05", "2", "3,5"], ["-1,5", "2", "3,5"], ["1,5", "2,5", "1,25", "2,25"]):
        assert as_targets(measured).values[:, 0].tolist() == [float(cell.replace(",", ".")) for cell in measured]


def test_a_separator_in_the_name_of_a_class_joins_nothing():
    assert as_targets(["C#", "C", "F#"]).classes == ("C", "C#", "F#")
    assert as_targets(["Arts, Film", "Sport", "Money, Work"]).task == "multiclass"
    aspects = ["FOOD#PRICE", "FOOD#TASTE", "WINE#PRICE"]
    with pytest.raises(InputError, match=r"joined by '#'.*multilabel.*multiclass"):
        as_targets(aspects)
    assert as_targets(aspects, "multiclass").classes == tuple(aspects)


@pytest.mark.parametrize("spell", [list, str])
def test_empty_lists_beside_single_labels_may_be_unlabelled(spell):
    table = {"text": TEXTS, "label": list(map(spell, [["a"], ["b"], ["c"], []] * 3))}
    with pytest.raises(InputError, match=r"row 3.*empty list in 3 rows.*multilabel.*unlabelled.*multiclass"):
        load_dataset(table)
    assert load_dataset(table, task="multiclass").labels.tolist() == [0, 1, 2] * 3
    assert load_dataset(table, task="multilabel").labels[3].tolist() == [0, 0, 0]


def test_a_run_of_empty_lists_at_the_end_may_be_unlabelled():
    with pytest.raises(InputError, match="these are the last rows"):
        load_dataset({"text": list(map(str, range(24))), "label": TOPICS + [[]] * 12})


@pytest.mark.parametrize("rival", [np.arange(12) / 7, list("abc") * 4, list("abcdefghijkl")])
def test_a_yes_no_column_is_not_guessed_beside_another_candidate(rival):
    with pytest.raises(InputError, match=r"'in_stock', 'other'\. Name them with label_columns"):
        load_dataset({"text": TEXTS, "in_stock": [True, False] * 6, "other": rival})


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_a_path_reaches_into_lists(write, name):
    marks = [[{"result": [{"value": {"choices": row}}]}] for row in TOPICS]
    frame = pd.DataFrame({"text": [*TEXTS, "not seen yet"], "annotations": [*marks, []]})
    path = write(
        name, {"a.json": frame.to_json(orient="records"), "a.csv": frame.to_csv()}.get(name, frame.to_parquet())
    )
    with pytest.raises(InputError, match=r"'annotations\.0\.result\.0\.value\.choices'"):
        load_dataset(path)
    data = load_dataset(path, label_columns=["annotations.0.result.0.value.choices"])
    assert (data.texts, data.label_names, data.labels.tolist()) == (TEXTS, NAMES, MARKS)
    with pytest.raises(InputError, match=r"'annotations\.0\.nothing' is missing"):
        load_dataset(path, label_columns=["annotations.0.nothing"])


def test_the_work_of_reading_distinct_targets_grows_linearly():
    def calls(count):
        profile = cProfile.Profile()
        profile.runcall(load_dataset, {"text": list(map(str, range(count))), "label": np.arange(count) / 7})
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(2000) < 5 * calls(500)
