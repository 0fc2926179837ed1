"""Adapters in peft's format, such as LoRA."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from probing_jax.errors import InputError
from probing_jax.models.locate import ADAPTER_FILE, Location, read_json

if TYPE_CHECKING:
    from peft import PeftConfig
    from torch import Tensor
    from torch.nn import Module

_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def adapter_weights(adapter: Location) -> dict[str, "Tensor"]:
    import peft

    is_here = any(adapter.folder.glob("adapter_model.*"))  # given a name, peft asks the hub even then
    source = str(adapter.folder) if is_here else adapter.source
    return peft.load_peft_weights(source, device="cpu", revision=adapter.commit)


def base_class(adapter: Location, weights: dict[str, "Tensor"]) -> type:
    """The class that the adapter was trained on, after whose modules its weights are named."""
    about = read_json(adapter.folder / ADAPTER_FILE)
    name = _CLASSES.get(about.get("task_type", "")) or (about.get("auto_mapping") or {}).get("base_model_class", "")
    is_multimodal = adapter.config().get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if name == "AutoModelForCausalLM" and is_multimodal and any(".language_model." in key for key in weights):
        return transformers.AutoModelForImageTextToText  # the causal class may be the text stack alone
    return getattr(transformers, name, transformers.AutoModel)


@contextmanager
def base_alone(location: Location) -> Iterator[Location]:
    """The base model's files with no adapter beside them, which transformers would load without checking it."""
    if location.base.commit or not (location.base.folder / ADAPTER_FILE).exists():
        yield location.base
        return
    with tempfile.TemporaryDirectory(prefix="probing_jax-") as folder:
        for file in location.base.folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(folder, file.name).symlink_to(file)
        yield replace(location.base, folder=Path(folder))


def apply_adapter(model: PreTrainedModel, adapter: Location, weights: dict[str, "Tensor"]) -> None:
    """Puts the adapter's layers into the model."""
    import peft

    config: Any = peft.PeftConfig.from_pretrained(str(adapter.folder))
    _check_kind(config)
    table = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is table)
    for key, saved in weights.items():  # tokens may have been added for the adapter
        if key.replace(".base_layer", "").endswith(f".{path}.weight") and len(saved) != table.num_embeddings:
            model.resize_token_embeddings(len(saved), mean_resizing=False)
    # A classifier's head is never run, and its number of labels is not recorded.
    heads = [name for name, child in model.named_children() if child is not model.base_model]
    if model.base_model is not model and model.get_output_embeddings() is None:
        config.modules_to_save = [name for name in config.modules_to_save or () if name not in heads] or None
        weights = {key: saved for key, saved in weights.items() if key.split(".")[2] not in heads}
    report: Any = peft.set_peft_model_state_dict(peft.PeftModel(model, config), weights)
    replicate(model.config, adapter)
    if unfit := report.unexpected_keys + [key for key in report.missing_keys if "lora_" in key]:
        raise InputError(
            f"The adapter {adapter.name!r} does not fit {adapter.base.name!r}: {len(unfit)} weights, such as "
            f"{unfit[0]}, are in only one of them. Check its task_type and base model in {ADAPTER_FILE}."
        )


def replicate(config: PretrainedConfig, adapter: Location) -> None:
    """peft repeats blocks, but not the config's list of their kinds, which the model's loop would run off."""
    config.update(adapter.replicated(getattr(config, "layer_types", None)))


def unwrapped(model: "Module") -> PreTrainedModel:
    """The transformers model inside a loaded PeftModel, with the adapters' layers still in it."""
    configs = getattr(model, "peft_config", {})
    for config in configs.values():
        _check_kind(config)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator,return-value]


def adapter_state(model: "Module") -> list[str]:
    """What changes an adapted model's numbers without changing its weights."""
    switches = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    layers = (module for module in model.modules() if hasattr(module, "_disable_adapters"))
    return [repr([getattr(layer, name, None) for name in switches]) for layer in layers]


def _check_kind(config: "PeftConfig") -> None:
    is_routed = config.peft_type in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or is_routed:
        raise InputError(
            f"This {type(config).__name__} adapter works through peft's own forward pass, which is not run here, so "
            "the activations would not be its own. Use an adapter that only changes layers, such as plain LoRA."
        )
