import csv
import gzip
import io
import json
import random
import tracemalloc
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from probing_jax.data.loading import load_dataset, load_texts
from probing_jax.data.user_files import check_size, read_bytes
from probing_jax.errors import InputError

TEXTS = ["Fine, thanks", "café “closed”", "007", "NA", 'Say "no"; twice', "two\nlines", "1.50", "=SUM(A1)", "text"]
LABELS = [0, 0, 1, 0, 1, 0, 1, 0, 1]
FRAME = pd.DataFrame({"text": TEXTS, "toxic": LABELS})
CSV = FRAME.to_csv(index=False)


def assert_as_clean(source, **options):
    data = load_dataset(source, **options)
    assert (data.texts, data.labels.tolist(), data.rows.tolist()) == (TEXTS, LABELS, list(range(len(TEXTS))))
    return data


FILES = {
    "plain.csv": CSV,
    "semicolons.csv": FRAME.to_csv(sep=";", index=False),
    "declared.csv": "sep=|\n" + FRAME.to_csv(sep="|", index=False),
    "tabs.csv": FRAME.to_csv(sep="\t", index=False, lineterminator="\r\n"),
    "mark.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.encode("cp1252"),
    "unicode.txt": FRAME.to_csv(sep="\t", index=False).encode("utf-16"),
    "title.csv": "Reviews, second batch\nExported,2024-05-01\n\n" + CSV,
    "empty_rows.csv": CSV.replace("\n007", "\n\n,\n007") + ",\n\n",
    "index.csv": FRAME.to_csv(),
    "headers.csv": CSV.replace("text,toxic", " Text ,TOXIC "),
    "no_header.csv": FRAME.to_csv(index=False, header=False),
    "numbered.csv": FRAME.to_csv(index=False, header=[0, 1]),
    "joined.csv": FRAME[:4].to_csv(index=False) + FRAME[4:].to_csv(index=False),
    "floats.csv": FRAME.astype({"toxic": float}).to_csv(sep=";", decimal=",", index=False),
    "words.csv": FRAME.assign(toxic=["Yes" if label else "no" for label in LABELS]).to_csv(index=False),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": FRAME.to_json(orient="records", lines=True),
    "returns.jsonl": FRAME.to_json(orient="records", lines=True).replace("\n", "\r"),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "wrapped.json": json.dumps({"version": 1, "data": FRAME.to_dict("records")}),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "nested.json": json.dumps([{"post": {"text": t}, "toxic": bool(y)} for t, y in zip(TEXTS, LABELS, strict=True)]),
    "number.json": FRAME.to_json(orient="records").replace('"1.50"', "1.50"),
    "table.parquet": FRAME.to_parquet(),
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("records", "columns", "index", "split", "table")},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_as_a_clean_one(write, name):
    assert_as_clean(write(name, FILES[name]))


def test_objects_in_memory():
    for source in (
        FRAME.set_axis(range(5, 14)),
        FRAME.set_index("text"),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
    ):
        assert_as_clean(source)


def test_hugging_face_class_names_keep_their_order(tmp_path):
    columns = {"text": [*TEXTS, "unlabelled"], "label": [*LABELS, -1]}
    features = {"text": object(), "label": SimpleNamespace(names=["ok", "bad"])}
    view = type("View", (), {"__getitem__": lambda self, rows: columns})()
    dataset = SimpleNamespace(features=features, num_rows=10, with_format=lambda kind: view)
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["ok", "bad"]}}}})}
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "a.parquet")

    assert assert_as_clean(dataset).classes == assert_as_clean(tmp_path / "a.parquet").classes == ("ok", "bad")
    assert load_dataset(dataset, positive="ok").classes == ("bad", "ok")
    both = load_dataset({"train": dataset, "validation": dataset})
    assert (both.classes, both.split.tolist()) == (("ok", "bad"), ["train"] * 9 + ["dev"] * 9)


def test_the_sheet_with_the_data_is_found_or_asked_for(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    sheet = book.create_sheet("Data")
    for row in [["Reviews"], [], ["text", "toxic"], *zip(TEXTS, LABELS, strict=True)]:
        sheet.append(row)
    book.save(path)
    assert_as_clean(path)

    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match=r"several sheets: 'Data', 'Data Copy'.*--sheet"):
        load_dataset(path)
    assert_as_clean(path, sheet="Data Copy")


