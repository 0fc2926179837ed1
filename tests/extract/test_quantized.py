"""Quantised models, against a plain model that holds the rounded weights."""

import sys

import numpy as np
import pytest
import torch
import transformers

import extract
from extract import kernels
from probing_jax.errors import InputError
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

pytest.importorskip("bitsandbytes")


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path / "plain")


def load(folder, bits):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def rounded(folder, bits):
    """A plain model with the rounded weights. Those of 4 bits are unpacked here, so no CPU's kernel has a say."""
    quantized = load(folder, bits)
    if bits == 8:
        return quantized.dequantize()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, packed in quantized.named_parameters():
        if state := getattr(packed, "quant_state", None):
            pairs = packed.data.flatten().long()
            codes = state.code[torch.stack([pairs >> 4, pairs & 15], 1)]
            weight = (codes.view(-1, state.blocksize) * state.absmax[:, None]).view(state.shape)
            original = model.get_parameter(name)
            assert (weight - original).norm() < 0.11 * original.norm()  # NF4 moves normal weights by 9%
            original.data = weight
    return model


@pytest.mark.parametrize(("bits", "error"), [(8, 0.03), (4, 0.35)])
@pytest.mark.slow
def test_on_the_fly_saved_and_loaded_give_the_rounded_weights_own_activations(
    bits, error, folder, tmp_path, monkeypatch, recwarn
):
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(kernels, "_SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(kernels, "_linear", torch.nn.functional.linear)
    (model := load(folder, bits)).save_pretrained(tmp_path / "saved")
    tiny_tokenizer().save_pretrained(tmp_path / "saved")
    expected = one_at_a_time(rounded(folder, bits), tiny_tokenizer(), TEXTS)
    plain = extract.activations(folder, TEXTS)
    assert 1e-3 < np.linalg.norm(plain - expected) / np.linalg.norm(expected) < error
    assert_close(extract.activations(folder, TEXTS, quantize=f"int{bits}"), expected)
    assert_close(extract.activations(tmp_path / "saved", TEXTS), expected)
    assert_close(extract.activations(model, TEXTS, cache_dir=tmp_path), expected)
    assert not any("falling back" in str(warning.message) for warning in recwarn)


def test_what_cannot_be_quantised_is_refused(folder, tmp_path, monkeypatch):
    load(folder, 8).save_pretrained(tmp_path / "saved")
    with pytest.raises(InputError, match="quantised already"):
        extract.activations(tmp_path / "saved", TEXTS, quantize="int4")
    with pytest.raises(InputError, match="loaded already"):
        extract.activations(tiny_model(), TEXTS, tiny_tokenizer(), quantize="int8")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for source, options in [(folder, {"quantize": "int8"}), (tmp_path / "saved", {})]:
        with pytest.raises(InputError, match="quantize extra"):
            extract.activations(source, TEXTS, **options)
