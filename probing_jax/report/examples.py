"""Examples from the data: those that the probe fits best and worst, and those whose labels it disputes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from probing_jax.report.details import best_of_each_dataset
from probing_jax.report.previews import Preview
from probing_jax.report.shading import shaded
from probing_jax.report.tables import Table
from probing_jax.report.words import class_name, excerpt, plain, shown_label, titles
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import Side
from probing_jax.stats.selection import best
from probing_jax.stats.suspects import suspects

_EXAMPLES, _SUSPECTS, _DATASETS = 5, 10, 8
_NO_PATCHES = (
    "Scores over patches are drawn for a linear probe of their mean, and not of the class token, which says little "
    "about a patch. For both from one pass of the model, give --pooling=first,mean."
)


def example_tables(run: Run) -> Iterator[Table]:
    shown = best_of_each_dataset([e for e in run.real if e.texts is not None and e.task != "tree"])[:_DATASETS]
    for e, title in titles(shown).items():
        has_images = any(uri.startswith("data:image") for uri in e.previews.values())
        note = _NO_PATCHES * (has_images and not any(each.shaded for each in run.real))
        yield Table(f"Fitted best and worst: {title}, {reference_probe(e)} probe", _with_previews(_fits(e), e), note)
        if len(table := suspects(e)):
            first = table.head(_SUSPECTS)
            cells = first[["row", *["label"] * (e.task == "multilabel"), "given", "suggested"]].map(plain)
            cells = cells.assign(confidence=first["confidence"].map("{:.3f}".format), text=first["text"].map(excerpt))
            cells = _with_previews(cells, e)
            note = f"The first {len(first)} of {len(table):,} in suspects.csv." * (len(table) > len(first))
            yield Table(f"Suspect labels: {title}, {first['probe'].iloc[0]} probe", cells, note)


def shown_rows(e: Evaluation) -> list[int]:
    """Those that the tables list for it."""
    return sorted({int(row) for table in (_fits(e), suspects(e).head(_SUSPECTS)) for row in table["row"]})


def _with_previews(cells: pd.DataFrame, e: Evaluation) -> pd.DataFrame:
    if not e.previews:
        return cells
    previews = [Preview(e.previews.get(int(row), ""), name) for row, name in cells[["row", "text"]].to_numpy()]
    return cells.drop(columns="text").assign(example=previews)


def shaded_texts(run: Run) -> list[dict[str, Any]]:
    shown = [e for e in run.real if e.shaded][:_DATASETS]
    return [block for e, title in titles(shown).items() for block in shaded(e.shaded, title)]


def _fits(e: Evaluation) -> pd.DataFrame:
    """The texts that the reference probe fits best and worst at its best layer."""
    label = shown_label(e)
    scores = best(Side(e, reference_probe(e))).e.probes[reference_probe(e)]
    y, logits = e.labels[:, label], scores.logits[0, 0]
    used = logits if e.task == "multiclass" else logits[:, [label]]
    rows = np.flatnonzero(~np.isnan(y) & np.isfinite(used).all(axis=1))
    y, used = y[rows], used[rows].astype(np.float64)
    if e.task == "regression":
        heading, output = "prediction", used[:, 0]
        order = np.argsort(np.abs(output - y))
        # Enough digits to tell the targets apart, however far from zero they lie.
        number = f".{3 + int(np.log10(np.abs(y).max() / y.std())) if len(set(y)) > 1 else 3}g"
    else:
        if e.task != "multiclass":
            used = np.c_[-used, used] / (2 if scores.calibrated else 1)
        heading, number = f"{'probability' if scores.calibrated else 'score'} given to the label", ".3f"
        output = (softmax(used, axis=1) if scores.calibrated else used)[np.arange(len(y)), y.astype(int)]
        order = np.argsort(-output)
    picks = {**dict.fromkeys(order[:_EXAMPLES], "best"), **dict.fromkeys(order[-_EXAMPLES:], "worst")}
    cells = []
    for i, fit in picks.items():
        given = format(y[i], number) if e.task == "regression" else plain(class_name(e, int(y[i])))
        cells.append((fit, e.rows[rows[i]], given, format(output[i], number), excerpt((e.texts or ())[rows[i]])))
    return pd.DataFrame(cells, columns=["fit", "row", "label", heading, "text"])
