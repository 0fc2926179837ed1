"""What the report shows of a few held-out examples: a score for each token, and a thumbnail or a player."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from probing_jax.activations.extraction import Output
from probing_jax.activations.layers import Activations
from probing_jax.errors import InputError
from probing_jax.report.examples import shown_rows
from probing_jax.report.previews import preview
from probing_jax.results.checkpoints import Checkpoints
from probing_jax.results.saved import read_probe
from probing_jax.scores.records import Evaluation, Run, ShadedText
from probing_jax.stats.selection import best_layer
from probing_jax.studies.probed_model import ProbedModel
from probing_jax.support.progress import warn
from probing_jax.train.plan import Plan

_OF_EACH = 2  # Of the highest, the lowest and the most wrong.


def shaded_texts(
    plan: Plan,
    e: Evaluation,
    name: str,
    layer: int,
    x: Activations,
    tokens: Callable[[int], Sequence[str]],
    store: Checkpoints,
) -> Iterator[ShadedText]:
    """From activations that hold every token."""

    def read(row: int, layer: int) -> tuple[Sequence[str], np.ndarray]:
        assert x.offsets is not None
        return tokens(row), x.read(layer, pooling="none", rows=np.arange(*x.offsets[row : row + 2]))

    return _shaded(plan, e, name, layer, read, store)


def with_patches(run: Run, jobs: Iterable[tuple[Plan, Activations]], probed: ProbedModel, output: Output) -> Run:
    """Shades images by the linear probes of their mean. Only those few go through the model again, for their patches.

    A class token's probe is left out: on patches it scores at chance, at most layers of DINOv2.
    """
    if output[1] != "mean" or "none" in probed.settings.poolings or not probed.settings.only(output).has_tokens:
        return run
    own = {(plan.experiment, plan.train.name, plan.train.name): plan for plan, _ in jobs if plan.train.unit == "image"}

    def shaded(e: Evaluation) -> Evaluation:
        if e.control or (plan := own.get((e.experiment, e.train, e.eval))) is None:
            return e
        try:
            return replace(e, shaded=list(_patches(plan, e, probed, output[0])))
        except InputError as error:  # The scores stand without them.
            warn(f"The scores over patches are left out: {error}")
            return e

    return replace(run, evaluations=list(map(shaded, run.evaluations)))


def _patches(plan: Plan, e: Evaluation, probed: ProbedModel, site: str) -> Iterator[ShadedText]:
    layers = {name: best_layer(e, name).layer for name, probe in plan.probes.items() if probe.traits.linear}
    rows = sorted({plan.views[0].rows[i] for name, layer in layers.items() for i in _chosen(e, name, layer)})
    if not rows:
        return
    dump = probed.read_tokens(plan.train.take(rows), site, layers=sorted(set(layers.values())))

    def read(row: int, layer: int) -> tuple[Sequence[str], np.ndarray]:
        assert dump.offsets is not None
        at = rows.index(row)
        return dump.tokens(at), dump[dump.layers.index(layer), dump.offsets[at] : dump.offsets[at + 1]]

    for name, layer in layers.items():
        yield from _shaded(plan, e, name, layer, read, e.probes_in)


def _chosen(e: Evaluation, name: str, layer: int) -> dict[int, int]:
    """The examples to show, each with its output: the first label, or else the class that was predicted."""
    logits, y = e.probes[name].logits[0, list(e.layers).index(layer)], e.labels[:, 0]
    known = np.flatnonzero(np.isfinite(logits[:, 0] + y))
    logits, y = logits[known], y[known]
    outputs = logits.argmax(1) if e.task == "multiclass" else np.zeros(len(known), int)
    score = logits[np.arange(len(known)), outputs]
    if e.task == "multiclass":
        error = score - logits[np.arange(len(known)), y.astype(int)]
    else:
        error = np.abs(score - y) if e.task == "regression" else score * (1 - 2 * y)
    return {known[i]: outputs[i] for order in (-score, score, -error) for i in np.argsort(order)[:_OF_EACH]}


def _shaded(
    plan: Plan,
    e: Evaluation,
    name: str,
    layer: int,
    read: Callable[[int, int], tuple[Sequence[str], np.ndarray]],
    store: Checkpoints,
) -> Iterator[ShadedText]:
    """Each is scored by the fold that held it out. `read` gives a row's tokens and their vectors at a layer."""
    fitted = cache(lambda fold: read_probe(store, layer, name, fold, plan.probes[name]))
    for i, output in _chosen(e, name, layer).items():
        row, y = plan.views[0].rows[i], e.labels[i, 0]
        tokens, values = read(row, layer)
        scores = fitted(int(e.folds[i])).token_scores(values).reshape(len(values), -1)[:, output]
        label = e.classes[int(y)] if e.classes else f"{e.label_names[0]} = {y:g}"
        shown = ""
        if plan.train.media is not None:
            shown = preview(plan.train.media[row])
            label += f", scored as {e.classes[output]}" if e.task == "multiclass" else ""
        yield ShadedText(name, layer, int(e.rows[i]), tokens, scores.astype(np.float32), label, shown)


def with_previews(e: Evaluation, plan: Plan) -> Evaluation:
    """An evaluation of images or clips with their names, and with previews of those that the report lists."""
    data = next(data for data in plan.datasets if data.name == e.eval)
    if data.media is None:
        return e
    e = replace(e, texts=[each.name for each in data.media[e.positions]])
    by_row = dict(zip(data.rows.tolist(), data.media, strict=True))
    return replace(e, previews={row: preview(by_row[row]) for row in shown_rows(e)})
