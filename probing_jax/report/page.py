"""report.html: one file with no script, which loads nothing from anywhere."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from scipy.special import softmax

from probing_jax.report.answer import answer
from probing_jax.report.caveats import caveats
from probing_jax.report.figures.canvas import render
from probing_jax.report.figures.charts import KINDS, Chart, charts
from probing_jax.report.figures.evidence_plots import class_name, shown_label
from probing_jax.report.summary import footnotes, summary_table
from probing_jax.report.template import FRAGMENT, MACROS, PAGE
from probing_jax.report.words import METRICS, plain, short_names, titles
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison_table import group_by, reference_probe
from probing_jax.stats.selection import at_best_layers
from probing_jax.support.files import write_atomically
from probing_jax.support.phrases import listing

_EXAMPLES, _DATASETS = 5, 8


def _render(template: str, run: Run, **values: Any) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(MACROS + template).render(
        answer=answer(run), caveats=caveats(run), summary=summary_table(run), footnotes=footnotes(run), **values
    )


def fragment(run: Run) -> str:
    """The answer and its table, for a notebook."""
    return _render(FRAGMENT, run)


def write_report(run: Run, results: pd.DataFrame, comparisons: pd.DataFrame, folder: Path) -> Path:
    """Writes the figures and the page, and returns the page's path."""
    images = []
    for chart in charts(run, results):
        files = render(chart.draw(), ["png", "pdf"])
        for suffix, content in files.items():
            write_atomically(folder / "figures" / f"{chart.name}.{suffix}", content)
        images.append((chart, files["png"]))
    write_atomically(folder / "report.html", page(run, comparisons, images).encode(errors="replace"))
    return folder / "report.html"


def page(run: Run, comparisons: pd.DataFrame, images: Sequence[tuple[Chart, bytes]]) -> str:
    models = short_names(x.model for records in (run.real, run.patching, run.interventions) for x in records)
    datasets = short_names(e.eval for e in run.real)
    sections = [
        (kind, *KINDS[kind], [_image(chart, png) for chart, png in members])
        for kind, members in group_by(images, lambda image: image[0].kind).items()
    ]
    with_texts = group_by([e for e in run.real if e.texts is not None], lambda e: e.eval)
    shown = [max(members, key=lambda e: e.train == e.eval) for members in with_texts.values()][:_DATASETS]
    return _render(
        PAGE,
        run,
        subject=" on ".join(filter(None, (listing(models.values(), 3), listing(datasets.values(), 4)))),
        sections=sections,
        tests=_paper_tests(comparisons),
        examples=[(f"{title}, {reference_probe(e)} probe", _examples(e)) for e, title in titles(shown).items()],
        settings=pd.DataFrame(list(run.settings.items()), columns=["setting", "value"]),
    )


def _image(chart: Chart, png: bytes) -> dict[str, Any]:
    width, height = (int.from_bytes(png[start : start + 4]) * 6 // 10 for start in (16, 20))
    return {"chart": chart, "data": base64.b64encode(png).decode(), "width": width, "height": height}


def _paper_tests(comparisons: pd.DataFrame) -> pd.DataFrame:
    tests = comparisons[(comparisons["test"] != "calibrated") & comparisons["scope"].isin(["overall", "family"])]
    rows = []
    keys = ["experiment", "a", "b", "test", "metric", "family"]
    for (experiment, a, b, test, metric, family), same in tests.dropna(subset="pvalue").groupby(
        keys, sort=False, dropna=False
    ):
        row = same.iloc[0]
        rows.append(
            {
                "test": f"{'Wilcoxon' if test == 'wilcoxon' else 'paired t'}, {METRICS[metric]}",
                "probes": f"{a} - {b}",
                "cells": f"{row['n']}, {experiment if pd.isna(family) else family}",
                "difference": f"{row['difference']:+.4f}",
                "Cohen's d": f"{row['effect_size']:+.2f}",
                **{f"p, {side}": f"{p:.2g}" for side, p in zip(same["alternative"], same["pvalue"], strict=True)},
            }
        )
    return pd.DataFrame(rows)


def _examples(e: Evaluation) -> pd.DataFrame:
    """The texts that the reference probe fits best and worst at its best layer."""
    label = shown_label(e)
    scores = at_best_layers(e).probes[reference_probe(e)]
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
    texts = e.texts if e.texts is not None else ()
    picks = {**dict.fromkeys(order[:_EXAMPLES], "best"), **dict.fromkeys(order[-_EXAMPLES:], "worst")}
    return pd.DataFrame(
        [
            {
                "fit": fit,
                "label": format(y[i], number) if e.task == "regression" else class_name(e, int(y[i])),
                heading: format(output[i], number),
                "text": plain(texts[rows[i]], 400),
            }
            for i, fit in picks.items()
        ]
    )
