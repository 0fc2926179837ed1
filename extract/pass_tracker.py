"""Following the caller's forward passes: which tokens each one is given, and where they lie in their texts."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from extract.probe_hooks import IS_REREADING, ProbeSite

_MEDIA = ("pixel_values", "input_features")


class GenerateCall:
    """The arguments of one call of `generate`.

    Attributes:
        prompt: the length of its prompts, padding included.
        omitted: how many of those positions its result leaves out: all, where it was given only embeddings.
    """

    def __init__(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
        self._configs = self.given.get("generation_config"), model.generation_config
        tokens = _first_of(self.given, "inputs_embeds", "inputs", "input_ids")
        self.prompt = 1 if tokens is None else tokens.shape[1]
        ids = _first_of(self.given, "inputs", "input_ids")
        self.omitted = self.prompt if tokens is not None and ids is None else 0

    def setting(self, name: str) -> Any:
        own = (value for config in self._configs if (value := getattr(config, name, None)) is not None)
        return self.given.get(name, next(own, None))


class PassTracker:
    """Attributes:
    rows, first, length: of the latest pass: its batch size, the position of its first token, and that after its last.
    ids, mask: its token ids, and the attention mask of its texts so far, where it was given them.
    has_media: whether those texts came with images or sound.
    call: that of `generate`, while one is under way.
    prompt: the length of the prompts: those of `generate`, or else all that the first pass was given.
    """

    def __init__(self) -> None:
        self.rows, self.first, self.length, self.prompt = 1, 0, 0, 0
        self.ids: Tensor | None = None
        self.mask: Tensor | None = None
        self.has_media = False
        self.call: GenerateCall | None = None
        self._given: dict[str, Any] = {}

    @contextmanager
    def installed(self, site: ProbeSite, around: Callable[..., Any] = lambda _, run: run()) -> Iterator[None]:
        """`around(call, run)` stands in for each call of the model's `generate`, which `run()` carries out."""
        model: Any = site.model
        with ExitStack() as undo:
            for caller in site.callers:
                note = partial(self._note, list(inspect.signature(caller.forward).parameters))
                undo.enter_context(caller.register_forward_pre_hook(note, with_kwargs=True))
                if not hasattr(caller, "generate"):
                    undo.enter_context(caller.register_forward_pre_hook(_keep_all_tokens, with_kwargs=True))
            undo.enter_context(site.first_block.register_forward_pre_hook(self._begin))
            if hasattr(model, "generate") and not model.config.is_encoder_decoder:
                own = vars(model).get("generate")
                undo.callback(lambda: vars(model).update(generate=own) if own else vars(model).pop("generate"))
                vars(model)["generate"] = wraps(model.generate)(partial(self._generate, model, model.generate, around))
            yield

    def _note(self, names: list[str], module: nn.Module, args: Any, kwargs: Any) -> None:
        """Each family gives its inputs to other modules, so all on the way to the blocks are asked."""
        given = dict(zip(names, args, strict=False)) | kwargs
        if IS_REREADING.get() or (tokens := _first_of(given, "input_ids", "inputs_embeds")) is None:
            return
        self._given |= {name: given[name] for name in ("input_ids", *_MEDIA) if given.get(name) is not None}
        self._given["count"] = tokens.shape[1]
        self.rows, mask = len(tokens), given.get("attention_mask")
        if mask is None or getattr(mask, "ndim", 0) == 2:  # for a static cache, `generate` passes it on in four axes
            self.mask = mask
        try:
            self.first = 0 if (cache := _cache_among(given)) is None else int(cache.get_seq_length())
        except (ValueError, AttributeError):  # a recurrent model's cache does not count its tokens
            self.first = self.length if tokens.shape[1] == 1 else 0

    def _begin(self, module: nn.Module, args: Any) -> None:
        if IS_REREADING.get():
            return
        given, self._given = self._given, {}
        self.ids = given.get("input_ids")
        self.length = self.first + given.get("count", 0)
        self.has_media = any(name in given for name in _MEDIA) or (self.has_media and self.first > 0)
        if self.call is None and self.first == 0:
            self.prompt = self.length

    def _generate(self, model: Any, generate: Any, around: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.call = call = GenerateCall(model, args, kwargs)
        self.prompt, self.mask = call.prompt, call.given.get("attention_mask")
        if _cache_among(call.given) is None:
            self.length = 0
        try:
            return around(call, partial(generate, *args, **kwargs))
        finally:
            self.call = None


def _keep_all_tokens(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Under `generate`, Gemma 4 would run its later blocks on only the prompt's last token."""
    return (args, {**kwargs, "logits_to_keep": 0}) if isinstance(kwargs.get("logits_to_keep"), int) else None


def _cache_among(given: dict[str, Any]) -> Cache | None:
    """By its type, since its name differs between families and releases."""
    return next((value for value in given.values() if isinstance(value, Cache)), None)


def _first_of(given: dict[str, Any], *names: str) -> Any:
    return next((given[name] for name in names if given.get(name) is not None), None)
