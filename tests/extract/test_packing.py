"""The prefix tree, and attention over it in blocks."""

from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import extract
from extract import attention, sharding
from extract.prefix_tree import grow
from tests import tiny_models
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time, pooled, token_states
from tests.tiny_models import CAUSAL, tiny_model, tiny_tokenizer

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
_SIZE = CAUSAL["llama"][1]
# Their attention differs in ways that only the model's own function knows.
UNUSUAL = {
    "gemma2": {**_SIZE, "sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gpt_oss": {**_SIZE, "sliding_window": 6, "num_local_experts": 3, "num_experts_per_tok": 2},
    "phi3": {
        **CAUSAL["pythia"][1],
        "original_max_position_embeddings": 6,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    "diffllama": _SIZE,
    "phimoe": {**_SIZE, "sliding_window": 6, "num_local_experts": 3},
    "qwen2_moe": {
        **CAUSAL["gemma3"][1],
        **CAUSAL["qwen3_moe"][1],
        "use_sliding_window": True,
        "shared_expert_intermediate_size": 8,
    },
}


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_prefix_once_and_shows_each_token_just_its_own(seed):
    rng = np.random.default_rng(seed)
    sequences = sorted(rng.integers(0, 3, rng.integers(1, 7)).tolist() for _ in range(12))
    known = sequences[0][: rng.integers(0, 3)]
    tree = grow(sequences, known=known)
    ids, visible = np.array(known + tree.ids), tree.visible()

    assert len(ids) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        for position, node in enumerate(path):
            assert tree.positions[node] == position
            assert node < tree.known or ids[visible[node - tree.known]].tolist() == sequence[: position + 1]
    in_blocks = np.zeros((2 * len(ids), len(ids) + 1), int)
    for nodes, seen in tree.blocks(4):
        np.add.at(in_blocks, (nodes[:, :, None], seen[:, None]), tree.sees(nodes, seen))
    np.testing.assert_array_equal(in_blocks[tree.known : len(ids)], np.pad(visible, [(0, 0), (0, 1)]))


@pytest.mark.parametrize("seed", range(6))
def test_packing_is_exact_wherever_blocks_passes_and_shards_are_cut(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(sharding, "SHARD_TEXTS", int(rng.integers(3, 18)))
    monkeypatch.setattr(attention, "_BLOCK", int(rng.integers(1, 9)))
    family, pooling = ("gemma3", "qwen3")[seed % 2], ("mean", "last", "first")[seed % 3]
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    texts = ["".join(rng.choice([" cat", " mat"], rng.integers(1, 14))) for _ in range(15)]
    options = {"pooling": pooling, "max_length": 10, "trim": False, "batch_tokens": int(rng.integers(1, 40))}
    with pytest.warns(UserWarning, match="truncated"):
        x = extract.activations(model, texts, tokenizer, **options)
    assert x.metadata.method == "packed"
    assert_close(x, one_at_a_time(model, tokenizer, texts, pooling=pooling, truncation=True, max_length=10))


# The tests of families run the usual ones on a CPU.
@pytest.mark.parametrize(
    ("family", "device"),
    [*product(UNUSUAL, DEVICES), *product(sorted(CAUSAL.keys() - {"bloom", "mamba"}), DEVICES[1:])],
)
def test_blocks_keep_each_family_s_own_attention(family, device, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 5)
    if family in UNUSUAL:
        monkeypatch.setitem(tiny_models.CAUSAL, family, (family, UNUSUAL[family]))
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    if family == "gemma2":
        model.set_attn_implementation("eager")
    expected = one_at_a_time(model, tokenizer, TEXTS)
    x = extract.activations(model.to(device), TEXTS, tokenizer, batch_tokens=24)
    assert x.metadata.method == "packed"
    assert_close(x, expected)


@pytest.mark.parametrize(
    ("template", "device"), [*product(["{text}"], DEVICES), *product(["this is a good change: {text}"], DEVICES[1:])]
)
def test_an_accelerator_packs_many_texts_only_if_they_share_enough(template, device):
    texts = [f"{i}{' the cat sat' * 10}" for i in range(260)]
    x = extract.activations(tiny_model().to(device), texts, tiny_tokenizer(), template=template)
    assert x.metadata.method == ("sorted" if (device, template) == ("cuda", "{text}") else "packed")


@pytest.mark.parametrize(("pooling", "inside"), [("last", {}), ("mean", {}), ("last", {"neurons": "mlp.down_proj"})])
def test_the_sublayers_of_the_deepest_block_are_whole_where_they_are_read(pooling, inside):
    model, tokenizer = tiny_model("gemma3"), tiny_tokenizer("gemma3")
    paths = {"attention": "self_attn", "mlp": "mlp", **inside}
    states = [token_states(model, tokenizer(text, return_tensors="pt"), paths) for text in TEXTS]
    dumps = extract.activations(model, TEXTS, tokenizer, [1], list(paths), [pooling], batch_tokens=5)
    for output, x in dumps.items():
        assert x.metadata.method == "packed"
        assert_close(x, pooled(states, *output)[1:2])


def test_an_interrupted_pass_leaves_the_model_as_it_was(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(attention, "_gather", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        extract.activations(model, TEXTS, tiny_tokenizer())
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())
