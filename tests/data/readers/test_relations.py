"""Two spans, and trees, as files give them."""

import json

import numpy as np
import pytest

from probing_jax import InputError, load_dataset
from probing_jax.data.joining import join
from probing_jax.data.trees import sampled_sentences
from tests.trees import conllu, treebank

TABLE = {
    "text": [" Ann met Bob", "Bob hit himself", "Ann left"],
    "subject": ["Ann", "Bob", "Ann"],
    "object": ["Bob", "himself", ""],
    "start": [9, 8, None],
    "end": [12, 15, None],
    "label": [0, 1, 0],
}
CONTRACTED = """\
# text = Du pain!
1-2\tDu\t_\t_\t_\t_\t_\t_\t_\t_
1\tDe\t_\tADP\t_\t_\t3\tcase\t_\t_
2\tle\t_\tDET\t_\t_\t3\tdet\t_\t_
2.1\tbon\t_\tADJ\t_\t_\t_\t_\t_\t_
3\tpain\t_\tNOUN\t_\t_\t0\troot\t_\t_
4\t!\t_\tPUNCT\t_\t_\t3\tpunct\t_\t_

1\tOui\t_\tINTJ\t_\t_\t0\troot\t_\t_

1\tOui\t_\tINTJ\t_\t_\t0\troot\t_\t_
"""


@pytest.fixture
def file(tmp_path):
    def write(text, name="words.conllu"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "options", [{"second_span_column": "object"}, {"second_span_column": "start,end", "trim": True}]
)
def test_a_second_span_is_read_as_a_first_is_and_survives_saving(options, tmp_path):
    data = load_dataset(TABLE, span_column="subject", label_columns="label", **options)
    assert [text.strip() for text in data.shown] == ["⟦Ann⟧ met ⟪Bob⟫", "⟦Bob⟧ hit ⟪himself⟫"]
    assert any("no second span: 1" in note for note in data.notes)
    data.save(tmp_path / "saved.jsonl")
    assert load_dataset(tmp_path / "saved.jsonl").fingerprint == data.fingerprint
    assert join("both", {"a": data, "b": data}).shown == 2 * data.shown


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"end": [13, 15, None]},
            {"span_column": "subject", "second_span_column": "start,end"},
            "row 0: this is no span",
        ),
        ({}, {"second_span_column": "object"}, "needs a first span"),
        ({}, {"task": "tree"}, "a row for each word"),
    ],
)
def test_mistakes_in_a_table_are_named(changes, options, message):
    with pytest.raises(InputError, match=message):
        load_dataset(TABLE | changes, text_column="text", label_columns="label", **options)


def test_edge_probing_lines_count_in_words(file):
    targets = [
        {"span1": [0, 2], "span2": [3, 4], "label": "same"},
        {"span1": [2, 3], "span2": [0, 4], "label": "other"},
        {"span1": [2, 3], "label": "other"},
    ]
    lines = [{"text": "Zoë's 🐈  washed itself", "targets": targets, "info": {"id": 7}}, {"text": "No", "targets": []}]
    data = load_dataset(file("\n".join(map(json.dumps, lines)), "edges.jsonl"))
    assert data.shown == ["⟦Zoë's 🐈⟧  washed ⟪itself⟫", "⟪Zoë's 🐈  ⟦washed⟧ itself⟫"]
    assert [data.classes[label] for label in data.labels] == ["same", "other"] and data.rows.tolist() == [0, 1]
    single = [{"text": "a b", "targets": [{"span1": [i, i + 1], "label": i} for i in (0, 1)]}]
    assert load_dataset(single).shown == ["⟦a⟧ b", "a ⟦b⟧"]
    lines[1]["targets"] = [{"span1": [0, 1], "span2": [1, 2], "label": "same"}]
    with pytest.raises(InputError, match=r"line 2: \[1, 2\] is no span of a text of 1 words"):
        load_dataset(file("\n".join(map(json.dumps, lines)), "edges.jsonl"))
    with pytest.raises(InputError, match="Remove second_span_column"):
        load_dataset(single, second_span_column="other")


