"""Finding a model's text stack and its blocks by watching one small forward pass, and reading their sites."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from extract.sites import BETWEEN_BLOCKS, Tap, absent, find_tap
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

UNUSED_WEIGHTS = ("pooler.", "vision_tower.", "multi_modal_projector.", "masked_spec_embed")
_BATCH, _TOKENS = 2, 5  # unequal, so that the axes can be told apart

Visit = Callable[[str, int, Tensor], None]
"""Called with a site, a layer and its activations."""


class _StopForward(Exception):
    """Ends a forward pass after the last layer that is wanted."""


class HookedModel:
    """Where a model's activations are, and in which layout."""

    def __init__(self, model: Any, blocks_path: str | None = None) -> None:
        self.name = type(model).__name__
        self.stack = text_stack(model)
        self.config = self.stack.config.get_text_config()
        table = self.stack.get_input_embeddings().weight
        self.vocabulary, self.device = len(table), table.device
        if self.device.type == "meta":  # offloaded: accelerate moves the inputs itself
            self.device = torch.device("cpu")
        self.dtype: torch.dtype = self.stack.dtype
        self._sample = {"input_ids": torch.arange(3, 3 + _BATCH * _TOKENS, device=self.device).view(_BATCH, _TOKENS)}
        self.blocks = self._find_blocks(model, blocks_path)
        self.depth, self.max_positions = len(self.blocks), max_positions(self.stack)
        # Gemma-3n passes a stack of residual streams between blocks. Its sublayers read this one.
        self.active_stream: int | None = getattr(self.config, "altup_active_idx", None)
        self.widths: dict[str, int] = {}
        self.tokens_first: dict[str, bool] = {}
        self._find_tap = cache(partial(find_tap, self.stack))

    @property
    def heads(self) -> int:
        """Of the queries, which share keys and values under grouped attention, but each have their own output."""
        return self.config.num_attention_heads

    def tap(self, site: str, layer: int) -> Tap:
        """Where a site within a block is read. Refuses one that the block lacks."""
        if not (tap := self._find_tap(self.blocks[layer], site)):
            raise absent(site, self.blocks[layer], f"block {layer} of {self.name}")
        return tap

    def lacking(self, site: str) -> tuple[int, ...]:
        """The blocks that have no such site."""
        blocks = () if site in BETWEEN_BLOCKS else self.blocks
        return tuple(layer for layer, block in enumerate(blocks) if not self._find_tap(block, site))

    def measure(self, sites: Iterable[str], layers: Iterable[int]) -> None:
        """Learns the width and layout of these sites. Needed before `read`."""

        def note(site: str, layer: int, tensor: Tensor) -> None:
            layout, width = tuple(tensor.shape[:-1]), tensor.shape[-1] if tensor.ndim else 0
            known = layout in ((_BATCH, _TOKENS), (_TOKENS, _BATCH), (_BATCH * _TOKENS,))
            if not known or self.widths.setdefault(site, width) != width or (site == "heads" and width % self.heads):
                raise InputError(
                    f"Site {site} of {self.name} has shape {tuple(tensor.shape)} at layer {layer} for {_BATCH} texts "
                    f"of {_TOKENS} tokens, not one vector of a fixed width for each token. Choose another site, "
                    "layers of one width, or other modules as blocks (--blocks)."
                )
            self.tokens_first[site] = layout == (_TOKENS, _BATCH)

        ends = {"embeddings": [0], "final": [self.depth - 1]}
        self._run(self._sample, {site: set(ends.get(site, layers)) for site in sites}, note)

    def read(self, inputs: dict[str, Any], wanted: dict[str, set[int]], visit: Visit) -> None:
        """Runs the model as deep as needed, and visits each wanted site and layer as [batch, tokens, width]."""
        shape = inputs["input_ids"].shape

        def arrange(site: str, layer: int, tensor: Tensor) -> None:
            tensor = tensor.transpose(0, 1) if self.tokens_first[site] else tensor
            if tensor.shape[:-1] not in (shape, (shape.numel(),)):
                raise RuntimeError(f"{site} of layer {layer} has shape {tuple(tensor.shape)} for inputs {tuple(shape)}")
            visit(site, layer, tensor.reshape(*shape, -1))

        self._run(inputs, wanted, arrange)

    @contextmanager
    def after_blocks(self, hook: Callable[[int, Tensor], Tensor | None]) -> Iterator[None]:
        """Calls `hook(layer, output)` after each block of one forward pass. What it returns replaces the output.

        Stacked residual streams are given side by side, as one wide vector that starts with the active stream.
        """
        layers = iter(range(self.depth))  # counts calls, since ALBERT calls one module for every layer

        def call(module: nn.Module, args: Any, output: Any) -> Any:
            state = _hidden(output)
            if self.active_stream is None:
                new = hook(next(layers), state)
            elif (new := hook(next(layers), torch.cat([*state.roll(-self.active_stream, 0)], -1))) is not None:
                new = torch.stack(new.chunk(len(state), -1)).roll(self.active_stream, 0)
            return new if new is None or isinstance(output, Tensor) else (new, *output[1:])

        with ExitStack() as hooks:
            for block in set(self.blocks):
                hooks.enter_context(block.register_forward_hook(call))
            yield

    def _run(self, inputs: dict[str, Any], wanted: dict[str, set[int]], visit: Visit) -> None:
        remaining = {(site, layer) for site, layers in wanted.items() for layer in layers}
        sublayers: dict[str, Tensor] = {}
        entered = iter(range(self.depth))

        def offer(site: str, layer: int, tensor: Tensor) -> None:
            if (site, layer) in remaining:
                visit(site, layer, tensor)
                remaining.remove((site, layer))
                if not remaining:
                    raise _StopForward

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            # A layer is read as it enters the next block, because DeBERTa-v2 convolves between the first two.
            layer, hidden = next(entered), args[0] if args else kwargs["hidden_states"]
            hidden = hidden if self.active_stream is None else hidden[self.active_stream]
            offer(*(("residual", layer - 1) if layer else ("embeddings", 0)), hidden)

        def after(layer: int, hidden: Tensor) -> None:
            while sublayers:
                site, tensor = sublayers.popitem()
                offer(site, layer, tensor)
            if layer == self.depth - 1:
                is_wide = self.active_stream is not None
                offer("residual", layer, hidden[..., : self.config.hidden_size] if is_wide else hidden)

        def keep(site: str, tap: Tap) -> Callable[..., None]:
            # A copy, since some blocks add to it in place. Of several calls in one block, the last counts.
            return lambda module, args, output: sublayers.update({site: tap.tensor(args, output).clone()})

        with ExitStack() as hooks, suppress(_StopForward):
            for block in set(self.blocks):
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            for site in wanted.keys() - BETWEEN_BLOCKS:
                for tap in {self.tap(site, layer) for layer in sorted(wanted[site])}:
                    hooks.enter_context(tap.module.register_forward_hook(keep(site, tap)))
            hooks.enter_context(self.after_blocks(after))
            output = self._forward(inputs)
            if not hasattr(output, "logits") or hasattr(output, "last_hidden_state"):  # or its first field is logits
                offer("final", self.depth - 1, output[0])
            raise InputError(f"{self.name} never computed {sorted(remaining)}. Choose other sites or layers.")

    def _forward(self, inputs: dict[str, Any]) -> Any:
        no_cache = {"use_cache": False} if getattr(self.config, "use_cache", False) else {}
        return self.stack(**{**no_cache, **inputs})

    def _find_blocks(self, model: nn.Module, path: str | None) -> list[nn.Module]:
        """The outermost list of modules that is called once for each layer, in the order of its calls."""
        lists = {n: m for n, m in self.stack.named_modules() if isinstance(m, nn.ModuleList | nn.Sequential)}
        calls: dict[str, list[nn.Module]] = defaultdict(list)
        with ExitStack() as hooks:
            for name, modules in lists.items():
                for module in set(modules):
                    hook = lambda module, args, name=name: calls[name].append(module)  # noqa: E731
                    hooks.enter_context(module.register_forward_pre_hook(hook))
            self._forward(self._sample)
        outermost = [name for name in calls if not any(name.startswith(f"{other}.") for other in calls)]
        if path is None:
            depth = getattr(self.config, "num_hidden_layers", None)
            found = [name for name in outermost if depth in (None, len(calls[name]))]
        else:
            named = named_blocks(model, path)
            found = [name for name in calls if lists[name] is named]
        if len(found) != 1:
            problem = f"never calls the blocks at {path!r}" if path else "has no obvious list of blocks"
            options = ", ".join(f"{name} ({len(calls[name])} calls)" for name in outermost) or "none"
            raise InputError(f"{self.name} {problem}. Give its module path as blocks (--blocks). Lists: {options}.")
        return calls[found[0]]


