"""The answer in plain words: whether the concept is decodable, where, and whether a non-linear probe adds anything."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from probing_jax.report.caveats import decoding_probe
from probing_jax.report.summary import intervention_findings, patching_findings, rules_out_gain
from probing_jax.report.words import METRICS, short_names, with_interval
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import Comparison, compare, failure_note, fitting_note, unfitted_layers
from probing_jax.stats.comparison_table import comparable, group_by, reference_probe
from probing_jax.stats.estimates import chance, default_metric, estimate, headline_metric
from probing_jax.stats.selection import at_best_layers, best_layer, chosen_honestly
from probing_jax.support.phrases import listing

DECODABLE, WHERE = "Is the concept decodable?", "Where?"


def answer(run: Run) -> dict[str, list[str]]:
    """Question -> the paragraphs that answer it."""
    found: list[tuple[str, str]] = []
    experiments = group_by(run.real, lambda e: e.experiment)
    for name, evaluations in experiments.items():
        own = [*(_one(evaluations[0]) if len(evaluations) == 1 else _many(evaluations))]
        for (experiment, a, b, _), members in comparable(run).items():
            if experiment == name and not members[0].probes[a].linear:
                own.append((f"Does the {a} probe add anything?", _non_linearity(members, a, b)))
        own += _erasure(run, evaluations)
        found += [(question, f"In the {name}: {text}" if len(experiments) > 1 else text) for question, text in own]
    found += [*intervention_findings(run), *patching_findings(run)]
    return {question: [text for _, text in pairs] for question, pairs in group_by(found, lambda pair: pair[0]).items()}


def _one(e: Evaluation) -> Iterator[tuple[str, str]]:
    decoder, metric = decoding_probe(e), default_metric(e)
    probe = decoder or reference_probe(e)
    best = best_layer(e, probe, metric)
    if np.isnan(best.interval[0]):
        yield DECODABLE, f"This run cannot tell: too few groups of examples have scores from the {probe} probe."
        return
    opening = "Not by these probes on these examples." if decoder is None else "Yes."
    if decoder and any(scores.linear for scores in e.probes.values()):
        opening = "Yes, by a linear probe." if e.probes[decoder].linear else "Yes, but no linear probe beat chance."
    text = (
        f"{opening} On {len(e.rows):,} held-out examples the {probe} probe's {METRICS[metric]} is "
        f"{with_interval(best.score, best.interval)}, where chance is {chance(e):.2f}."
    )
    if headline_metric(e) != metric:
        other = best_layer(e, probe)
        text += f" Its {METRICS[other.metric]} is {with_interval(other.score, other.interval)}."
    yield DECODABLE, text
    if decoder and best.chosen_on == "inner split":
        picks = sorted(set(best.by_fold))
        text = (
            f"Best at layer {best.layer} of the {len(e.layers)} probed, chosen on inner splits and not on test scores."
        )
        yield WHERE, text + (f" The folds chose layers {listing(picks)}." if len(picks) > 1 else "")
    elif decoder and best.chosen_on == "test scores":
        yield WHERE, f"Best at layer {best.layer} of the {len(e.layers)} probed, judged by the test scores themselves."
    elif decoder:
        yield WHERE, "Only one layer was probed."


def _many(evaluations: Sequence[Evaluation]) -> Iterator[tuple[str, str]]:
    decoders = {e: decoding_probe(e) for e in evaluations}
    for inside, members in group_by(evaluations, lambda e: e.train == e.eval).items():
        linear = [e.probes[probe].linear for e in members if (probe := decoders[e])]
        setting = (
            "trained and scored on one dataset" if inside else "scored on another dataset than they were trained on"
        )
        text = f"Probes {setting} beat chance in {len(linear)} of {len(members)} evaluations"
        yield DECODABLE, text + (f"; in {sum(linear)} a linear probe does." if linear else ".")
    models, places = short_names(e.model for e in evaluations), []
    for model, members in group_by(evaluations, lambda e: e.model).items():
        layers = {best_layer(e, probe).layer for e in members if len(e.layers) > 1 and (probe := decoders[e])}
        if layers:
            span = f"layer {min(layers)}" if len(layers) == 1 else f"layers {min(layers)} to {max(layers)}"
            places.append(f"{span} of {models[model]}")
    if places:
        yield WHERE, f"Best at {listing(places, 4)}. The table has every evaluation."


def _evidence(c: Comparison) -> str:
    p = "" if np.isnan(c.pvalue) else ", p < 0.001" if c.pvalue < 0.001 else f", p = {c.pvalue:.3f}"
    return f"{with_interval(c.difference, c.interval, '+')}{p}"


def _non_linearity(evaluations: Sequence[Evaluation], a: str, b: str) -> str:
    c, e = compare(evaluations, a, b), evaluations[0]
    better = c.by_layer.loc[c.by_layer["verdict"] == "better", "layer"]
    opening = {
        "better": "Yes.",
        "worse": f"No: it does worse than the {b} probe.",
        "equivalent": f"No: it is within {c.margin} of the {b} probe.",
        "inconclusive": f"This run cannot tell whether it differs from the {b} probe by more than {c.margin}.",
    }[c.verdict]
    if rules_out_gain(c):
        opening = f"No: any gain over the {b} probe is under {c.margin}."
    if c.verdict != "better" and len(better):
        opening = "At some layers only."
    if (c.verdict == "better" or len(better)) and fitting_note(evaluations, b):
        opening = f"It scores higher, but that need not be non-linearity. {fitting_note(evaluations, b)}"
    if failure := failure_note(evaluations, a, b):
        if c.verdict != "better" and not len(better):
            # What the other layers show stands only if the concept is read best at one of them.
            decisive = sum(best_layer(x, b).layer in unfitted_layers(x, a, b) for x in evaluations)
            stands = 2 * decisive < len(evaluations) and (c.verdict != "inconclusive" or rules_out_gain(c))
            opening = "Not where it could be fitted." if stands else "This run cannot tell."
        opening += f" {failure}"
    over = f"{len(evaluations)} evaluations" if len(evaluations) > 1 else "layers" if len(e.layers) > 1 else ""
    text = (
        f"{opening} {f'Averaged over {over}, ' + a if over else a} minus {b} in {METRICS[c.metric]} is {_evidence(c)}."
    )
    if len(evaluations) > 1:
        families = group_by(evaluations, lambda e: e.family)
        if len(families) > 1:
            verdicts = group_by(list(families), lambda name: compare(families[name], a, b).verdict)
            parts = [f"{verdict} for {listing(n or 'unnamed' for n in names)}" for verdict, names in verdicts.items()]
            text += f" By family it is {'; '.join(parts)}."
        counts = Counter(compare([member], a, b).verdict for member in evaluations)
        return f"{text} Taken one by one: {', '.join(f'{count} {verdict}' for verdict, count in counts.most_common())}."
    if len(better) and len(e.layers) > 1:
        where = (
            "every layer" if len(better) == len(e.layers) else f"layer{'s' * (len(better) > 1)} {listing(better, 10)}"
        )
        text += f" Allowing for the number of layers, it is better at {where}."
    if chosen_honestly(e, a, b):
        best = compare([at_best_layers(e)], a, b)
        text += f" With each probe at its own best layer the difference is {_evidence(best)}: {best.verdict}."
    return text


def _erasure(run: Run, evaluations: Sequence[Evaluation]) -> list[tuple[str, str]]:
    outcomes = []
    for e in evaluations:
        erased, shuffled = run.control(e, "erased"), run.control(e, "erased_shuffled")
        if erased is None or shuffled is None:
            continue
        for probe in [p for p, scores in erased.probes.items() if not scores.linear and p in shuffled.probes][:1]:
            metric = default_metric(e)
            left, reference = (estimate(control, probe, metric).mean() for control in (erased, shuffled))
            low, high = (float(bound[0]) for bound in left.interval())
            gap = left.value[0] - reference.value[0]
            survives = bool(low > chance(e) and gap > 1.96 * np.hypot(left.error[0], reference.error[0]))
            text = (
                f"{'Yes' if survives else 'None was shown'}. With all linear information erased, the {probe} probe's "
                f"{METRICS[metric]}{', averaged over layers,' * (len(erased.layers) > 1)} is "
                f"{with_interval(left.value[0], (low, high))}. The same steps on shuffled labels give "
                f"{reference.value[0]:.3f}."
            )
            outcomes.append((survives, text))
    if not outcomes:
        return []
    count = f"In {sum(survives for survives, _ in outcomes)} of {len(outcomes)} evaluations a non-linear probe still"
    summary = f"{count} beats both chance and the same steps on shuffled labels."
    return [("Is any information left after linear erasure?", outcomes[0][1] if len(outcomes) == 1 else summary)]
