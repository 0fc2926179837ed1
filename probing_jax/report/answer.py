"""The answer in three lines: is the concept there, at which layer, and is it linear? And the further questions."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from probing_jax.controls.registry import CONTROLS, control_of, look_of, of_evaluation, rivals
from probing_jax.report import causal, details
from probing_jax.report.sentences import ROUTINE, worded
from probing_jax.report.verdicts import how_they_compare, is_it_linear
from probing_jax.report.words import Answers, attributed, distinctions, in_domain, plain
from probing_jax.scores.records import Evaluation, Run, group_by
from probing_jax.stats.comparison import could_copy
from probing_jax.stats.comparison_table import comparable, reference_probe
from probing_jax.stats.estimates import chance, default_metric
from probing_jax.stats.phrases import METRICS, place_name
from probing_jax.stats.places import decoding_probe, is_reversed
from probing_jax.stats.selection import best_layer
from probing_jax.support.findings import as_finding
from probing_jax.support.phrases import listing

DECODABLE, WHERE, LINEAR = "Is the concept decodable?", "Where?", "Is it linear?"


def headline(run: Run) -> dict[str, str]:
    """Question -> its answer. A run without probes has none."""
    if not run.real:
        return {}
    experiments = group_by(run.real, lambda e: e.experiment)

    def of_each(answer: Callable[[Run, Sequence[Evaluation]], str]) -> str:
        said = {name: answer(run, evaluations) for name, evaluations in experiments.items()}
        if len(set(said.values())) == 1:
            return next(iter(said.values()))
        return " ".join(f"In the {name}: {text}" for name, text in said.items())

    return {DECODABLE: of_each(_decodable), WHERE: _where(next(iter(experiments.values()))), LINEAR: of_each(_linear)}


def further_answers(run: Run, in_full: bool = True) -> dict[str, list[str]]:
    """Question -> the paragraphs that answer it. Unless `in_full`, without the detail of what `headline` has said."""
    found: list[tuple[str, str]] = []
    experiments = group_by(run.real, lambda e: e.experiment)
    for name, evaluations in experiments.items():
        own = [*_in_detail(run, evaluations, in_full), *details.best_models(run, evaluations)]
        own += [*_of_controls(run, evaluations), *details.of_examples(evaluations)]
        found += [(question, f"In the {name}: {text}" if len(experiments) > 1 else text) for question, text in own]
    found += [*causal.interventions(run), *causal.patching(run)]
    found += [(ROUTINE[note.kind], worded(note)) for note in map(as_finding, run.notes) if note.kind in ROUTINE]
    return {question: [text for _, text in pairs] for question, pairs in group_by(found, lambda pair: pair[0]).items()}


def _in_detail(run: Run, evaluations: Sequence[Evaluation], in_full: bool) -> Answers:
    if in_full and len(inside := in_domain(evaluations)) > 1:
        question = "Where, in each?"
        yield from attributed({e: [(question, details.location(e))] for e in inside})
    for position, ((a, b), members) in enumerate(_contests(run, evaluations)):
        in_headline = position == 0 and could_copy(members[0], a, b)
        if in_full or not (in_headline or len(members) == 1):  # One evaluation's verdict is in the table.
            yield f"How does the {a} probe compare with the {b} probe?", how_they_compare(run, members, a, b)


def _of_controls(run: Run, evaluations: Sequence[Evaluation]) -> Answers:
    for control in CONTROLS:
        if ran := [e for e in evaluations if control in of_evaluation(run, e)]:
            yield from attributed({e: [(control.question, text) for text in control.answer_each(run, e)] for e in ran})


def _decodable(run: Run, evaluations: Sequence[Evaluation]) -> str:
    if len(evaluations) > 1:
        return " ".join(_in_many(evaluations))
    [e] = evaluations
    decoder = decoding_probe(e)
    probe = decoder or reference_probe(e)
    best = best_layer(e, probe)
    if np.isnan(best.interval[0]):
        return f"This run cannot tell: too few groups of examples have scores from the {probe} probe."
    if not decoder:
        opening = "Only in reverse." if is_reversed(e) else "Not by these probes."
    elif e.probes[decoder].reads_tokens and not all(scores.reads_tokens for scores in e.probes.values()):
        opening = "Yes, from the tokens, but not from a pooled vector."
    else:
        opening = "Yes."
    target = repr(plain(e.label_names[0])) if len(e.label_names) == 1 else f"{len(e.label_names):,} labels"
    return (
        f"{opening} The {probe} probe predicts {target} with {METRICS[best.metric]} {best.score:.3f} on "
        f"{len(e.rows):,} held-out examples. Chance is {chance(e, best.metric):.3f}"
        f"{_best_rival(run, e, best.metric)}."
    )


def _best_rival(run: Run, e: Evaluation, metric: str) -> str:
    baselines = (side for side in rivals(run, e).values() if not control_of(side.e.control).flag)
    scores = {side: best_layer(*side).score for side in baselines if default_metric(*side) == metric}
    top = max(
        (side for side in scores if scores[side] > chance(e, metric) + 0.005), key=scores.__getitem__, default=None
    )
    look = top and look_of(*top)
    return f", and the {look.label} baseline scores {scores[top]:.3f}" if top and look else ""


def _in_many(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    found = [e for e in evaluations if decoding_probe(e)]
    yield "Yes." if len(found) == len(evaluations) else "In part." if found else "Not by these probes."
    for inside, members in group_by(evaluations, lambda e: e.train == e.eval).items():
        setting = "On the dataset that they were trained on" if inside else "On another dataset"
        text = f"{setting}, probes beat chance in {sum(e in found for e in members)} of {len(members)} evaluations"
        reversals = sum(map(is_reversed, members))
        yield f"{text}, and the direction is reversed in {reversals}." if reversals else f"{text}."


def _where(evaluations: Sequence[Evaluation]) -> str:
    inside = in_domain(evaluations)
    if len(inside) == 1:
        return details.location(inside[0])
    if all(len(e.layers) == 1 for e in inside):
        return "Only one layer of each model was probed."
    found = {name: best_layer(e, probe) for e, name in distinctions(inside).items() if (probe := decoding_probe(e))}
    places = [f"{place_name(best.layer, best.head)} ({name})" for name, best in found.items()]
    return f"Best: {listing(places, 4)}." if places else details.NOWHERE


def _contests(run: Run, evaluations: Sequence[Evaluation]) -> list[tuple[tuple[str, str], list[Evaluation]]]:
    """Pairs of probes, with the evaluations over which they are compared. Those that can show non-linearity lead."""
    found = [((a, b), own) for (name, a, b, _), own in comparable(run).items() if name == evaluations[0].experiment]
    return sorted(found, key=lambda each: not could_copy(each[1][0], *each[0]))


def _linear(run: Run, evaluations: Sequence[Evaluation]) -> str:
    for (a, b), members in _contests(run, evaluations):
        if could_copy(members[0], a, b):
            return is_it_linear(run, members, a, b)
    if evaluations[0].task == "tree":
        return "Not tested: structural probes find only a tree that a linear map brings out."
    return "Not tested: that takes a linear and a non-linear probe of the same vectors, such as logistic and mlp."