def test_heads_that_count_from_zero_are_not_paired_with_the_wrong_words():
    words = {"tokens": ["The", "cat", "purrs"], "head": [1, 2, 2], "dep": ["det", "nsubj", "ROOT"]}  # As spaCy's.
    with pytest.raises(InputError, match="no other word of this sentence"):
        load_dataset([words], label_columns="dep", second_span_column="head")


def test_ranges_and_empty_nodes_are_no_words_and_the_root_has_no_head(file, tmp_path):
    trees = load_dataset(file(CONTRACTED), task="tree")
    assert trees.labels.tolist() == [3, 3, 0, 3, 0, 0] and trees.word_ids.tolist() == [1, 2, 3, 4, 1, 1]
    assert np.flatnonzero(trees.punctuation).tolist() == [3] and not trees.warnings
    assert len(load_dataset(file(CONTRACTED), task="tree", deduplicate=True)) == 5
    trees.save(tmp_path / "saved.jsonl")
    assert load_dataset(tmp_path / "saved.jsonl", task="tree").fingerprint == trees.fingerprint
    with pytest.warns(UserWarning):
        pairs = load_dataset(file(CONTRACTED), label_columns="deprel", second_span_column="head", task="multiclass")
    assert pairs.shown == ["⟦Du⟧ ⟪pain⟫!", "⟦Du⟧ ⟪pain⟫!", "Du ⟪pain⟫⟦!⟧"] and "root" not in pairs.classes


@pytest.mark.parametrize("seed", range(3))
def test_a_treebank_reads_the_same_in_every_layout(seed, file):
    records = [record for record in treebank(8, seed=seed) for _ in range(2)]
    heads = [head for record in records for head in record["head"]]
    listed = load_dataset([record | {"id": 1 + i // 2} for i, record in enumerate(records)], task="tree")
    parts = {part: file(conllu(own), f"{part}.conllu") for part, own in (("train", records[:8]), ("test", records[8:]))}
    halves = {part: load_dataset(path, task="tree") for part, path in parts.items()}
    for data in (listed, load_dataset(parts, label_columns="head", task="tree"), join("both", halves)):
        assert data.labels.tolist() == heads and (data.word_ids == 1).sum() == len(records)
        assert data.punctuation.tolist() == [word == "," for word in data.words]
    pairs = load_dataset(parts, label_columns="deprel", second_span_column="head")
    expected = [record["tokens"][head - 1] for record in records for head in record["head"] if head]
    assert [text[a:b] for text, (a, b) in zip(pairs.texts, pairs.second_spans, strict=True)] == expected
    sample = listed.take(sampled_sentences(listed.word_ids, 30, seed))
    assert 21 < len(sample) <= 30 and (sample.word_ids == 1).sum() == (sample.labels == 0).sum()


@pytest.mark.parametrize(
    ("heads", "line", "problem"),
    [
        ([0, 3, 4, 3], 5, "own ancestor"),
        ([0, 2, 1, 1], 4, "own ancestor"),
        ([2, 0, 0, 3], 4, "several roots"),
        ([2, 3, 4, 1], 3, "no root"),
        ([0, 1, 5, 1], 5, "not one of them"),
        ([0, "_", 1, 1], 4, "not one of them"),
    ],
)
def test_a_sentence_that_is_no_tree_is_refused_with_its_line(heads, line, problem, file):
    words = (f"{i}\tword\t_\tX\t_\t_\t{head}\tdep\t_\t_\n" for i, head in enumerate(heads, 1))
    with pytest.raises(InputError, match=f"line {line}: .*{problem}"):
        load_dataset(file("1\tYes\t_\tX\t_\t_\t0\troot\t_\t_\n\n" + "".join(words)), task="tree")
