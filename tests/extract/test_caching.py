"""Cache keys, resuming and sharing, with a model in this process."""

import os
import shutil
import threading

import numpy as np
import pytest

import extract
from extract import loading, sharding
from extract.reader import Reader
from probing_jax import load_dataset, study
from probing_jax.activations.cache import list_cache
from probing_jax.errors import InputError
from probing_jax.models import model as model_module
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

MANY = [f"the cat {i}" for i in range(40)]


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path / "model")


@pytest.fixture
def shards_read(monkeypatch):
    """The texts of each shard that the model is run on, ten to a shard."""
    shards, read = [], Reader.read
    monkeypatch.setattr(sharding, "SHARD_TEXTS", 10)
    monkeypatch.setattr(Reader, "read", lambda *args: shards.append([each.text for each in args[1]]) or read(*args))
    return shards


def test_a_second_run_and_a_subset_of_layers_load_no_model(folder, tmp_path, monkeypatch):
    first = extract.activations(folder, TEXTS)
    monkeypatch.setattr(loading, "opened", None)
    moved = shutil.copytree(folder, tmp_path / "elsewhere")
    np.testing.assert_array_equal(extract.activations(moved, TEXTS, batch_tokens=7), first)
    subset = extract.activations(folder, TEXTS, layers=[-1, 0])
    assert subset.layers == (2, 0)
    np.testing.assert_array_equal(subset, first[[2, 0]])


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.slow
def test_any_change_of_input_makes_a_new_dump(folder):
    other_tokenizer, texts = tiny_tokenizer("llama"), TEXTS[:2]
    changes = [
        {},
        {"texts": [texts[0], "another"]},
        {"texts": texts[::-1]},
        {"pooling": "mean"},
        {"pooling": "mean", "skip_first": True},
        {"site": "mlp"},
        {"template": "{text}."},
        {"chat": True},
        {"chat": True, "chat_options": {"enable_thinking": False}},
        {"max_length": 4},
        {"dtype": "bfloat16"},
        {"tokenizer": other_tokenizer},
    ]
    dumps = [extract.activations(folder, **{"texts": texts, **change}) for change in changes]
    save_tiny_model(folder, seed=1)
    dumps.append(extract.activations(folder, texts))
    assert len({dump[:].tobytes() for dump in dumps}) == len(changes) + 1


def test_a_loaded_model_is_cached_by_its_weights_when_asked(tmp_path, shards_read):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    for _ in range(2):
        extract.activations(model, TEXTS, tokenizer, cache_dir=tmp_path)
    assert len(shards_read) == 1
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    assert_close(
        extract.activations(model, TEXTS, tokenizer, cache_dir=tmp_path), one_at_a_time(model, tokenizer, TEXTS)
    )


def test_ctrl_c_loses_only_the_shard_under_way(folder, shards_read, monkeypatch):
    read = Reader.read

    def interrupted(*args):
        if len(shards_read) == 2:
            raise KeyboardInterrupt
        return read(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Reader, "read", interrupted)
        extract.activations(folder, MANY)
    assert [entry.state for entry in list_cache()] == ["partial"]

    x = extract.activations(folder, MANY)
    assert sorted(text for shard in shards_read for text in shard) == sorted(MANY)
    assert_close(x, one_at_a_time(tiny_model(), tiny_tokenizer(), MANY))


def test_two_runs_share_a_cache_and_the_work(tmp_path, shards_read, monkeypatch):
    read, both_reading, results = Reader.read, threading.Barrier(2, timeout=120), []
    monkeypatch.setattr(sharding, "SHARD_TEXTS", 20)
    monkeypatch.setattr(Reader, "read", lambda *args: (both_reading.wait(), read(*args))[1])

    def run(model, tokenizer):
        results.append(extract.activations(model, MANY, tokenizer, cache_dir=tmp_path))

    threads = [threading.Thread(target=run, args=(tiny_model(), tiny_tokenizer())) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(text for shard in shards_read for text in shard) == sorted(MANY)
    assert len(results) == 2 and len(list_cache(tmp_path)) == 1
    assert_close(results[0], one_at_a_time(tiny_model(), tiny_tokenizer(), MANY))


def test_a_rank_begins_with_its_own_shards(folder, shards_read, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    extract.activations(folder, MANY)
    assert shards_read[:2] == [sorted(MANY)[10:20], sorted(MANY)[30:]]


@pytest.mark.slow
def test_a_study_trains_from_a_finished_cache_with_no_lock_and_no_write(folder, tmp_path, monkeypatch):
    data, cache, access = load_dataset("demo").take(range(100)), tmp_path / "cache", os.access
    x = extract.activations(folder, data, layers=[0], cache_dir=cache)
    shutil.rmtree(x.path / "locks")
    before = {path: path.stat().st_mtime_ns for path in (cache, *cache.rglob("*"))}
    # As on a read-only mount, since permissions would not stop root. A write or a lock would show in the cache.
    monkeypatch.setattr(os, "access", lambda path, *a, **k: access(path, *a, **k) and str(cache) not in str(path))
    monkeypatch.setattr(model_module, "run_in_child", None)
    options = {"probes": "mass_mean", "controls": None, "layers": [0]}
    assert np.isfinite(study(models=folder, datasets=data, cache_dir=cache, **options).scores("mass_mean")).all()
    assert {path: path.stat().st_mtime_ns for path in (cache, *cache.rglob("*"))} == before


def test_a_truncated_dump_is_reported_and_extracted_again(folder):
    first = extract.activations(folder, TEXTS)
    expected, file = first[:], first.path / "activations.npy"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="truncated or damaged"):
        np.testing.assert_array_equal(extract.activations(folder, TEXTS), expected)


def test_remote_code_runs_only_when_asked_for(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "model" / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.Qwen3Config):\n    model_type = 'own'\n"
        "class Model(transformers.Qwen3ForCausalLM):\n    config_class = Config\n"
    )
    config = tmp_path / "model" / "config.json"
    own = '"own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    config.write_text(config.read_text().replace('"qwen3"', own))
    with pytest.raises(InputError, match="--trust_remote_code"):
        extract.activations(folder, TEXTS)
    assert not (tmp_path / "ran").exists()
    x = extract.activations(folder, TEXTS, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    assert_close(x, one_at_a_time(tiny_model(), tiny_tokenizer(), TEXTS))


def test_a_folder_that_lacks_weights_or_a_tokenizer_is_refused(folder, tmp_path):
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace('"attention_bias": false', '"attention_bias": true'))
    with pytest.raises(InputError, match="would be random"):
        extract.activations(folder, TEXTS)
    tiny_model().save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="tokenizer"):
        extract.activations(tmp_path / "bare", TEXTS)
