"""What a dump should warn of that only the loaded model can tell. The sentences are stored with the dump."""

import inspect

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from extract.hooked_model import text_stack
from probing_jax.activations.extraction import Extraction


def model_warnings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, name: str, settings: Extraction
) -> dict[str, list[str]]:
    """Sentences for each pooling of whole texts, and under "" those for any dump."""
    template = settings.chat_options.get("chat_template")
    understood = f"{template} {tokenizer.chat_template} system {inspect.signature(tokenizer.apply_chat_template)}"
    unused = [
        f"The chat template of {name} does not know the option {option!r}, which therefore changes nothing."
        for option in settings.chat_options
        if option not in understood
    ]
    found: dict[str, list[str]] = {pooling: [] for pooling in settings.poolings} | {"": unused}
    for pooling in (pooling for pooling in ("first", "0") if pooling in found and _is_causal(model)):
        found[pooling].append(
            f"{name} is causal, so its first token sees no other: with first pooling, all texts that start with the "
            "same token, such as a BOS, have identical vectors. Set pooling (--pooling) to last or mean."
        )
    return found


def _is_causal(model: PreTrainedModel) -> bool:
    """By trial, since configs do not say."""
    stack = text_stack(model)
    ids = torch.tensor([[3, 4, 5], [3, 6, 7]], device=stack.device if stack.device.type != "meta" else "cpu")
    one, other = stack(input_ids=ids)[0][:, 0].float()
    return bool((one - other).norm() <= max(1e-5, torch.finfo(stack.dtype).eps) * one.norm())
