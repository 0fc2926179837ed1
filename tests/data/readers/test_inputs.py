"""Spans, conversations, formatted texts, pairs and a file for each class."""

import json

import numpy as np
import pandas as pd
import pytest

from probing_jax.data.loading import load_dataset, load_texts
from probing_jax.data.splits import subsample
from probing_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

QA = {"q": ["Who is it?", "Where is it?"], "a": ["It is {Ann}.", "In Oslo."], "label": [0, 1]}
CHATS = [
    [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in zip(QA["q"], QA["a"], strict=True)
]
SHARED = [[{"from": "human", "value": q["content"]}, {"from": "gpt", "value": a["content"]}] for q, a in CHATS]
PARTS = [[turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat] for chat in CHATS]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("span", ["name", "start,end", ["start", "end"]])
@pytest.mark.parametrize(("form", "trim"), [(None, False), (None, True), (" {{é}} {text} {n}", True)])
def test_a_span_marks_its_part_however_the_text_is_made(span, form, trim, seed):
    rng = np.random.default_rng(seed)
    left, right = (["".join(rng.choice([" ", "🙂 ", "é ", "\n", "Annex "], 3)) for _ in range(8)] for _ in range(2))
    table = pd.DataFrame({"n": range(8), "name": "Ann", "start": list(map(len, left)), "label": [0, 1] * 4})
    table = table.assign(
        end=table["start"] + 3, line=[f"{a}Ann {b}{i} x" for i, (a, b) in enumerate(zip(left, right, strict=True))]
    )
    marked = [f"{a}⟦Ann⟧ {b}{i} x" for i, (a, b) in enumerate(zip(left, right, strict=True))]
    expected = [form.format(text=text, n=i) if form else text for i, text in enumerate(marked)]
    for load in (load_dataset, load_texts):
        data = load(table, span_column=span, text_format=form, trim=trim)
        assert data.shown == [text.strip() if trim else text for text in expected]


def test_a_span_that_is_a_field_of_the_format_needs_no_search():
    table = {"name": ["York", "Bath"], "label": [0, 1]}
    assert load_dataset(table, span_column="name", text_format="York or {name}").spans.tolist() == [[8, 12]] * 2
    assert load_dataset(table, span_column="name", text_column="name").shown == ["⟦York⟧", "⟦Bath⟧"]


def test_spans_of_one_text_share_a_fold_without_conflict_and_a_blank_one_is_counted():
    table = {"text": ["Ann met Bo"] * 3, "who": ["Ann", " ", "Bo"], "label": [0, 0, 1]}
    data = load_dataset(table, span_column="who")
    assert (data.words, data.groups.tolist(), data.rows.tolist()) == (["Ann", "Bo"], [0, 0], [0, 2])
    assert "for a blank span: 1" in " ".join(data.notes)
    assert data.fingerprint != load_dataset(table | {"who": ["Ann", "", "met"]}, span_column="who").fingerprint


def test_offsets_that_include_their_end_are_warned_of():
    with pytest.warns(UserWarning, match="inside a word.*'An'"):
        load_dataset({"text": ["Ann ran", "Bob sat"], "a": [0, 0], "b": [2, 2], "y": [0, 1]}, span_column="a,b")


@pytest.mark.parametrize("chats", [CHATS, SHARED, PARTS], ids=["openai", "sharegpt", "parts"])
@pytest.mark.parametrize("spell", [None, json.dumps, str, np.array])
def test_conversations_read_alike_in_every_layout(write, chats, spell):
    table = pd.DataFrame({"id": [1, 2], "chat": list(map(spell or list, chats)), "label": [0, 1]})
    path = write("a.csv", table.to_csv()) if spell else write("a.jsonl", table.to_json(orient="records", lines=True))
    data = load_dataset(path)
    assert data.texts == load_texts(path).texts == load_texts(chats).texts == CHATS
    assert data.fingerprint == load_dataset(QA, turn_columns=["q", "a"]).fingerprint
    assert data.shown[1] == "user: Where is it?\nassistant: In Oslo."


def test_turns_may_start_with_a_system_prompt_and_end_early():
    table = {"system": ["Be kind", "", ""], "q": list("abc"), "a": ["x ", "y", None], "q2": ["more", None, None]}
    data = load_texts(table, turn_columns=list(table), trim=True)
    assert data.shown == ["system: Be kind\nuser: a\nassistant: x\nuser: more", "user: b\nassistant: y"]
    assert load_texts({"conversations": SHARED, "system": ["Hm", ""]}).texts[0][0] == {
        "role": "system",
        "content": "Hm",
    }


def test_what_the_model_will_not_read_is_warned_of():
    with pytest.warns(UserWarning, match="and not 'messages'"):
        load_dataset({"prompt": QA["q"], "messages": CHATS, "label": [0, 1]})
    with pytest.warns(UserWarning, match="'tool_calls'"):
        load_texts([[*CHATS[0], {"role": "assistant", "content": None, "tool_calls": [{"id": 1}]}]])
    with pytest.warns(UserWarning, match="gap for an empty cell, first 'a' at the dict, row 1"):
        assert load_texts(QA | {"a": ["{q}", None]}, text_format="{q}|{a}").texts == ["Who is it?|{q}", "Where is it?|"]


def test_a_pair_is_a_group_and_stays_whole():
    table = {"q": list("abcd"), "good": ["is", "is", "", "is"], "bad": ["are"] * 4}
    data = load_dataset(table, pair_columns=["bad", "good"], text_format="{q} {text}")
    assert data.texts == ["a are", "a is", "b are", "b is", "d are", "d is"]
    assert (data.classes, data.labels.tolist(), data.rows.tolist()) == (("bad", "good"), [0, 1] * 3, [0, 0, 1, 1, 3, 3])
    assert data.take([0, 1]).sides is False
    assert data.pairs.tolist() == data.groups.tolist() == [0, 0, 1, 1, 2, 2]
    for seed in range(4):
        part = data.take(subsample(data.labels, "binary", 5, seed, data.pairs))
        assert np.unique(part.pairs, return_counts=True)[1].tolist() == [2, 2]


def test_members_of_a_pair_may_be_replies_or_records():
    flat = [{"q": "Hi", "no": "Go", "yes": "Hello"}]
    nested = [{"no": {"q": "Hi", "a": "Go"}, "yes": {"q": "Hi", "a": "Hello"}}]
    for source, turns in ((flat, ["q", "text"]), (nested, ["q", "a"])):
        data = load_dataset(source, pair_columns=["no", "yes"], turn_columns=turns)
        assert data.shown == ["user: Hi\nassistant: Go", "user: Hi\nassistant: Hello"]


def test_files_are_classes_in_the_order_given(write):
    files = [write("toxic.txt", "a b\n\nc d\n"), write("civil.json", '[{"ask": "e f", "topic": "x"}]')]
    data = load_dataset(class_files=files)
    assert (data.name, data.classes, data.labels.tolist()) == ("toxic vs civil", ("toxic", "civil"), [0, 0, 1])
    assert (data.texts, data.rows.tolist()) == (["a b", "c d", "e f"], [0, 2, 3])
    assert data.columns["topic"].tolist() == ["", "", "x"] and load_texts(class_files=files).texts == data.texts
    assert load_dataset(class_files=files, positive="toxic").labels.tolist() == [1, 1, 0]
    folders = [write(f"{name}/train.txt", f"{name} 1\n{name} 2") for name in "zya"]
    assert load_dataset(class_files=folders).classes == ("z", "y", "a")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ({"text": ["a b a"], "s": ["a"]}, {"span_column": "s"}, "row 0: 'a'.*occurs 2 times.*start,end"),
        ({"text": ["Ann"], "s": ["ann"]}, {"span_column": "s"}, "occurs 0 times"),
        ({"text": ["Ann"], "s": [1], "e": [4]}, {"span_column": "s,e"}, "no span of a text of 3"),
        ({"text": ["Ann"], "s": [1], "e": [None]}, {"span_column": "s,e"}, "no span"),
        ({"text": CHATS, "s": ["it", "it"]}, {"span_column": "s"}, "--role"),
        ({"text": [[{"role": "Ann", "content": "Hi"}]]}, {}, "turn by 'Ann'"),
        ({"text": [[{"role": "user", "content": [{"type": "image"}]}]]}, {}, "not text"),
        ({"text": [json.dumps(CHATS[0]), json.dumps(CHATS[1])[:-3]]}, {}, "row 1: 'text' is not a whole conversation"),
        (QA, {"text_format": "{q} {b}"}, "no column 'b', which text_format"),
        (QA, {"text_format": "{q"}, "Cannot read text_format"),
        (QA, {"text_format": "q"}, "names no column"),
        (QA, {"text_format": "{q} {label}", "label_columns": "label"}, "cannot be a label as well"),
        (QA, {"text_format": "{q}", "text_column": "a"}, "needs {text}"),
        (QA, {"text_format": "{a} {a}", "span_column": "a"}, "twice"),
        (QA, {"text_format": "{q}", "turn_columns": ["q"]}, "cannot go with"),
        (QA, {"pair_columns": ["q"]}, "takes two columns"),
        (QA, {"pair_columns": ["q", "a"], "text_format": "{label}"}, "read the same"),
        (QA, {"class_files": ["a.txt", "b.txt"]}, "either a source"),
        (None, {"class_files": ["a.txt"]}, "two or more files"),
        ("demo", {"span_column": "text"}, "built in"),
    ],
)
def test_what_is_unclear_or_cannot_work_is_refused(source, options, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(source, **options)


@pytest.mark.parametrize(("encoding", "size", "unit"), [("utf-16-le", 2, "UTF-16 units"), ("utf-8", 1, "UTF-8 bytes")])
def test_offsets_in_another_unit_are_converted_or_refused(encoding, size, unit):
    before, words = ["The ", "🙂🙂 The ", "A ", "🙂 A "], ["kettle", "ladder", "drill", "scarf"]
    starts = np.array([len(text.encode(encoding)) // size for text in before])
    texts = [f"{a}{word}{b}" for a, word, b in zip(before, words, [" fell", " broke", "", ""], strict=True)]
    table = {"text": texts, "start": starts, "end": starts + list(map(len, words)), "label": [0, 1, 1, 0]}
    if size == 2:
        assert load_dataset(table | {"part": words}, span_column="start,end").words == words
    with pytest.raises(InputError, match=f"row 1.*{unit}"):
        load_dataset(table, span_column="start,end")
