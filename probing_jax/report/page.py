"""report.html: one file with no script, which loads nothing from anywhere; and the figures and table beside it."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from probing_jax.controls.registry import comparisons
from probing_jax.report import tables
from probing_jax.report.answer import further_answers, headline
from probing_jax.report.arcs import parsed_sentences
from probing_jax.report.caveats import caveats
from probing_jax.report.examples import example_tables, shaded_texts
from probing_jax.report.figures.canvas import render
from probing_jax.report.figures.charts import Named, charts, sections
from probing_jax.report.figures.forms import draw
from probing_jax.report.latents import latent_blocks, latent_tables, reconstruction_tables
from probing_jax.report.latex import latex_table
from probing_jax.report.summary import footnotes, summary_table, with_subject
from probing_jax.report.tables import Table
from probing_jax.report.template import FRAGMENT, PAGE, fill
from probing_jax.report.words import short_names
from probing_jax.scores.csv_files import write_csv
from probing_jax.scores.records import Run
from probing_jax.support.files import write_atomically
from probing_jax.support.phrases import listing

_TABLES = {
    "Models": lambda run: [*tables.ranking_tables(run), *reconstruction_tables(run)],
    "Slices and labels": tables.slice_tables,
    "Sparse probes": tables.feature_tables,
    "As a monitor": tables.recall_tables,
}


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


def write_report(run: Run, folder: Path) -> Path:
    """Writes the figures, the main table and the page, and returns the page's path."""
    images = [_write_figure(chart, folder / "figures") for chart in charts(run)]
    if run.real:
        write_csv(table := summary_table(run), folder / "summary.csv")
        about, cells = with_subject(table)
        write_atomically(folder / "summary.tex", latex_table(cells, _caption(run, about)).encode(errors="replace"))
    write_atomically(folder / "report.html", page(run, images).encode(errors="replace"))
    return folder / "report.html"


def _write_figure(named: Named, folder: Path) -> Named:
    figure = draw(named.chart)
    files = render(figure, ["png", "pdf"])
    for suffix, content in files.items():
        write_atomically(folder / f"{named.name}.{suffix}", content)
    write_csv(figure.numbers, folder / f"{named.name}.csv")
    return named._replace(caption=figure.caption, png=base64.b64encode(files["png"]).decode())


def page(run: Run, images: Sequence[Named]) -> str:
    models = short_names(x.model for records in (run.real, run.patching, run.interventions) for x in records)
    datasets = short_names(e.eval for e in run.real)
    return fill(
        PAGE,
        **_opening(run),
        subject=" on ".join(filter(None, (listing(models.values(), 3), listing(datasets.values(), 4)))),
        parsed=list(parsed_sentences(run)),
        sections=list(_sections(run, images)),
        folded=list(_folded(run)),
    )


def _folded(run: Run) -> Iterator[tuple[str, str, list[Table], list[dict[str, Any]]]]:
    """The last sections: a title, what to click on, tables and shaded texts."""
    warning = "Content warning: these examples come from the data, and may be offensive or upsetting. Show them."
    yield "Latents", warning, list(latent_tables(run)), list(latent_blocks(run))
    yield "Examples", warning, list(example_tables(run)), shaded_texts(run)
    if run.recipe != "default" and len(tests := tables.paper_tests(comparisons(run))):
        note = "They count cells that share examples as independent, so their p-values are too small."
        yield "The papers' tests", "Wilcoxon and paired t-tests, for replication only", [Table("", tests, note)], []
    settings = pd.DataFrame(list(run.settings.items()), columns=["setting", "value"])
    yield "Settings", "What was run", [Table("", settings)] * bool(run.settings), []


def _sections(run: Run, images: Sequence[Named]) -> Iterator[dict[str, Any]]:
    """Of each kind the first figure shows, and the others are folded."""
    for title, kinds in sections().items():
        own = [[image for image in images if image.kind == kind] for kind in kinds]
        section = {
            "images": [image for same in own for image in same[:1]],
            "more_images": [image for same in own for image in same[1:]],
            "tables": list(_TABLES[title](run)) if title in _TABLES else [],
        }
        if any(section.values()):
            yield {"title": title, "anchor": title.lower().replace(" ", "-"), **section}
