import json
import os
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models import locate
from probing_jax.models.info import describe_model
from tests.tiny_models import DEPTH, WIDTH, save_tiny_model, tiny_model


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty hub cache, and a hub that fails the test when asked for a file."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: pytest.fail("asked the hub"))
    return tmp_path / "hub"


def snapshot(hub_cache, branch, commit):
    repository = hub_cache / "models--some--model"
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / branch).write_text(commit)
    return repository / "snapshots" / commit


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("qwen3", "qwen3"),
        ("gemma3", "gemma3"),
        ("gemma3_multimodal", "gemma3"),
        ("gpt2", "gpt2"),
        ("distilbert", "distilbert"),
        ("xlnet", "xlnet"),
    ],
)
def test_sizes_come_from_the_config_and_the_weights(name, family, tmp_path):
    info = describe_model(save_tiny_model(tmp_path, name))
    assert (info.family, info.depth, info.width, info.download_bytes) == (family, DEPTH, WIDTH, 0)
    assert info.parameters == tiny_model(name).num_parameters()
    with pytest.raises(InputError, match=r"asks for \[-4\], but .* has 3 layers"):
        describe_model(str(tmp_path), Extraction(layers=[-4]))


def test_a_model_that_is_not_here_is_estimated(hub_cache, monkeypatch):
    model = tiny_model()
    model.config.save_pretrained(snapshot(hub_cache, "main", "a" * 40))
    files = [
        SimpleNamespace(rfilename=name, size=500) for name in ("model-1.safetensors", "model-2.safetensors", "x.onnx")
    ]
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *a, **k: SimpleNamespace(siblings=files))
    info = describe_model("some/model")
    assert info.download_bytes == 1000
    assert info.parameters == pytest.approx(model.num_parameters(), rel=0.02)


def test_a_hub_model_is_known_by_its_commit_without_the_network(hub_cache, tmp_path):
    save_tiny_model(snapshot(hub_cache, "main", "a" * 40))
    save_tiny_model(snapshot(hub_cache, "step1", "b" * 40))
    assert locate.model_revision("some/model", Extraction(), tmp_path) == "a" * 40
    assert locate.model_revision("some/model", Extraction(revision="step1"), tmp_path) == "b" * 40
    assert describe_model("some/model").download_bytes == 0


def test_a_remembered_hash_does_not_outlive_a_change_of_the_same_size_and_date(tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "_REMEMBER_HASH_ABOVE", 0)
    folder, weights = save_tiny_model(tmp_path / "model"), tmp_path / "model" / "model.safetensors"
    before, stat = locate.model_revision(folder, Extraction(), tmp_path), weights.stat()
    assert locate.model_revision(folder, Extraction(), tmp_path) == before
    save_tiny_model(folder, seed=1)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert locate.model_revision(folder, Extraction(), tmp_path) != before


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (errors.GatedRepoError, "is gated. Accept its terms at https://huggingface.co/some/model, then sign in"),
        (errors.RepositoryNotFoundError, "Check its spelling"),
        (errors.RevisionNotFoundError, "no such revision"),
        (errors.LocalEntryNotFoundError, "not on this machine"),
    ],
)
def test_a_gated_or_missing_model_gets_advice(kind, advice, hub_cache, monkeypatch):
    def refuse(*args, **kwargs):
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=advice):
        describe_model("some/model")


def test_a_broken_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="not a folder with a config"):
        describe_model(str(tmp_path / "absent"))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="not a model's config"):
        describe_model(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 2, "n_embd": 4}))
    with pytest.raises(InputError, match="lacks its weights"):
        describe_model(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="unreadable or damaged"):
        describe_model(str(tmp_path))
