"""Flags that a run will not use. A flagfile may well hold some, so they are pointed out and not refused."""

from collections.abc import Iterator

from absl.flags import FlagValues

from probing_jax.cli.flags import TOPICS
from probing_jax.cli.parsing import changed
from probing_jax.cli.settings import recipe


def unused_flags(f: FlagValues) -> Iterator[str]:
    """A warning for each reason why flags that were set have no effect."""
    left = set(changed(f))
    for names, reason in _reasons(f):
        if unused := sorted(left & names):
            left -= names
            yield f"Warning: {', '.join(f'--{name}' for name in unused)} will not be used, since {reason}."


def _topics(*topics: str) -> set[str]:
    return {name for topic in topics for name, *_ in TOPICS[topic]}


def _reasons(f: FlagValues) -> Iterator[tuple[set[str], str]]:
    experiments, fitting = set(f.experiment), _topics("Splits", "Probes") | {"controls", "refit", "recipe"}
    if "combine" in experiments:
        choices = {"models", "datasets", "layers", "probes"}
        yield fitting | choices | _topics("Your files", "Extraction"), "combining fits nothing"
    if "score" in experiments:
        labels = _topics("Your files") - {"text_column", "sheet", "trim"}
        yield (
            fitting | labels | _topics("Extraction") - {"api_base_url"},
            "scoring follows the saved run, on every text",
        )
    if f.activations:
        yield _topics("Extraction") | {"trim", "deduplicate", "lexicon"}, "the activations are given"
        yield {"keep_groups"}, "the groups of given activations are always kept together"
    elif recipe(f).site in ("embeddings", "final"):
        yield {"layers"}, f"--site={recipe(f).site} has one layer (--site=residual has all)"
    if experiments == {"patching"}:
        reading = _topics("Your files", "Extraction") - {"dtype", "revision", "blocks"}
        yield fitting | reading | {"datasets", "probes"}, "patching reads its own prompts as they stand"
    if "transfer" not in experiments:
        yield {"eval_datasets", "eval_rows", "group_table"}, "--experiment has no transfer"
    if f.holdout is not None or not experiments & {"sweep", "intervene"}:
        yield {"folds"}, "one held-out part is scored in place of folds"
    if "intervene" not in experiments:
        yield _topics("Patching and intervention") - {"patch_pairs", "answers", "answer_space"}, "nothing is steered"
    if "patching" not in experiments and f.layers != "patching":
        yield {"patch_pairs"}, "nothing is patched"
