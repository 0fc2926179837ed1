"""Architectures whose blocks, heads or configs break the usual pattern, as their real classes with tiny weights."""

import json

import numpy as np
import pytest
import torch
import transformers

import extract
from probing_jax.activations.extraction import Extraction
from probing_jax.models.interventions import Steering
from probing_jax.models.locate import locate
from probing_jax.models.model import open_model
from tests.extract.oracle import TEXTS, assert_close
from tests.tiny_models import CAUSAL, VOCABULARY, WIDTH, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Both patching prompts", "error:.*falling back")

TEXT = {**CAUSAL["llama"][1], "num_hidden_layers": 4, "vocab_size": VOCABULARY, "initializer_range": 0.1}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA = {**TEXT, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
GEMMA |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
QWEN = {**TEXT, "layer_types": ["linear_attention", "full_attention"] * 2}
QWEN |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN["rope_parameters"] = {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
VISION = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 16}
CONFIGS = {
    "gemma3n_text": {**GEMMA, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {**GEMMA, "global_head_dim": 16},
    "llama4_text": {**TEXT, "intermediate_size_mlp": 48, "num_local_experts": 2},
    "nemotron_h": {
        **TEXT,
        "layers_block_type": ["mamba", "attention", "mlp", "attention"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 4, "chunk_size": 8},
    },
    "mistral3": {
        "text_config": {**TEXT, "model_type": "mistral"},
        "vision_config": {**VISION, "model_type": "pixtral", "head_dim": 8, "image_size": 16, "patch_size": 8},
        "image_token_index": VOCABULARY - 1,
    },
    "qwen3_5": {
        "text_config": QWEN,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
}
PROMPTS = "the cat sat on the mat and the cat is", "the mat sat on the mat and the cat is"


def build(kind, folder=None):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    loader = "AutoModelForImageTextToText" if "text_config" in CONFIGS[kind] else "AutoModelForCausalLM"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, loader).from_config(config).eval()
    if folder:
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    return model


def ids(text):
    return tiny_tokenizer()(text, return_tensors="pt").input_ids


@torch.no_grad()
def last_tokens(model, path, of_input=False):
    """[1, texts, width] at a module, with each text run alone. Of stacked streams, the first."""
    seen = []

    def keep(module, args, output):
        state = args[0] if of_input else output if torch.is_tensor(output) else output[0]
        seen.append(state.reshape(-1, *state.shape[-2:])[0, -1].clone())

    with model.get_submodule(path).register_forward_hook(keep):
        for text in TEXTS:
            model(ids(text))
    return torch.stack(seen)[None].numpy()


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text", "llama4_text", "nemotron_h"])
@pytest.mark.slow
def test_residual_and_final_are_hidden_states(kind):
    model = build(kind)
    x = extract.activations(model, TEXTS, tiny_tokenizer(), site=["residual", "final"])
    for layer in (0, 3):
        assert_close(x["residual", "last"][[layer]], last_tokens(model, f"model.layers.{layer}"))
    assert_close(x["final", "last"], last_tokens(model, "lm_head", of_input=True))


@pytest.mark.parametrize(
    ("site", "layer", "path"), [("attention", 1, "mixer"), ("mlp", 2, "mixer"), ("neurons", 2, "mixer.down_proj")]
)
def test_a_mixer_is_the_sublayer_that_its_class_names(site, layer, path):
    model = build("nemotron_h")
    x = extract.activations(model, TEXTS, tiny_tokenizer(), layers=layer, site=site)
    assert_close(x, last_tokens(model, f"model.layers.{layer}.{path}", of_input=site == "neurons"))
    assert 0 in x.metadata.lacking


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text", "mistral3"])
def test_patching_equals_a_hook_that_swaps_one_token(kind, tmp_path):
    model = build(kind, tmp_path)
    blocks = getattr(model.model, "language_model", model.model).layers
    result = extract.patch(tmp_path, *PROMPTS, answers=(" yes", " no"))
    yes, no = (ids(answer)[0, 0] for answer in (" yes", " no"))
    for layer, token in ((0, 1), (1, 4), (2, -1), (3, -1)):
        clean = []

        def swap(module, args, output, clean=clean, token=token):
            clean.append(output.clone())
            output[..., token, :] = clean[0][..., token, :]

        with torch.no_grad(), blocks[layer].register_forward_hook(swap):
            logits = [model(ids(prompt)).logits[0, -1] for prompt in PROMPTS][1]
        assert result.logit_diff[layer, token] == pytest.approx(float(logits[yes] - logits[no]), abs=1e-4)


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text"])
def test_steering_replays_blocks_that_share_keys(kind):
    model = open_model(build(kind), tiny_tokenizer())
    shifts = np.random.default_rng(0).normal(size=(2, 2, 1, WIDTH))
    steering = Steering(TEXTS[:3], "{text}. Tone:", (" healthy", " toxic"), [0, 2], shifts, last_tokens=2)
    packed, plain = (model.steer(steering, Extraction(pack=pack)).logit_diff for pack in (True, False))
    np.testing.assert_allclose(packed, plain, atol=1e-4)
    assert not np.allclose(*plain, atol=1e-2)


@pytest.mark.parametrize("loader", ["AutoModelForImageTextToText", "AutoModelForCausalLM"])
@pytest.mark.slow
def test_an_adapter_of_a_multimodal_model_is_applied_whichever_class_it_was_trained_on(loader, tmp_path):
    peft = pytest.importorskip("peft")
    build("qwen3_5", tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(getattr(transformers, loader).from_pretrained(tmp_path / "base"), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    x = extract.activations(tmp_path / "adapter", TEXTS, site="final")
    assert_close(x, last_tokens(model.get_base_model(), "lm_head", of_input=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_stored_dtype_is_what_transformers_loads_where_the_config_has_none(dtype, tmp_path):
    build("qwen3_5").to(dtype).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["dtype"] = config.pop("dtype")
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = str(transformers.AutoModel.from_pretrained(tmp_path, dtype="auto").dtype).removeprefix("torch.")
    assert locate(str(tmp_path)).stored_dtype() == expected
    (tmp_path / "model.safetensors").unlink()  # as before a download
    assert locate(str(tmp_path)).stored_dtype() == expected
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "mxfp4"}}))
    assert locate(str(tmp_path)).stored_dtype() == "bfloat16"
