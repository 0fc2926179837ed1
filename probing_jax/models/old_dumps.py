"""Which dumps of earlier releases hold the numbers that this one would compute."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probing_jax.activations.extraction import PLACEHOLDER, Extraction
from probing_jax.activations.inputs import Input, spelt
from probing_jax.models.info import stated_widths

# The usual spellings of the tokens that tokenizers put around a text.
_OPENING = re.compile(r"\s*(\[CLS\]|<(s|bos|cls|\W*(begin|start|endoftext)[^>]*)>)", re.IGNORECASE)
_CLOSING = re.compile(r"(\[SEP\]|<(/s|eos|sep|\W*end[^>]*)>)\s*$", re.IGNORECASE)


def valid_key_versions(
    inputs: Sequence[Input], settings: Extraction, config: dict[str, Any], folder: Path | None, tokenizer: object
) -> list[int]:
    """The earlier versions of the cache key under which this request was read correctly. In doubt, it was not.

    `folder` holds the tokenizer's files, if it has any, and `tokenizer` is the caller's own, if there is one.
    """
    files = [*folder.glob("tokenizer_config.json"), *folder.glob("**/*.jinja")] if folder else []
    about_tokenizer = "".join(file.read_text("utf-8", "replace") for file in files)
    templates = f"{about_tokenizer} {getattr(tokenizer, 'chat_template', '')} {settings.chat_options}"
    is_chat = settings.chat or not isinstance(inputs[0].text, str)
    printed_the_date = is_chat and "strftime_now" in templates
    read_logits = "final" in settings.sites and str(config.get("model_type")).startswith("llama4")
    if printed_the_date or read_logits or _had_wrong_scales(settings, config):
        return []
    texts = [spelt(each.text) for each in inputs]
    is_framed = settings.chat or not settings.template.startswith(PLACEHOLDER)
    if is_framed and any(map(_OPENING.match, [*texts, settings.template] if settings.chat else texts)):
        return [3]  # before it, the prompt had a second BOS
    prompts = [settings.template.replace(PLACEHOLDER, text) for text in texts]
    doubled_token = any(_OPENING.match(prompt) or _CLOSING.search(prompt[-40:]) for prompt in prompts)
    other_blocks = re.search("decoder|vision|visual|audio", settings.blocks or "")
    lost_spaces = '"LlamaTokenizer' in about_tokenizer and folder and _is_byte_level(folder / "tokenizer.json")
    return [3, 2] if doubled_token or other_blocks or lost_spaces else [3, 2, 1]


def _had_wrong_scales(settings: Extraction, config: dict[str, Any]) -> bool:
    """On AVX-512, 4-bit layers were unpacked wrongly unless their inputs filled whole blocks of 64."""
    is_4_bit = settings.quantize == "int4" or (config.get("quantization_config") or {}).get("load_in_4bit")
    return bool(is_4_bit) and any(size % 64 for size in stated_widths(config))


def _is_byte_level(file: Path) -> bool:
    return file.exists() and b'"ByteLevel"' in file.read_bytes()
