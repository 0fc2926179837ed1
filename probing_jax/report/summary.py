"""Each probe at its best layer and against the linear reference: the main table, and the terminal's summary."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from probing_jax.controls.registry import compare_probes, control_of, look_of, rivals
from probing_jax.report.answer import further_answers, headline
from probing_jax.report.caveats import caveats
from probing_jax.report.verdicts import verdict
from probing_jax.report.words import data_name, model_names, plain, plotted_metric, unit_of
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import Comparison, unfitted_layers
from probing_jax.stats.comparison_table import probe_pairs
from probing_jax.stats.estimates import chance, default_metric
from probing_jax.stats.phrases import METRICS, with_interval
from probing_jax.stats.selection import best_layer

_TERMINAL_ROWS, _TERMINAL_ANSWERS = 20, 4


def summary_table(run: Run) -> pd.DataFrame:
    """Text cells: a row for each evaluation and probe, and then for each of its baselines."""
    models = model_names(run.real)
    rows = []
    for e in run.real:
        about = {"experiment": e.experiment, "model": models[e.title], "data": data_name(e)}
        rows += [{**about, **row} for row in (*_probe_rows(run, e), *_rival_rows(run, e))]
    table = pd.DataFrame(rows).fillna("")
    return table.drop(columns="experiment") if rows and table["experiment"].nunique() == 1 else table


def _probe_rows(run: Run, e: Evaluation) -> Iterator[dict[str, str]]:
    references = dict(probe_pairs(e))
    mean = "mean " * any(len(each.layers) > 1 for each in run.real)
    for probe in e.probes:
        best = best_layer(e, probe)
        place = f"{best.layer}" if best.head is None else f"{best.layer}, head {best.head}"
        row = {"probe": probe, "best layer": place, **_score_cells(run, e, e, probe)}
        if probe in references:
            c = compare_probes(run, [e], probe, references[probe])
            row[f"{mean}{METRICS[c.metric]} vs {c.b}"] = _outcome(e, c)
        yield row


def _rival_rows(run: Run, e: Evaluation) -> Iterator[dict[str, str]]:
    for holder, probe in rivals(run, e).values():
        logits = holder.probes[probe].logits[0, 0, holder.folds == holder.fold_ids[0]]
        # A long table leaves what gives all examples one score to its column of chance.
        if (look := look_of(holder, probe)) and (len(run.real) == 1 or (logits != logits[0]).any()):
            name = look.label if control_of(holder.control).flag else f"{look.label} ({holder.control})"
            yield {"probe": name, **_score_cells(run, e, holder, probe)}


def _score_cells(run: Run, e: Evaluation, holder: Evaluation, probe: str) -> dict[str, str]:
    """In the metric of `e`, and under a paper's recipe also in the paper's."""
    best = best_layer(holder, probe, holder.probes[probe].metric or default_metric(e))
    if e.task == "tree":
        spearman = best_layer(holder, probe, "spearman")
        return {
            "metric": METRICS[best.metric],
            "score (95%)": with_interval(best.score, best.interval),
            "chance": with_interval(chance(e, best.metric)),
            "Spearman (95%)": with_interval(spearman.score, spearman.interval),
        }
    cells = {f"{METRICS[best.metric]} (95%)": with_interval(best.score, best.interval)}
    cells["chance"] = "" if np.isnan(chance(e)) else f"{chance(e):.3f}"
    if (papers := plotted_metric(run, e)) != best.metric:
        cells[METRICS[papers]] = with_interval(best_layer(holder, probe, papers).score)
    return cells


def _outcome(e: Evaluation, c: Comparison) -> str:
    if np.isnan(c.difference):
        return "not scored"
    word = verdict(c)
    if unfitted := unfitted_layers(e, c.a, c.b):
        word = "failed to fit" if len(unfitted) == len(e.layers) else word.replace("no better", c.verdict)
    return f"{c.scores[0]:.3f} vs {c.scores[1]:.3f}: {word}"


def footnotes(run: Run) -> list[str]:
    """What the table's scores mean, where a reader would take them for those of the layer beside them."""
    deep = [e for e in run.real if len(e.layers) > 1]
    units = " or ".join(dict.fromkeys(map(unit_of, deep)))
    notes = [f"Each example is scored at a {units} that was chosen without it."] * bool(deep)
    if any(map(probe_pairs, deep)):
        notes.append(f"Verdicts compare the means over all {units}s.")
    return notes


def with_subject(table: pd.DataFrame) -> tuple[list[str], pd.DataFrame]:
    """A line for the model or the data that all rows share, if any, and the table without those columns."""
    shared = [name for name in ("model", "data") if name in table and table[name].nunique() == 1]
    return [", ".join(table[shared].iloc[0])] if shared else [], table.drop(columns=shared)


def closing_table(run: Run) -> str:
    """For the terminal: the answer, the scores, the further questions, and all that weakens them."""
    blocks = [[f"{question} {text}" for question, text in headline(run).items()], _table_lines(run), _further(run)]
    if weaknesses := caveats(run):
        blocks.append(["What weakens this:", *(f"- {text}" for text in weaknesses)])
    return "\n\n".join("\n".join(plain(line, 1000) for line in block) for block in blocks if block)


def _table_lines(run: Run) -> list[str]:
    table = summary_table(run)
    if table.empty:
        return []
    lines, table = with_subject(table)
    shown = table.head(_TERMINAL_ROWS)
    cells = [[plain(cell, 50) for cell in row] for row in (shown.columns, *shown.to_numpy())]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if len(table) > len(shown):
        lines.append(f"... and {len(table) - len(shown)} more rows in the report")
    return lines + footnotes(run)


def _further(run: Run) -> list[str]:
    lines = []
    for question, paragraphs in further_answers(run, in_full=False).items():
        if len(paragraphs) == 1:
            lines.append(f"{question} {paragraphs[0]}")
        else:
            lines += [question, *(f"  {text}" for text in paragraphs[:_TERMINAL_ANSWERS])]
        if len(paragraphs) > _TERMINAL_ANSWERS:
            lines.append(f"  ... and {len(paragraphs) - _TERMINAL_ANSWERS} more in the report")
    return lines
