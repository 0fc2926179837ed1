"""A model's size and family, known before anything long starts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from probing_jax.errors import InputError
from probing_jax.models.towers import family_of, tower_sizes

# Every run wants these two at once, and asking AutoConfig takes seconds. It is asked where a config has other names.
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_HEAD_WIDTH = ("v_head_dim", "head_dim", "d_kv", "d_head")
_NEURONS = ("intermediate_size", "n_inner", "ffn_dim", "hidden_dim", "d_ff", "d_inner")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
CAUSAL_CLASSES = ("CausalLM", "LMHeadModel")


@dataclass(frozen=True)
class ModelSize:
    depth: int
    width: int
    parameters: int
    stored_bytes: int = 0  # of a named model's weights
    causal: bool = True  # whether it can give next-token logits


class ModelInfo:
    """A model's type and size. It is measured by transformers only once a size is asked for that its config lacks.

    Measuring builds it without weights, and so also refuses the prompts, blocks and classes that a run would.
    """

    def __init__(self, name: str, config: Mapping[str, Any], measure: Callable[[], ModelSize]) -> None:
        self.name, self.model_type, self._measure = name, str(config.get("model_type", "unknown")), measure
        self._config = tower_sizes(config) if family_of(config) else config.get("text_config") or config
        self._classes = config.get("architectures") or ()

    @property
    def family(self) -> str:
        """The same for a family's text-only, multimodal and mixture-of-experts members."""
        return self.model_type.removesuffix("_text").removesuffix("_moe")

    @cached_property
    def size(self) -> ModelSize:
        return self._measure()

    @property
    def depth(self) -> int:
        return self._stated(_DEPTH) or self.size.depth

    @property
    def width(self) -> int:
        return self._stated(_WIDTH) or self.size.width

    def width_at(self, site: str) -> tuple[int | None, int]:
        """A site's heads, or None, and its width. Where the config does not tell, this is a guess for forecasts."""
        if site == "heads" and (heads := self._stated(_HEADS)):
            return heads, self._stated(_HEAD_WIDTH) or self.width // heads
        if site == "neurons":
            return None, self._stated(_NEURONS) or 4 * self.width
        names = {"router": _EXPERTS, "final": ("word_embed_proj_dim",)}.get(site, ())
        return None, self._stated(names) or self.width

    @property
    def patch_size(self) -> int:
        """In pixels, for forecasts. The last stage of a convolutional network has a position for 32 of them."""
        return self._stated(["patch_size"]) or 32

    def require_language_model(self) -> None:
        """Refuses, before anything is read, a model that gives no next-token logits."""
        if not any(name.endswith(CAUSAL_CLASSES) for name in self._classes) and not self.size.causal:
            raise no_logits(self.name)

    def _stated(self, names: Sequence[str]) -> int:
        return next((value for name in names if isinstance(value := self._config.get(name), int)), 0)


def stated_widths(config: Mapping[str, Any]) -> list[int]:
    """Those of the residual stream and of the MLP, where the config has them."""
    text = config.get("text_config") or config
    return [value for name in (*_WIDTH, *_NEURONS) if isinstance(value := text.get(name), int)]


def no_logits(name: str) -> InputError:
    return InputError(
        f"Patching, steering and generating need next-token logits, which {name} does not give. Use a causal language "
        "model with its head, as AutoModelForCausalLM loads it."
    )
