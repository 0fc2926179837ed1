"""A saved probe on a running model. As in `api`, PyTorch is imported only once it is needed."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from probing_jax.activations.extraction import BLOCK_SITES, END_SITES, MODULE_SITE, Extraction
from probing_jax.errors import InputError
from probing_jax.models.export import Export, Exportable, contrasts
from probing_jax.models.sources import TokenizerSource
from probing_jax.support.files import StrPath
from probing_jax.support.phrases import listing

if TYPE_CHECKING:
    from torch.nn import Module

    from extract.monitoring import Monitor
    from extract.probe_hooks import ProbeSite
    from extract.torch_probe import TorchProbe

_POSITIONS = ("all", "prompt", "generated")
_TOKENIZERS: WeakKeyDictionary["Module", Any] = WeakKeyDictionary()  # each model's own, which is slow to load


@contextmanager
def monitor(
    model: "Module",
    probe: Exportable,
    *,
    threshold: float | Sequence[float] | None = None,
    tokenizer: TokenizerSource = None,
    start: int = 0,
    blocks: str | None = None,
) -> Iterator["Monitor"]:
    """Scores the texts that a loaded model reads inside the block, in `generate` or in a plain forward pass.

    Args:
        model: The loaded transformers model that you will run. One that fails an export's self-test is refused.
        probe: What `probing_jax.load_probe` or `load_monitor` returns.
        threshold: For `watch.alarms`; by default the one that the probe was exported with.
        tokenizer: Tells the turns of a conversation apart. By default the one saved with the model.
        start: The position of the first token to score.
        blocks: As in `activations`.

    Yields:
        An object whose tensors cover the latest texts, and can be read while those grow. Each has a further axis for
        several labels or classes.
        `score` [batch]: what offline scoring gives each text, with the probe's own role and pooling.
        `alarms` [batch]: whether that exceeds the threshold.
        `running` [batch, tokens]: the same score of the text so far. `stop_above(limit)` ends a row by it.
        `scores` [batch, tokens]: each token alone, or for a sequence probe all the text up to it. The last token that
        `generate` returns is never read, and so has no column.

    >>> import extract, probing_jax, transformers
    >>> name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", [f"{w} work, part {i}" for i in range(10) for w in "AB"]
    >>> _ = probing_jax.sweep(extract.activations(name, texts, layers=1), [0, 1] * 10, ["lda"], output_dir="watched")
    >>> model = transformers.AutoModelForCausalLM.from_pretrained(name)
    >>> prompt = transformers.AutoTokenizer.from_pretrained(name)("Good work", return_tensors="pt")
    >>> with extract.monitor(model, probing_jax.load_probe("watched", probe="lda"), threshold=0.0) as watch:
    ...     ids = model.generate(**prompt, max_new_tokens=3)
    >>> len(watch.score), len(watch.alarms), watch.scores.shape == ids[:, :-1].shape
    (1, 1, True)
    """
    from extract.loading import load_tokenizer
    from extract.monitoring import Monitor
    from extract.token_choice import TokenChoice

    if not isinstance(start, Integral) or start < 0:
        raise InputError(f"start is the position of the first token to score, such as 0, not {start!r}.")
    export = _export_of(probe)
    site = _site_of(model, export, blocks)

    def load() -> Any:
        if tokenizer is not None:
            return load_tokenizer(site.model, tokenizer, Extraction())
        if site.model not in _TOKENIZERS:
            _TOKENIZERS[site.model] = load_tokenizer(site.model, None, Extraction())
        return _TOKENIZERS[site.model]

    with Monitor(site, export, TokenChoice(export.reading, load), start, threshold)._installed() as watch:
        yield watch


def load_monitor(path: StrPath, model: "Module | None" = None, *, blocks: str | None = None) -> "TorchProbe":
    """Opens what `probe.export` wrote as a `torch.nn.Module`, without importing JAX.

    Args:
        path: The safetensors file.
        model: A loaded model to run the self-test on now. `monitor` and `steer` run it in any case.
        blocks: As in `activations`.

    Returns:
        A module from vectors [batch, width], or from tokens [batch, tokens, width] and a mask [batch, tokens], to what
        `decision_function` gives. It has the `threshold`, and `monitor` and `steer` take it as their probe.

    >>> import extract, numpy as np, probing_jax, torch
    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> _ = probing_jax.sweep(x, x[:, 0] > 0, ["mass_mean"], output_dir="served")
    >>> probing_jax.load_probe("served", probe="mass_mean").export("served.safetensors", threshold=0.5)
    >>> module = extract.load_monitor("served.safetensors")
    >>> (module(torch.tensor([[3.0, 0, 0, 0], [-3.0, 0, 0, 0]])) > module.threshold).tolist()
    [True, False]
    """
    from extract.torch_probe import TorchProbe

    export = Export.read(path)
    if model is not None:
        _site_of(model, export, blocks)
        if not export.self_test:
            warnings.warn(f"{path} has no self-test. Export the probe again, with model=.", stacklevel=2)
    return TorchProbe(export)


@contextmanager
def steer(
    model: "Module",
    probe: Exportable | ArrayLike,
    strength: float = 1.0,
    *,
    layer: int | None = None,
    site: str | None = None,
    head: int | None = None,
    positions: str = "all",
    label: object = None,
    blocks: str | None = None,
) -> Iterator[None]:
    """Shifts the tokens that a loaded model reads inside the block, along a probe's direction or by any vector.

    Args:
        model: The loaded transformers model that you will run.
        probe: What `probing_jax.load_probe` or `load_monitor` returns; or a vector [width].
        strength: A vector is added times this. A probe's score is raised by this many standard deviations of its
            held-out scores, along its gradient at each token. A negative one lowers it.
        layer, site, head: Where a vector is added: by default to the output of that block. A probe has its own.
        positions: "all", "prompt" or "generated". The first new token comes from the prompt's last position, so
            "generated" leaves it as it is. Outside `generate`, the prompt is what is run without a filled cache.
        label: The class or label to steer towards, where a probe has several.
        blocks: As in `activations`.

    >>> import extract, numpy as np, transformers
    >>> model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> vector = np.random.default_rng(0).normal(size=model.config.hidden_size)
    >>> with extract.steer(model, vector, layer=2, strength=2.0, positions="generated"):
    ...     ids = model.generate(max_new_tokens=3)
    """
    from extract.probe_hooks import ProbeSite
    from extract.probe_steering import shifted

    if not isinstance(strength, Real) or not math.isfinite(strength):
        raise InputError(f"strength must be a finite number, such as 2.0, not {strength!r}.")
    if positions not in _POSITIONS:
        raise InputError(f"positions must be one of {listing(map(repr, _POSITIONS))}, not {positions!r}.")
    if hasattr(probe, "_export"):
        if (layer, site, head) != (None, None, None):
            raise InputError("A probe steers at its own layer, site and head. For others, give a vector in its place.")
        export = _export_of(probe)
        where, site = _site_of(model, export, blocks), export.site
        slope, hidden, unit = _direction(probe, label)
    else:
        slope, hidden = _vector(probe), None
        if not isinstance(layer, Integral) or label is not None:
            raise InputError("A vector takes no label, and needs the block to be added to, such as layer=16.")
        site = site or ("residual" if head is None else "heads")
        if site not in (sites := (*BLOCK_SITES, *END_SITES)) and not str(site).startswith(MODULE_SITE):
            raise InputError(f"A vector cannot be added at site {site!r}. Choose from {listing(sites, 9)}.")
        where = ProbeSite(model, site, [int(layer)], head, len(slope), blocks)
        unit = float(slope @ slope)  # by which the vector raises its product with itself
    if site == "router":
        raise InputError("A router has chosen its experts before its logits can be shifted. Steer at another site.")
    with shifted(where, slope, hidden, float(strength) * unit, positions):
        yield


def _export_of(probe: Any) -> Export:
    if not hasattr(probe, "_export"):
        raise InputError(f"probe must be what load_probe or load_monitor returns, not {type(probe).__name__}.")
    return probe._export


def _site_of(model: Any, export: Export, blocks: str | None) -> "ProbeSite":
    """Refuses a model that the probe does not fit, and warns of one that it may not."""
    from extract import self_test
    from extract.hashing import weights_sample
    from extract.probe_hooks import ProbeSite, misfit

    if not export.can_be_hooked:
        raise InputError("What this probe reads is no part of a running model. Score a dump of the texts afterwards.")
    site = ProbeSite(model, export.site, export.layers, export.head, export.width, blocks)
    if export.depth not in (None, site.depth):
        if export.reading:
            raise misfit(f"layer {export.layer} of {export.depth}", f"this model has {site.depth} layers")
        warnings.warn(
            f"The probe was fitted on an array of {export.depth} layers, and this model has {site.depth}. Its layer "
            f"{export.layer} is taken for block {export.layer}, which may be the wrong one. Fit it on the dump that "
            "extract.activations returns, or on an array with one layer for each block.",
            stacklevel=4,
        )
    fitted_on = export.reading.get("weights")
    weights = weights_sample(site.model) if fitted_on or export.self_test else None
    self_test.check(site, export, weights)
    if fitted_on and weights not in (fitted_on, None):
        warnings.warn(
            f"This model's weights are not those of {export.reading['model']} as the probe was fitted on it, so the "
            "scores may mean nothing. Load that model and revision, or fit the probe on this one.",
            stacklevel=4,
        )
    return site


def _direction(probe: Any, label: object) -> tuple[np.ndarray, Any, float]:
    """The weights of a label's score, the hidden layer that they apply to if any, and the score's spread."""
    export: Export = probe._export
    if export.network not in ("linear", "mlp") or len(export.layers) > 1:
        raise InputError(
            f"The {export.probe} probe has no direction: it reads whole texts or several layers, or is a network of "
            "your own. Steer with a linear probe, an MLP or a vector."
        )
    names = list(export.outputs)
    if label not in names and (label is not None or len(names) > 1):
        raise InputError(f"Say what to steer towards: label= one of {listing(map(repr, names))}, not {label!r}.")
    output = 0 if label is None else names.index(label)
    if probe._spreads is None:
        raise InputError("This probe has no held-out scores to measure a shift by. Steer with its weight as a vector.")
    if not probe._spreads[output] > 0:
        raise InputError("This probe gave all held-out examples one score, so it has no direction. Take another.")
    tensors, contrast = export.tensors, contrasts(export.task, len(names))[output]
    if export.network == "linear":
        return contrast @ tensors["weight"], None, probe._spreads[output]
    return contrast @ tensors["2.weight"], (tensors["0.weight"], tensors["0.bias"]), probe._spreads[output]


def _vector(given: Any) -> np.ndarray:
    try:
        vector = np.asarray(given.detach().cpu().double() if hasattr(given, "detach") else given, float).squeeze()
    except (TypeError, ValueError):
        raise InputError(f"Steer with a probe from load_probe or a vector, not {type(given).__name__}.") from None
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise InputError(f"A vector to steer with is one row of finite numbers. This has shape {list(vector.shape)}.")
    return vector
