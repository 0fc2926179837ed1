"""Each probe at its best layer and against the linear reference: the table of the report and of the terminal."""

import numpy as np
import pandas as pd

from probing_jax.report.caveats import caveats
from probing_jax.report.words import METRICS, data_name, plain, short_names, with_interval
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import Comparison, compare, unfitted_layers
from probing_jax.stats.comparison_table import comparable, probe_pairs
from probing_jax.stats.estimates import default_metric
from probing_jax.stats.selection import best_layer

_TERMINAL_ROWS = 24


def summary_table(run: Run) -> pd.DataFrame:
    """Text cells, one row per evaluation and probe."""
    models, rows = short_names(e.model for e in run.real), []
    over = ", mean over layers" if any(len(e.layers) > 1 for e in run.real) else ""
    for e in run.real:
        pairs = dict(probe_pairs(e))
        for probe in e.probes:
            best = best_layer(e, probe)
            row = {
                "experiment": e.experiment,
                "model": models[e.model],
                "data": data_name(e),
                "probe": probe,
                "best layer": f"{best.layer}{'*' if best.chosen_on == 'test scores' else ''}",
                f"{METRICS[best.metric]} (95%)": with_interval(best.score, best.interval),
            }
            if (ranking := default_metric(e)) != best.metric:  # With a rare class, accuracy is high for any probe.
                row[METRICS[ranking]] = with_interval(best_layer(e, probe, ranking).score, (np.nan, np.nan))
            if probe in pairs:
                c = compare([e], probe, pairs[probe])
                outcome = f"{_outcome(e, c)}, {c.difference:+.3f} {METRICS[c.metric]}"
                row[f"vs {c.b}{over}"] = outcome if pd.notna(c.difference) else "not scored"
            rows.append(row)
    table = pd.DataFrame(rows).fillna("")
    return table.drop(columns="experiment") if rows and table["experiment"].nunique() == 1 else table


def _outcome(e: Evaluation, c: Comparison) -> str:
    if unfitted := unfitted_layers(e, c.a, c.b):
        return "failed to fit" if len(unfitted) == len(e.layers) else c.verdict
    return "no better" if rules_out_gain(c) else c.verdict


def footnotes(run: Run) -> list[str]:
    """What the table's scores mean, where a reader would take them for those of the layer beside them."""
    best, notes = [best_layer(e, probe) for e in run.real for probe in e.probes], []
    if any(set(each.by_fold) != {each.layer} for each in best):
        notes.append("Each fold is scored at the layer that its own inner split chose, which may not be the best one.")
    if any(each.chosen_on == "test scores" for each in best):
        notes.append("* chosen on test scores, so the score is optimistic")
    return notes


def rules_out_gain(c: Comparison) -> bool:
    """Whether an inconclusive comparison leaves open only "worse" and "equivalent"."""
    return c.verdict == "inconclusive" and c.interval[1] <= c.margin


def closing_table(run: Run) -> str:
    """For the terminal: the scores, the other findings, and all that weakens them."""
    table, lines = summary_table(run), []
    if len(table):
        shown = table.head(_TERMINAL_ROWS)
        if (shown[["model", "data"]].nunique() == 1).all():
            lines.append(f"{shown['model'][0]}, {shown['data'][0]}")
            shown = shown.drop(columns=["model", "data"])
        cells = [[plain(cell, 40) for cell in row] for row in (shown.columns, *shown.to_numpy())]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        if len(table) > len(shown):
            lines.append(f"... and {len(table) - len(shown)} more rows in the report")
        lines += footnotes(run)
    for (experiment, a, b, metric), evaluations in comparable(run).items():
        if len(evaluations) > 1:
            c = compare(evaluations, a, b)
            difference = with_interval(c.difference, c.interval, "+")
            lines.append(f"Whole {experiment}, {a} vs {b}: {c.verdict}, {difference} {METRICS[metric]}")
    lines += [line for _, line in (*patching_findings(run), *intervention_findings(run))][:_TERMINAL_ROWS]
    if weaknesses := caveats(run):
        lines += ["What weakens this:", *(f"- {text}" for text in weaknesses)]
    return "\n".join(plain(line, 1000) for line in lines)


def patching_findings(run: Run) -> list[tuple[str, str]]:
    found = []
    for p in run.patching:
        layers = ", ".join(f"{slot} = {layer}" for slot, layer in sorted(p.chosen.items()))
        text = f"In {p.model} the two prompts move the logit difference from {p.corrupted:.2f} to {p.clean:.2f}."
        found.append(("What does patching show?", text + (f" Chosen layers: {layers}." if layers else "")))
    return found


def intervention_findings(run: Run) -> list[tuple[str, str]]:
    """Each probe's direction at the strength nearest 1, beside the random directions at that strength."""
    found = []
    own = [x for x in run.interventions if x.direction == "probe" and x.strength]
    for model, train, probe in dict.fromkeys((x.model, x.train, x.probe) for x in own):
        same = [x for x in run.interventions if (x.model, x.train) == (model, train) and x.strength]
        x = min((x for x in same if x.probe == probe and x.direction == "probe"), key=lambda x: abs(x.strength - 1))
        draws = [r for r in same if r.direction == "random" and r.strength == x.strength]
        random = [abs(r.change) for r in [r for r in draws if r.probe == probe] or draws]
        text = (
            f"In {model}, a shift of strength {x.strength:g} along the {probe} probe's direction for {train} changes "
            f"P(1) - P(0) by {with_interval(x.change, (x.low, x.high), '+')}"
            + (f", {x.share:.0%} of the natural gap between the classes." if pd.notna(x.share) else ".")
        )
        if random:
            beyond = "more" if max(x.low, -x.high) > max(random) else "not clearly more"
            text += f" That is {beyond} than random directions do ({len(random)} tried, at most {max(random):.3f})."
        if x.change * x.strength < 0:
            text += " It goes the opposite way to the shift, so it is no sign that the model reads this direction."
        found.append(("Does the model use the direction?", text))
    return found
