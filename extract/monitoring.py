"""Scoring texts as a model computes them. A step of generation only copies its vectors; they are scored on demand."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteria

from extract.pass_tracker import GenerateCall, PassTracker
from extract.probe_hooks import ProbeSite
from extract.probe_steering import STEERED
from extract.token_choice import TokenChoice
from extract.torch_probe import TorchProbe, Vectors
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES, Export
from probing_jax.support.phrases import listing

# In place of a token's id: padding, an embedding that was given, and a token that was in the cache already.
_PADDING, _EMBEDDED, _UNSEEN = -1, -2, -3
_NARROWING = ("role", "spans", "skip_first", "skip_special")  # the parts of a reading that leave tokens out

_Ids = Int[np.ndarray, "batch tokens"]


class _Text(NamedTuple):
    """One row without its padding: its ids, which of them the probe reads, and the columns of those that have one."""

    ids: np.ndarray
    read: np.ndarray
    columns: np.ndarray


class Monitor:
    """What `extract.monitor` yields. Its tensors are of the latest texts, and lie on the model's device."""

    def __init__(self, site: ProbeSite, export: Export, choice: TokenChoice, start: int, threshold: Any) -> None:
        self.threshold = export.checked_threshold(export.threshold if threshold is None else threshold)
        self._site, self._export, self._choice, self._start = site, export, choice, start
        self._network, self._tracker = TorchProbe(export), PassTracker()
        self._lock = threading.RLock()  # with a streamer, `generate` runs in another thread than the reader
        self._vectors: list[Vectors] = []
        self._ids: list[Tensor] = []
        self._outputs: list[Tensor] = []  # of `per_token`, as far as they have been needed
        self._length, self._is_steered = 0, False
        self._score: Tensor | None = None
        self._begin(None)

    @property
    def score(self) -> Float[Tensor, "batch ..."]:
        """What offline scoring gives each text, with the probe's role and pooling. NaN for an empty reply.

        A text is run again, as deep as the probe's layer, if the probe reads a token that the model was never given or
        if the model was steered.
        """
        with self._lock:
            if self._score is None and self._length:
                self._score = self._offline_score()
            return torch.empty(0) if self._score is None else self._score.clone()

    @property
    def alarms(self) -> Bool[Tensor, "batch ..."]:
        """Whether `score` exceeds the threshold."""
        if self.threshold is None:
            raise InputError("Alarms need a threshold. Give extract.monitor threshold=probe.threshold(fpr=0.01).")
        score = self.score
        return score > score.new_tensor(self.threshold)

    @property
    def running(self) -> Float[Tensor, "batch tokens *outputs"]:
        """The score of each text so far, with the probe's role and pooling; NaN at the tokens that it does not read."""
        with self._lock:
            return self._shaped(self._running(self._read(self._texts(self._result)))) if self._length else _none()

    @property
    def scores(self) -> Float[Tensor, "batch tokens *outputs"]:
        """The logit of each token alone, or for a sequence probe of all the text up to it. Padding is NaN."""
        with self._lock:
            if not self._length:
                return _none()
            real = self._seen() != _PADDING
            real[:, : self._start] = False
            if self._result is not None:
                ends, is_end = self._ends(self._result)
                real &= np.arange(self._length) < (ends + is_end)[:, None]
            if self._export.network not in SEQUENCES:
                unread = torch.tensor(~real | (self._seen() == _UNSEEN), device=self._vectors[0].device)
                return self._shaped(self._per_token().masked_fill(unread[..., None], torch.nan))
            if not self._start and (used := [name for name in _NARROWING if self._export.reading.get(name)]):
                warnings.warn(
                    f"This sequence probe was fitted on a part of each text ({listing(used)}), but `scores` gives it "
                    "all. Read `running` or `score`, or set start to where that part begins.",
                    stacklevel=2,
                )
            return self._shaped(self._running(real))

    @property
    def stopped(self) -> Bool[Tensor, " batch"]:
        """The rows that `stop_above` ended."""
        with self._lock:
            rows = range(len(self._ids[0]) if self._length else 0)
            device = self._vectors[0].device if self._length else None
            return torch.tensor([row in self._stops for row in rows], dtype=torch.bool, device=device)

    def stop_above(self, limit: float | Sequence[float] | None = None) -> StoppingCriteria:
        """For `generate(stopping_criteria=[...])`: ends each row once its `running` score has exceeded a limit.

        Args:
            limit: from `probe.threshold(..., running=True)`; by default the export's `running_threshold`.
        """
        if (limit := self._export.running_threshold if limit is None else limit) is None:
            raise InputError("Stopping needs a limit. Take it from probe.threshold(fpr, running=True, tokens=...).")
        self._check_pooling_is_known()
        limit = self._export.checked_threshold(limit)
        return _Stop(lambda ids: self._should_stop(ids, limit))

    @contextmanager
    def _installed(self) -> Iterator["Monitor"]:
        tracker = self._tracker
        with tracker.installed(self._site, self._generate), self._site.watched(self._record, lambda: tracker.rows):
            yield self

    def _begin(self, call: GenerateCall | None) -> None:
        """Forgets the replies, though not the vectors, which a cache may carry on."""
        self._call = call
        self._result: _Ids | None = None
        self._stops: dict[int, int] = {}  # the length at which a row was stopped
        self._checked = 0  # the columns that `stop_above` has looked at

    def _record(self, x: Vectors) -> None:
        tracker, (rows, count) = self._tracker, x.shape[:2]
        with self._lock:
            if tracker.call is None:
                self._begin(None)
            if self._length and rows != len(self._ids[0]):
                self._keep(0)
            if tracker.first < self._length:  # a new text, no cache, or one that was cut back
                self._keep(tracker.first)
            if tracker.ids is not None and tracker.ids.shape == (rows, count):
                ids = tracker.ids.to(x.device, torch.long, copy=True)
            else:
                ids = torch.full((rows, count), _EMBEDDED, device=x.device)
            if unseen := tracker.first - self._length:
                ids = pad(ids, (unseen, 0), value=_UNSEEN)
                x = pad(x, (0, 0, 0, 0, unseen, 0))
            if tracker.mask is not None:
                mask = tracker.mask[:, self._length : tracker.first + count].to(x.device)
                ids[:, : mask.shape[1]].masked_fill_(mask.repeat_interleave(rows // len(mask), 0) == 0, _PADDING)
            self._is_steered = bool(STEERED[id(self._site.model)]) or (self._is_steered and self._length > 0)
            self._vectors.append(x)
            self._ids.append(ids)
            self._length, self._score = tracker.first + count, None

    def _keep(self, length: int) -> None:
        """Joins the passes, and drops the tokens from this position on."""
        for parts in (self._vectors, self._ids, self._outputs):
            if length and parts:
                parts[:] = [(torch.cat(parts, 1) if parts[1:] else parts[0])[:, :length]]
            else:
                parts.clear()
        self._length = length

    def _generate(self, call: GenerateCall, run: Callable[[], Any]) -> Any:
        """Only `generate` knows whether it searches, which drafted tokens it kept, and where each row ended."""
        if (call.setting("num_beams") or 1) > 1 or call.setting("guidance_scale") not in (None, 1):
            raise InputError(
                "Beam search and guidance run the model on other texts than they return, so the scores would not be "
                "theirs. Generate without num_beams and guidance_scale, or monitor a forward pass over the result."
            )
        with self._lock:
            self._keep(min(self._length, self._tracker.length))
            self._begin(call)
            self._score = None
        result = run()
        with self._lock:
            self._result, self._score = self._generated(getattr(result, "sequences", result)), None
        return result

    def _generated(self, ids: Tensor) -> _Ids:
        """The ids that `generate` has so far, in our columns. Drafted tokens that it rejected are dropped."""
        assert self._call
        whole = np.pad(ids.cpu().numpy(), ((0, 0), (self._call.omitted, 0)), constant_values=_EMBEDDED)
        self._keep(min(self._length, whole.shape[1] - 1))
        return whole

    def _should_stop(self, ids: Tensor, limit: Any) -> Tensor:
        with self._lock:
            if self._tracker.call is None:
                raise InputError("stop_above works only in generate, inside the with block of its own monitor.")
            whole = self._generated(ids)
            if self._length > self._checked:
                scores = self._running(self._read(self._texts(whole)), self._checked)
                for row in (scores > scores.new_tensor(limit)).flatten(1).any(1).nonzero()[:, 0].tolist():
                    self._stops.setdefault(row, whole.shape[1])
                self._checked = self._length
            return torch.tensor([row in self._stops for row in range(len(ids))], device=ids.device)

    def _seen(self) -> _Ids:
        self._keep(self._length)
        return self._ids[0].cpu().numpy()

    def _ends(self, whole: _Ids) -> tuple[np.ndarray, np.ndarray]:
        """The column after each reply, and whether it holds an end-of-text token."""
        call = self._call
        assert call
        replies = whole[:, call.prompt :]
        is_end = np.isin(
            replies, [] if (eos := call.setting("eos_token_id")) is None else torch.as_tensor(eos).tolist()
        )
        is_over = is_end.copy()
        if eos is not None and (call.given.get("stopping_criteria") or call.setting("stop_strings")):
            is_padding = replies == call.setting("pad_token_id")
            is_over |= np.logical_and.accumulate(is_padding[:, ::-1], axis=1)[:, ::-1]
        for row, length in self._stops.items():
            is_over[row, length - call.prompt :] = True
        lengths = np.logical_and.accumulate(~is_over, axis=1).sum(1)
        return call.prompt + lengths, np.pad(is_end, ((0, 0), (0, 1)))[np.arange(len(whole)), lengths]

    def _texts(self, whole: _Ids | None, is_final: bool = False) -> list[_Text]:
        """Those of `whole`, or else those that were seen. A final reply gets the closing tokens of its template."""
        self._check_pooling_is_known()
        seen = self._seen()
        ids = seen if whole is None else whole
        real = np.pad(seen != _PADDING, ((0, 0), (0, ids.shape[1] - self._length)), constant_values=True)
        if self._call:
            real &= np.arange(ids.shape[1]) < self._ends(ids)[0][:, None]
        closing = self._choice.closing if is_final and whole is not None else []
        texts = []
        for row, columns in enumerate(map(np.flatnonzero, real)):
            own = np.concatenate([ids[row, columns], np.array(closing, int)])
            read = self._choice(own, int((columns < self._call.prompt).sum()) if self._call else None, is_final)
            read[: (columns < self._start).sum()] = False
            texts.append(_Text(own, read, columns[columns < self._length]))
        return texts

    def _read(self, texts: Sequence[_Text]) -> Bool[np.ndarray, "batch tokens"]:
        read = np.zeros((len(texts), self._length), bool)
        for row, text in enumerate(texts):
            read[row, text.columns] = text.read[: len(text.columns)]
        return read

    def _running(self, read: Bool[np.ndarray, "batch tokens"], since: int = 0) -> Float[Tensor, "batch _ outputs"]:
        if len(unseen := np.flatnonzero((read & (self._seen() == _UNSEEN)).any(0))):
            raise InputError(
                f"The cache holds {len(unseen)} tokens that the monitor has not seen, and the probe reads them. Fill "
                f"the cache inside the with block, or leave them out with start={unseen[-1] + 1}."
            )
        x = self._per_token() if self._export.network in SEQUENCES else self._vectors[0]
        mask = torch.tensor(read, device=x.device)
        return self._network.running(x, mask, since).masked_fill(~mask[:, since:, None], torch.nan)

    def _per_token(self) -> Tensor:
        if (done := sum(part.shape[1] for part in self._outputs)) < self._length:
            self._outputs.append(self._network.per_token(self._vectors[0][:, done:]))
            self._keep(self._length)
        return self._outputs[0]

    def _offline_score(self) -> Tensor:
        texts = self._texts(self._result, is_final=True)
        read = self._read(texts)
        counts = (read & (self._seen() != _UNSEEN)).sum(1)
        score = self._of_texts(self._vectors[0], torch.tensor(read))
        if again := [row for row, text in enumerate(texts) if self._is_steered or counts[row] < text.read.sum()]:
            if self._tracker.has_media or any((texts[row].ids < 0).any() for row in again):
                raise InputError(
                    "To score these texts the monitor must run them again, but it lacks their inputs: embeddings, "
                    "images, or tokens that were in the cache. Read `running`, which covers the tokens that it saw."
                )
            masks = pad_sequence([torch.tensor(texts[row].read) for row in again], batch_first=True)
            score[again] = self._of_texts(self._site.read([texts[row].ids.tolist() for row in again]), masks)
        return score

    def _of_texts(self, x: Vectors, read: Tensor) -> Tensor:
        return self._network(x.movedim(2, 0).squeeze(0), read)

    def _shaped(self, scores: Tensor) -> Tensor:
        return scores if self._export.has_axis else scores[..., 0]

    def _check_pooling_is_known(self) -> None:
        if self._export.reading.get("spans") and not self._start:
            raise InputError(
                "This probe was fitted on spans, and the monitor cannot tell which tokens make one. Read `scores`, or "
                "set start to where the span begins."
            )
        if not self._export.reading and self._export.network not in SEQUENCES:
            warnings.warn(
                "This probe does not record how its activations were read, so the monitor pools all tokens by "
                f"{self._export.pooling!r}. For another pooling or a role, fit it on what extract.activations returns.",
                stacklevel=2,
            )


class _Stop(StoppingCriteria):
    def __init__(self, should_stop: Callable[[Tensor], Tensor]) -> None:
        self._should_stop = should_stop

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return self._should_stop(input_ids)


def _none() -> Tensor:
    return torch.empty(0, 0)
