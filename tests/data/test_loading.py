import numpy as np
import pytest

from probing_jax.data.loading import is_built_in, load_dataset
from probing_jax.errors import InputError

SENTENCES = ["it is fine", "it is awful", "quite good", "very bad"]


def test_blank_duplicate_and_conflicting_rows_are_counted(write):
    path = write("a.csv", "text,label\na,civil\n,rude\nA,rude\nb,\n\nc,rude\nc,rude\nd,civil\n")
    with pytest.warns(UserWarning, match="2 of 5 rows have a text that also occurs with another label") as caught:
        data = load_dataset(path)
    assert data.warnings == tuple(str(warning.message) for warning in caught)
    notes = " ".join(data.notes)

    assert (data.texts, data.rows.tolist(), data.groups.tolist()) == (list("aAccd"), [0, 2, 4, 5, 6], [0, 0, 1, 1, 2])
    for expected in [
        f"a blank text: 1 (the first is {path}, line 3)",
        f"a missing label: 1 (the first is {path}, line 5)",
        "aside: 2. Texts with conflicting labels: 1.",
        "Texts come from 'text'.",
        "Labels come from 'label'.",
        "The positive class is 'rude' (3)",
    ]:
        assert expected in notes
    assert load_dataset(path, deduplicate=True).texts == ["c", "d"]


