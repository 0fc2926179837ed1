"""CoNLL-U, CoNLL columns and lists of tokens."""

import json

import numpy as np
import pandas as pd
import pytest

from probing_jax.data.loading import load_dataset, load_texts
from probing_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

TREEBANK = """\
# newdoc id = d1
# sent_id = a
# text = Zoë didn't  go, Zoë 🙂
1 Zoë Zoë PROPN NNP Number=Sing 4 nsubj _ NER=per
2-3 didn't _ _ _ _ _ _ _ _
2 did do AUX VBD Tense=Past 4 aux _ _
3 n't not PART RB _ 4 advmod _ _
4 go go VERB VB _ 0 root _ SpaceAfter=No
4.1 went go VERB VBD _ _ _ 4:conj _
5 , , PUNCT , _ 4 punct _ _
6 Zoë Zoë PROPN NNP Number=Sing 4 vocative _ NER=per
7 🙂 🙂 SYM NFP _ 4 discourse _ _

# sent_id = b
1 Cats cat NOUN NNS Number=Plur 2 nsubj _ NER=animal
2 go go VERB VBP _ 0 root _ SpaceAfter=No
3 . . PUNCT . _ 2 punct _ _
"""
TABBED = "\n".join(line if line.startswith("#") else line.replace(" ", "\t") for line in TREEBANK.split("\n"))
VOCABULARY = ['"', "#", "#tag", "the", "the", "Word", "naïve", "🙂", "007", "NA", "it's", "a,b", "猫", "''"]
TAGS = ["N", "T", "F", ".", "B-x"]


def sentences(seed):
    """Every sentence is its own, and every tag occurs."""
    rng = np.random.default_rng(seed)
    words = [[*rng.choice(VOCABULARY, rng.integers(1, 6)).tolist(), f"w{i}", "."] for i in range(12)]
    tags = iter(np.resize(TAGS, 100).tolist())
    return [(own, [next(tags) for _ in own]) for own in words]


def conll(found, line, top=""):
    return top + "\n".join(
        "".join(line.format(i + 1, *pair) + "\n" for i, pair in enumerate(zip(*s, strict=True))) for s in found
    )


def quoted(found):
    return [([word.replace('"', '""') for word in words], tags) for words, tags in found]


def frame(found, kind=list):
    return pd.DataFrame({"tokens": [kind(words) for words, _ in found], "tags": [kind(tags) for _, tags in found]})


