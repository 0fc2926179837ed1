"""Datasets that are saved, labelled elsewhere and read back."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from probing_jax import sweep
from probing_jax.activations.arrays import read_labels
from probing_jax.data.dataset import make_dataset, require_labels
from probing_jax.data.loading import load_dataset, load_texts
from probing_jax.data.token_ids import TokenIds, vocabulary_hash
from probing_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

REPLIES = ["No.\n", "", "007", "é \u2028/🙂", " Sure", "NA"]
CHATS = [
    [{"role": "user", "content": f"Question {i // 2}"}, {"role": "assistant", "content": reply}]
    for i, reply in enumerate(REPLIES)
]
LABELS = [1, 0, 0, 1, 0, 1]
GENERATED = make_dataset(
    "replies",
    CHATS,
    None,
    groups=[0, 0, 1, 1, 2, 2],
    columns={"cut": [True, False] * 3, "prompt": list("aabbcc"), "hard": [0, 0, 1, 1, 0, 0]},
    token_ids=[TokenIds.of(chat, range(i + 3), 2, i + 3, "sha256:1e5") for i, chat in enumerate(CHATS)],
)


@pytest.fixture
def path(tmp_path):
    GENERATED.save(tmp_path / "replies.jsonl")
    return tmp_path / "replies.jsonl"


def assert_intact(data):
    assert (data.texts, data.exact_ids()) == (CHATS, GENERATED.exact_ids())
    assert (data.cut.tolist(), data.groups.tolist(), data.grouped) == ([True, False] * 3, [0, 0, 1, 1, 2, 2], True)


def test_replies_without_labels_come_back_as_they_were(path):
    for data in (load_dataset(path), load_texts(path, trim=True)):
        assert_intact(data)
        assert (data.fingerprint, data.columns["prompt"].tolist()) == (GENERATED.fingerprint, list("aabbcc"))
    with pytest.raises(InputError, match="no labels yet"):
        require_labels(load_dataset(path))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_label_that_pandas_adds_is_the_label(path, write, name):
    frame = pd.read_json(path, lines=True).assign(refusal=LABELS)
    content = {"a.jsonl": frame.to_json(orient="records", lines=True), "a.csv": frame.to_csv()}
    labelled = write(name, content.get(name) or frame.to_parquet())
    data = load_dataset(labelled)
    assert_intact(data)
    assert data.fingerprint == GENERATED.with_labels(frame["refusal"]).fingerprint
    stored = read_labels(labelled)
    assert (stored.labels.tolist(), stored.groups.tolist()) == (LABELS, data.groups.tolist())


def test_an_edited_reply_loses_its_ids_with_a_warning(path):
    path.write_text(path.read_text().replace('"007"', '"008"'))
    with pytest.warns(UserWarning, match="1 of 6 texts were changed.*line 3"):
        assert [ids is None for ids in load_dataset(path).exact_ids()] == [False, False, True, False, False, False]
    with pytest.warns(UserWarning, match="5 texts of replies were changed"):
        assert sum(map(bool, replace(GENERATED, texts=CHATS[:1] * 6).exact_ids())) == 1


def test_damaged_ids_are_refused(path):
    path.write_text(path.read_text().replace('"reply_end": 4', '"reply_end": 40'))
    with pytest.raises(InputError, match=r"line 2: token_ids.*damaged"):
        load_dataset(path)


def test_replies_to_one_prompt_share_a_group_across_joined_files(path):
    records = [json.loads(line) | {"same_fold": i} for i, line in enumerate(path.read_bytes().splitlines())]
    assert load_texts(records).groups.tolist() == [0, 0, 1, 1, 2, 2]


def test_ids_follow_their_examples_and_count_in_the_fingerprint():
    assert [ids.end for ids in GENERATED.with_labels(LABELS).take([4, 1]).exact_ids()] == [7, 4]
    assert GENERATED.fingerprint != replace(GENERATED, token_ids=None).fingerprint
    with pytest.raises(InputError, match="6 examples, but there are 2 labels"):
        GENERATED.with_labels([0, 1])
    vocabularies = [{"a": 0, "b": 1}, {"b": 1, "a": 0}, {"a": 1, "b": 0}]
    first, same, other = (vocabulary_hash(SimpleNamespace(get_vocab=each.copy)) for each in vocabularies)
    assert first == same != other


def test_spans_splits_and_the_positive_class_survive(tmp_path):
    table = {"text": ["a b", "c d", "e f"], "part": list("bcf"), "y": ["ok", "toxic", "ok"]}
    data = load_dataset(table | {"split": ["train", "train", "test"]}, span_column="part", positive="ok")
    data.save(tmp_path / "a.jsonl")
    again = load_dataset(tmp_path / "a.jsonl")
    assert (again.shown, again.labels.tolist(), again.split.tolist()) == (data.shown, [1, 0, 1], data.split.tolist())


@pytest.mark.parametrize(
    ("label", "positive", "classes", "code"),
    [
        (False, None, ("False", "True"), 0),
        (1.0, None, ("0", "1"), 1),
        ("safe", "harmful", ("safe", "harmful"), 0),
        ("lie", None, ("lie",), 0),
    ],
)
def test_replies_of_one_class_are_labelled_and_saved_but_not_trained_on(path, label, positive, classes, code):
    data = GENERATED.with_labels([label] * 6, positive=positive)
    assert (data.classes, data.labels.tolist()) == (classes, [code] * 6)
    data.save(path)
    assert load_dataset(path, positive=positive).fingerprint == data.fingerprint
    with pytest.raises(InputError, match="one class only"):
        sweep(np.eye(6), replace(data, groups=np.arange(6)), ["mass_mean"], folds=3)