def test_texts_keep_their_whitespace_unless_trimmed():
    source = {"text": [" a ", "b\n", "c"], "label": [0, 1, 1]}
    assert load_dataset(source).texts == source["text"]
    assert load_dataset(source, trim=True).texts == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("others", "names", "task"),
    [
        ({"id": [0, 1, 2, 3], "mood": list("abab")}, ("mood",), "binary"),
        ({"site": list("wwww"), "rude": [0, 1, 0, 1], "version": [1] * 4}, ("rude",), "binary"),
        ({"label": list("abcc"), "checked": [0, 1, 0, 1]}, ("label",), "multiclass"),
        ({"a": [0, 1, 0, 1], "b": [None, 1, 1, 0], "c": [0] * 4}, ("a", "b", "c"), "multilabel"),
        ({"score": [0.1, 0.7, 0.3, 0.2]}, ("score",), "regression"),
        ({"labels": [["x"], [], ["y", "x"], ["y"]]}, ("x", "y"), "multilabel"),
        ({"labels": ["['x']", "[]", "['y' 'x']", '["x", "y"]']}, ("x", "y"), "multilabel"),
        ({"label": [{"x": i % 2, "y": i // 2} for i in range(4)]}, ("label.x", "label.y"), "multilabel"),
        ({"labels": [[0, 1], [1, 1], [0, 0], [1, 0]]}, ("labels_0", "labels_1"), "multilabel"),
    ],
)
def test_obvious_columns_are_found(others, names, task):
    data = load_dataset({**others, "remark": SENTENCES})
    assert (data.texts, data.label_names, data.task) == (SENTENCES, names, task)


def test_lists_of_names_become_indicators():
    data = load_dataset({"text": SENTENCES, "tags": [["x"], [], ["y", "x"], "y"]})
    assert data.labels.tolist() == [[1, 0], [0, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"a": SENTENCES, "b": SENTENCES, "label": [0, 1, 0, 1]}, {}, "'a', 'b'.*--text_column"),
        ({"text": SENTENCES, "target": list("wxyz"), "rude": [0, 1, 0, 1]}, {}, "'target', 'rude'.*--label_columns"),
        ({"text": SENTENCES, "toxic": [0, 1, 0, 1]}, {"label_columns": ["toxc"]}, "--label_columns.*mean 'toxic'"),
        ({"text": SENTENCES, "toxic": [0, 1, 0, 1]}, {"group_column": "x"}, "--group_column"),
        ({"text": SENTENCES, "toxic": [0, 1, 0, 1]}, {"positive": "yep"}, "--positive.*'0', '1'"),
        ({"text": SENTENCES, "toxic": [0, 1, 0, 1]}, {"positive": [0, 1]}, "--positive.*'0', '1'"),
        ({"text": SENTENCES, "toxic": [0, 1, 0, 1]}, {"task": ["binary"]}, "Unknown task"),
        ({"text": SENTENCES, "score": ["1,234", "999", "5", "7"]}, {}, "thousands or decimals"),
        ({"text": SENTENCES, "a": [1, None] * 2, "b": [None, 1] * 2}, {}, "An empty cell means unknown"),
        ({"text": list("abcde"), "a": range(5), "b": [1, 2, 3, 4, "x"]}, {"label_columns": ["a", "b"]}, "holds 'x'"),
        ({"text": SENTENCES}, {}, "no filled column of labels"),
        ({"text": SENTENCES, "label": [1] * 4}, {}, "one class only"),
        ({"text": ["a", "b", ""], "label": [1, 1, 0]}, {}, "one class only"),
        ({"text": list("abcdefg"), "label": [0, 1, 0, 1, 0, 1, 3]}, {}, "row 6: the label '3' occurs only here"),
        ({"text": list("abcdef"), "a": [0, 1] * 3, "b": [0, 1, 0, 1, 0, "?"]}, {}, r"'b' holds '0', '1', '\?'"),
    ],
)
def test_an_ambiguous_table_names_the_cause_and_the_flag(columns, options, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(columns, **options)


@pytest.mark.filterwarnings("ignore:.*group of its own")
def test_groups_and_split_come_from_their_columns():
    source = {"Text": SENTENCES, "y": [0, 1, 0, 1], "Thread ID": [7, "7.0", None, None], "split": ["train", "Val"] * 2}
    data = load_dataset(source, group_column="thread_id")
    assert (data.groups.tolist(), data.split.tolist()) == ([0, 0, 1, 2], ["train", "dev"] * 2)
    assert "Not used: 'Thread ID'." in load_dataset(source).notes


def test_unknown_sources_get_suggestions(write, tmp_path):
    write("reviews.csv", "")
    assert is_built_in("CrowS-Pairs") and not is_built_in("reviews.csv:groups")
    with pytest.raises(InputError, match="Did you mean 'hatecheck'"):
        load_dataset("hatechek")
    with pytest.raises(InputError, match=r"Did you mean 'reviews\.csv'"):
        load_dataset(tmp_path / "review.csv")
    with pytest.raises(InputError, match="'demo' is built in"):
        load_dataset("demo", text_column="body")


def test_the_reference_labels_load_without_being_listed(reference_dir):
    data = load_dataset(reference_dir / "crows_pairs_labels.csv", group_column="pair")
    counts = dict(zip(data.label_names, data.labels.sum(axis=0), strict=True))
    assert (data.labels.shape, counts["male"], counts["jewish"]) == ((3016, 33), 1300, 47)
    np.testing.assert_array_equal(data.groups[::2], data.groups[1::2])


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("text_column", ["a", "b"]),
        ("label_columns", [["label"]]),
        ("label_columns", 1.5),
        ("group_column", ("a",)),
        ("sheet", ["a"]),
        ("trim", "false"),
        ("deduplicate", "no"),
        ("identity_groups", ["male"]),
        ("lexicon", 3),
        ("data_dir", 3),
        ("cache_dir", True),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(argument, value):
    with pytest.raises(InputError, match=rf"{argument} \(--{argument}\) takes"):
        load_dataset({"text": SENTENCES, "label": [0, 1, 0, 1]}, **{argument: value})


def test_columns_may_be_called_by_numbers():
    frame = {0: [7, 7, 8, 8], 1: SENTENCES, 2: [0, 1, 0, 1]}
    data = load_dataset(frame, group_column=0, text_column=1, label_columns=np.array([2]))
    assert (data.texts, data.labels.tolist(), data.groups.tolist()) == (SENTENCES, [0, 1, 0, 1], [0, 0, 1, 1])
