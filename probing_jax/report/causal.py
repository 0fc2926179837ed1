"""What patching and interventions show, in sentences and in charts."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from probing_jax.report.figures.series import pages
from probing_jax.report.words import Answers, short_names
from probing_jax.scores import tables
from probing_jax.scores.charts import Chart, Curves, HeatMaps, Scale, Style, style
from probing_jax.scores.records import PatchingGrid, Run, group_by
from probing_jax.stats.phrases import with_interval


def _chosen(p: PatchingGrid) -> str:
    layers = ", ".join(f"{slot} = {layer}" for slot, layer in sorted(p.chosen.items()))
    return f"Chosen layers: {layers}." if layers else ""


def patching(run: Run) -> Answers:
    for p in run.patching:
        text = f"In {p.model} the two prompts move the logit difference from {p.corrupted:.2f} to {p.clean:.2f}."
        yield "What does patching show?", f"{text} {_chosen(p)}".strip()


def patching_charts(run: Run) -> Iterator[Chart]:
    """Of the prefix that the prompts share, where no patch changes anything, only the last tokens are shown."""
    for p in run.patching:
        start = np.argmax(np.abs(p.grid - p.corrupted).max(axis=0) > 1e-3) - 3
        cells = tables.patching_table(Run(patching=[p])).rename(columns={"logit_diff": "value"})
        panel = f"{short_names([p.model])[p.model]}: corrupted {p.corrupted:.2f}, clean {p.clean:.2f}"
        token = cells["token"].str.replace("\n", "\\n") + " (" + cells["position"].astype(str) + ")"
        yield HeatMaps(
            title="logit difference with one block output patched",
            numbers=cells.assign(panel=panel, token=token)[cells["position"] >= start],
            x="layer",
            y="token",
            scales={panel: Scale("logit difference")},
            caption="Each cell is the corrupted run with one block's output at one token taken from the clean run.",
            note=_chosen(p),
        )


def interventions(run: Run) -> Answers:
    """Each probe's direction at the strength nearest 1, beside the random directions at that strength."""
    own = [x for x in run.interventions if x.direction == "probe" and x.strength]
    for (model, train, probe), effects in group_by(own, lambda x: (x.model, x.train, x.probe)).items():
        x = min(effects, key=lambda x: abs(x.strength - 1))
        alike = model, train, x.strength, "random"
        draws = [r for r in run.interventions if (r.model, r.train, r.strength, r.direction) == alike]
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
        yield "Does the model use the direction?", text


def intervention_charts(run: Run) -> Iterator[Chart]:
    models, datasets = (short_names(getattr(x, name) for x in run.interventions) for name in ("model", "train"))
    panels = group_by(run.interventions, lambda x: f"{models[x.model]}, {datasets[x.train]}")
    for page in pages(list(panels)):
        effects = tables.stacked(tables.records_table(panels[name]).assign(panel=name) for name in page)
        random = effects["direction"] == "random"
        series = effects["probe"].mask(random, effects["probe"] + ", random " + effects["draw"].astype(str))
        styles = {probe: style(position) for position, probe in enumerate(effects["probe"].unique())}
        yield Curves(
            title="change in the answer under a shift along a probe",
            numbers=effects.assign(series=series, value=effects["change"], **effects[["low", "high"]].mask(random)),
            x="strength",
            y="change in P(1) - P(0)",
            caption="Strength 1 is the distance between the classes' means along the probe's direction.",
            styles=styles | dict.fromkeys(series[random], Style("#999999", faint=True, label="random, same norm")),
            guides={0: ""},
        )
