"""Prompts, pooling, precision and the guards around the fast paths."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import extract
from extract import kernels, reader, sharding
from extract.attention import TreeAttention
from extract.prefix_tree import PrefixTree
from probing_jax.errors import InputError
from tests.extract.oracle import TEXTS, assert_close, count_tokens, one_at_a_time, token_states
from tests.tiny_models import DEPTH, tiny_model, tiny_tokenizer


def test_a_shared_prefix_and_identical_texts_are_computed_once():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    counts = count_tokens(model.model.layers[0])
    texts = [f"{'the cat sat ' * 30}{i}" for i in range(100)]
    extract.activations(model, texts * 3, tokenizer, batch_tokens=16)
    length = len(tokenizer(texts[-1]).input_ids)
    assert sum(counts) < 6 * length + 120  # the prefix, the texts' ends, and four texts checked alone


def test_the_deepest_block_s_mlp_computes_only_the_tokens_that_are_read():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    texts = [f"{i} the cat sat on the mat" for i in range(10)]
    expected = one_at_a_time(model, tokenizer, texts)
    first, second = (count_tokens(block.mlp.up_proj) for block in model.model.layers[:2])
    assert_close(extract.activations(model, texts, tokenizer, layers=[0, 1]), expected[:2])
    assert second[first.index(sum(map(len, tokenizer(texts).input_ids)))] == len(texts)


def test_the_pass_stops_at_the_deepest_layer_asked_for():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    expected = one_at_a_time(model, tokenizer, TEXTS)
    deepest, head = count_tokens(model.model.layers[2]), count_tokens(model.lm_head)
    x = extract.activations(model, TEXTS, tokenizer, layers=[1, -3])
    assert x.layers == (1, 0)
    assert_close(x, expected[[1, 0]])
    assert set(deepest) == {10} and not head  # only the small sample that finds the blocks goes further


def test_truncation_is_counted_and_keeps_the_template_whole():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    texts, template = [" the cat sat on the mat", " the cat", " the cat sat on the mat"], "{a}:{text}. Tone:"
    expected = [f"{{a}}:{text}. Tone:" for text in (" the cat sat", " the cat", " the cat sat")]
    limit = len(tokenizer(expected[0]).input_ids)
    with pytest.warns(UserWarning, match=f"2 of 3 texts were truncated to {limit} tokens"):
        x = extract.activations(model, texts, tokenizer, template=template, max_length=limit, trim=False)
    assert (x.metadata.truncated, x.metadata.pooled_token) == (2, ":")
    assert_close(x, one_at_a_time(model, tokenizer, expected))
    with pytest.raises(InputError, match="no room for a text"):
        extract.activations(model, texts, tokenizer, template=template, max_length=4)


@pytest.mark.parametrize(("family", "limit"), [("bert", 12), ("roberta", 11)])
def test_the_model_s_own_limit_holds_and_keeps_the_closing_token(family, limit):
    model, tokenizer = tiny_model(family, max_position_embeddings=12), tiny_tokenizer(family)
    with pytest.warns(UserWarning, match=f"truncated to {limit} tokens"):
        x = extract.activations(model, TEXTS, tokenizer)
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS, truncation=True, max_length=limit, pooling="mean"))


def test_trailing_whitespace_is_pointed_out_and_can_be_trimmed():
    model, tokenizer, texts = tiny_model(), tiny_tokenizer(), ["the cat ", "the mat\n", "no"]
    with pytest.warns(UserWarning, match="2 of 3 texts end in whitespace.*trim"):
        x = extract.activations(model, texts, tokenizer, trim=False)
    assert x.metadata.pooled_token == " "
    assert_close(x, one_at_a_time(model, tokenizer, texts))
    trimmed = extract.activations(model, texts, tokenizer)
    assert not trimmed.warnings
    assert_close(trimmed, one_at_a_time(model, tokenizer, ["the cat", "the mat", "no"]))


def test_a_chat_template_gives_one_bos_and_is_recorded_with_the_pooled_token():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer("llama")
    options = {"enable_thinking": False, "system": "be fine"}
    x = extract.activations(model, TEXTS, tokenizer, chat=True, chat_options=options)
    prompts = [f"<turn>system\nbe fine</s><turn>user\n{text}</s><turn>model:<think></think>" for text in TEXTS]
    assert_close(x, one_at_a_time(model, tokenizer, prompts))
    assert (x.metadata.settings["chat_options"], x.metadata.pooled_token) == (options, ">")
    assert_close(
        extract.activations(model, TEXTS, tokenizer, template="<s>{text}"), one_at_a_time(model, tokenizer, TEXTS)
    )
    with pytest.raises(InputError, match="no chat template"):
        extract.activations(tiny_model("bert"), TEXTS, tiny_tokenizer("bert"), chat=True)


@pytest.mark.parametrize(
    ("family", "option", "kept"), [("qwen3", "skip_first", slice(1, None)), ("bert", "skip_special", slice(1, -1))]
)
def test_first_and_special_tokens_can_be_left_out_of_a_mean(family, option, kept):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    texts = [*TEXTS, "a"]
    states = [token_states(model, tokenizer(text, return_tensors="pt"))["residual"] for text in texts]
    expected = np.stack([(s[:, kept] if s.shape[1] > 1 else s).mean(1) for s in states], axis=1)
    assert_close(extract.activations(model, texts, tokenizer, pooling="mean", **{option: True}), expected)


def test_bfloat16_is_stored_without_loss_pooled_in_float32_and_passes_the_self_check():
    model, tokenizer = tiny_model().bfloat16(), tiny_tokenizer()
    dumps = extract.activations(model, TEXTS, tokenizer, pooling=["last", "mean"])
    last, mean = (torch.from_numpy(dumps["residual", pooling][:]) for pooling in ("last", "mean"))
    assert torch.equal(last, last.bfloat16().float()) and not torch.equal(mean, mean.bfloat16().float())
    assert (dumps["residual", "last"].metadata.dtype, dumps["residual", "last"].metadata.method) == (
        "bfloat16",
        "packed",
    )
    assert_close(last, one_at_a_time(model, tokenizer, TEXTS), tolerance=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bfloat16_storage_halves_a_dump_and_loses_nothing_of_a_model_that_ran_in_it(dtype, tmp_path):
    model, tokenizer = tiny_model().to(dtype), tiny_tokenizer()
    wide, narrow = (
        extract.activations(model, TEXTS, tokenizer, storage=storage, cache_dir=tmp_path)
        for storage in ("float32", "bfloat16")
    )
    np.testing.assert_array_equal(narrow, torch.from_numpy(wide[:]).bfloat16().float())
    assert np.array_equal(narrow, wide) == (dtype == torch.bfloat16)
    sizes = [(x.path / "activations.npy").stat().st_size for x in (wide, narrow)]
    assert sizes[0] - sizes[1] == wide.nbytes // 2 and not narrow.metadata.differences_from(wide.metadata.reading)


def test_a_half_precision_checkpoint_can_run_in_float32_on_a_cpu(tmp_path):
    model, tokenizer = tiny_model().bfloat16(), tiny_tokenizer()
    model.save_pretrained(tmp_path / "model")
    x = extract.activations(tmp_path / "model", TEXTS, tokenizer, device_map="cpu", dtype="float32")
    assert x.metadata.dtype == "float32"
    exact = tiny_model()
    exact.load_state_dict(model.state_dict())
    assert_close(x, one_at_a_time(exact, tokenizer, TEXTS))


def test_activations_beyond_float16_survive_and_the_model_is_handed_back_unchanged():
    model, tokenizer = tiny_model("gemma3", attention_dropout=0.5), tiny_tokenizer("gemma3")
    model.model.embed_tokens.weight.data *= 1e5
    model.half().train()
    x = extract.activations(model, TEXTS, tokenizer)
    assert model.dtype == torch.float16 and model.training
    assert np.abs(x).max() > np.finfo(np.float16).max
    assert_close(x, one_at_a_time(model.float().eval(), tokenizer, TEXTS))
    with pytest.raises(InputError, match="float16 overflows"):
        extract.activations(model, TEXTS, tokenizer, dtype="float16")


@pytest.mark.parametrize("pooling", ["last", "max"])
def test_a_non_finite_value_is_refused_with_its_layer_and_row(pooling):
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer("gpt2")
    model.transformer.wte.weight.data[tokenizer(" stupid").input_ids] = torch.inf
    with pytest.raises(InputError, match=r"non-finite.*layer 1.*row 4 "):
        extract.activations(model, TEXTS, tokenizer, layers=[1, 2], pooling=pooling)


def test_a_wrong_fast_path_falls_back_to_the_next(monkeypatch):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    expected = one_at_a_time(model, tokenizer, TEXTS)
    monkeypatch.setattr(PrefixTree, "sees", lambda tree, nodes, others, window: others[:, None] <= nodes[..., None])
    with pytest.warns(UserWarning, match="packed method differs.*falling back to the slower sorted"):
        x = extract.activations(model, TEXTS, tokenizer)
    assert x.metadata.method == "sorted"
    assert_close(x, expected)


def test_a_longer_text_in_a_later_shard_is_checked_too(monkeypatch):
    model, tokenizer, texts = tiny_model("mistral"), tiny_tokenizer(), ["a", "b", "the cat sat on the mat" * 2, "z"]
    masks_for = TreeAttention._masks_for
    monkeypatch.setattr(TreeAttention, "_masks_for", lambda self, window: masks_for(self, None))
    monkeypatch.setattr(sharding, "SHARD_TEXTS", 2)
    with pytest.warns(UserWarning, match="packed method differs"):
        x = extract.activations(model, texts, tokenizer)
    assert_close(x, one_at_a_time(model, tokenizer, texts))


def test_a_model_that_refuses_packing_falls_back_with_its_reason_and_is_left_as_it_was():
    model, tokenizer = tiny_model(), tiny_tokenizer()

    def refuse(module, args, kwargs):
        if kwargs.get("position_ids") is not None:
            raise ValueError("I count positions myself")

    model.model.register_forward_pre_hook(refuse, with_kwargs=True)
    with pytest.warns(UserWarning, match="packed method failed.*I count positions myself"):
        x = extract.activations(model, TEXTS, tokenizer)
    assert (x.metadata.method, model.config._attn_implementation) == ("sorted", "sdpa")
    assert not any("forward" in vars(module) for module in model.modules())
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS))


def test_a_model_whose_blocks_drop_the_padding_runs_one_text_at_a_time():
    model, tokenizer, masks = tiny_model("bert"), tiny_tokenizer("bert"), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs.get("attention_mask")), with_kwargs=True
    )
    model.embeddings.register_forward_hook(
        lambda _, args, hidden: hidden if masks[-1] is None else hidden[masks[-1].bool()][None]
    )
    with pytest.warns(UserWarning, match="sorted method failed.*has shape"):
        x = extract.activations(model, TEXTS, tokenizer, site="embeddings")
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS, "embeddings", pooling=x.metadata.pooling))


@pytest.mark.parametrize(("owner", "name"), [(PrefixTree, "blocks"), (reader, "tolerance")])
def test_a_bug_of_ours_does_not_pass_for_a_model_that_cannot_be_packed(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, None)
    with pytest.raises(TypeError, match="not callable"):
        extract.activations(tiny_model(), TEXTS, tiny_tokenizer())


def test_a_model_that_ignores_its_mask_runs_one_text_at_a_time():
    model, tokenizer = tiny_model("bert"), tiny_tokenizer("bert")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "attention_mask": None}), with_kwargs=True
    )
    with pytest.warns(UserWarning, match="sorted method differs.*single"):
        x = extract.activations(model, TEXTS, tokenizer)
    assert x.metadata.method == "single"
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS, pooling=x.metadata.pooling))


@pytest.mark.parametrize("pack", [True, False])
def test_out_of_memory_halves_the_batch_and_goes_on(pack):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    expected = one_at_a_time(model, tokenizer, TEXTS, pooling="mean")
    room = max(map(len, tokenizer(TEXTS).input_ids))

    def allocate(module, args):
        if args[0].shape[:2].numel() > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.model.layers[1].register_forward_pre_hook(allocate)
    with pytest.warns(UserWarning, match="Out of memory.*CUDA out of memory.*tokens a batch"):
        x = extract.activations(model, TEXTS, tokenizer, pooling="mean", pack=pack)
    assert x.metadata.method == ("packed" if pack else "sorted")
    assert_close(x, expected)
    room = 10
    with pytest.raises(InputError, match="Out of memory even with one text"), pytest.warns(match="Out of memory"):
        extract.activations(model, TEXTS, tokenizer, pack=pack)


def test_a_device_map_that_offloads_blocks_gives_the_same(tmp_path):
    from accelerate import dispatch_model

    model, tokenizer = tiny_model(), tiny_tokenizer()
    expected = one_at_a_time(model, tokenizer, TEXTS)
    grid = extract.patch(model, "the cat sat on", "the mat sat on", tokenizer=tokenizer).logit_diff
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.2", "lm_head"], "cpu")
    dispatch_model(model, {**places, "model.layers.0": "disk", "model.layers.1": "disk"}, offload_dir=tmp_path)
    x = extract.activations(model, TEXTS, tokenizer)
    assert x.metadata.method == "packed"
    assert_close(x, expected)
    found = extract.patch(model, "the cat sat on", "the mat sat on", tokenizer=tokenizer).logit_diff
    np.testing.assert_allclose(found, grid, atol=1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("family", ["qwen2", "bert"])
def test_the_other_matrix_kernels_give_the_same(family, monkeypatch):
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(kernels, "_SMALLEST_WEIGHT", 0)
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data += 0.1
    x = extract.activations(model, TEXTS, tokenizer)
    assert x.metadata.method != "single"
    assert not any("forward" in vars(module) for module in model.modules())
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS, pooling=x.metadata.pooling))


def test_a_loaded_model_s_dump_is_temporary():
    view = extract.activations(tiny_model(), TEXTS, tiny_tokenizer()).select([-1])
    assert view[0].shape[0] == len(TEXTS)
    scratch = view.path.parents[1]
    del view
    assert not scratch.exists() and not os.path.exists(os.environ["PROBING_JAX_CACHE"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": [DEPTH]}, r"asks for \[3\], but .* has 3 layers"),
        ({"layers": "last"}, "layers must be"),
        ({"site": "logits"}, "Unknown site 'logits'. Choose from residual"),
        ({"pooling": "sum"}, "Unknown pooling 'sum'"),
        ({"site": "module:"}, "Unknown site 'module:'"),
        ({"site": "heads", "pooling": "none"}, "heads cannot be read with pooling none"),
        ({"storage": "float16"}, "Unknown storage"),
        ({"truncate": "left"}, "Unknown truncate 'left'. Choose from end, start"),
        ({"template": "no place"}, "exactly once"),
        ({"max_length": 0}, "positive whole number"),
        ({"texts": "one string"}, "not one string"),
        ({"texts": []}, "no texts"),
        ({"texts": ["fine", float("nan")]}, "Row 1 of the texts is nan"),
        ({"texts": ["fine", ""]}, "Row 1 of the texts is empty"),
        ({"texts": ["\ud83d"]}, "Row 0 .* surrogate"),
        ({"tokenizer": None}, "pass its tokenizer"),
        ({"model": 3}, "not int"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        extract.activations(**{"model": tiny_model(), "texts": TEXTS, "tokenizer": tiny_tokenizer(), **arguments})


def test_importing_extract_and_the_store_loads_neither_torch_nor_a_jax_backend():
    check = "import sys, extract; assert 'torch' not in sys.modules; "
    check += "assert 'jax' not in sys.modules or not sys.modules['jax']._src.xla_bridge._backends"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=os.path.dirname(extract.__path__[0]))
