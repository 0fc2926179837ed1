"""The rows of comparisons.csv: calibrated comparisons first, then the papers' tests for replication."""

from collections.abc import Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.scores.records import Evaluation, Run, group_by
from probing_jax.scores.tables import origin_columns, results_table, with_optional
from probing_jax.stats.classical import ALTERNATIVES, paired
from probing_jax.stats.comparison import Blind, Comparison, compare
from probing_jax.stats.estimates import default_metric
from probing_jax.stats.selection import at_best_layers

Row = dict[str, Any]

COLUMNS = [
    *("test", "scope", "experiment", "family", "model", "train", "eval", "label", "layer", "a", "b", "metric"),
    *("alternative", "difference", "low", "high", "pvalue", "pvalue_uncorrected", "verdict", "margin"),
    *("statistic", "effect_size", "n", "unit", "note", "score_a", "score_b"),
]
_CELL = ["family", "model", "train", "eval", "layer"]
_UNCALIBRATED = "Counts cells that share examples as independent; for replication only."


def reference_probe(e: Evaluation) -> str:
    """The probe that stands for "linear": logistic or ridge where there is one, and a restricted one last."""

    def rank(name: str) -> tuple[bool, ...]:
        scores = e.probes[name]
        restricted = scores.support is not None or scores.kind in ("sparse", "ccs", "pca")
        usual = name == "logistic" or scores.kind in ("logistic", "ridge")  # A paper's logistic probe is a `Linear`.
        return scores.reads_tokens, not scores.linear, restricted, not usual, scores.kind != "linear"

    return min(e.probes, key=rank)


def probe_pairs(e: Evaluation) -> list[tuple[str, str]]:
    """Every other probe against the reference, non-linear ones first. Each metric of trees has its own."""
    if len(parts := e.by_metric()) > 1:
        return [pair for part in parts.values() for pair in probe_pairs(part)]
    reference = reference_probe(e)
    return [(probe, reference) for probe in sorted(e.probes, key=lambda p: e.probes[p].linear) if probe != reference]


def comparable(run: Run) -> dict[tuple[str, str, str, str], list[Evaluation]]:
    """The evaluations that can be averaged, by (experiment, a, b, metric)."""
    found: dict[tuple[str, str, str, str], list[Evaluation]] = {}
    for e in run.real:
        for a, b in probe_pairs(e):
            found.setdefault((e.experiment, a, b, default_metric(e, a)), []).append(e)
    return found


def comparisons_table(
    run: Run, blind: Blind | None = None, further: Iterable[tuple[str, Evaluation, Comparison]] = ()
) -> pd.DataFrame:
    """`further` are calibrated comparisons of other things than two probes, each with its scope and evaluation."""
    calibrated, classical = [], []
    for (experiment, a, b, metric), evaluations in comparable(run).items():
        shared = {"experiment": experiment, "a": a, "b": b}
        calibrated += [{**shared, **row} for row in _calibrated_rows(evaluations, a, b, blind)]
        classical += [{**shared, **row} for row in _paper_rows(results_table(evaluations), a, b, metric == "r2")]
    for scope, e, c in further:
        calibrated.append(_row(c, scope=scope, family=e.family, a=c.a, b=c.b, **origin_columns(e)))
    columns = with_optional(COLUMNS, results_table(run.real))
    table = pd.DataFrame(calibrated + classical, columns=columns)
    return table.astype({name: "Int64" for name in ("layer", "head", "n") if name in table})


def _calibrated_rows(evaluations: list[Evaluation], a: str, b: str, blind: Blind | None) -> Iterator[Row]:
    test = partial(compare, a=a, b=b, blind=blind)
    if len(evaluations) > 1:
        yield _row(test(evaluations), scope="overall")
        for scope in ("family", "model"):
            parts = group_by(evaluations, attrgetter(scope))
            for name, part in parts.items():
                if name and len(parts) > 1 and (scope == "family" or len(part) > 1):
                    yield _row(test(part), scope=scope, **{scope: name})
    for e in evaluations:
        where = {"family": e.family, **origin_columns(e)}
        comparison = test([e])
        overall = _row(comparison, scope="overall" if len(evaluations) == 1 else "evaluation", **where)
        yield overall
        if len(e.layers) > 1:
            yield _row(test([at_best_layers(e)]), scope="best_layer", **where)
        for layer in comparison.by_layer.to_dict("records"):
            yield {**overall, "scope": "layer", "note": "", **layer}


def _row(c: Comparison, **where: str) -> Row:
    return {"test": "calibrated", "alternative": "two-sided", "unit": "group", **c.row(), **where}


def _paper_rows(fits: pd.DataFrame, a: str, b: str, regression: bool) -> Iterator[Row]:
    """Wilcoxon on accuracy as in the toxicity paper, and t-tests on PR-AUC as in the concepts paper."""
    accuracy, area = ("r2", "r2") if regression else ("accuracy", "pr_auc")
    fits = fits.fillna({"head": -1})
    place = with_optional(_CELL, fits)
    designs = [
        ("wilcoxon", accuracy, place, ["family"]),
        ("t", area, [*place, "label"], ["family", "model", "eval", "label"]),
    ]
    for test, metric, cell, scopes in designs:
        if len(fits[cell].drop_duplicates()) < 2:
            cell = [*cell, "fold"]
        # Mean over seeds and folds, then over labels.
        by_label = fits.groupby(["probe", *dict.fromkeys([*cell, "label"])], sort=False)[metric].mean()
        cells = by_label.groupby(["probe", *cell], sort=False).mean().unstack("probe")[[a, b]].dropna()
        parts: list[tuple[Row, pd.DataFrame]] = [({"scope": "overall"}, cells)]
        for scope in scopes:
            if cells.index.get_level_values(scope).nunique() > 1:
                name = "dataset" if scope == "eval" else scope
                parts += [({"scope": name, scope: value}, part) for value, part in cells.groupby(scope, sort=False)]
        inside = np.asarray(cells.index.get_level_values("train") == cells.index.get_level_values("eval"))
        if inside.any() and not inside.all():
            parts += [({"scope": "in_domain"}, cells[inside]), ({"scope": "transfer"}, cells[~inside])]
        shared = {"test": test, "metric": metric, "unit": " x ".join(cell[1:])}
        for where, part in parts:
            if len(part) < 2:
                yield {**shared, **where, "n": len(part), "note": "Fewer than two cells have scores."}
                continue
            for alternative in ALTERNATIVES:
                outcome = paired(part[a], part[b], test, alternative)
                yield {**shared, **where, **vars(outcome), "alternative": alternative, "note": _UNCALIBRATED}
