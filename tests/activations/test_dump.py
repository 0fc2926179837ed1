import errno
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from probing_jax.activations.cache import Request, list_cache, remove_from_cache
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import Extraction
from probing_jax.activations.inputs import as_dataset, distinct_inputs
from probing_jax.activations.metadata import Metadata
from probing_jax.activations.writer import DumpWriter
from probing_jax.errors import InputError
from probing_jax.models.old_dumps import valid_key_versions

VERSION_1 = Path(__file__).parent / "dump_v1"
VALUES = np.arange(3 * 4 * 5, dtype=np.float32).reshape(3, 4, 5) / 8
OUTPUT = ("residual", "last")


def inputs(*texts, trim=False):
    return distinct_inputs(as_dataset(texts), trim)


def request_in(cache, model="synthetic"):
    return Request(model, model, inputs(*"abcd"), Extraction(layers=[1, 4, 6], poolings="last"), cache)


def writer_in(cache, model="synthetic", strings=(), **changes):
    request = request_in(cache, model)
    about = Metadata(request.key(OUTPUT), model, model, *OUTPUT, [1, 4, 6], 8, 4, 5, "float32", request.recorded, 512)
    return DumpWriter(request.entry(OUTPUT, about.layers), replace(about, **changes), strings)


def write_all(writer):
    writer.write([[2], [0], [3], [1]], VALUES[:, [2, 0, 3, 1]], [True, False, False, False])
    writer.finish("single")
    return Dump(writer.folder)


@pytest.mark.parametrize("seed", range(12))
def test_heads_tokens_and_bfloat16_come_back_as_written_in_any_order(seed, tmp_path):
    rng = np.random.default_rng(seed)
    heads, ragged, storage = [None, None, 2][seed % 3], seed % 3 == 1, ["float32", "bfloat16"][seed % 2]
    texts = rng.integers(0, 6, 9)  # equal ones are copies
    values = [rng.normal(size=(3, rng.integers(1, 4) if ragged else 1, 5 * (heads or 1))) for _ in range(6)]
    tokens = [[f"{text}é"] * values[text].shape[1] for text in texts]
    changes = {"examples": 9, "heads": heads, "storage": storage, "tokens": sum(map(len, tokens)) if ragged else None}
    for shard in np.array_split(rng.permutation(np.unique(texts)), 2):
        writer = writer_in(tmp_path, strings=tokens, **changes)
        vectors = np.concatenate([values[text] for text in shard], axis=1, dtype=np.float32)
        writer.write([np.flatnonzero(texts == text) for text in shard], vectors, [False] * len(shard))
    writer.finish("single")

    dump, expected = Dump(writer.folder), np.concatenate([values[text] for text in texts], axis=1, dtype=np.float32)
    if storage == "bfloat16":  # to nearest, and ties to even
        bits = expected.view(np.uint32)
        expected = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    expected = expected.reshape(3, 9, 2, 5).swapaxes(1, 2) if heads else expected
    apart = (slice(None), [0, 1], slice(None), 0) if heads else ...
    for index in (1, slice(None), (2, 1), (0, ..., [1, 3]), (slice(1, 3), 0, [1, 2]), apart):
        np.testing.assert_array_equal(dump[index], expected[index], strict=True)
    stored = dump.select([6]).stored(0)
    assert (stored.dtype.name, stored.flags.writeable, dump.ndim) == (storage, False, expected.ndim)
    np.testing.assert_array_equal(stored.astype(np.float32), expected[2])
    if ragged:
        assert [dump.tokens(j) for j in range(9)] == tokens and np.diff(dump.offsets).tolist() == [*map(len, tokens)]
        os.truncate(dump.path / "offsets.npy", 130)
        assert [entry.state for entry in list_cache(tmp_path)] == ["damaged"]


def test_a_stored_dump_of_format_2_still_reads():
    dump = Dump(VERSION_1.with_name("dump_v2"))
    np.testing.assert_array_equal(dump, VALUES)
    assert (dump.offsets.tolist(), dump.kept.tolist(), dump.tokens(1)) == ([0, 1, 4], [0, 2], ["a", " caf", "é"])


def test_a_stored_dump_of_format_1_still_reads():
    dump = Dump(VERSION_1)
    np.testing.assert_array_equal(dump, VALUES)
    assert (dump.layers, dump.metadata.truncated, dump.metadata.pooling) == ((1, 4, 6), 1, "last")
    assert dump.metadata.same_input is None


