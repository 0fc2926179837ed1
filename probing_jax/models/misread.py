"""Requests that the first release may have read wrongly, so that its dumps of them are not served.

A cache hit loads no tokenizer, so this goes by the tokenizer's files, and errs towards extracting again.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from probing_jax.activations.extraction import PLACEHOLDER, Extraction
from probing_jax.models.locate import read_json

_USUAL = {
    "bos_token": ("<s>", "<bos>"),
    "cls_token": ("[CLS]", "<cls>"),
    "eos_token": ("</s>", "<eos>"),
    "sep_token": ("[SEP]", "<sep>"),
}


def was_misread(texts: Sequence[str], settings: Extraction, folder: Path | None, tokenizer: object) -> bool:
    """`folder` holds the tokenizer's files, if it has any, and `tokenizer` is the caller's own, if there is one."""
    said = {} if folder is None else _tokenizer_config(folder)
    tokens = {}
    for role, usual in _USUAL.items():
        own = getattr(tokenizer, role, said.get(role))
        own = own["content"] if isinstance(own, dict) else own
        tokens[role] = (*usual, str(own)) if own else usual
    opening, closing = tokens["bos_token"] + tokens["cls_token"], tokens["eos_token"] + tokens["sep_token"]
    prompts = (settings.template.replace(PLACEHOLDER, text).strip() for text in texts)
    adds_tokens = not settings.chat and not settings.template.startswith(tokens["bos_token"])
    doubled_token = adds_tokens and any(p.startswith(opening) or p.endswith(closing) for p in prompts)
    other_blocks = re.search("decoder|vision|visual|audio", settings.blocks or "")  # the text stack's were read
    lost_spaces = folder and str(said.get("tokenizer_class")).startswith("Llama") and _is_byte_level(folder)
    return bool(doubled_token or other_blocks or lost_spaces)


def _tokenizer_config(folder: Path) -> dict[str, object]:
    files = [folder / "special_tokens_map.json", folder / "tokenizer_config.json"]
    return {key: value for file in files if file.exists() for key, value in read_json(file).items()}


def _is_byte_level(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() and b'"ByteLevel"' in (folder / "tokenizer.json").read_bytes()
