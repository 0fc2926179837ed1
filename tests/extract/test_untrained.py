"""Seeded random weights, against transformers' own initialisation."""

import pytest
import torch
import transformers

from probing_jax.activations.extraction import Extraction
from probing_jax.models.model import open_model
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer


def read(model, tokenizer=None, **settings):
    [dump] = (
        open_model(model, tokenizer, in_child=False)
        .dumps({"": TEXTS}, Extraction(poolings="last", **settings), None)[""]
        .values()
    )
    return dump[:]


@pytest.mark.parametrize("family", ["qwen3", "bert"])
@pytest.mark.slow
def test_a_seed_gives_one_model_and_changes_nothing_else(family, tmp_path):
    model, tokenizer = tiny_model(family, seed=7), tiny_tokenizer(family)
    folder, trained = save_tiny_model(tmp_path, family, seed=7), read(model, tokenizer)
    for seed in (0, 1):
        torch.manual_seed(seed)
        expected = one_at_a_time(transformers.AutoModel.from_config(model.config).eval(), tokenizer, TEXTS)
        state = torch.get_rng_state()
        assert_close(read(model, tokenizer, untrained=seed), expected)
        assert_close(read(folder, untrained=seed), expected)
        assert torch.get_rng_state().equal(state)
    assert_close(read(model, tokenizer), trained)
    assert_close(read(folder), trained)


def test_the_real_weights_are_not_downloaded(hub_server):
    save_tiny_model(hub_server.folder / "some/model")
    assert_close(read("some/model", untrained=3), read(tiny_model(), tiny_tokenizer(), untrained=3))
    assert "some/model/config.json" in hub_server.sent and "some/model/model.safetensors" not in hub_server.sent
