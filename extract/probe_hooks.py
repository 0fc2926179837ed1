"""Reading and changing one site of the caller's model, pass after pass, as it generates."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from extract.adapters import unwrapped
from extract.hashing import weights_sample
from extract.hooked_model import HookedModel
from extract.sites import Tap
from probing_jax.errors import InputError
from probing_jax.models.export import Export


class _SiteLocation(NamedTuple):
    """Paths and not modules, which would keep the model alive."""

    path: str
    is_input: bool
    item: int
    first_block: str
    tokens_first: bool
    columns: slice
    depth: int
    stream: int | None


# Finding a site takes two forward passes, which would be much of a short generation.
_LOCATIONS: WeakKeyDictionary[nn.Module, dict[object, _SiteLocation]] = WeakKeyDictionary()


class ProbeSite:
    """Where a probe reads in a model, once it is known to fit.

    Attributes:
        columns: those of the site's vectors that the probe reads: all, or one head's.
        callers: the modules through which a forward pass reaches the first block, outermost first.
    """

    def __init__(self, model: Any, saved: Any, blocks: str | None) -> None:
        if not isinstance(model, nn.Module) or not hasattr(model, "config"):
            raise InputError(f"model must be the loaded transformers model that you will run, not {model!r:.80}.")
        if not hasattr(saved, "_contrast"):
            raise InputError(f"probe must be what probing_jax.load_probe returns, not {type(saved).__name__}.")
        self.model = model = unwrapped(model)
        self.probe = probe = saved._export
        known = _LOCATIONS.setdefault(model, {})
        if (key := (probe.site, probe.layer, probe.head, probe.width, blocks)) not in known:
            known[key] = _find(model, probe, blocks)
        found = known[key]
        if probe.reading and probe.depth not in (None, found.depth):
            raise _misfit(f"layer {probe.layer} of {probe.depth}", f"this model has {found.depth} layers")
        self._stream = found.stream
        self._tap = Tap(model.get_submodule(found.path), found.is_input, found.item)
        self.tokens_first, self.columns, parts = found.tokens_first, found.columns, found.first_block.split(".")
        self.callers = [model.get_submodule(".".join(parts[:count])) for count in range(len(parts) - 1)]
        if (weights := probe.reading.get("weights")) and weights_sample(model) not in (weights, None):
            warnings.warn(
                f"This model's weights are not those of {probe.reading['model']} as the probe was fitted on it, so the "
                "scores may mean nothing. Load that model and revision, or fit the probe on this one.",
                stacklevel=4,
            )
        if probe.depth not in (None, found.depth):
            warnings.warn(
                f"The probe was fitted on an array of {probe.depth} layers, and this model has {found.depth}. Its "
                f"layer {probe.layer} is taken for block {probe.layer}, which may be the wrong one. Fit it on the dump "
                "that extract.activations returns, or on an array with one layer for each block.",
                stacklevel=4,
            )

    def hooked(self, hook: Callable[[Tensor], Tensor | None], first: bool = False) -> AbstractContextManager[Any]:
        """Calls `hook` with the site's tensor in every pass, `first` or after other hooks. It may return another."""
        tap = self._tap
        if self._stream is not None:
            hook = partial(_in_stream, hook, self._stream)

        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if (new := hook(args[0] if args else kwargs["hidden_states"])) is None:
                return None
            return ((new, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": new})

        def after(module: nn.Module, args: Any, output: Any) -> Any:
            new = hook(output if isinstance(output, Tensor) else output[tap.index])
            if new is None or isinstance(output, Tensor):
                return new
            if isinstance(output, dict):  # the stack's own output, of which the first field is the last state
                output[next(iter(output))] = new
                return output
            return (*output[: tap.index], new, *output[tap.index + 1 :])

        if tap.is_input:
            return tap.module.register_forward_pre_hook(before, with_kwargs=True, prepend=first)
        return tap.module.register_forward_hook(after, prepend=first)

    def shifted(self, contrast: Any, rise: float) -> AbstractContextManager[Any]:
        """Adds the shortest vector that raises the score by `rise`, going by its gradient at each token."""
        if self.probe.network not in ("linear", "mlp"):
            raise InputError("A sequence probe has no direction, nor has a network of your own. Steer with another.")
        if self.probe.site == "router":
            raise InputError("A router has chosen its experts before its logits can be shifted. Steer at another site.")

        def shift(x: Tensor) -> Tensor:
            w = {name: torch.as_tensor(array, device=x.device) for name, array in self.probe.tensors.items()}
            with torch.autocast(x.device.type, enabled=False):
                slope = torch.tensor(contrast, device=x.device).float() @ w.get("weight", w.get("2.weight"))
                if self.probe.network == "mlp":
                    is_on = x.detach()[..., self.columns].float() @ w["0.weight"].T + w["0.bias"] > 0
                    slope = (is_on * slope) @ w["0.weight"]
            moved = x.clone()
            moved[..., self.columns] += rise * slope / slope.square().sum(-1, keepdim=True).clamp(min=1e-30)
            return moved

        return self.hooked(shift, first=True)  # so that a monitor of the same site sees it


def _find(model: nn.Module, probe: Export, blocks: str | None) -> _SiteLocation:
    site, layer, width = probe.site, probe.layer, probe.width
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # a model in training mode draws its dropout
        hooked = HookedModel(model, blocks)
        if layer >= hooked.depth:
            raise _misfit(f"layer {layer}", f"{hooked.name} has {hooked.depth} layers")
        hooked.measure([site], [layer])
    if len(set(hooked.blocks)) < hooked.depth:
        raise InputError(f"{hooked.name} runs one block for several layers. Read it with extract.activations.")
    heads, head = (1, 0) if probe.head is None else (hooked.heads, probe.head)
    if hooked.widths[site] != heads * width or head >= heads:
        has = f"{hooked.widths[site] // heads}" + (f" in each of {heads} heads" if heads > 1 else "")
        raise _misfit(f"{width} numbers at site {site}", f"{hooked.name} has {has}")
    tap, paths = _tap(hooked, site, layer), {module: path for path, module in model.named_modules()}
    layout = hooked.tokens_first[site], slice(head * width, (head + 1) * width)
    stream = hooked.active_stream if site in ("residual", "embeddings") else None
    return _SiteLocation(
        paths[tap.module], tap.is_input, tap.index, paths[hooked.blocks[0]], *layout, hooked.depth, stream
    )


def _tap(hooked: HookedModel, site: str, layer: int) -> Tap:
    if site == "final":
        return Tap(getattr(hooked.stack, "decoder", hooked.stack))  # OPT's head calls its decoder directly
    if site == "embeddings":
        return Tap(hooked.blocks[0], is_input=True)
    if site != "residual":
        return hooked.tap(site, layer)
    # DeBERTa-v2 convolves after its first block.
    is_convolved = layer == 0 and getattr(getattr(hooked.stack, "encoder", None), "conv", None) is not None
    return Tap(hooked.blocks[1], is_input=True) if is_convolved else Tap(hooked.blocks[layer])


def _in_stream(hook: Callable[[Tensor], Tensor | None], stream: int, stacked: Tensor) -> Tensor | None:
    """Applies a hook to one of several stacked residual streams."""
    if (new := hook(stacked[stream])) is None:
        return None
    return torch.cat([stacked[:stream], new[None], stacked[stream + 1 :]])


def _misfit(reads: str, has: str) -> InputError:
    return InputError(f"The probe reads {reads}, but {has}. Use the model that it was fitted on.")
