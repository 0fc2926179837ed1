"""A file for each part of a publisher's split."""

import pandas as pd
import pytest

from probing_jax.data.loading import load_dataset, load_texts
from probing_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

TRAIN = "text,topic\na,ant\nb,bee\nc,cat\nd,ant\ne,bee\n"
TEST = "Topic;Text\ncat;f\nbee;g\n"


def test_parts_share_their_classes_whatever_their_formats(write, tmp_path):
    train, test = write("set/my_train.csv", TRAIN), write("set/TEST.csv", TEST)
    dev = write("set/valid-00000-of-00001.jsonl", '{"text": "h", "topic": "cat"}')
    for name in ("LICENSE", "latest.csv", "train.py", "._train.csv"):
        write(f"set/{name}", "other")
    for source in (tmp_path / "set", f"{tmp_path}/set/", {"train": pd.read_csv(train), "val": dev, "test": str(test)}):
        data = load_dataset(source)
        assert (data.texts, data.labels.tolist()) == (list("abcdehfg"), [0, 1, 2, 0, 1, 2, 2, 1])
        assert data.split.tolist() == ["train"] * 5 + ["dev", "test", "test"]
    assert (load_dataset(tmp_path / "set").name, load_texts(tmp_path / "set").texts) == ("set", data.texts)


def test_treebanks_keep_their_sentences(write, tmp_path):
    write("ud/x-train.conllu", "1\tCats\t_\tNOUN\n2\tpurr\t_\tVERB\n")
    write("ud/x-train.txt", "Cats purr")
    write("ud/x-test.conllu", "1\tFeed\t_\tVERB\n2\tus\t_\tNOUN\n")
    write("ud/development.conllu", "1\tGo\t_\tVERB\n")
    data = load_dataset(tmp_path / "ud", label_columns="upos")
    assert (data.shown[3], data.groups.tolist()) == ("⟦Feed⟧ us", [0, 0, 1, 2, 2])
    assert data.split[1:4].tolist() == ["train", "dev", "test"]


def test_a_part_without_labels_is_warned_of_with_its_place(write):
    with pytest.warns(UserWarning, match="No row of 'test' is left"):
        data = load_dataset({"train": write("a.csv", TRAIN + "z,cat"), "test": write("b.csv", "text\nf\n")})
    assert "b.csv, line 2" in " ".join(data.notes)


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (["train.csv", "notes.csv"], {}, "needs a file for each part"),
        (["train.csv", "test.csv", "test_labels.csv"], {}, "its test part: 'test.csv', 'test_labels.csv'"),
        (["train_test.csv"], {}, "its train part"),
        (["trainset.csv", "testset.csv"], {"split_column": "topic"}, "Remove split_column"),
    ],
)
def test_an_unclear_folder_is_refused(write, tmp_path, names, options, cause):
    for name in names:
        write(f"set/{name}", TRAIN)
    with pytest.raises(InputError, match=cause):
        load_dataset(tmp_path / "set", **options)


def test_files_count_from_the_table_and_one_file_is_one_group(write, tmp_path):
    table = write("clips/a.csv", "path,digit\nx.npy,one\nsub\\X.npy,two\n/y.npy,\n./x.npy,one\n")
    data = load_dataset(table, file_column="path")
    assert data.files.tolist() == [str(tmp_path / "clips" / name) for name in ("x.npy", "sub/X.npy", "x.npy")]
    assert (data.texts, data.groups.tolist(), data.take([1]).labels.tolist()) == ([], [0, 1, 0], [1])
    with pytest.raises(InputError, match="line 3: 'path' names no file"):
        load_dataset(write("b.csv", "path,digit\nx.npy,one\n,two\n"), file_column="path")
