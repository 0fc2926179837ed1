"""Scoring each token as a model computes it.

A step of generation only copies its vectors. They are scored when scores are asked for.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import Cache

from extract.probe_hooks import ProbeSite
from extract.torch_probe import TorchProbe
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES


class Monitor:
    """What `extract.monitor` yields."""

    def __init__(self, site: ProbeSite, start: int) -> None:
        self._site, self._probe, self._start, self._network = site, site.probe, start, TorchProbe(site.probe)
        self._vectors: list[Tensor] = []  # [batch, tokens, width]; NaN where no token was seen
        self._batch = self._length = 0  # of all those
        self._lock = threading.Lock()  # with a streamer, `generate` runs in another thread than the reader
        self._rows, self._first = 1, 0  # of the pass under way: its batch, and the position of its first token
        self._mask: Tensor | None = None

    @property
    def scores(self) -> Float[Tensor, "batch tokens *outputs"]:
        """Logits of the latest sequences so far, on the model's device. Padding is NaN."""
        with self._lock:
            if not self._length:
                return torch.empty(0, 0)
            self._keep(self._length)
            [x] = self._vectors
        real = ~x[..., 0].isnan()
        real[:, : self._start] = False
        outputs = self._network.outputs(x.nan_to_num())
        scores = self._network.pooled(outputs, real) if self._probe.network in SEQUENCES else outputs
        scores = scores.masked_fill(~real[..., None], torch.nan)
        return scores if self._probe.has_axis else scores[..., 0]

    @contextmanager
    def _installed(self) -> Iterator["Monitor"]:
        model: Any = self._site.model
        with ExitStack() as undo:
            for caller in self._site.callers:
                note = partial(self._note, list(inspect.signature(caller.forward).parameters))
                undo.enter_context(caller.register_forward_pre_hook(note, with_kwargs=True))
                if not hasattr(caller, "generate"):
                    undo.enter_context(caller.register_forward_pre_hook(_keep_all_tokens, with_kwargs=True))
            undo.enter_context(self._site.hooked(self._record))
            if hasattr(model, "generate") and not model.config.is_encoder_decoder:
                own = vars(model).get("generate")
                undo.callback(lambda: vars(model).update(generate=own) if own else vars(model).pop("generate"))
                vars(model)["generate"] = wraps(model.generate)(partial(self._generate, model.generate))
            yield self

    def _note(self, names: list[str], module: nn.Module, args: Any, kwargs: Any) -> None:
        """Each family gives its inputs to other modules, so all on the way to the blocks are asked."""
        given = dict(zip(names, args, strict=False)) | kwargs
        if (tokens := _first_of(given, "input_ids", "inputs_embeds")) is None:
            return
        self._rows, mask = len(tokens), given.get("attention_mask")
        if mask is None or getattr(mask, "ndim", 0) == 2:  # for a static cache, `generate` passes it on in four axes
            self._mask = mask
        try:
            self._first = 0 if (cache := _cache_among(given)) is None else int(cache.get_seq_length())
        except (ValueError, AttributeError):  # a recurrent model's cache does not count its tokens
            self._first = self._length if tokens.shape[1] == 1 else 0

    def _record(self, hidden: Tensor) -> None:
        hidden = hidden.detach().transpose(0, 1) if self._site.tokens_first else hidden.detach()
        hidden = hidden.reshape(self._rows, -1, hidden.shape[-1])[..., self._site.columns]
        if self._mask is not None and self._mask.shape[1] >= (end := self._first + hidden.shape[1]):
            real = self._mask[:, self._first : end, None].repeat_interleave(self._rows // len(self._mask), 0)
            hidden = hidden.masked_fill(real.to(hidden.device) == 0, torch.nan)
        with self._lock:
            if self._rows != self._batch:
                self._keep(0)
            if self._first != self._length:  # a new text, no cache, or one that was cut back or filled elsewhere
                self._keep(min(self._first, self._length))
            if (unseen := self._first - self._length) and self._probe.network in SEQUENCES and self._first > self._start:
                raise InputError(
                    f"The cache holds {unseen} tokens that the monitor has not seen, and a sequence probe reads them "
                    f"all. Fill the cache inside the with block, or leave them out with start={self._first}."
                )
            self._vectors.append(nn.functional.pad(hidden.float(), (0, 0, unseen, 0), value=torch.nan))
            self._batch, self._length = self._rows, self._first + hidden.shape[1]

    def _keep(self, length: int) -> None:
        """Joins the passes, and drops the tokens from this position on."""
        self._vectors = [torch.cat(self._vectors, 1)[:, :length]] if length else []
        self._length = length

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only `generate` knows whether it searches, which drafted tokens it kept, and where each row ended."""
        given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs

        def setting(name: str) -> Any:
            configs = given.get("generation_config"), self._site.model.generation_config
            own = (value for config in configs if (value := getattr(config, name, None)) is not None)
            return given.get(name, next(own, None))

        if (setting("num_beams") or 1) > 1 or setting("guidance_scale") not in (None, 1):
            raise InputError(
                "Beam search and guidance run the model on other texts than they return, so the scores would not be "
                "theirs. Generate without num_beams and guidance_scale, or monitor a forward pass over the result."
            )
        if _cache_among(given) is None:
            with self._lock:
                self._keep(0)
        self._mask = given.get("attention_mask")
        result = generate(*args, **kwargs)
        if (prompt := _first_of(given, "inputs", "input_ids")) is None or not self._length:
            return result
        ids = getattr(result, "sequences", result)
        with self._lock:
            self._keep(min(self._length, ids.shape[1] - 1))
            if (ends := setting("eos_token_id")) is not None:
                is_end = torch.isin(ids[:, : self._length], torch.as_tensor(ends, device=ids.device))
                is_end[:, : prompt.shape[1]] = False
                has_ended = is_end.cumsum(1) > is_end  # the end itself is still a token of the text
                self._vectors[0] = self._vectors[0].masked_fill(has_ended[..., None], torch.nan)
        return result


def _keep_all_tokens(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Under `generate`, Gemma 4 would run its later blocks on only the prompt's last token."""
    return (args, {**kwargs, "logits_to_keep": 0}) if isinstance(kwargs.get("logits_to_keep"), int) else None


def _cache_among(given: dict[str, Any]) -> Cache | None:
    """By its type, since its name differs between families and releases."""
    return next((value for value in given.values() if isinstance(value, Cache)), None)


def _first_of(given: dict[str, Any], *names: str) -> Any:
    return next((given[name] for name in names if given.get(name) is not None), None)