@pytest.mark.filterwarnings("ignore:.*conflicting labels")
@pytest.mark.parametrize("seed", range(30))
def test_any_text_survives_a_delimited_file(write, seed):
    rng = random.Random(seed)
    pieces = [*",;|\t\"'\n é#", "\r\n", "NA", "1", "text", "label", "word"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(8))) + "x" for _ in range(rng.randrange(2, 30))]
    rows = [("text", "label"), *((text, i % 2) for i, text in enumerate(texts))]
    content = io.StringIO()
    writer = csv.writer(content, delimiter=",;\t"[seed % 3], quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer.writerows(row[:: 1 if seed % 2 else -1] for row in rows)
    encoding = rng.choice(["utf-8", "utf-16", "cp1252"])
    assert load_dataset(write("a.csv", content.getvalue().encode(encoding))).texts == texts


@pytest.mark.parametrize("texts", [['"Nice" work', "plain"], ['"opens here', "between", 'closes here"']])
def test_quotes_in_an_unquoted_tsv_stay_text(write, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t{i % 2}\n" for i, text in enumerate(texts))
    assert load_dataset(write("a.tsv", content)).texts == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one, two\r\n\r\nthree, four\r\n"),
        ("a.csv", "text\none, two\nthree, four\n"),
        ("a.csv", 'id,body\n1,"one, two"\n2,"three, four"\n'),
        ("a.csv", '"one, two"\n"three, four"\n'),
        ("a.json", '["one, two", "three, four"]'),
    ],
)
def test_texts_without_labels(write, name, content):
    assert load_texts(write(name, content)).texts == ["one, two", "three, four"]


@pytest.mark.parametrize("header", ["", "remark;toxic\n", "Satz;Wert\n"])
def test_an_unknown_header_is_told_from_data(write, header):
    data = load_dataset(write("a.csv", header + "go, fool;toxic\nyes, do;ok\nno, thanks;ok\nbe, gone;toxic\n"))
    assert (data.texts[0], data.labels.tolist()) == ("go, fool", [1, 0, 0, 1])


