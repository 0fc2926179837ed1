"""Models behind their model_module, with real child processes."""

import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import extract
from extract import tasks
from probing_jax.activations.cache import list_cache
from probing_jax.activations.extraction import Extraction
from probing_jax.data.dataset import make_dataset
from probing_jax.errors import InputError
from probing_jax.models import model as model_module
from probing_jax.models.interventions import Steering
from probing_jax.models.model import open_model
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time
from tests.models.hub import snapshot
from tests.tiny_models import WIDTH, save_tiny_model, tiny_model, tiny_tokenizer

MANY = [f"the cat {i}" for i in range(4000)]
SCRIPT = """
import pathlib, sys
from probing_jax.activations.extraction import Extraction
from probing_jax.models import model as model_module
from probing_jax.models import ranks
model, count = sys.argv[1:]
texts = [f"the cat {i}" for i in range(int(count))]
dumps = model_module.open_model(model).dumps({"many": texts}, Extraction(), "cache")
assert "torch" not in sys.modules
pathlib.Path(f"first-{ranks.is_rank_zero()}").write_text(str(dumps["many"]["residual", "last"].path))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    """Every test runs beside a user's own extract.py."""
    (tmp_path / "extract.py").write_text("raise SystemExit(7)")
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", str(Path(extract.__file__).parents[1])]))


@pytest.mark.slow
def test_one_child_extracts_what_the_cache_lacks_and_passes_on_warnings_and_errors(model, tmp_path, monkeypatch, capfd):
    model = shutil.copytree(model, tmp_path / "odd")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "eos_token_id": 9999}))
    settings, started, run = Extraction(poolings=["last", "mean"]), [], model_module.run_in_child
    extract.activations(model, TEXTS[:3], pooling=["last", "mean"], cache_dir=tmp_path)
    monkeypatch.setattr(model_module, "run_in_child", lambda *args: started.append(args[0]) or run(*args))
    datasets = {"cached": TEXTS[:3], "one": TEXTS[3:6], "two": TEXTS[6:]}

    with pytest.warns(UserWarning, match="eos_token_id"), pytest.raises(InputError, match="reviews: Row 1 of"):
        open_model(model).dumps(datasets | {"reviews": ["fine", ""]}, settings, tmp_path)
    dumps = open_model(model).dumps(datasets, settings, tmp_path)
    again = open_model(model).dumps(datasets, Extraction(layers=[-1]), tmp_path)

    said = capfd.readouterr().err.split("PyTorch runs")[-1]
    assert len(started) == 1 and "Extracting two: 100%" in said and "Extracting cached" not in said
    assert "Traceback" not in said
    for name, texts in datasets.items():
        assert_close(
            dumps[name]["residual", "mean"], one_at_a_time(tiny_model(), tiny_tokenizer(), texts, pooling="mean")
        )
        np.testing.assert_array_equal(again[name]["residual", "last"], dumps[name]["residual", "last"][-1:])


def test_a_bad_layer_and_a_small_disk_are_refused_before_the_weights_load(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model_module, "run_in_child", None)
    with pytest.raises(InputError, match="has 3 layers"):
        open_model(model).dumps({"one": TEXTS}, Extraction(layers=[9]), tmp_path)
    monkeypatch.setattr("extract.loading.opened", None)
    monkeypatch.setattr("shutil.disk_usage", lambda _: psutil.disk_usage(".")._replace(free=5000))
    with pytest.raises(InputError, match="free space"):
        open_model(model, in_child=False).dumps({"one": TEXTS, "two": TEXTS[::-1]}, Extraction(), tmp_path)


