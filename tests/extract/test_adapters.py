"""Adapters, against peft's own forward pass."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers

import extract
from probing_jax.errors import InputError
from tests.extract.oracle import TEXTS, assert_close
from tests.models.hub import snapshot
from tests.tiny_models import VOCABULARY, save_tiny_model, tiny_model, tiny_tokenizer

peft = pytest.importorskip("peft")
CLASSES = {
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "FEATURE_EXTRACTION": transformers.AutoModel,
    None: transformers.AutoModelForCausalLM,
}


def lora(task="CAUSAL_LM", **options):
    return peft.LoraConfig(task_type=task, r=2, target_modules="all-linear", init_lora_weights=False, **options)


def adapted(base, task="CAUSAL_LM"):
    torch.manual_seed(0)
    return peft.get_peft_model(CLASSES[task].from_pretrained(base, num_labels=3), lora(task)).eval()


@torch.no_grad()
def block_output(model, family="qwen3", layer=0):
    inputs = [tiny_tokenizer(family)(text, return_tensors="pt") for text in TEXTS]
    return np.stack([model(**each, output_hidden_states=True).hidden_states[layer + 1][0, -1] for each in inputs])[None]


@pytest.fixture
def base(tmp_path):
    return save_tiny_model(tmp_path / "base")


@pytest.mark.parametrize(
    ("family", "task", "where"),
    [
        ("qwen3", "CAUSAL_LM", "adapter"),
        ("qwen3", "CAUSAL_LM", "base"),
        ("qwen3", None, "adapter"),
        ("qwen3", "FEATURE_EXTRACTION", "base"),
        ("bert", "SEQ_CLS", "adapter"),
    ],
)
@pytest.mark.slow
def test_an_adapter_is_applied_to_its_base_model(family, task, where, tmp_path):
    base = save_tiny_model(tmp_path / "base", family)
    plain, model = extract.activations(base, TEXTS, layers=[0], pooling="last")[:], adapted(base, task)
    model.save_pretrained(tmp_path / where)
    x = extract.activations(tmp_path / where, TEXTS, layers=[0], pooling="last")
    assert_close(x, block_output(model, family))
    assert not np.allclose(x, plain, atol=0.01)


def test_an_adapter_on_the_hub_is_known_by_its_base_model_too(base, hub_cache):
    adapted(base).save_pretrained(folder := snapshot(hub_cache, "main", "a" * 40))
    for seed in (0, 1):
        save_tiny_model(base, seed=seed)
        expected = block_output(peft.PeftModel.from_pretrained(tiny_model(seed=seed), folder))
        assert_close(extract.activations("some/model", TEXTS, layers=[0]), expected)


def test_an_adapter_and_its_base_model_are_downloaded_by_name(base, hub_server):
    model = adapted(base)
    model.peft_config["default"].base_model_name_or_path = "some/base"
    model.save_pretrained(hub_server.folder / "some/adapter", save_embedding_layers=False)
    save_tiny_model(hub_server.folder / "some/base")
    assert_close(extract.activations("some/adapter", TEXTS, layers=[0]), block_output(model))
    assert {"some/adapter/adapter_model.safetensors", "some/base/model.safetensors"} <= set(hub_server.sent)


def test_an_adapter_may_repeat_blocks(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base", "gemma3"))
    kinds = model.config.layer_types
    model = peft.get_peft_model(model, lora(layer_replication=[[0, 2], [0, 3]])).eval()
    model.save_pretrained(tmp_path / "adapter")
    model.config.layer_types = kinds[:2] + kinds
    x = extract.activations(tmp_path / "adapter", TEXTS, layers=[3, 4])
    assert_close(x[:1], block_output(model, "gemma3", 3))


def test_an_adapter_goes_on_a_quantised_base_model(base, tmp_path):
    pytest.importorskip("bitsandbytes")
    (model := adapted(base)).save_pretrained(tmp_path / "adapter")
    x, expected = extract.activations(tmp_path / "adapter", TEXTS, layers=[0], quantize="int8"), block_output(model)
    assert 1e-4 < np.linalg.norm(x - expected) / np.linalg.norm(expected) < 0.03


def test_an_adapter_may_add_tokens(base, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    model.get_input_embeddings().weight.data *= 2
    model = peft.get_peft_model(model, lora()).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_close(extract.activations(tmp_path / "adapter", TEXTS, layers=[0]), block_output(model))


def test_patching_goes_through_the_adapter(base, tmp_path):
    model, prompts = adapted(base), ("the cat is good.", "the cat is stupid.")
    model.save_pretrained(tmp_path / "adapter")
    tokenizer = tiny_tokenizer()
    logits = model(**tokenizer(prompts[0], return_tensors="pt")).logits[0, -1].detach()
    healthy, toxic = (logits[tokenizer(word).input_ids[0]] for word in (" healthy", " toxic"))
    for source in (tmp_path / "adapter", model):
        assert extract.patch(source, *prompts).clean_logit_diff == pytest.approx(float(healthy - toxic), abs=1e-4)


def test_the_key_of_a_loaded_model_covers_which_adapter_is_on_and_how_strongly(base, tmp_path):
    def check():
        assert_close(extract.activations(model, TEXTS, layers=[0], cache_dir=tmp_path), block_output(model))

    model = adapted(base)
    model.add_adapter("other", lora())
    check()
    with model.disable_adapter():
        check()
    model.set_adapter("other")
    check()
    with pytest.importorskip("peft.helpers").rescale_adapter_scale(model, 0.5):
        check()


def test_without_peft_an_adapter_is_refused_by_name(base, monkeypatch):
    extract.activations(base, TEXTS)
    adapted(base).save_pretrained(base)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="needs peft"):
        extract.activations(base, TEXTS)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"task_type": "FEATURE_EXTRACTION"}, "does not fit"), ({"base_model_name_or_path": None}, "must name its base")],
)
def test_an_adapter_that_would_be_left_out_is_refused(change, message, base, tmp_path):
    adapted(base).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        extract.activations(tmp_path / "adapter", TEXTS)


def test_learnt_prompts_are_refused():
    model = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="PromptTuningConfig"):
        extract.activations(model, TEXTS, tiny_tokenizer())