REFUSED = [
    ("a.csv", "text,label\nfine,0\nwell, no,1\n", "line 3 has 3 cells"),
    ("a.csv", 'text,label\nfine,0\n"cut off,1\nmore,0\n', "line 3: a cell opens with a double quote"),
    ("a.csv", "text,label\ncafé é,0\n".encode() + b"\xff,1\n", "is not text in UTF-8"),
    ("a.csv", "", "is empty"),
    ("a.csv", "text,label\n", "no rows"),
    ("a.csv", "<!DOCTYPE html><p>Sign in", "web page"),
    ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.csv", f"text,label\n{'x' * 1_000_001},0\ny,1", "line 2: .* limit is 1,000,000"),
    ("a.csv.gz", gzip.compress(CSV.encode())[:-20], "Cannot read"),
    ("a.jsonl", '{"text": "a", "label": 0}\n{"text": "b", "lab', "line 2, column"),
    ("a.jsonl", '{"text": "\\ud83d", "label": 0}\n{"text": "b", "label": 1}', "line 1: .* half of a Unicode"),
    ("a.json", '[{"text": "a", "label": 0, "label": 1}]', "'label' twice"),
    ("a.json", "[" * 100_000, "limit of 32"),
    ("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, "limit of 32"),
    ("a.parquet", FRAME.to_parquet()[:-30], "not a readable Parquet"),
    ("a.xlsx", b"PK\x03\x04 cut short", "not a readable Excel"),
    ("a.xls", b"\xd0\xcf\x11\xe0", "old or locked workbook"),
    ("a.pkl", b"", "pickle"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[cause for _, _, cause in REFUSED])
def test_a_broken_file_is_refused_with_the_cause(write, name, content, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(write(name, content))


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    frame = pd.DataFrame({"thread": [7, 7, 7, 8, 8, 9], "i": range(6), "text": list("abcdef"), "label": [0, 1] * 3})
    frame.set_index(["thread", "i"]).to_excel(tmp_path / "merged.xlsx")
    assert load_dataset(tmp_path / "merged.xlsx", group_column="thread").groups.tolist() == [0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize(("threads", "doubt"), [([1, None, 2, None], "empty in 2 of 4"), ([1, 2, 3, 4], "No two rows")])
def test_a_group_column_that_ties_nothing_together_is_warned_of(threads, doubt):
    with pytest.warns(UserWarning, match=doubt):
        data = load_dataset({"thread": threads, "text": list("abcd"), "label": [0, 1, 0, 1]}, group_column="thread")
    assert doubt in " ".join(data.warnings)


@pytest.mark.parametrize(("text", "encoding"), [("Большое спасибо", "cp1251"), ("今天天气很好", "gbk")])
def test_other_code_pages_are_refused_and_not_garbled(text, encoding, tmp_path):
    (tmp_path / "a.csv").write_bytes(f"text,label\n{text},0\n{text}!,1\n".encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_dataset(tmp_path / "a.csv")


@pytest.mark.filterwarnings("ignore:.*conflicting labels")
@pytest.mark.parametrize("seed", range(24))
def test_quote_marks_in_an_unquoted_tsv_swallow_no_cell_or_row(write, seed):
    rng = random.Random(seed)
    words = rng.choices(['"', '"', '"so', 'far"', "said", "it"], k=12)
    rows = [[word] * (1 + seed % 2) + [str(i % 2)] for i, word in enumerate(words)]
    lines = ["Tagged words"] * (seed % 3 == 0) + ["word\t" + "lemma\t" * (seed % 2) + "tag", *map("\t".join, rows)]
    data = load_dataset(write("a.tsv", "\n".join(lines)), text_column="word", label_columns="tag")
    assert (data.texts, data.labels.tolist()) == (words, [0, 1] * 6)


@pytest.mark.parametrize(
    "content",
    [
        'text,label\na,0\n"b,1\nc,0\nd",1\ne,1\n',
        'text,score\na,0.5\n",1.25\nc,0.75\n",1.5\ne,2.5\n',
        'text,lemma,label\na,a,0\n",",1\nb,b,1\n',
    ],
)
def test_stray_quotes_that_pair_up_in_a_csv_are_refused(write, content):
    with pytest.raises(InputError, match="line 3: a cell opens with a double quote"):
        load_dataset(write("a.csv", content))


def test_a_coded_class_is_asked_for_by_its_name(tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": list("123")}}}})}
    pq.write_table(pa.table({"text": list("abc"), "label": [0, 1, 2]}, metadata=metadata), tmp_path / "a.parquet")
    assert load_dataset(tmp_path / "a.parquet", positive=1).labels.tolist() == [1, 0, 0]


def test_merged_cells_are_those_of_the_chosen_sheet(tmp_path):
    book = openpyxl.Workbook()
    for sheet, merged in ((book.active, "A2:A4"), (book.create_sheet("Second & last", 0), "A3:A5")):
        for row in [["thread", "text", "label"], *zip([1, 2, 3, 4], "abcd", [0, 1, 0, 1], strict=True)]:
            sheet.append(row)
        sheet.merge_cells(merged)
    book.save(tmp_path / "a.xlsx")
    for name, groups in (("Sheet", [0, 0, 0, 1]), ("Second & last", [0, 1, 1, 1])):
        assert load_dataset(tmp_path / "a.xlsx", sheet=name, group_column="thread").groups.tolist() == groups


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "text,x\nb,y\nc,x\nd,y\n"), ("a.conll", "text x\nb y\n\nc y\nd y")]
)
def test_columns_named_by_number_mean_that_there_is_no_header(write, name, content):
    data = load_dataset(write(name, content), text_column="1", label_columns="2", task="binary")
    assert (data.words or data.texts) == ["text", "b", "c", "d"]


def test_a_header_of_numbers_stays_a_header(write):
    data = load_dataset(write("a.csv", "text,1,2\na,0,1\nb,1,0\n"), label_columns=["1", "2"])
    assert (data.texts, data.labels.tolist()) == (["a", "b"], [[0, 1], [1, 0]])


def test_a_file_that_unpacks_past_the_limit_is_refused_in_little_memory(write):
    path = write("a.csv.gz", gzip.compress(bytes(2**20)) * 65)
    tracemalloc.start()
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_bytes(path, limit=2**26)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_repeated_values_in_parquet_count_towards_the_limit(write, monkeypatch):
    monkeypatch.setattr(check_size, "__defaults__", (2**20,))
    with pytest.raises(InputError, match="unpacked, holds more than the limit"):
        load_texts(write("a.parquet", pd.DataFrame({"text": ["x" * 1000] * 2000}).to_parquet()))


def test_one_endless_sentence_is_refused(write):
    with pytest.raises(InputError, match=r"brings its whole text.*by empty lines"):
        load_dataset(write("a.conll", "".join(f"w{i}{'x' * 50} {'NV'[i % 2]}\n" for i in range(5000))))
