"""What patching and interventions show, as (question, sentences)."""

import pandas as pd

from probing_jax.scores.records import Run
from probing_jax.stats.phrases import with_interval


def patching(run: Run) -> list[tuple[str, str]]:
    found = []
    for p in run.patching:
        layers = ", ".join(f"{slot} = {layer}" for slot, layer in sorted(p.chosen.items()))
        text = f"In {p.model} the two prompts move the logit difference from {p.corrupted:.2f} to {p.clean:.2f}."
        found.append(("What does patching show?", text + (f" Chosen layers: {layers}." if layers else "")))
    return found


def interventions(run: Run) -> list[tuple[str, str]]:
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
