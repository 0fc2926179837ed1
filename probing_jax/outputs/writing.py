"""Writing a run's output folder."""

from pathlib import Path

from probing_jax.report.figures.canvas import render
from probing_jax.report.figures.charts import charts
from probing_jax.report.page import page
from probing_jax.scores import tables
from probing_jax.scores.csv_files import write_csv
from probing_jax.scores.records import Run
from probing_jax.scores.storage import save_run
from probing_jax.stats.comparison_table import comparisons_table
from probing_jax.support.files import StrPath, write_atomically


def write_output(run: Run, folder: StrPath) -> Path:
    """Writes the scores, tables, figures and report, replacing files of their names, and returns the report's path.

    Each file appears whole or not at all. The scores come first, since all the rest can be made again from them.
    """
    root = Path(folder).expanduser()
    save_run(run, root)
    results = tables.results_table(run.real)
    write_csv(results, root / "results.csv")
    comparisons = comparisons_table(run, results)
    write_csv(comparisons, root / "comparisons.csv")
    if any(e.control for e in run.evaluations):
        write_csv(tables.controls_table(run, results), root / "controls.csv")
    if run.online:
        write_csv(tables.description_lengths(run), root / "description_length.csv")
        write_csv(tables.learning_curves(run), root / "learning_curve.csv")
    if run.patching:
        write_csv(tables.patching_table(run), root / "patching.csv")
    if run.interventions:
        write_csv(tables.records_table(run.interventions), root / "intervention.csv")
    if run.failures:
        write_csv(tables.records_table(run.failures), root / "failures.csv")
    else:  # An earlier attempt's failures have been made good.
        (root / "failures.csv").unlink(missing_ok=True)
    images = []
    for chart in charts(run, results):
        files = render(chart.draw(), ["png", "pdf"])
        for suffix, content in files.items():
            write_atomically(root / "figures" / f"{chart.name}.{suffix}", content)
        images.append((chart, files["png"]))
    write_atomically(root / "report.html", page(run, comparisons, images).encode(errors="replace"))
    return root / "report.html"
