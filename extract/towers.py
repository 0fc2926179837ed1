"""The part of a model that reads images or clips: finding its blocks, and running a batch exactly."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d
from torch.nn.utils.rnn import pad_sequence

from extract.hooked_model import HookedModel, Visit
from extract.kernels import only_at, replaced_forward
from extract.sites import BETWEEN_BLOCKS, absent, find_tap
from probing_jax.errors import InputError
from probing_jax.models.info import ModelSize
from probing_jax.models.towers import FAMILIES, tower_sizes

_BLOCKS = ("layers", "encoder.layers", "encoder.layer", "encoder.stages")
# A block's linear layers whose output at one token reaches no other: all but the keys' and the values'.
_TOKENWISE = ("q_proj", "o_proj", "out_proj", "fc1", "fc2")


def tower_stack(model: Any) -> Any:
    """The model without its adapter wrapper, head, text tower or decoder."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    stack = getattr(model, "base_model", model)
    stack = getattr(stack, "vision_model", stack)
    return getattr(stack, "encoder", stack) if model.config.model_type == "whisper" else stack


def tower_blocks(stack: nn.Module) -> list[nn.Module]:
    modules = dict(stack.named_modules())
    return list(next(modules[path] for path in _BLOCKS if path in modules))  # type: ignore[call-overload]


def tower_size(model: Any, sites: Sequence[str], stored_bytes: int) -> ModelSize:
    """Refuses a site that its blocks lack. The model need have no weights."""
    stack = tower_stack(model)
    blocks = tower_blocks(stack)
    for site in sites:
        if site not in BETWEEN_BLOCKS and not find_tap(stack, blocks[0], site):
            raise absent(site, blocks[0], f"the blocks of {type(stack).__name__}")
    width = tower_sizes(stack.config.to_dict()).get("hidden_size") or stack.config.hidden_size
    return ModelSize(len(blocks), width, model.num_parameters(), stored_bytes, causal=False)


class Tower(HookedModel):
    """A `HookedModel` whose tokens are patches or frames.

    Attributes:
        layer_widths: by site and layer, for a staged model. `widths` has a site's greatest, over all its layers.
        sample_tokens: how many the last layer gave for the sample.
    """

    def __init__(self, model: Any) -> None:
        self.name, self.family = type(model).__name__, FAMILIES[model.config.model_type]
        self.stack = tower_stack(model)
        self.config, self.staged = self.stack.config, self.family.staged
        self.device = torch.device("cpu") if self.stack.device.type == "meta" else self.stack.device
        self.dtype = self.stack.dtype
        self.blocks = tower_blocks(self.stack)
        self.depth, self.active_stream = len(self.blocks), None
        self.widths, self._find_tap = {}, cache(partial(find_tap, self.stack))
        self.layer_widths: dict[str, dict[int, int]] = {}
        self.sample_tokens = 0

    def measure_on(self, sample: Tensor, wanted: Mapping[str, Sequence[int]]) -> None:
        """Learns the sites' widths from one input. Refuses a site that has no vector for each token."""
        shapes: dict[tuple[str, int], torch.Size] = {}

        def note(site: str, layer: int, tokens: Tensor) -> None:
            shapes[site, layer] = tokens.shape

        if self.staged:
            layers = {site: set(each) for site, each in wanted.items()} | {"residual": set(range(self.depth))}
        else:  # The first block stands for all.
            layers = {site: {self.depth - 1 if site == "final" else 0} for site in (*wanted, "residual")}
        self.run([sample], layers, note)
        self.sample_tokens = shapes["residual", max(layers["residual"])][1]
        for (site, layer), shape in shapes.items():
            if len(shape) != 3 or (shape[:2] != (1, self.sample_tokens) and not self.staged):
                raise InputError(
                    f"Site {site} of {self.name} has shape {tuple(shape)} at layer {layer} for one input of "
                    f"{self.sample_tokens} tokens, not one vector for each. Choose another site."
                )
            self.layer_widths.setdefault(site, {})[layer] = shape[2]
        self.widths = {site: max(widths.values()) for site, widths in self.layer_widths.items()}
        self._aspect = sample.shape[-2] / sample.shape[-1] if self.family.kind == "image" else 1

    @property
    def special_tokens(self) -> list[str]:
        """Those before the patches."""
        extra = ["[DIST]"] if self.config.model_type == "deit" else []
        return ["[CLS]"] * self.family.class_token + extra + ["[REG]"] * getattr(self.config, "num_register_tokens", 0)

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of the sample's patches, at the last layer."""
        return self._grid_of(self.sample_tokens - len(self.special_tokens))

    def on_last_grid(self, tokens: Float[Tensor, "batch positions width"]) -> Float[Tensor, "batch patches width"]:
        """An earlier stage's positions, averaged over each patch of the last, so that all layers have as many."""
        planes = tokens.transpose(1, 2).unflatten(2, self._grid_of(tokens.shape[1]))
        return adaptive_avg_pool2d(planes, self.grid).flatten(2).transpose(1, 2)

    def run(self, values: Sequence[Tensor], wanted: dict[str, set[int]], visit: Visit, read: int | None = None) -> None:
        """Runs a batch as deep as needed, and visits each wanted site and layer as [batch, tokens, width].

        Only waveforms may differ in length. Their tokens are then padded on the right. If only the first `read` tokens
        are read, the last block that runs spares the others most of its work.
        """

        def arrange(site: str, layer: int, tensor: Tensor) -> None:
            visit(site, layer, tensor.flatten(2).transpose(1, 2) if self.staged and tensor.ndim == 4 else tensor)

        values = [each.to(self.device, self.dtype) for each in values]
        with ExitStack() as changes:
            for path, module in self.blocks[max(map(max, wanted.values()))].named_modules() if read else ():
                if path.endswith(_TOKENWISE):
                    changes.enter_context(only_at(module, torch.arange(read or 0)))
            if values[0].ndim == 1:
                inputs = {"input_values": pad_sequence(values, batch_first=True)}
                if len(set(map(len, values))) > 1:
                    changes.enter_context(_convolving_alone(self.stack.feature_extractor, values))
                    inputs["attention_mask"] = pad_sequence(
                        [torch.ones_like(v, dtype=torch.long) for v in values], True
                    )
            elif values[0].ndim == 2:
                inputs = {"input_features": torch.stack(values)}
            else:  # Convolutions are faster with the channels last.
                inputs = {"pixel_values": torch.stack(values).contiguous(memory_format=torch.channels_last)}
            self._run(inputs, wanted, arrange)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        return self.stack(**inputs)

    def _grid_of(self, patches: int) -> tuple[int, int]:
        divisors = (rows for rows in range(1, patches + 1) if patches % rows == 0)
        rows = min(divisors, key=lambda rows: abs(math.log(rows * rows / patches / self._aspect)))
        return rows, patches // rows


def _convolving_alone(convolutions: nn.Module, waveforms: Sequence[Tensor]) -> Any:
    """wav2vec2-base normalises its first convolution over time, padding included. The blocks can mask it."""
    forward = convolutions.forward

    def one_at_a_time(padded: Tensor) -> Tensor:
        return pad_sequence([forward(each[None])[0].T for each in waveforms], batch_first=True).transpose(1, 2)

    return replaced_forward({convolutions: one_at_a_time})