def text_stack(model: Any) -> Any:
    """The model without its adapter wrapper, head, vision tower or, in an encoder-decoder, its decoder."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    stack = getattr(model, "base_model", model)
    stack = getattr(stack, "language_model", stack)
    stack = getattr(stack, "base_model", stack)
    if hasattr(stack, "lm_head"):  # Llama 4's base_model is itself
        stack = getattr(stack, "model", stack)
    return stack.get_encoder() if getattr(stack.config, "is_encoder_decoder", False) else stack


def max_positions(stack: nn.Module) -> int | None:
    """The most tokens that a text stack takes, if it has a limit."""
    limit = getattr(stack.config.get_text_config(), "max_position_embeddings", None)  # type: ignore[union-attr,operator]
    table = getattr(getattr(stack, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa counts positions from after its pad id
    return limit - (0 if reserved is None else reserved + 1) if limit and limit > 0 else None


def named_blocks(model: nn.Module, path: str) -> nn.Module:
    """The text stack's list at a path, which starts at the stack, at the model or at a head that was not loaded."""
    stack = text_stack(model)
    lists = {name: m for name, m in stack.named_modules() if isinstance(m, nn.ModuleList | nn.Sequential)}
    heads = ("base_model.model.", f"{getattr(model, 'base_model_prefix', '')}.", "model.")
    paths = itertools.accumulate(heads, str.removeprefix, initial=path)
    roots = [dict(root.named_modules()) for root in (model, getattr(model, "base_model", model), stack)]
    named = next((root[each] for each in paths for root in roots if each in root), None)
    if named is None or named not in lists.values():
        part = "encoder" if getattr(model.config, "is_encoder_decoder", False) else "text stack"
        raise InputError(
            f"{type(model).__name__} has no list of blocks at {path!r} in its {part}, the only part that is read. Give "
            f"another module path as blocks (--blocks). Lists: {listing(sorted(lists, key=len)) or 'none'}."
        )
    return named


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