UNUSUAL = {"template": "Q: {text}", "chat": True, "chat_options": {"system": "Hi"}, "max_length": 9, "blocks": "h"}
UNUSUAL |= {"trim": True, "skip_first": True, "skip_special": True, "dtype": "bfloat16", "trust_remote_code": True}


@dataclass(frozen=True)
class Later(Extraction):
    new_option: str = "usual"


@pytest.mark.parametrize(("settings", "key"), [({}, "8645528ed6f538c6d4d27014"), (UNUSUAL, "3e992ecea345dda0ef60f078")])
def test_the_first_release_s_keys_stay_hits_when_an_option_is_added(settings, key, tmp_path):
    def request(kind, **changes):
        return Request(
            "m",
            "r",
            inputs("a", "b ", trim=settings.get("trim")),
            kind(**{"layers": [4], "poolings": "last", "trim": False, **settings}, **changes),
            tmp_path,
        )

    shutil.copytree(VERSION_1, tmp_path / "dumps" / f"{key}-00000000")
    assert request(Extraction).missing() == request(Later).missing() == []
    assert request(Extraction).key(OUTPUT) == request(Later).key(OUTPUT)
    assert request(Later, new_option="other").missing() == [OUTPUT]


@pytest.mark.parametrize(
    ("text", "settings", "config", "versions"),
    [
        ("a", {"template": "Q: {text}"}, {}, [3, 2, 1]),
        ("<p>a</p>", {"template": "Q: {text}"}, {}, [3, 2, 1]),
        ("<s>a", {}, {}, [3, 2]),
        ("<|begin_of_text|>a", {"template": "<s>{text}"}, {}, [3]),
        ("<s>a", {"chat": True}, {}, [3]),
        ("a", {"chat": True, "chat_options": {"chat_template": "{{ strftime_now('%Y') }}"}}, {}, []),
        ("a", {"sites": "final"}, {"model_type": "llama4_text"}, []),
        ("a", {}, {"model_type": "llama4_text"}, [3, 2, 1]),
        ("a", {"quantize": "int4"}, {"hidden_size": 64, "intermediate_size": 96}, []),
        ("a", {"quantize": "int4"}, {"hidden_size": 64, "intermediate_size": 128}, [3, 2, 1]),
    ],
)
def test_what_an_earlier_release_read_wrongly_is_not_served(text, settings, config, versions):
    assert valid_key_versions(inputs(text), Extraction(**settings), config, None, None) == versions


def test_quantised_and_untrained_weights_have_their_own_keys_and_readings(tmp_path):
    changes = [{}, {"quantize": "int8"}, {"quantize": "int4"}, {"untrained": 0}, {"untrained": 1}]
    requests = [Request("m", "r", inputs("a"), Extraction(**change), tmp_path) for change in changes]
    readings = [replace(Dump(VERSION_1).metadata, settings=request.recorded).reading for request in requests]
    assert len({request.key(OUTPUT) for request in requests}) == len({*map(str, readings)}) == 5


def test_an_unknown_field_is_not_damage(tmp_path):
    file = shutil.copytree(VERSION_1, tmp_path / "dump") / "dump.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "added_later": 1}))
    np.testing.assert_array_equal(Dump(file.parent), VALUES)


def test_a_dump_is_a_plain_npy_file(tmp_path):
    dump = write_all(writer_in(tmp_path))
    np.testing.assert_array_equal(np.load(dump.path / "activations.npy", mmap_mode="r"), VALUES)
    assert (dump.shape, dump.ndim, dump.dtype, len(dump), dump.nbytes) == (
        VALUES.shape,
        3,
        np.float32,
        3,
        VALUES.nbytes,
    )
    np.testing.assert_array_equal(dump - VALUES, 0)


@pytest.mark.parametrize(
    "index",
    [
        *(0, -1, np.int64(1), slice(None, None, -2), slice(0, 0), [2, 0], np.array([True, False, True]), ..., None, ()),
        *((1, 2), (1, 2, 3), (0, [3, 1]), (slice(None), [3, 1]), (slice(1, 3), 0, [1, 2]), (..., 1), ([0, 1], [2, 3])),
        *((0, slice(None), [1, 2]), (slice(None), None), VALUES > 3),
    ],
    ids=lambda _: "",
)
def test_indexing_is_numpy_s(index):
    found, expected = Dump(VERSION_1, [6, -7, 4])[index], VALUES[[2, 0, 1]][index]
    np.testing.assert_array_equal(found, expected, strict=True)
    assert not isinstance(found, np.memmap)


