"""What else the held-out scores show: where, in which model, and for which examples."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from probing_jax.report.words import ERRORS, Answers, attributed, data_name, model_names, place_names, plain, unit_of
from probing_jax.scores.records import VARIANTS, Evaluation, Run, group_by
from probing_jax.stats.comparison_table import probe_pairs, reference_probe
from probing_jax.stats.phrases import METRICS, place_name, with_interval
from probing_jax.stats.places import decoding_probe, where
from probing_jax.stats.ranking import ranked
from probing_jax.stats.selection import best_layer
from probing_jax.stats.slices import has_slices, slices
from probing_jax.stats.suspects import suspects
from probing_jax.support.phrases import listing

NOWHERE = "No layer is clearly above chance."


def of_examples(evaluations: Sequence[Evaluation]) -> Answers:
    """The slices and the suspect labels of one experiment."""
    found = {e: list(_slices(e)) for e in evaluations}
    for e in best_of_each_dataset(evaluations):
        if count := suspects(e)["row"].nunique():
            text = f"The probe confidently disagrees with {count:,} of {len(e.rows):,} labels (suspects.csv)."
            found[e].append(("Do any labels look wrong?", f"{text} It may be the probe that is wrong."))
    return attributed(found)


def best_of_each_dataset(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Whose examples and suspects to show: the best of those that were trained on the dataset, if any were."""

    def merit(e: Evaluation) -> tuple[bool, float]:
        return e.train == e.eval, float(np.nan_to_num(best_layer(e, reference_probe(e)).score))

    return [max(members, key=merit) for members in group_by(evaluations, lambda e: e.eval).values()]


def location(e: Evaluation) -> str:
    if len(e.layers) == 1:
        return f"Only {place_name(*e.places[0])} was probed."
    if not (probe := decoding_probe(e)):
        return NOWHERE
    found, unit = where(e, probe), unit_of(e)
    if e.heads is not None:
        first = f", the first in layer {found.appears}" * bool(found.above_chance)
        opening = f"{len(found.above_chance)} of {len(e.layers)} heads are above chance{first}."
    elif found.appears is None:
        opening = "No single layer is clearly above chance."
    else:
        opening = f"Above chance from layer {found.appears}."
    others = set(found.tied) - {found.best}
    if len(found.tied) == len(e.layers):
        tied = f"but no {unit} is significantly worse"
    elif e.heads is not None and len(others) > 3:
        tied = f"and {len(others)} other heads are not significantly worse"
    elif others:
        tied = f"and {place_names(e, others)} {'are' if len(others) > 1 else 'is'} not significantly worse"
    else:
        tied = f"clearly above every other {unit}"
    return f"{opening} Best: {place_name(*e.places[found.best])}, {tied}."


def rankings(run: Run, evaluations: Sequence[Evaluation]) -> list[tuple[Evaluation, pd.DataFrame]]:
    """The reference probe's ranking on each pair of datasets, with one of the evaluations that it is about."""
    if len({e.title for e in evaluations}) < 2 or (table := ranked(run)[0]).empty:
        return []
    firsts = {(e.experiment, e.train, e.eval, reference_probe(e)): e for e in evaluations}
    parts = dict(list(table.groupby(["experiment", "train", "eval", "probe"], sort=False)))
    return sorted(((e, parts[key]) for key, e in firsts.items() if key in parts), key=lambda x: x[0].train != x[0].eval)


def best_models(run: Run, evaluations: Sequence[Evaluation]) -> Answers:
    names = model_names(evaluations)
    varied = [name for name in ("model", *VARIANTS) if len({getattr(e, name) for e in evaluations}) > 1]
    for e, table in rankings(run, evaluations):
        top = table.iloc[0]
        score = with_interval(top["score"], (top["low"], top["high"]))
        text = f"On {data_name(e)}, {names[top['title']]} ranks first: the {top['probe']} probe's "
        text += f"{METRICS[top['metric']]} is {score}."
        for column, relation in (("better_than", "beats"), ("not_told_from", "cannot be told from")):
            if others := [short for title, short in names.items() if title in top[column].split("; ")]:
                text += f" It {relation} {listing(others, 4)}."
        if pd.notna(top["score"]):
            yield f"Which {' and '.join(varied)} shows it best?", f"{text} {top['note']}".strip()


def slice_name(row: pd.Series) -> str:
    return f"{plain(row['column'], 24)} = {plain(row['value'], 32)}"


def _slices(e: Evaluation) -> Answers:
    if not has_slices(e) or (table := slices(e)).empty:
        return
    reference = reference_probe(e)
    if e.sliced:
        own = table[(table["probe"] == reference) & table["column"].isin(e.sliced)]
        own = own.assign(lag=own["gap"].where(own["metric"].isin(ERRORS), -own["gap"])).sort_values("lag")[::-1]
        named = {
            row: f"{slice_name(x)} ({METRICS[x['metric']]} {x['score']:.2f} against {x['rest']:.2f})"
            for row, x in own.dropna(subset="lag").iterrows()
        }
        if worse := [named[row] for row in own.index[own["verdict"] == "worse"]]:
            text = f"{len(worse)} of {len(own)} slices: {listing(worse, 3)}."
        else:
            text = f"none of {len(own)} slices." + "".join(f" The widest gap is in {x}." for x in [*named.values()][:1])
        yield "Which examples does it fail?", f"The {reference} probe does clearly worse than on the rest in {text}"
    for a, _ in probe_pairs(e)[:1]:
        own = table[table["probe"] == a].sort_values("gain", key=abs, ascending=False)
        parts = []
        for word, verb in (("better", "gains"), ("worse", "loses")):
            rows = own[own["gain_verdict"] == word].iterrows()
            if shown := [f"{slice_name(x)} (by {abs(x['gain']):.3f} in {METRICS[x['metric']]})" for _, x in rows]:
                parts.append(f"It {verb} on {listing(shown, 3)}.")
        if parts or e.sliced:
            nowhere = "No slice or label shows a clear difference, allowing for their number."
            yield f"Where does the {a} probe gain?", " ".join(parts) or nowhere
