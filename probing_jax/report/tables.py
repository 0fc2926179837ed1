"""The report's tables after the main one, as text cells."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from probing_jax.report.details import rankings
from probing_jax.report.words import data_name, model_names, plain, titles
from probing_jax.scores.metrics import RECALLS
from probing_jax.scores.records import Run
from probing_jax.scores.tables import features_table
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import too_few_negatives
from probing_jax.stats.phrases import METRICS, p_value, place_name, with_interval
from probing_jax.stats.selection import best_layer
from probing_jax.stats.slices import slices
from probing_jax.support.phrases import listing

_ROWS, _FEATURES = 12, 16


class Table(NamedTuple):
    title: str
    cells: pd.DataFrame
    note: str = ""


def _with_intervals(table: pd.DataFrame) -> list[str]:
    return [with_interval(score, (low, high)) for score, low, high in table[["score", "low", "high"]].to_numpy()]


def ranking_tables(run: Run) -> Iterator[Table]:
    for e, table in rankings(run, run.real):
        ranks = dict(zip(table["title"], table["rank"], strict=True))
        beaten = ([ranks[title] for title in ranks if title in names.split("; ")] for names in table["better_than"])
        cells = table[["rank"]].assign(model=table["title"].map(model_names(run.real)))
        cells = cells.join(table.filter(["layer", "head"]).astype("string").fillna(""))
        cells[f"{METRICS[table['metric'].iloc[0]]} (95%)"] = _with_intervals(table)
        cells["beats ranks"] = [listing(others, 8) or "none" for others in beaten]
        notes = ["ranking.csv has every probe, and pairwise.csv every test.", *table["note"].dropna().unique()]
        yield Table(f"{data_name(e)}, {reference_probe(e)} probe", cells, " ".join(filter(None, notes)))


def slice_tables(run: Run) -> Iterator[Table]:
    """The slices that differ from the rest. The figure has them all."""
    for e, title in titles([e for e in run.real if e.sliced and len(slices(e))]).items():
        table, probe = slices(e), reference_probe(e)
        table = table[(table["probe"] == probe) & table["verdict"].isin(["worse", "better"])]
        if len(first := table.sort_values(["verdict", "pvalue"], ascending=[False, True]).head(_ROWS)):
            cells = first[["column", "value", "n"]].map(plain).assign(metric=first["metric"].map(METRICS))
            cells["score (95%)"] = _with_intervals(first)
            cells["the rest"] = first["rest"].map(with_interval)
            cells = cells.assign(test=first["pvalue"].map(p_value), verdict=first["verdict"])
            note = f"{len(first)} of the {len(table)} slices that differ from the rest, allowing for their number."
            yield Table(f"{title}, {probe} probe", cells, f"{note} slices.csv has every slice.")


def recall_tables(run: Run) -> Iterator[Table]:
    """At the rates that a dataset has enough negatives for."""
    rows, reasons = [], []
    for e, title in titles([e for e in run.real if e.task == "binary"]).items():
        rates = [metric for metric in RECALLS if not too_few_negatives(e, metric)]
        reasons += [too_few_negatives(e, metric) for metric in RECALLS if rates]
        for probe in e.probes if rates else ():
            found = (best_layer(e, probe, metric) for metric in rates)
            cells = {f"{METRICS[x.metric]} (95%)": with_interval(x.score, x.interval) for x in found}
            rows.append({"of": title, "probe": probe, **cells})
    if rows:
        yield Table("", pd.DataFrame(rows).fillna(""), max(reasons))


def feature_tables(run: Run) -> Iterator[Table]:
    """What each sparse probe reads at its best layer."""
    for e, title in titles(run.real).items():
        if (table := features_table(e)).empty:
            continue
        rows = []
        for (probe, label), own in table.groupby(["probe", "label"], sort=False):
            best = best_layer(e, str(probe))
            own = own[(own["layer"] == best.layer) & (True if best.head is None else own["head"] == best.head)]
            named = listing((f"{x.feature} ({x.folds})" for x in own.itertuples()), _FEATURES)
            place = place_name(best.layer, best.head)
            rows.append({"probe": probe, "label": plain(label), "at": place, "features (folds that agree)": named})
        note = f"There are {len(e.fold_ids)} folds. features.csv has every layer and label, with the weights."
        yield Table(title, pd.DataFrame(rows).head(2 * _ROWS), note)


def paper_tests(comparisons: pd.DataFrame) -> pd.DataFrame:
    """A row for each test, with its three p-values side by side."""
    scopes = ["overall", "in_domain", "transfer", "family"]
    tests = comparisons[(comparisons["test"] != "calibrated") & comparisons["scope"].isin(scopes)]
    tests = tests.dropna(subset="pvalue").fillna({"family": ""}).round({"difference": 4, "effect_size": 2})
    shown = ["test", "metric", "a", "b", "experiment", "scope", "family", "n", "difference", "effect_size"]
    pvalues = tests.groupby([*shown, "alternative"], sort=False)["pvalue"].first().map("{:.2g}".format)
    return pvalues.unstack(sort=False).add_prefix("p, ").reset_index()