def test_what_crosses_to_a_child_and_back_equals_that_of_a_loaded_model(model, tmp_path, monkeypatch):
    def crossed(message):
        sent = pickle.dumps(message)
        assert b"torch" not in sent and b"pandas" not in sent
        return pickle.loads(sent)

    def without_a_process(task, name, settings, arguments):
        return crossed(tasks.run(task, name, None, crossed(settings), **crossed(arguments)))

    monkeypatch.setattr(model_module, "run_in_child", without_a_process)
    models = open_model(model), open_model(tiny_model(), tiny_tokenizer())
    pairs = [("the cat is good.", "the cat is stupid."), ("a good patch.", "a stupid patch.")]
    found, expected = (each.patch(pairs, (" healthy", " toxic"), Extraction()) for each in models)
    np.testing.assert_allclose(found.logit_diff, expected.logit_diff, atol=1e-4)
    assert (found.tokens, found.pairs[1].substituted) == (expected.tokens, expected.pairs[1].substituted)

    steering = Steering(TEXTS, "{text}. Tone:", (" healthy", " toxic"), [0], np.ones((2, 1, 1, WIDTH)))
    np.testing.assert_allclose(*(each.steer(steering, Extraction()).logit_diff for each in models), atol=1e-4)

    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    words = make_dataset("words", ["a cat"] * 2, [0, 1], spans=np.array([[0, 1], [2, 5]]))
    for data, settings in ((chats, Extraction(role="user", poolings=[0])), (words, Extraction(poolings=["none"]))):
        found, expected = (each.dumps({"": data}, settings, tmp_path)[""][settings.outputs[0]] for each in models)
        assert_close(found, expected[:])


def test_only_a_named_model_can_be_found_again(model, tmp_path):
    named, loaded = open_model(model, in_child=False), open_model(tiny_model(), tiny_tokenizer())
    settings = Extraction(max_length=99)
    dump = named.dumps({"one": TEXTS}, settings, tmp_path)["one"]["residual", "last"]
    saved = json.loads(json.dumps(named.saved_extraction(dump, settings)))
    again = open_model(saved["model"]).dumps({"one": TEXTS}, Extraction(**saved["settings"]), tmp_path)
    assert again["one"]["residual", "last"].path == dump.path
    assert loaded.saved_extraction(dump, settings) is None


@pytest.mark.slow
def test_a_cache_hit_imports_no_model_library_and_writes_nothing(model, tmp_path, hub_cache, monkeypatch):
    shutil.copytree(model, snapshot(hub_cache, "main", "a" * 40), dirs_exist_ok=True)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = "some/model"
    extract.activations(model, MANY[:5], cache_dir="cache")
    shutil.rmtree(next(tmp_path.glob("cache/dumps/*/locks")))
    before = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("*")}
    refusing = SCRIPT.replace("dumps =", "model_module.run_in_child = None\ndumps =")
    subprocess.run(
        [sys.executable, "-c", f"{refusing}\nassert 'transformers' not in sys.modules", model, "5"], check=True
    )
    assert {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").rglob("*")} == before


def assert_whole(x, texts):
    """Every row is written, and those of a sample from each shard are right."""
    step = len(texts) // 13
    assert x.any(-1).all()
    assert_close(x[:, ::step], one_at_a_time(tiny_model(), tiny_tokenizer(), texts[::step]))


@pytest.mark.slow
def test_a_killed_run_takes_its_child_along_and_resumes(model, tmp_path):
    with subprocess.Popen([sys.executable, "script.py", model, str(len(MANY))]) as run:
        while not any(any(file.read_bytes()) for file in tmp_path.glob("cache/dumps/*/progress")):
            assert run.poll() is None
            time.sleep(0.005)
        (worker,) = psutil.Process(run.pid).children()
        run.send_signal(signal.SIGKILL)
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert [entry.state for entry in list_cache("cache")] == ["partial"]

    x = extract.activations(model, MANY, cache_dir="cache")
    assert_whole(x[:], MANY)


@pytest.mark.slow
def test_two_torchrun_ranks_equal_one(model, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    subprocess.run([sys.executable, *torchrun, "script.py", model, "40"], check=True)

    (entry,) = list_cache("cache")
    assert Path("first-True").read_text() == Path("first-False").read_text() == str(entry.path)
    assert_whole(np.load(entry.path / "activations.npy"), MANY[:40])
