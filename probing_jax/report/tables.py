"""The report's tables after the main one, as text cells."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from probing_jax.report.details import among, rankings
from probing_jax.report.words import data_name, distinctions, model_names, plain, subject, titles
from probing_jax.scores.metrics import RECALLS
from probing_jax.scores.records import Run
from probing_jax.stats.comparison_table import group_by, reference_probe
from probing_jax.stats.estimates import too_few_negatives
from probing_jax.stats.features import features
from probing_jax.stats.phrases import METRICS, place_name, with_interval
from probing_jax.stats.ranking import pairwise
from probing_jax.stats.selection import best_layer
from probing_jax.stats.slices import slices
from probing_jax.support.phrases import listing

_ROWS, _PAIRS, _FEATURES = 12, 15, 16


class ShownTable(NamedTuple):
    title: str
    cells: pd.DataFrame
    note: str = ""


def ranking_tables(run: Run) -> Iterator[ShownTable]:
    names, found = model_names(run.real), rankings(run, run.real)
    tests = pairwise(run) if found else pd.DataFrame()
    for e, table in found:
        probe, metric = table["probe"].iloc[0], METRICS[table["metric"].iloc[0]]
        ranks = dict(zip(table["title"], table["rank"], strict=True))
        rows = [
            {
                "rank": x["rank"],
                "model": names[x["title"]],
                "chosen": place_name(x["layer"], None if pd.isna(x.get("head")) else int(x["head"])),
                f"{metric} (95%)": with_interval(x["score"], (x["low"], x["high"])),
                "beats ranks": listing((ranks[title] for title in ranks if among(title, x["better_than"])), 8)
                or "none",
            }
            for _, x in table.iterrows()
        ]
        notes = ["ranking.csv has every probe, and pairwise.csv every test.", *table["note"].dropna().unique()]
        yield ShownTable(f"{data_name(e)}, {probe} probe", pd.DataFrame(rows), " ".join(filter(None, notes)))
        own = tests.merge(table[["experiment", "train", "eval", "probe"]].head(1))
        rows = [
            {
                "pair": f"{names[x['a']]} - {names[x['b']]}",
                f"difference in {metric}": with_interval(x["difference"], (x["low"], x["high"]), "+"),
                "p": _p(x["pvalue"]),
                "verdict": x["verdict"],
            }
            for _, x in own.dropna(subset="verdict").iterrows()
        ]
        if 0 < len(rows) <= _PAIRS:
            yield ShownTable("", pd.DataFrame(rows), "The tests are corrected for the number of pairs.")


def _p(pvalue: float) -> str:
    return "" if pd.isna(pvalue) else "< 0.001" if pvalue < 0.001 else f"{pvalue:.3f}"


def slice_tables(run: Run) -> Iterator[ShownTable]:
    """The slices that differ from the rest. The figure has them all."""
    for e, title in titles([e for e in run.real if e.sliced and len(slices(e))]).items():
        table, probe = slices(e), reference_probe(e)
        table = table[(table["probe"] == probe) & table["verdict"].isin(["worse", "better"])]
        rows = [
            {
                "column": plain(x["column"]),
                "value": plain(x["value"]),
                "n": x["n"],
                "metric": METRICS[x["metric"]],
                "score (95%)": with_interval(x["score"], (x["low"], x["high"])),
                "the rest": f"{x['rest']:.3f}",
                "p": _p(x["pvalue"]),
                "verdict": x["verdict"],
            }
            for _, x in table.sort_values(["verdict", "pvalue"], ascending=[False, True]).head(_ROWS).iterrows()
        ]
        if rows:
            note = f"{len(rows)} of the {len(table)} slices that differ from the rest, allowing for their number."
            yield ShownTable(f"{title}, {probe} probe", pd.DataFrame(rows), f"{note} slices.csv has every slice.")


def recall_tables(run: Run) -> Iterator[ShownTable]:
    """One for each dataset that has enough negatives for either rate."""
    for members in group_by([e for e in run.real if e.task == "binary"], lambda e: (e.experiment, e.eval)).values():
        rows = []
        reasons: dict[str, str] = {}
        for e, title in distinctions(members).items():
            reasons |= (lacking := {metric: why for metric in RECALLS if (why := too_few_negatives(e, metric))})
            for probe in e.probes if len(lacking) < len(RECALLS) else ():
                found = (best_layer(e, probe, metric) for metric in RECALLS if metric not in lacking)
                cells = {f"{METRICS[x.metric]} (95%)": with_interval(x.score, x.interval) for x in found}
                rows.append({**({"of": title} if len(members) > 1 else {}), "probe": probe, **cells})
        if rows:
            yield ShownTable(subject(members), pd.DataFrame(rows).fillna(""), " ".join(reasons.values()))


def feature_tables(run: Run) -> Iterator[ShownTable]:
    """What each sparse probe reads at its best layer."""
    for e, title in titles(run.real).items():
        if (table := features(e)).empty:
            continue
        rows = []
        for (probe, label), own in table.groupby(["probe", "label"], sort=False):
            best = best_layer(e, str(probe))
            own = own[(own["layer"] == best.layer) & (True if best.head is None else own["head"] == best.head)]
            named = listing((f"{x.feature} ({x.folds})" for x in own.itertuples()), _FEATURES)
            place = place_name(best.layer, best.head)
            rows.append({"probe": probe, "label": plain(label), "at": place, "features (folds that agree)": named})
        note = f"There are {len(e.fold_ids)} folds. features.csv has every layer and label, with the weights."
        yield ShownTable(title, pd.DataFrame(rows).head(2 * _ROWS), note)


def paper_tests(comparisons: pd.DataFrame) -> pd.DataFrame:
    """Under the names that comparisons.csv gives their experiments and scopes."""
    scopes = ["overall", "in_domain", "transfer", "family"]
    tests = comparisons[comparisons["test"].isin(["wilcoxon", "t"]) & comparisons["scope"].isin(scopes)]
    rows = []
    keys = ["experiment", "a", "b", "test", "metric", "scope", "family"]
    for (experiment, a, b, test, metric, scope, family), same in tests.dropna(subset="pvalue").groupby(
        keys, sort=False, dropna=False
    ):
        row = same.iloc[0]
        rows.append(
            {
                "test": f"{'Wilcoxon' if test == 'wilcoxon' else 'paired t'}, {METRICS[metric]}",
                "probes": f"{a} - {b}",
                "experiment": experiment,
                "scope": f"{scope}: {family or 'unnamed'}" if scope == "family" else scope,
                "n": row["n"],
                "difference": f"{row['difference']:+.4f}",
                "Cohen's d": f"{row['effect_size']:+.2f}",
                **{f"p, {side}": f"{p:.2g}" for side, p in zip(same["alternative"], same["pvalue"], strict=True)},
            }
        )
    return pd.DataFrame(rows)
