"""How a probe compares with the linear reference: in a word, as an answer to "is it linear?", and in detail."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from probing_jax.controls.registry import compare_probes, is_blind
from probing_jax.report.words import place_names, unit_of
from probing_jax.scores.records import Evaluation, Run, group_by
from probing_jax.stats.comparison import (
    Comparison,
    below_its_best,
    compare,
    could_copy,
    evidence,
    mixed_note,
    unfitted_layers,
)
from probing_jax.stats.phrases import METRICS
from probing_jax.stats.places import decoding_probe
from probing_jax.stats.selection import at_best_layers, best_layer
from probing_jax.support.phrases import listing


def verdict(c: Comparison) -> str:
    if c.at_chance:
        return "neither beats chance"
    return ("no better" if _rules_out_gain(c) else c.verdict) + " (on the margin)" * c.on_margin


def _rules_out_gain(c: Comparison) -> bool:
    """Whether an inconclusive comparison leaves open only "worse" and "equivalent"."""
    return c.verdict == "inconclusive" and c.interval[1] <= c.margin and not c.blind and not c.at_chance


def is_it_linear(run: Run, evaluations: Sequence[Evaluation], a: str, b: str) -> str:
    """By the non-linear probe `a` against the linear `b`."""
    c = compare_probes(run, evaluations, a, b)
    if np.isnan(c.difference):
        return f"This run cannot tell: the {a} and {b} probes have no scores in common."
    scores = f"{METRICS[c.metric]} {c.scores[0]:.3f} against {c.scores[1]:.3f}{_averaged(evaluations)}"
    text = f"{_conclusion(run, evaluations, c)} ({scores})."
    close_call = f"That is on the margin of {c.margin:.2g}, so another run may say otherwise."
    return " ".join(filter(None, [text, mixed_note(c), close_call * c.on_margin]))


def _conclusion(run: Run, evaluations: Sequence[Evaluation], c: Comparison) -> str:
    a, b = c.a, c.b
    better_at = np.flatnonzero(c.by_layer["verdict"] == "better")
    if c.verdict == "mixed":
        return "Mixed: no one answer holds"
    if c.verdict == "better" or len(better_at):
        if below_its_best(evaluations, b):
            return f"This run cannot tell: the {a} probe scores higher, but the {b} probe is not solved to its optimum"
        if c.verdict == "better":
            return f"No: the {a} probe beats the {b} probe"
        return f"Not everywhere: the {a} probe is better at {place_names(evaluations[0], better_at)}, but not overall"
    if not any(map(decoding_probe, evaluations)):
        return "This run cannot tell, since no probe beats chance"
    # A failure at other layers leaves the answer standing, if the concept is read best where both probes fitted.
    if 2 * sum(best_layer(e, b).layer in unfitted_layers(e, a, b) for e in evaluations) >= len(evaluations):
        return f"This run cannot tell: the {a} probe failed to fit"
    if 2 * sum(is_blind(run, e, a, b) for e in evaluations) > len(evaluations):
        return f"This run cannot tell: the {a} probe gains nothing, but it also missed a planted non-linear concept"
    if c.verdict in ("equivalent", "worse") or _rules_out_gain(c):
        return f"Yes, as far as a non-linear probe can tell: the {a} probe is no better than the {b} probe"
    return f"This run cannot tell: the {a} probe is not clearly better, but may gain up to {c.interval[1]:.3f}"


def _averaged(evaluations: Sequence[Evaluation]) -> str:
    if len(evaluations) > 1:
        return f", mean over {len(evaluations)} evaluations"
    return f", mean over {unit_of(evaluations[0])}s" * (len(evaluations[0].layers) > 1)


def how_they_compare(run: Run, evaluations: Sequence[Evaluation], a: str, b: str) -> str:
    c = compare_probes(run, evaluations, a, b)
    e = evaluations[0]
    sentences = [f"{verdict(c).capitalize()}. Its {METRICS[c.metric]} is {evidence(c)}{_averaged(evaluations)}."]
    sentences.append(mixed_note(c))
    sentences += _by_layer(e, c) if len(evaluations) == 1 else _by_evaluation(run, evaluations, a, b)
    if e.probes[b].linear and not e.probes[a].linear and not could_copy(e, a, b):
        sentences.append(
            f"The two probes {'read tokens and a pooled vector' if e.probes[a].reads_tokens else 'pool differently'}, "
            "so this compares ways of pooling, and does not show whether the concept is linear."
        )
    return " ".join(filter(None, sentences))


def _by_layer(e: Evaluation, c: Comparison) -> list[str]:
    if len(e.layers) == 1:
        return []
    unit = unit_of(e)
    sentences = []
    if len(better := np.flatnonzero(c.by_layer["verdict"] == "better")):
        where = f"every {unit}" if len(better) == len(e.layers) else place_names(e, better)
        sentences.append(f"Corrected for the number of {unit}s, it is better at {where}.")
    best = compare([at_best_layers(e)], c.a, c.b)
    outcome = "inconclusive" if c.blind and best.verdict != "better" else verdict(best)
    return [*sentences, f"With each probe at its own best {unit} it is {evidence(best)}: {outcome}."]


def _by_evaluation(run: Run, evaluations: Sequence[Evaluation], a: str, b: str) -> list[str]:
    sentences = []
    families = group_by(evaluations, lambda e: e.family)
    if 1 < len(families) < len(evaluations):
        verdicts = group_by(list(families), lambda name: compare_probes(run, families[name], a, b).verdict)
        parts = [f"{word} for {listing(name or 'unnamed' for name in names)}" for word, names in verdicts.items()]
        sentences.append(f"By family it is {'; '.join(parts)}.")
    counts = Counter(verdict(compare_probes(run, [e], a, b)) for e in evaluations)
    return [*sentences, f"Taken one by one: {', '.join(f'{count} {word}' for word, count in counts.most_common())}."]
