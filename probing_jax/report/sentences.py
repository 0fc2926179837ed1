"""The wording of each kind of finding. A control words its own."""

from probing_jax.controls.registry import CONTROLS
from probing_jax.support.findings import Finding
from probing_jax.support.phrases import listing

# Format strings over a finding's facts. A list among those is written as its first few items.
SENTENCES = {
    "note": "{text}",
    "skipped": "{name} was skipped: {reason}",
    "patching": "{model}: {text}",
    "at_chance": "No probe clearly beats chance{among}. {read} {outlook}",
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
    "lost_by_others": "{count} examples of {dataset} are not scored for any model, since some lost them to truncation.",
    "unpaired": "{count} examples of {dataset} have no partner, so {probes} cannot learn from them.",
    "zero_weights": (
        "In {dataset}, the concepts paper's class weights are zero in some folds for labels with too few positives "
        "({labels}). Their scores are those of a probe that learnt none."
    ),
    "few_examples": "Only {count} examples were scored.",
    "few_groups": "The examples form only {count} independent groups, so the intervals are rough.",
    "rare_class": "A rare class, with fewer than {least} examples scored: {classes}.",
    "one_class_folds": (
        "No fold holds two classes, so probes are compared on accuracy, which also reflects their calibration."
    ),
    "never_scored": "Too rare to score, and left out of the means: {labels}.",
    "partly_scored": "Too rare to score in some folds: {labels}.",
    "diverged": "The means leave out {count} {probe} {fits} that {cause}.",
    "not_converged": "{text}",
    "failed_to_fit": "{text}",
}


def worded(finding: Finding) -> str:
    sentences = SENTENCES | {kind: text for control in CONTROLS for kind, text in control.sentences.items()}
    facts = {name: listing(fact) if isinstance(fact, list) else fact for name, fact in finding.facts.items()}
    text = sentences[finding.kind].format(**facts)
    names = [f"“{name}”" for name in finding.where]
    return f"{text} [{listing(names, 3)}]" if names else text
