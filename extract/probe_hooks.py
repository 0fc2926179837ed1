"""Reading and changing one site of the caller's model, pass after pass, as it generates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from extract.adapters import unwrapped
from extract.hooked_model import HookedModel, text_stack
from extract.sites import Tap
from extract.torch_probe import Vectors
from probing_jax.errors import InputError

# Set during `ProbeSite.read`, whose pass no monitor may record and no steering may shift.
IS_REREADING = ContextVar("is_rereading", default=False)


class _Location(NamedTuple):
    """Paths and not modules, which would keep the model alive."""

    taps: list[tuple[str, bool, int]]
    first_block: str
    tokens_first: bool
    columns: slice
    depth: int
    stream: int | None


class _StopForward(Exception):
    """Ends a forward pass after the last layer that is wanted."""


# Finding a site takes two forward passes, which would be much of a short generation.
_LOCATIONS: WeakKeyDictionary[nn.Module, dict[object, _Location]] = WeakKeyDictionary()


class ProbeSite:
    """Where a probe reads in a model. One that does not fit the model is refused.

    Attributes:
        taps: one for each layer.
        columns: those of the site's vectors that the probe reads: all, or one head's.
        callers: the modules through which a forward pass reaches the `first_block`, outermost first.
    """

    def __init__(
        self, model: Any, site: str, layers: Sequence[int], head: int | None, width: int, blocks: str | None
    ) -> None:
        if not isinstance(model, nn.Module) or not hasattr(model, "config"):
            raise InputError(f"model must be the loaded transformers model that you will run, not {model!r:.80}.")
        self.model = model = unwrapped(model)
        known = _LOCATIONS.setdefault(model, {})
        if (key := (site, tuple(layers), head, width, blocks)) not in known:
            known[key] = _find(model, *key)
        found = known[key]
        self.taps = [Tap(model.get_submodule(path), is_input, item) for path, is_input, item in found.taps]
        self.tokens_first, self.columns, self.depth = found.tokens_first, found.columns, found.depth
        self._stream = found.stream
        self._deepest = list(layers).index(max(layers))
        parts = found.first_block.split(".")
        self.first_block = model.get_submodule(found.first_block)
        self.callers = [model.get_submodule(".".join(parts[:count])) for count in range(len(parts) - 1)]

    @contextmanager
    def hooked(self, hook: Callable[[int, Tensor], Tensor | None], first: bool = False) -> Iterator[None]:
        """Calls `hook` with each tap's number and tensor, `first` or after other hooks. It may return another."""
        is_ours = IS_REREADING.get()

        def call(number: int, tensor: Tensor) -> Tensor | None:
            if IS_REREADING.get() != is_ours:
                return None
            if self._stream is None:
                return hook(number, tensor)
            if (new := hook(number, tensor[self._stream])) is None:  # one of several stacked residual streams
                return None
            return torch.cat([tensor[: self._stream], new[None], tensor[self._stream + 1 :]])

        with ExitStack() as hooks:
            for number, tap in enumerate(self.taps):
                hooks.enter_context(_register(tap, partial(call, number), first))
            yield

    @contextmanager
    def watched(self, record: Callable[[Vectors], None], rows: Callable[[], int]) -> Iterator[None]:
        """Hands over a copy of all layers' vectors, once in each pass. `rows` gives its batch size."""
        layers: dict[int, Tensor] = {}

        def keep(number: int, hidden: Tensor) -> None:
            hidden = hidden.detach().transpose(0, 1) if self.tokens_first else hidden.detach()
            # A copy, since some blocks add to it in place.
            layers[number] = hidden.reshape(rows(), -1, hidden.shape[-1])[..., self.columns].clone()
            if number == self._deepest:
                record(torch.stack([layers.pop(i).to(hidden.device) for i in range(len(self.taps))], 2))

        with self.hooked(keep):
            yield

    def read(self, texts: Sequence[Sequence[int]]) -> Vectors:
        """Runs token ids as extraction does: padded on the right, without a cache, and only as deep as needed."""
        stack, found = text_stack(self.model), []
        device = stack.get_input_embeddings().weight.device
        ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=-1)
        ids = ids.to("cpu" if device.type == "meta" else device)
        no_cache = {"use_cache": False} if getattr(stack.config, "use_cache", False) else {}

        def stop(vectors: Vectors) -> None:
            found.append(vectors)
            raise _StopForward

        with ExitStack() as undo:
            undo.callback(IS_REREADING.reset, IS_REREADING.set(True))
            with self.watched(stop, lambda: len(ids)), torch.no_grad(), suppress(_StopForward):
                stack(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), **no_cache)
        return found[0]


def _register(tap: Tap, hook: Callable[[Tensor], Tensor | None], first: bool) -> Any:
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


def _find(
    model: nn.Module, site: str, layers: Sequence[int], head: int | None, width: int, blocks: str | None
) -> _Location:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # a model in training mode draws its dropout
        hooked = HookedModel(model, blocks)
        if beyond := [layer for layer in layers if not -hooked.depth <= layer < hooked.depth]:
            raise misfit(f"layer {beyond[0]}", f"{hooked.name} has {hooked.depth} layers")
        layers = [layer % hooked.depth for layer in layers]
        hooked.measure([site], layers)
    if len(set(hooked.blocks)) < hooked.depth:
        raise InputError(f"{hooked.name} runs one block for several layers. Read it with extract.activations.")
    heads, head = (1, 0) if head is None else (hooked.heads, head)
    if hooked.widths[site] != heads * width or head not in range(heads):
        has = f"{hooked.widths[site] // heads}" + (f" in each of {heads} heads" if heads > 1 else "")
        raise misfit(f"{width} numbers at site {site}", f"{hooked.name} has {has}")
    paths = {module: path for path, module in model.named_modules()}
    taps = (_tap(hooked, site, layer) for layer in layers)
    return _Location(
        taps=[(paths[tap.module], tap.is_input, tap.index) for tap in taps],
        first_block=paths[hooked.blocks[0]],
        tokens_first=hooked.tokens_first[site],
        columns=slice(head * width, (head + 1) * width),
        depth=hooked.depth,
        stream=hooked.active_stream if site in ("residual", "embeddings") else None,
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


def misfit(reads: str, has: str) -> InputError:
    return InputError(f"The probe or vector is for {reads}, but {has}. Use the model that it came from.")
