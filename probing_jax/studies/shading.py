"""What the report shows of a few held-out examples: a score for each token, and a thumbnail or a player."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from probing_jax.activations.layers import Activations
from probing_jax.report.examples import shown_rows
from probing_jax.report.previews import preview
from probing_jax.results.checkpoints import Checkpoints
from probing_jax.results.saved import read_probe
from probing_jax.scores.records import Evaluation, ShadedText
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
    """Each is scored by the fold that held it out: for the first label, or else for the class that was predicted."""
    assert x.offsets is not None
    logits, y = e.probes[name].logits[0, list(e.layers).index(layer)], e.labels[:, 0]
    known = np.flatnonzero(np.isfinite(logits[:, 0] + y))
    logits, y = logits[known], y[known]
    outputs = logits.argmax(1) if e.task == "multiclass" else np.zeros(len(known), int)
    score = logits[np.arange(len(known)), outputs]
    if e.task == "multiclass":
        error = score - logits[np.arange(len(known)), y.astype(int)]
    else:
        error = np.abs(score - y) if e.task == "regression" else score * (1 - 2 * y)
    fitted = cache(lambda fold: read_probe(store, layer, name, fold, plan.probes[name]))
    for i in dict.fromkeys(i for order in (-score, score, -error) for i in np.argsort(order)[:_OF_EACH]):
        row = plan.views[0].rows[known[i]]
        values = x.read(layer, pooling="none", rows=np.arange(*x.offsets[row : row + 2]))
        scores = fitted(int(e.folds[known[i]])).token_scores(values).reshape(len(values), -1)[:, outputs[i]]
        label = e.classes[int(y[i])] if e.classes else f"{e.label_names[0]} = {y[i]:g}"
        shown = ""
        if plan.train.media is not None:
            shown = preview(plan.train.media[row])
            label += f", scored as {e.classes[outputs[i]]}" if e.task == "multiclass" else ""
        yield ShadedText(name, layer, int(e.rows[known[i]]), tokens(row), scores.astype(np.float32), label, shown)


def with_previews(e: Evaluation, plan: Plan) -> Evaluation:
    """An evaluation of images or clips with their names, and with previews of those that the report lists."""
    data = next(data for data in plan.datasets if data.name == e.eval)
    if data.media is None:
        return e
    e = replace(e, texts=[each.name for each in data.media[e.positions]])
    by_row = dict(zip(data.rows.tolist(), data.media, strict=True))
    return replace(e, previews={row: preview(by_row[row]) for row in shown_rows(e)})
