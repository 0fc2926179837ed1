"""What the charts of held-out scores share: their pages, their series, and the means that they show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd

from probing_jax.controls.registry import CONTROLS, control_of, look_of
from probing_jax.scores.charts import GREY, Style, style
from probing_jax.scores.records import BASELINE_LAYER, Evaluation, Run, group_by
from probing_jax.stats.estimates import Side, chance, default_metric, estimate
from probing_jax.stats.influence import Estimate, pool
from probing_jax.stats.selection import bounded

T = TypeVar("T")
Evaluations = Sequence[Evaluation]
PANELS = 8


class Means:
    """A table of scores. What is added under the same values of its `columns` is averaged, with a 95% interval."""

    def __init__(self, metric: str, *columns: str) -> None:
        self._metric = metric
        self._columns = columns
        self._scores: dict[tuple, list[tuple[Evaluation, Estimate]]] = defaultdict(list)
        self._guesses: dict[tuple, list[float]] = defaultdict(list)

    def add(self, key: tuple, side: Side, position: int | None = None) -> None:
        """The score at one position of the layers axis, or the mean over all."""
        score = estimate(*side, self._metric)
        self._scores[key].append((side.e, score if position is None else score.at(position)))

    def add_chance(self, key: tuple, e: Evaluation) -> None:
        if not np.isnan(guess := chance(e, self._metric)):
            self._guesses[key].append(guess)

    def table(self) -> pd.DataFrame:
        rows = []
        for key, members in self._scores.items():
            mean = pool(*zip(*members, strict=True))
            low, high = bounded(self._metric, *mean.interval())
            rows.append((*key, self._metric, mean.value[0], low[0], high[0]))
        rows += [(*key, self._metric, np.mean(guesses), np.nan, np.nan) for key, guesses in self._guesses.items()]
        table = pd.DataFrame(rows, columns=[*self._columns, "metric", "value", "low", "high"])
        return table.astype({name: "Int64" for name in ("layer", "k") if name in table})


def series(run: Run, evaluations: Evaluations, metric: str, roles: Sequence[str] = ()) -> Iterator[tuple[str, Side]]:
    """Each probe by its name in a legend: those of these roles, or the real ones and the controls that join them.

    A control counts only if all evaluations have it, since a mean over others would mislead.
    """
    for role in roles or ["", *(role for control in CONTROLS if not control.figure for role in control.roles)]:
        found = [own for e in evaluations if (own := run.control(e, role))]
        for e in found if len(found) == len(evaluations) else ():
            # Scores that are no logits are left out of a figure of log loss, and refused if that leaves nothing.
            logits = [probe for probe, scores in e.probes.items() if scores.calibrated or metric != "log_loss"]
            yield from ((look.label, Side(e, probe)) for probe in logits or e.probes if (look := look_of(e, probe)))


def control_captions(run: Run, evaluations: Evaluations, metric: str) -> str:
    shown = (side.e.control for e in evaluations for _, side in series(run, [e], metric))
    return " ".join(dict.fromkeys(control_of(role).caption for role in shown)).strip()


def probe_styles(run: Run) -> dict[str, Style]:
    """By the name of a series. A probe has one colour in all figures of a run, and what reads no layer is grey."""
    probes = dict.fromkeys(probe for e in run.evaluations if BASELINE_LAYER not in e.layers for probe in e.probes)
    styles = {probe: style(position) for position, probe in enumerate(probes)}
    for e in run.evaluations:
        for probe in e.probes:
            if look := look_of(e, probe):
                colour = styles[probe].colour if probe in probes else GREY
                styles.setdefault(look.label, Style(colour, look.marker, look.line, faint=True))
    return styles | {"chance": Style(GREY, "d", faint=True)}


def is_deep(e: Evaluation) -> bool:
    return len(set(e.layers)) > 1


def is_transfer(evaluations: Evaluations) -> bool:
    return len(evaluations) > 1 and any(e.train != e.eval for e in evaluations)


def pages(items: Sequence[T], size: int = PANELS) -> list[Sequence[T]]:
    """Runs of nearly equal length."""
    count = -(-len(items) // size)
    return [items[len(items) * page // count : len(items) * (page + 1) // count] for page in range(count)]


def by_dataset(evaluations: Evaluations, size: int = PANELS) -> list[Evaluations]:
    """Pages of evaluations that share their axes: one if all fit, else some for each dataset."""
    split = len(evaluations) > size and len({e.title for e in evaluations}) > 1
    kinds = group_by(evaluations, lambda e: (e.eval * split, e.task == "multilabel", default_metric(e), not e.heads))
    return [page for members in kinds.values() for page in pages(members, size)]


def by_groups(groups: dict[T, list[Evaluation]], size: int) -> list[Evaluations]:
    """Pages of whole groups."""
    return [[e for members in page for e in members] for page in pages(list(groups.values()), size)]