LAYOUTS = {
    "tabs.conll": lambda found: conll(found, "{1}\t{2}"),
    "spaces.txt": lambda found: conll(found, "{1}  {2}"),
    "documents.train": lambda found: conll(found, "{1} {2}", "-DOCSTART- O\n\n").replace("\n", "\r\n"),
    "header.tsv": lambda found: conll(found, "{1}\t{2}", "token\ttag\n"),
    "quoted.conll": lambda found: "tag\tword\n" + conll(quoted(found), '"{2}"\t"{1}"'),
    "numbered.conll": lambda found: conll(found, "{0}\t{1}\t_\t{2}", "# source = a b\nid\tform\tlemma\ttag\n"),
    "lists.jsonl": lambda found: frame(found).to_json(orient="records", lines=True),
    "python.csv": lambda found: frame(found).to_csv(),
    "numpy.csv": lambda found: frame(found, np.array).to_csv(),
    "json.csv": lambda found: frame(found, json.dumps).to_csv(),
    "lists.parquet": lambda found: frame(found).to_parquet(),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_each_word_its_place_and_tag(write, name, seed):
    found = sentences(seed)
    path = write(name, LAYOUTS[name](found))
    data = load_dataset(path)
    expected = [
        (" ".join([*words[:i], f"⟦{words[i]}⟧", *words[i + 1 :]]), tags[i], group)
        for group, (words, tags) in enumerate(found)
        for i in range(len(words))
    ]
    assert list(zip(data.shown, [data.classes[i] for i in data.labels], data.groups, strict=True)) == expected
    assert data.words == data.columns["word"].tolist()
    assert load_texts(path).shown == data.shown


@pytest.mark.parametrize(
    ("name", "content"), [("a.conllu", TABBED), ("a.txt", TABBED), ("a.conll", TABBED)], ids=range(3)
)
def test_a_treebank_keeps_its_text_and_skips_ranges_and_empty_nodes(write, name, content):
    with pytest.warns(UserWarning, match="one example"):
        data = load_dataset(write(name, content), label_columns="upos")
    assert data.texts == ["Zoë didn't  go, Zoë 🙂"] * 7 + ["Cats go."] * 3
    assert data.spans.tolist()[:7] == [[0, 3], [4, 7], [7, 10], [12, 14], [14, 15], [16, 19], [20, 21]]
    assert data.words[7:] == ["Cats", "go", "."] and data.groups.tolist() == [0] * 7 + [1] * 3
    assert [data.classes[i] for i in data.labels[:4]] == ["PROPN", "AUX", "PART", "VERB"]
    assert set(data.columns["doc_id"]) == {"d1"} and data.columns["sent_id"][-1] == "b"

    part = data.take(np.array([5, 8]))
    assert (part.shown, part.words) == (["Zoë didn't  go, ⟦Zoë⟧ 🙂", "Cats ⟦go⟧."], ["Zoë", "go"])
    assert (part.spans.tolist(), part.columns["lemma"].tolist()) == ([[16, 19], [5, 7]], ["Zoë", "go"])


@pytest.mark.parametrize(("feature", "classes"), [("Number", ("Plur", "Sing")), ("NER", ("animal", "per"))])
def test_a_feature_labels_the_words_that_have_it(write, feature, classes):
    data = load_dataset(write("a.conllu", TABBED), label_columns=feature)
    assert (data.words, data.classes, data.labels.tolist()) == (["Zoë", "Zoë", "Cats"], classes, [1, 1, 0])


def test_words_that_do_not_spell_their_range_share_it(write):
    rows = ["1-2\tdu\t_\t_", "1\tde\t_\tADP", "2\tle\t_\tDET", "3\tpain\t_\tADP"]
    with pytest.warns(UserWarning, match="2 of 3 rows have a span"):
        data = load_dataset(write("a.conllu", "\n".join(["# text = du pain", *rows])))
    assert (data.words, data.columns["word"].tolist()) == (["du", "du", "pain"], ["de", "le", "pain"])


def test_tokens_lie_in_the_records_own_text_or_else_between_spaces():
    texts, tokens = ["Hi,  you", "Go (now)"], [["Hi", ",", "you"], ["Go", "-LRB-", "now"]]
    records = {"text": texts, "tokens": tokens, "labels": [[0, -100, 1], [0, 1, 1]], "rude": [0, 1]}
    assert load_dataset(records).shown[:3] == ["⟦Hi⟧,  you", "Hi,  ⟦you⟧", "⟦Go⟧ -LRB- now"]
    assert load_dataset(records, label_columns="rude").shown == texts
    assert load_texts(records, text_column="text").shown == texts


def test_many_coded_tags_are_classes_and_measurements_are_not():
    tokens = [[f"a{i}", f"b{i}"] for i in range(30)]
    records = {"tokens": tokens, "pos_tags": [[2 * i, 2 * i] for i in range(30)], "depth": np.arange(60).reshape(30, 2)}
    assert load_dataset(records, label_columns="pos_tags").task == "multiclass"
    assert load_dataset(records, label_columns="depth").task == "regression"


def test_duplicates_are_judged_by_text_and_span():
    records = {"tokens": [["can", "can"], ["can", "can"], ["a", "b"]], "tags": [["V", "N"], ["V", "N"], ["N", "V"]]}
    assert load_dataset(records, deduplicate=True).shown == ["⟦can⟧ can", "can ⟦can⟧", "⟦a⟧ b", "a ⟦b⟧"]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.conllu", TABBED, {}, "--label_columns.*'upos'.*'Number'"),
        ("a.conllu", TABBED, {"label_columns": "Numbr"}, "Did you mean 'Number'"),
        ("a.conllu", TABBED, {"text_format": "{word}"}, "Remove text_format"),
        ("a.conllu", TABBED.replace("\n\n", "\n"), {}, "from line 1: .*Words count from 1"),
        ("a.conllu", TABBED[:-12], {}, "from line 14: .*needs all its fields"),
        ("a.conllu", "text,label\nhi,1\n", {}, "not CoNLL-U"),
        ("a.conll", "A DT B-NP\ncat NN I-NP\n", {}, "--label_columns.*'2', '3'"),
        ("a.conll", "A DT\ncat NN\n", {"label_columns": "1"}, "the words themselves"),
        ("a.conll", "A DT\nNew York NNP\ncat NN\n", {}, "line 2 has 3 cells"),
        ("a.conll", "DT A\nNN cat\n\nDT The\nNN dog\n", {}, "holds the words.*--text_column"),
        ("a.json", json.dumps({"tokens": [["a"], ["b"], ["c"]], "tags": [[0], [1], [0, 1]]}), {}, "record 3.*1 items"),
        ("a.json", json.dumps({"text": ["a b a", "b"], "labels": [list("xyx"), ["y"]]}), {}, "each word.*'tokens'"),
    ],
    ids=range(12),
)
def test_an_unclear_file_of_words_is_refused(write, name, content, options, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(write(name, content), **options)


def test_tables_with_empty_lines_are_no_sentences(write):
    for row in ("word{0}\t{1}\n", "Item number {0}\t{1}\n"):
        rows = [row.format(i, "AB"[i % 2]) + "\n" * (i % 15 == 0) for i in range(1, 40)]
        assert load_dataset(write("a.tsv", "text\tlabel\n" + "".join(rows))).spans is None
    assert load_texts(write("a.txt", "It is red .\nIt is tall .\n\n" * 9)).spans is None


@pytest.mark.parametrize("ids", [[1, 1, 2, 2], ["Sentence: 1", None, "Sentence: 2", None]])
def test_a_table_of_words_is_not_read_without_its_sentences(ids, write):
    table = {"Sentence #": ids, "word": list("abcd"), "tag": ["N", "V"] * 2}
    for source in (table, write("a.csv", "tag;word\n" + conll(quoted(sentences(0)), '"{2}";"{1}"'))):
        with pytest.raises(InputError, match=r"a word in each row.*\.conll.*--text_format"):
            load_dataset(source)
    assert load_dataset(table, text_format="{word}", label_columns="tag").texts == list("abcd")
