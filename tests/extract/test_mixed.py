"""bfloat16 products in a float32 model."""

import numpy as np
import pytest
import torch

import extract
from extract.hooked_model import HookedModel
from extract.mixed_blocks import mixed_blocks
from probing_jax import load_dataset, study
from probing_jax.activations.cache import list_cache
from probing_jax.activations.extraction import Extraction
from probing_jax.models import dtypes
from probing_jax.models.model import open_model
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time
from tests.tiny_models import tiny_model, tiny_tokenizer


def wide_model():
    """Its MLP is large enough for the products to be replaced."""
    return tiny_model(intermediate_size=2048, initializer_range=0.03)


@pytest.fixture(autouse=True)
def cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr(dtypes, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(dtypes, "nvidia_capability", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def folder(tmp_path):
    wide_model().bfloat16().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_auto_multiplies_in_bfloat16_and_keeps_the_stream_in_float32(folder):
    x = extract.activations(folder, TEXTS)
    exact = extract.activations(folder, TEXTS, dtype="float32")
    assert (x.metadata.dtype, x.metadata.method, exact.metadata.dtype) == ("mixed", "packed", "float32")
    rounded = wide_model()
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16().float()
    assert_close(exact, one_at_a_time(rounded, tiny_tokenizer(), TEXTS))
    assert 1e-4 < np.linalg.norm(x[:] - exact[:]) / np.linalg.norm(exact[:]) < 2e-2
    assert (torch.tensor(x[:]).bfloat16().float().numpy() != x[:]).mean() > 0.9
    assert open_model(folder).saved_extraction(x, Extraction())["settings"]["dtype"] == "mixed"


def test_a_float32_dump_serves_auto_but_not_mixed(folder):
    exact = extract.activations(folder, TEXTS, dtype="float32")
    assert extract.activations(folder, TEXTS).path == exact.path
    assert extract.activations(folder, TEXTS, dtype="mixed").metadata.dtype == "mixed"


def test_auto_is_float32_for_other_checkpoints_and_other_cpus(folder, tiny_qwen, monkeypatch):
    assert extract.activations(tiny_qwen, TEXTS).metadata.dtype == "float32"
    monkeypatch.setattr(dtypes, "cpu_has_bfloat16", lambda: False)
    assert extract.activations(folder, TEXTS).metadata.dtype == "float32"


def test_blocks_stay_in_float32_up_to_one_that_cancels_huge_values():
    tokenizer = tiny_tokenizer()
    model = tiny_model(intermediate_size=2048, initializer_range=0.03, num_hidden_layers=4)
    with torch.inference_mode():
        assert len(mixed_blocks(HookedModel(model), tokenizer)) == 3
    mlp = model.model.layers[2].mlp
    for layer in (mlp.gate_proj, mlp.up_proj):  # Pairs of neurons that nearly agree, and write opposite huge values.
        layer.weight.data[1024:] = 1.002 * layer.weight.data[:1024]
    mlp.down_proj.weight.data = 100 * torch.cat([half := mlp.down_proj.weight.data[:, :1024], -half], 1)
    with torch.inference_mode():
        assert not set(mixed_blocks(HookedModel(model), tokenizer)) & set(model.model.layers[:3])


def test_a_loaded_model_is_handed_back_unchanged():
    model, tokenizer = wide_model(), tiny_tokenizer()
    before = one_at_a_time(model, tokenizer, TEXTS)
    assert_close(extract.activations(model, TEXTS, tokenizer, dtype="mixed"), before, 2e-2)
    np.testing.assert_array_equal(one_at_a_time(model, tokenizer, TEXTS), before)


@pytest.mark.slow
def test_a_papers_recipe_reads_in_float32_beside_a_mixed_dump(folder, no_child):
    data = load_dataset("demo").take(range(100))
    options = {"probes": "mass_mean", "controls": None, "layers": [0], "trim": False, "balance": False}
    for recipe in ("default", "toxicity"):
        study(folder, data, recipe=recipe, **options)
    assert [entry.metadata.dtype for entry in list_cache()] == ["mixed", "float32"]
