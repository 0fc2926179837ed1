import numpy as np
import pytest
import torch

import extract
from probing_jax.errors import InputError
from tests.extract.oracle import POOL, TEXTS, assert_close, one_at_a_time, pooled, token_states
from tests.tiny_models import (
    CAUSAL,
    DEPTH,
    ENCODERS,
    WIDTH,
    save_tiny_model,
    tiny_model,
    tiny_t5,
    tiny_tokenizer,
)

BERT = {"attention": "attention.output.dense", "mlp": "output.dense"}
SUBLAYERS = {
    **dict.fromkeys(CAUSAL, {"attention": "self_attn", "mlp": "mlp"}),  # noqa: RUF024
    **dict.fromkeys(ENCODERS, BERT),
    "pythia": {"attention": "attention", "mlp": "mlp"},
    "opt": {"attention": "self_attn", "mlp": "fc2"},
    "opt_projected": {"attention": "self_attn", "mlp": "fc2"},
    "gpt2": {"attention": "attn", "mlp": "mlp"},
    "bloom": {"attention": "self_attention.dense", "mlp": "mlp.dense_4h_to_h"},
    "distilbert": {"attention": "attention", "mlp": "ffn"},
    "albert": {"attention": "albert_layers.0.attention.dense", "mlp": "albert_layers.0.ffn_output"},
    "xlnet": {"mlp": "ff.layer_2"},
}


@pytest.mark.parametrize("family", sorted(SUBLAYERS.keys() - {"mamba"}))
def test_every_site_and_pooling_equals_each_text_run_alone(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    states = [token_states(model, tokenizer(text, return_tensors="pt"), SUBLAYERS[family]) for text in TEXTS]

    dumps = extract.activations(model, TEXTS, tokenizer, site=list(states[0]), pooling=list(POOL), batch_tokens=24)

    assert len(dumps) == len(states[0]) * 4
    for (site, pooling), dump in dumps.items():
        assert_close(dump, pooled(states, site, pooling))
        # A fall back to the plain path would hide a broken fast one.
        assert dump.metadata.method == ("packed" if family in CAUSAL and family != "bloom" else "sorted")


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "gemma3_multimodal", "opt", "roberta", "albert", "xlnet"])
def test_a_saved_folder_gives_the_same_as_the_model(family, tmp_path):
    x = extract.activations(save_tiny_model(tmp_path / "model", family), TEXTS)
    assert_close(x, one_at_a_time(tiny_model(family), tiny_tokenizer(family), TEXTS))


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "llama"])
def test_padded_batches_ignore_the_padding_side_and_a_missing_pad_token(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    x = extract.activations(model, TEXTS, tokenizer, pack=False)
    assert x.metadata.method == "sorted"
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS))


def test_a_recurrent_model_is_left_out_of_packing():
    model, tokenizer = tiny_model("mamba"), tiny_tokenizer("mamba")
    x = extract.activations(model, TEXTS, tokenizer, site="final")
    assert x.metadata.method == "sorted"
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS, "final"))
    with pytest.raises(InputError, match=r"Cannot find the attention sublayer.*mixer"):
        extract.activations(model, TEXTS, tokenizer, site="attention")


def test_residual_is_before_the_final_norm_and_final_after_it():
    model = tiny_model("llama")
    x = extract.activations(model, TEXTS, tiny_tokenizer("llama"), layers=[-1], site=["residual", "final"])
    residual, final = x["residual", "last"], x["final", "last"]
    assert residual.layers == final.layers == (DEPTH - 1,)
    assert not np.allclose(residual, final, atol=0.1)
    assert_close(final, model.model.norm(torch.from_numpy(residual[:])).detach().numpy())


def test_xlnet_is_right_when_the_batch_is_as_large_as_the_texts_are_long():
    model, tokenizer = tiny_model("xlnet"), tiny_tokenizer("xlnet")
    texts = ["the cat", "the mat", "the sat", "the good"]
    assert {len(ids) for ids in tokenizer(texts).input_ids} == {len(texts)}
    x = extract.activations(model, texts, tokenizer)
    assert x.metadata.method == "sorted"
    assert_close(x, one_at_a_time(model, tokenizer, texts))


def test_xlnet_sublayers_rebuild_its_block():
    model = tiny_model("xlnet")
    sites = ["embeddings", "attention", "mlp", "residual"]
    dumps = extract.activations(model, TEXTS, tiny_tokenizer("xlnet"), layers=[0], site=sites)
    entering, attention, mlp = (torch.from_numpy(dumps[site, "last"][:]) for site in sites[:3])
    block = model.layer[0]
    rebuilt = block.ff.layer_norm(block.rel_attn.layer_norm(entering + attention) + mlp)
    assert_close(dumps["residual", "last"], rebuilt.detach().numpy())


def test_albert_gives_one_distinct_output_for_each_call_of_its_one_module():
    x = extract.activations(tiny_model("albert"), TEXTS, tiny_tokenizer("albert"))
    assert x.shape == (DEPTH, len(TEXTS), WIDTH)
    assert len({layer.tobytes() for layer in x}) == DEPTH


def test_opt_has_a_width_for_each_site():
    dumps = extract.activations(tiny_model("opt_projected"), TEXTS, tiny_tokenizer("opt"), site=["mlp", "final"])
    assert (dumps["mlp", "last"].shape[2], dumps["final", "last"].shape[2]) == (WIDTH, 16)


def test_an_encoder_decoder_is_read_at_its_encoder():
    model, tokenizer = tiny_t5(), tiny_tokenizer()
    expected = [model.encoder(**tokenizer(text, return_tensors="pt"))[0][0, -1].detach().numpy() for text in TEXTS]
    assert_close(extract.activations(model, TEXTS, tokenizer, site="final"), np.stack(expected)[None])


def test_blocks_that_cannot_be_found_are_asked_for_by_path():
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer("gpt2")
    expected = one_at_a_time(model, tokenizer, TEXTS)
    model.config.n_layer = 7
    with pytest.raises(InputError, match=r"--blocks.*h \(3 calls\)"):
        extract.activations(model, TEXTS, tokenizer)
    with pytest.raises(InputError, match="no list of blocks at 'nowhere'"):
        extract.activations(model, TEXTS, tokenizer, blocks="nowhere")
    for path in ("h", "transformer.h"):
        assert_close(extract.activations(model, TEXTS, tokenizer, blocks=path), expected)
