"""What can be said of an `openai:` model without asking its server."""

import importlib.util
import os
import warnings
from typing import Any

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.extraction import AUTO, PLACEHOLDER, STREAM_SITES, Extraction
from probing_jax.errors import InputError
from probing_jax.models.info import ModelSize

# The API's limit is in tokens. No token is shorter than a byte, so counting UTF-8 bytes keeps within it, whatever
# tokenizer the server has.
MAX_INPUT_TOKENS = 8192


def api_base_url(settings: Extraction) -> str:
    return (settings.api_base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").rstrip("/")


def room_for_text(settings: Extraction) -> int:
    """The bytes of an input that the template leaves."""
    return MAX_INPUT_TOKENS - len(settings.template.replace(PLACEHOLDER, "").encode())


def check_api_can_read(model: str, settings: Extraction, unit: str = "text") -> None:
    """Refuses what needs a model's tokens, insides or weights. `unit` is that of the dataset."""
    asked = {
        **{f"site {site} (--site)": site not in (*STREAM_SITES, "output") for site in settings.sites},
        **{f"pooling {p} (--pooling)": p not in (AUTO, "last", "first", "mean", "max") for p in settings.poolings},
        **{f"{name} (--{name})": getattr(settings, name) is not None for name in ("role", "quantize")},
        "sae (--sae)": bool(settings.sae),
        "untrained weights": settings.untrained is not None,
        f"{unit}s": unit != "text",
        "chat (--chat), having no chat template": settings.chat,
    }
    if refused := [name for name, is_asked in asked.items() if is_asked]:
        raise InputError(
            f"{model} is an embedding API, which gives one vector for each plain text, and cannot serve "
            f"{', '.join(refused)}. Use a local model."
        )
    if not model.removeprefix(API_PREFIX):
        raise InputError("Name a model after 'openai:', such as openai:text-embedding-3-small.")
    if room_for_text(settings) < 4:
        raise InputError(f"The template leaves no room for a text in the {MAX_INPUT_TOKENS} bytes sent. Shorten it.")


def api_config(model: str) -> dict[str, Any]:
    """One layer, and a likely width."""
    return {"model_type": "openai", "num_layers": 1, "dim": 3072 if model.endswith("-3-large") else 1536}


def measure_api(model: str) -> ModelSize:
    if not importlib.util.find_spec("openai"):
        warnings.warn(f"The OpenAI client is not installed, which {model} needs unless it is cached.", stacklevel=2)
    if not os.environ.get("OPENAI_API_KEY", "").strip():
        warnings.warn(f"OPENAI_API_KEY is not set, which {model} needs unless it is cached.", stacklevel=2)
    return ModelSize(1, api_config(model)["dim"], parameters=0, causal=False)
