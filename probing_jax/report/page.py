"""report.html: one file with no script, which loads nothing from anywhere; and the figures and table beside it."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from probing_jax.report import tables
from probing_jax.report.answer import further_answers, headline
from probing_jax.report.caveats import caveats
from probing_jax.report.examples import example_tables, shaded_texts
from probing_jax.report.figures.canvas import render
from probing_jax.report.figures.charts import CONTROL_FIGURES, Chart, charts
from probing_jax.report.latex import latex_table
from probing_jax.report.summary import footnotes, summary_table, with_subject
from probing_jax.report.template import FRAGMENT, PAGE, fill
from probing_jax.report.words import short_names
from probing_jax.scores.csv_files import write_csv
from probing_jax.scores.records import Run
from probing_jax.support.files import write_atomically
from probing_jax.support.phrases import listing

# A section's title, its kinds of figure and its tables. Of each kind the first figure shows, and the others are folded.
_SECTIONS = (
    ("Layers", ("layers", "heads", "differences", "layer_groups"), None),
    ("Models", ("models", "depth", "checkpoints"), tables.ranking_tables),
    ("Transfer", ("transfer", "transfer_layers"), None),
    ("Slices and labels", ("slices", "gains", "labels"), tables.slice_tables),
    ("Sparse probes", ("sparsity",), tables.feature_tables),
    ("As a monitor", (), tables.recall_tables),
    ("Controls", ("description_length", *CONTROL_FIGURES), None),
    ("Causes", ("intervention", "patching"), None),
    ("Geometry", ("pca", "cosines"), None),
)


class Image(NamedTuple):
    kind: str
    name: str
    title: str
    caption: str
    data: str
    width: int
    height: int


def _caption(run: Run, about: Sequence[str]) -> list[str]:
    return [f"Held-out scores{''.join(' for ' + line for line in about)}, with 95% intervals.", *footnotes(run)]


def _opening(run: Run) -> dict[str, Any]:
    about, table = with_subject(summary_table(run))
    notes = _caption(run, about) if run.real else []
    return {
        "headline": headline(run),
        "summary": table,
        "footnotes": notes,
        "caveats": caveats(run),
        "further": further_answers(run),
    }


def fragment(run: Run) -> str:
    """The answer and its table, for a notebook."""
    return fill(FRAGMENT, **_opening(run))


def write_report(run: Run, results: pd.DataFrame, comparisons: pd.DataFrame, folder: Path) -> Path:
    """Writes the figures, the main table and the page, and returns the page's path."""
    images = [_write_figure(chart, folder / "figures") for chart in charts(run, results)]
    if run.real:
        write_csv(table := summary_table(run), folder / "summary.csv")
        about, cells = with_subject(table)
        write_atomically(folder / "summary.tex", latex_table(cells, _caption(run, about)).encode(errors="replace"))
    write_atomically(folder / "report.html", page(run, comparisons, images).encode(errors="replace"))
    return folder / "report.html"


def _write_figure(chart: Chart, folder: Path) -> Image:
    figure = chart.draw()
    files = render(figure, ["png", "pdf"])
    for suffix, content in files.items():
        write_atomically(folder / f"{chart.name}.{suffix}", content)
    write_csv(figure.numbers, folder / f"{chart.name}.csv")
    width, height = (round(figure.dpi * inches) for inches in figure.get_size_inches())
    data = base64.b64encode(files["png"]).decode()
    return Image(chart.kind, chart.name, figure.get_suptitle(), figure.caption, data, width, height)


def page(run: Run, comparisons: pd.DataFrame, images: Sequence[Image]) -> str:
    models = short_names(x.model for records in (run.real, run.patching, run.interventions) for x in records)
    datasets = short_names(e.eval for e in run.real)
    return fill(
        PAGE,
        **_opening(run),
        subject=" on ".join(filter(None, (listing(models.values(), 3), listing(datasets.values(), 4)))),
        sections=list(_sections(run, images)),
        examples=list(example_tables(run)),
        shaded=shaded_texts(run),
        tests=tables.paper_tests(comparisons) if run.recipe != "default" else pd.DataFrame(),
        settings=pd.DataFrame(list(run.settings.items()), columns=["setting", "value"]),
    )


def _sections(run: Run, images: Sequence[Image]) -> Iterator[dict[str, Any]]:
    for title, kinds, tabulate in _SECTIONS:
        own = [[image for image in images if image.kind == kind] for kind in kinds]
        section = {
            "images": [image for same in own for image in same[:1]],
            "more_images": [image for same in own for image in same[1:]],
            "tables": list(tabulate(run)) if tabulate else [],
        }
        if any(section.values()):
            yield {"title": title, "anchor": title.lower().replace(" ", "-"), **section}
