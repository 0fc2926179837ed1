import numpy as np
import pytest
import torch

import extract
from extract import attention, sharding
from extract.sites import check_sites
from probing_jax.errors import InputError
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time, pooled, token_states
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

SITES = ("attention", "mlp", "heads", "neurons")
LLAMA = ("self_attn", "mlp", "self_attn.o_proj", "mlp.down_proj")
PATHS = {
    **dict.fromkeys(CAUSAL.keys() - {"mamba"}, LLAMA),
    **dict.fromkeys(ENCODERS, ("attention.output.dense", "output.dense") * 2),
    **dict.fromkeys(("opt", "opt_projected"), ("self_attn", "fc2", "self_attn.out_proj", "fc2")),
    "qwen3_moe": (*LLAMA[:3], None),
    "pythia": ("attention", "mlp", "attention.dense", "mlp.dense_4h_to_h"),
    "gpt2": ("attn", "mlp", "attn.c_proj", "mlp.c_proj"),
    "bloom": ("self_attention.dense", "mlp.dense_4h_to_h") * 2,
    "distilbert": ("attention", "ffn", "attention.out_lin", "ffn.lin2"),
    "albert": ("albert_layers.0.attention.dense", "albert_layers.0.ffn_output") * 2,
    "xlnet": (None, "ff.layer_2") * 2,
}
MODULES = {"qwen3": "mlp.gate_proj", "qwen3_moe": "mlp.experts", "gpt2": "attn.c_attn", "opt": "fc1", "xlnet": "ff"}
OWN_HEAD_WIDTHS = {"qwen3": 12, "gemma3": 4}  # not the width over the number of heads


@pytest.mark.parametrize("family", sorted(PATHS))
def test_every_site_equals_plain_hooks_on_each_text_run_alone(family, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 5)  # so that a pass has several
    own = {"head_dim": OWN_HEAD_WIDTHS[family]} if family in OWN_HEAD_WIDTHS else {}
    model, tokenizer = tiny_model(family, **own), tiny_tokenizer(family)
    hooked = {site: path for site, path in zip(SITES, PATHS[family], strict=True) if path}
    hooked |= {f"module:{MODULES[family]}": MODULES[family]} if family in MODULES else {}
    texts = TEXTS[:5]  # one that another starts with, a short one and a long one
    states = [token_states(model, tokenizer(text, return_tensors="pt"), hooked) for text in texts]
    # Pooling knows no family, and a mean sees every token. The tests of spans try the others.
    poolings = ["mean", "last"] if family in ("qwen3", "bert") else ["mean"]

    dumps = extract.activations(model, texts, tokenizer, site=list(states[0]), pooling=poolings, batch_tokens=24)

    assert len(dumps) == len(states[0]) * len(poolings)
    for (site, pooling), dump in dumps.items():
        expected = pooled(states, site, pooling)
        if site == "heads":
            expected = expected.reshape(DEPTH, len(texts), 4, own.get("head_dim", 8)).swapaxes(1, 2)
        assert_close(dump, expected)
        # A fall back to the plain path would hide a broken fast one.
        assert dump.metadata.method == ("packed" if family in CAUSAL and family != "bloom" else "sorted")


def test_a_router_gives_its_logits_in_the_blocks_that_have_one(tmp_path, monkeypatch):
    model, tokenizer = tiny_model("qwen3_moe", mlp_only_layers=[1], num_experts=5), tiny_tokenizer()
    expected = []
    for block in model.model.layers[::2]:
        hook = block.mlp.register_forward_hook(lambda m, args, _: expected.append(args[0][0, -1] @ m.gate.weight.T))
        one_at_a_time(model, tokenizer, TEXTS)
        hook.remove()
    for _ in ("extracted", "cached"):
        with pytest.warns(UserWarning, match="Blocks .* have no site (router|neurons)"):
            dumps = extract.activations(model, TEXTS, tokenizer, site=["router", "neurons"], cache_dir=tmp_path)
        router, neurons = dumps.values()
        assert (router.layers, neurons.layers, router.metadata.method) == ((0, 2), (1,), "packed")
        assert_close(router, torch.stack(expected).view(2, len(TEXTS), 5).numpy())
        monkeypatch.setattr(sharding, "_fill", None)
    with pytest.raises(InputError, match="Cannot find the router in block 1"):
        extract.activations(model, TEXTS, tokenizer, layers=[0, 1], site="router", cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("family", "site", "message"),
    [
        ("llama", "router", "router needs a mixture of experts"),
        ("qwen3_moe", "neurons", "needs a dense MLP"),
        ("xlnet", "heads", "output projection is a module"),
        ("mamba", "heads", "Cannot find the heads.*mixer"),
        ("llama", "module:mlp.gate", "Did you mean 'mlp.gate_proj'"),
    ],
)
def test_a_site_that_a_family_lacks_is_refused_even_without_weights(family, site, message):
    model = tiny_model(family)
    with pytest.raises(InputError, match=message):
        extract.activations(model, TEXTS, tiny_tokenizer(family), site=site)
    with pytest.raises(InputError, match=message):
        check_sites(model.base_model.to("meta"), ["residual", site])


def test_a_module_without_one_vector_for_each_token_is_refused():
    with pytest.raises(InputError, match="not one vector of a fixed width for each token"):
        extract.activations(tiny_model("gemma3"), TEXTS, tiny_tokenizer("gemma3"), site="module:self_attn.q_norm")


@pytest.mark.parametrize("family", ["gemma3_multimodal", "opt", "roberta", "albert", "xlnet"])
def test_a_saved_folder_gives_the_same_as_the_model(family, tmp_path):
    x = extract.activations(save_tiny_model(tmp_path / "model", family), TEXTS[:2])
    assert_close(x, one_at_a_time(tiny_model(family), tiny_tokenizer(family), TEXTS[:2], pooling=x.metadata.pooling))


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
    assert_close(x, one_at_a_time(model, tokenizer, texts, pooling="mean"))


def test_xlnet_sublayers_rebuild_its_block():
    model = tiny_model("xlnet")
    sites = ["embeddings", "attention", "mlp", "residual"]
    dumps = extract.activations(model, TEXTS, tiny_tokenizer("xlnet"), layers=[0], site=sites, pooling="last")
    entering, attended, mlp = (torch.from_numpy(dumps[site, "last"][:]) for site in sites[:3])
    block = model.layer[0]
    rebuilt = block.ff.layer_norm(block.rel_attn.layer_norm(entering + attended) + mlp)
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
    dumps = extract.activations(model, TEXTS, tokenizer, site=["final", "heads", "neurons"], pooling="last")
    assert_close(dumps["final", "last"], np.stack(expected)[None])
    assert (dumps["heads", "last"].shape, dumps["neurons", "last"].shape) == (
        (2, 2, len(TEXTS), 4),
        (2, len(TEXTS), 16),
    )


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
