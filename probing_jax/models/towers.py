"""The families of models that read images or clips, told from a config without importing transformers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from probing_jax.activations.extraction import END_SITES, Extraction
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

if TYPE_CHECKING:
    from probing_jax.data.dataset import Dataset
    from probing_jax.data.media.examples import Media

MOST_FRAMES = 1500  # 30 s, as in Whisper. Attention takes time by the square of a clip's length.

_FOR_TEXTS = ("template", "chat", "chat_options", "role", "blocks", "sae")


class Family(NamedTuple):
    """`kind` is "image" or "clip". The layers of a `staged` model are its stages, each with its own width and grid."""

    kind: str
    class_token: bool = False
    staged: bool = False

    @property
    def pooling(self) -> str:
        return "first" if self.class_token else "mean"


_TYPES = {
    Family("image", class_token=True): "vit deit dinov2 dinov2_with_registers clip clip_vision_model",
    Family("image"): "siglip siglip_vision_model",
    Family("image", staged=True): "swin resnet convnext convnextv2",
    Family("clip"): "wav2vec2 hubert wavlm whisper",
}
FAMILIES = {model_type: family for family, types in _TYPES.items() for model_type in types.split()}


def family_of(config: Mapping[str, Any]) -> Family | None:
    """None for a model of texts."""
    return FAMILIES.get(str(config.get("model_type")))


def tower_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes of the part that is read, under their usual names. One that the config leaves out is left out."""
    sizes = dict(config.get("vision_config") or ({} if "text_config" in config else config))
    if depths := sizes.get("depths"):
        widest = max(sizes.get("hidden_sizes") or [sizes.get("embed_dim", 0) * 2 ** (len(depths) - 1)])
        return {"num_hidden_layers": len(depths), "hidden_size": widest}
    encoder = {
        "num_hidden_layers": "encoder_layers",
        "num_attention_heads": "encoder_attention_heads",
        "intermediate_size": "encoder_ffn_dim",
    }
    return sizes | {usual: sizes[own] for usual, own in encoder.items() if own in sizes}


def likely_tokens(media: "Media", patch_size: int, limit: int) -> int:
    """For a forecast: an image's patches at 224 pixels a side, or a clip's frames at 50 a second."""
    if media.kind == "image":
        return (224 // patch_size) ** 2 + 1
    samples, rate = media.size
    return min(50 * samples // rate + 1, limit)


def check_suits(model: str, config: Mapping[str, Any], data: "Dataset", settings: Extraction) -> None:
    """Refuses examples of a kind that the model does not read, and settings that are for texts alone."""
    family = family_of(config)
    if family is None and data.media is None:
        return
    if family is None or (data.media is not None and family.kind != data.unit):
        types = [model_type for model_type, each in FAMILIES.items() if each.kind == data.unit]
        raise InputError(
            f"{data.name} holds {data.unit}s, but {model} is of type {config.get('model_type')}. They are read by "
            f"models of the types {listing(types, 20)}. To read a table's texts, give text_column (--text_column)."
        )
    if data.media is None:
        raise InputError(
            f"{model} reads {family.kind}s, but {data.name} holds {data.unit}s. Give a folder of {family.kind}s, or "
            "name a table's column of paths with file_column (--file_column). In a list, give paths as pathlib.Path."
        )
    defaults = Extraction()
    unusable = [*_FOR_TEXTS, *(["truncate"] if family.kind == "image" else [])]
    if given := [name for name in unusable if getattr(settings, name) != getattr(defaults, name)]:
        raise InputError(f"{given[0]} (--{given[0]}) does not apply to {family.kind}s. Remove it.")
    if "output" in settings.sites:
        raise InputError(f"Site output (--site) is for models of sentences. For {family.kind}s, read site final.")
    if family.staged and (inner := [site for site in settings.sites if site not in ("residual", *END_SITES)]):
        raise InputError(
            f"{model} is read by stage, and has no site {inner[0]} (--site). Choose residual, embeddings or final."
        )
