"""The pooling and the length limit that suit a model, told from its files without importing transformers."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from probing_jax.activations.extraction import AUTO, DEFAULT_MAX_LENGTH, Extraction
from probing_jax.models.info import CAUSAL_CLASSES
from probing_jax.models.locate import Location, read_json
from probing_jax.models.towers import MOST_FRAMES, family_of

# A config does not say whether attention is causal. A test holds this list to transformers' masked language models.
_ENCODER_NAMES = """
    bart big_bird canine data2vec-text dpr electra ernie esm esmc fnet funnel gte jina_embeddings_v3 layoutlm layoutlmv2
    layoutlmv3 lilt longformer luke markuplm mbart mpnet mra mt5 mvp neomme nystromformer perceiver reformer roformer
    splinter t5 t5gemma tapas umt5 xlm xlnet xmod yoso
"""
_ENCODER_TYPES = frozenset(_ENCODER_NAMES.split())  # and every type with "bert" in its name

_POOLING_FILE = "1_Pooling/config.json"  # where sentence-transformers saves its pooling
_DECLARED_POOLINGS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_NO_LIMIT = 10**9  # a tokenizer without a limit states a huge one


def follow_model(settings: Extraction, config: Mapping[str, Any], location: Location | None) -> Extraction:
    """The settings with a definite pooling and length limit. `location` has the model's files, if it has any."""
    if AUTO not in settings.poolings and settings.max_length:
        return settings
    family = family_of(config)
    pooling, max_length = _declared(location.of_modules, config) if location and not family else (None, None)
    if family:
        pooling, max_length = family.pooling, MOST_FRAMES
    if "output" in settings.sites:  # as sentence-transformers does
        max_length = max_length or (config.get("text_config") or config).get("max_position_embeddings")
    pooling = AUTO if settings.sites == ("output",) else pooling or ("mean" if is_encoder(config) else "last")
    return replace(
        settings,
        poolings=[pooling if each == AUTO else each for each in settings.poolings],
        max_length=settings.max_length or max_length or DEFAULT_MAX_LENGTH,
    )


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether each token sees the whole text. Of an encoder-decoder, the encoder is read."""
    text = config.get("text_config") or config
    if config.get("is_encoder_decoder") or text.get("is_causal") is False:
        return True
    if text.get("use_bidirectional_attention") in (True, "all"):
        return True
    if text.get("is_decoder") or text.get("causal") or text.get("attn_type") == "uni":
        return False
    kind = str(text.get("model_type"))
    is_masked = any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ())
    return is_masked or "bert" in kind or kind in _ENCODER_TYPES


def _declared(location: Location, config: Mapping[str, Any]) -> tuple[str | None, int | None]:
    """The pooling and the length limit of a sentence-transformers model."""
    classes = config.get("architectures") or ()
    # Few language models declare any, so one that is on this machine runs without a word to the hub.
    may_ask = not location.weights() or not any(name.endswith(CAUSAL_CLASSES) for name in classes)

    def read(name: str) -> dict[str, Any]:
        file = location.folder / name
        if may_ask:
            fetch(location, name, is_likely=all(each.endswith("Model") for each in classes))
        return read_json(file) if file.exists() else {}

    if not (about := read(_POOLING_FILE)):
        return None, None
    modes = " ".join([str(about.get("pooling_mode")), *(key for key, value in about.items() if value is True)])
    pooling = next((ours for theirs, ours in _DECLARED_POOLINGS.items() if theirs in modes), None)
    limit = read("sentence_bert_config.json").get("max_seq_length")
    limit = limit or read("tokenizer_config.json").get("model_max_length")
    return pooling, limit if isinstance(limit, int) and 0 < limit < _NO_LIMIT else None


def fetch(location: Location, name: str, is_likely: bool = True) -> None:
    """Fetches a file that most models lack. The hub's cache remembers an absence, so it is asked once."""
    if not location.commit or (location.folder / name).exists():
        return
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    if huggingface_hub.try_to_load_from_cache(location.name, name, revision=location.commit) is not None:
        return
    url = huggingface_hub.hf_hub_url(location.name, name, revision=location.commit)
    try:
        with suppress(RemoteEntryNotFoundError):  # which only a download notes in the cache
            huggingface_hub.get_hf_file_metadata(url, timeout=5)  # offline, a download would retry for long
        huggingface_hub.hf_hub_download(location.name, name, revision=location.commit)
    except HfHubHTTPError:
        return
    except Exception:  # offline; the hub's HTTP library, and so its errors, change between versions
        if is_likely:
            warnings.warn(
                f"The hub could not be asked whether {location.name} declares its own pooling and length limit "
                f"({name}), so the usual ones are used. To choose, set pooling (--pooling) and max_length "
                "(--max_length).",
                stacklevel=2,
            )
