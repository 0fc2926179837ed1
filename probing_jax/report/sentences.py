"""The wording of each kind of finding. A control words its own."""

from probing_jax.controls.registry import CONTROLS
from probing_jax.stats import phrases
from probing_jax.support.findings import Finding, Sentences
from probing_jax.support.phrases import listed, listing

# The kinds that weaken nothing, with the questions that they answer.
ROUTINE = {"copies_grouped": "Were any examples kept together?"}


def _at_chance(
    count: int, evaluations: int, labels: list[str], classes: list[str], columns: list[str], causes: int
) -> str:
    among = f" in {count} of {evaluations} evaluations" if evaluations > 1 else ""
    read = f"The label{'s were' if len(labels) > 1 else ' was'} {listed(labels, 4)}"
    read += f" (classes {listed(classes, 4)})." if classes else "."
    outlooks = ["This run saw no likely cause: the activations may not hold the concept.", "The likely cause follows."]
    outlook = outlooks[causes] if causes < 2 else f"The {causes} likely causes that this run saw follow."
    return " ".join([f"No probe clearly beats chance{among}.", read, *columns[:3], outlook])


def _patching(model: str, gap: float) -> str:
    how = "barely move the logits" if gap > -0.5 else "move the logits the wrong way"
    return (
        f"The two patching prompts {how} of {model} (by {gap:+.2f}), so layers chosen from them are noise. "
        "Give prompts that the model tells apart (--patch_pairs), or list the layers (--layers)."
    )


def _diverged(probe: str, count: int, certain: bool) -> str:
    cause = "diverged" if certain else "diverged or had one class to train on"
    return f"The means leave out {count} {probe} fit{'s' * (count > 1)} that {cause}."


SENTENCES: Sentences = {
    **phrases.SENTENCES,
    "note": "{text}",
    "skipped": "{name} was skipped: {reason}",
    "patching": _patching,
    "at_chance": _at_chance,
    "reversed": (
        "The direction is reversed in {train} → {eval}: the {probe} probe is clearly below chance, so what marks the "
        "positive class in the first dataset marks the negative class in the second."
    ),
    "groups_straddle": (
        "Related examples of {dataset} lie on both sides of the splits, which inflates scores. --keep_groups keeps "
        "them together."
    ),
    "copies_parted": (
        "{count:,} examples of {dataset} are identical to others, and the given folds or groups part some of them. No "
        "fit trains on a copy of a row that it scores."
    ),
    "left_out_of_training": (
        "{count} training examples of {dataset} are left out, since they share a group with a test one."
    ),
    "not_scored": "{count} {unit}s of {dataset} are not scored, since {train} trains on them.",
    "labels_not_shared": "Labels that the training set lacks are not scored: {labels}.",
    "classes_paired": (
        "The probe for {ours!r} is scored on finding {theirs!r}. If those are opposites, write the labels alike, or "
        "load one dataset with the other class as `positive`."
    ),
    "lost_by_others": "{count} examples of {dataset} are not scored for any model, since some lost them to truncation.",
    "sentences_lost": (
        "{count} further words of {dataset} are not scored, since a model lost a part of their sentence to truncation."
    ),
    "unpaired": "{count} examples of {dataset} have no partner, so {probes} cannot learn from them.",
    "zero_weights": (
        "In {dataset}, the concepts paper's class weights are zero in some folds for labels with too few positives "
        "({labels}). Their scores are those of a probe that learnt none."
    ),
    "few_examples": "Only {count} examples were scored.",
    "few_groups": "The examples form only {count} independent groups, so the intervals are rough.",
    "rare_class": lambda least, classes: f"A rare class, with fewer than {least} examples scored: {listed(classes)}.",
    "one_class_folds": (
        "No fold holds two classes, so probes are compared on accuracy, which also reflects their calibration."
    ),
    "never_scored": "Too rare to score, and left out of the means: {labels}.",
    "partly_scored": "Too rare to score in some folds: {labels}.",
    "diverged": _diverged,
    "no_column": "{dataset} has no column {column!r} to slice by.",
    "recipes_differ": "The combined runs used different recipes: {recipes}.",
    "copies_grouped": (
        "Yes: {count:,} of {examples:,} examples of {dataset} are copies or near-copies of others. They form "
        "{groups:,} groups, each of which shares a fold. group_copies (--group_copies=none) turns this off."
    ),
}


def worded(finding: Finding) -> str:
    of_controls = {kind: text for control in CONTROLS for kind, text in control.sentences.items()}
    text = finding.worded({**SENTENCES, **of_controls})
    names = [f"“{name}”" for name in finding.where]
    return f"{text} [{listing(names, 3)}]" if names else text
