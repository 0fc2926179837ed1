"""A saved probe on a running model. As in `api`, PyTorch is imported only once it is needed."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES
from probing_jax.support.phrases import listing

if TYPE_CHECKING:
    from torch.nn import Module

    from extract.monitoring import Monitor

_NARROWING = ("role", "spans", "skip_first", "skip_special")  # the parts of a reading that leave tokens out


@contextmanager
def monitor(model: "Module", probe: Any, *, start: int = 0, blocks: str | None = None) -> Iterator["Monitor"]:
    """Scores each token that a loaded model reads inside the block, in `generate` or in a plain forward pass.

    `watch.scores` is a tensor of logits [batch, tokens], with a further axis for several labels or classes. It covers
    the latest sequences, prompt included, and can be read while they grow. The last token that `generate` returns is
    never read, and so has no score; padding has NaN. A sequence probe scores the text up to each token, and any other
    the token alone.

    Args:
        model: The loaded transformers model that you will run.
        probe: What `probing_jax.load_probe` returns.
        start: The position of the first token to score.
        blocks: As in `activations`.

    >>> import extract, probing_jax, transformers
    >>> name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", [f"{w} work, part {i}" for i in range(10) for w in "AB"]
    >>> _ = probing_jax.sweep(extract.activations(name, texts, layers=1), [0, 1] * 10, ["lda"], output_dir="watched")
    >>> model = transformers.AutoModelForCausalLM.from_pretrained(name)
    >>> prompt = transformers.AutoTokenizer.from_pretrained(name)("Good work", return_tensors="pt")
    >>> with extract.monitor(model, probing_jax.load_probe("watched", probe="lda")) as watch:
    ...     ids = model.generate(**prompt, max_new_tokens=3)
    >>> watch.scores.shape == ids[:, :-1].shape
    True
    """
    from extract.monitoring import Monitor
    from extract.probe_hooks import ProbeSite

    if not isinstance(start, Integral) or start < 0:
        raise InputError(f"start is the position of the first token to score, such as 0, not {start!r}.")
    site = ProbeSite(model, probe, blocks)
    used = [name for name in _NARROWING if site.probe.reading.get(name)]
    if site.probe.network in SEQUENCES and not start and used:
        warnings.warn(
            f"This sequence probe was fitted on a part of each text ({listing(used)}), but the monitor gives it all. "
            "Set start to where that part begins, such as the length of the prompt.",
            stacklevel=3,
        )
    with Monitor(site, start)._installed() as watch:
        yield watch


@contextmanager
def steer(
    model: "Module", probe: Any, strength: float = 1.0, *, label: object = None, blocks: str | None = None
) -> Iterator[None]:
    """Shifts each token that a loaded model reads inside the block, prompt included, along a probe's direction.

    The shift raises the probe's score by `strength` standard deviations of its held-out scores. An MLP's direction is
    its gradient at each token.

    Args:
        model: The loaded transformers model that you will run.
        probe: What `probing_jax.load_probe` returns.
        strength: The rise of the score, in standard deviations. A negative one lowers it.
        label: The class or label to steer towards, where there are several.
        blocks: As in `activations`.

    >>> import extract, probing_jax, transformers
    >>> name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", [f"{w} work, part {i}" for i in range(10) for w in "AB"]
    >>> _ = probing_jax.sweep(extract.activations(name, texts, layers=1), [0, 1] * 10, ["lda"], output_dir="steered")
    >>> model = transformers.AutoModelForCausalLM.from_pretrained(name)
    >>> with extract.steer(model, probing_jax.load_probe("steered", probe="lda"), strength=2.0):
    ...     ids = model.generate(max_new_tokens=3)
    """
    from extract.probe_hooks import ProbeSite

    if not isinstance(strength, Real) or not math.isfinite(strength):
        raise InputError(f"strength must be a finite number, such as 2.0, not {strength!r}.")
    site = ProbeSite(model, probe, blocks)
    contrast, spread = probe._contrast(label)
    if not spread > 0:
        raise InputError("This probe gave all held-out examples one score, so it has no direction. Take another.")
    with site.shifted(contrast, float(strength) * spread):
        yield
