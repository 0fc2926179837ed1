import numpy as np
import pandas as pd
import pytest

from probing_jax.activations.arrays import read_labels
from probing_jax.data.loading import load_dataset
from probing_jax.errors import InputError
from probing_jax.studies.from_arrays import dataset_for

FRAME = pd.DataFrame({"text": [f"remark {i}" for i in range(24)], "rude": [0, 1] * 12, "group": np.arange(24) // 2})


def saved(folder, frame):
    frame.to_csv(folder / "a.csv", index=False)
    np.savez(folder / "a.npz", labels=frame["rude"], group=frame["group"].tolist())
    return [(load_dataset, folder / "a.csv"), (read_labels, folder / "a.csv"), (read_labels, folder / "a.npz")]


def test_a_column_called_group_keeps_rows_together(tmp_path):
    for read, path in saved(tmp_path, FRAME):
        assert (read(path).groups.tolist(), read(path).grouped) == (FRAME["group"].tolist(), True)
        assert not read(path, group_column="none").grouped


def test_ids_that_differ_in_case_or_surrounding_space_are_one_group(tmp_path):
    names, groups = ["Lucas", "lucas", " LUCAS ", "Theo", "theo\t", "Luca"] * 4, [0, 0, 0, 1, 1, 2] * 4
    for read, path in saved(tmp_path, FRAME.assign(group=names)):
        assert read(path, group_column="group").groups.tolist() == groups
    assert load_dataset(FRAME.assign(group=["a", "a.", "b"] * 8), group_column="group").groups.tolist() == [0, 0, 1] * 8
    assert dataset_for(np.zeros((1, 24, 2), "f4"), FRAME["rude"], None, None, names, None).groups.tolist() == groups


@pytest.mark.parametrize("values", [["women", "men"], [0, 1, 2], list("abcdefghijkl")])
def test_a_group_that_may_be_an_attribute_is_asked_about(tmp_path, values):
    for read, path in saved(tmp_path, FRAME.assign(group=np.resize(values, 24))):
        with pytest.raises(InputError, match=r"--group_column=group.*demographic.*--group_column=none"):
            read(path)
        assert len(set(read(path, group_column="group").groups)) == len(values)
        assert not read(path, group_column="none").grouped


def test_a_group_that_is_the_label_or_ties_nothing_is_not_used():
    assert not load_dataset(FRAME.assign(group=range(24))).grouped
    data = load_dataset({"text": FRAME["text"], "group": ["women", "men"] * 12})
    assert (data.classes, data.grouped) == (("men", "women"), False)


def test_groups_reach_across_class_files(write):
    files = [write(f"{name}.csv", part[["text", "group"]].to_csv()) for name, part in FRAME.groupby("rude")]
    assert load_dataset(class_files=files).groups.tolist() == [*range(12)] * 2