def test_a_layer_that_is_not_held_is_named():
    with pytest.raises(InputError, match=r"Layers \[2\] are not in .* holds \[1, 4, 6\]"):
        Dump(VERSION_1).select([2])


@pytest.mark.parametrize(
    ("file", "size"), [("activations.npy", 300), ("activations.npy", 20), ("activations.npy", 0), ("dump.json", 50)]
)
def test_a_truncated_dump_is_refused(file, size, tmp_path):
    folder = write_all(writer_in(tmp_path)).path
    os.truncate(folder / file, size)
    with pytest.raises(InputError, match=file):
        Dump(folder)
    assert [entry.state for entry in list_cache(tmp_path)] == ["damaged"]
    np.testing.assert_array_equal(write_all(writer_in(tmp_path)), VALUES)


def test_a_dump_truncated_while_in_use_is_refused(tmp_path):
    dump = write_all(writer_in(tmp_path))
    os.truncate(dump.path / "activations.npy", 300)
    for index in (2, (2, 0)):
        with pytest.raises(InputError, match="truncated or damaged"):
            dump[index]


def test_a_newer_format_is_refused_by_name_and_left_alone(tmp_path):
    folder = write_all(writer_in(tmp_path)).path
    (folder / "dump.json").write_text(json.dumps({"format_version": 3}))
    for use in (lambda: Dump(folder), request_in(tmp_path).missing, lambda: writer_in(tmp_path)):
        with pytest.raises(InputError, match="format version 3, newer than version 2"):
            use()
    assert [entry.state for entry in list_cache(tmp_path)] == ["newer format"]
    np.testing.assert_array_equal(np.load(folder / "activations.npy"), VALUES)


def test_a_disk_that_fills_keeps_finished_rows_and_shows_no_dump(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = writer_in(tmp_path)
    writer.write([[0], [3]], VALUES[:, [0, 3]], [False, False])
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"No space left.*Free some space"):
        patch.setattr(os, "fsync", full)
        writer.write([[1]], VALUES[:, [0]], [False])
    assert request_in(tmp_path).missing() == [OUTPUT]

    resumed = writer_in(tmp_path)
    assert resumed.done().tolist() == [True, False, False, True]
    resumed.write([[1], [2]], VALUES[:, [1, 2]], [False, False])
    resumed.finish("single")
    np.testing.assert_array_equal(request_in(tmp_path).dumps()[OUTPUT], VALUES)


def test_free_space_is_checked_first(tmp_path):
    with pytest.raises(InputError, match="GB of free space"):
        writer_in(tmp_path, examples=shutil.disk_usage(tmp_path).total)
    assert not list(tmp_path.rglob("activations.*"))


def test_a_read_only_cache_serves_what_it_has_and_refuses_more(tmp_path, monkeypatch):
    def read_only(*args, **kwargs):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    write_all(writer_in(tmp_path))
    monkeypatch.setattr(os, "mkdir", read_only)
    np.testing.assert_array_equal(request_in(tmp_path).dumps()[OUTPUT], VALUES)
    with pytest.raises(InputError, match=r"Read-only file system.*--cache_dir"):
        writer_in(tmp_path, "another")


def test_entries_are_listed_and_removed(tmp_path):
    assert list_cache(tmp_path) == []
    first, _ = (write_all(writer_in(tmp_path, model)) for model in ("one", "two"))
    writer_in(tmp_path, "three")
    (tmp_path / "dumps" / "notes").mkdir()
    entries = {entry.metadata.model: entry for entry in list_cache(tmp_path)}
    assert {model: entry.state for model, entry in entries.items()} == {
        "one": "complete",
        "two": "complete",
        "three": "partial",
    }
    assert "one  residual/last  3 x 4 x 5" in str(entries["one"]) and entries["one"].bytes > VALUES.nbytes

    for name in ("..", "notes", ""):
        with pytest.raises(InputError, match="nothing was removed"):
            remove_from_cache(["one", name], tmp_path)
    assert remove_from_cache(first.path.name[:8], tmp_path) == [entries["one"]]
    assert remove_from_cache("two", tmp_path) == [entries["two"]]
    assert remove_from_cache("all", tmp_path) == [entries["three"]]
    assert [folder.name for folder in (tmp_path / "dumps").iterdir()] == ["notes"]
