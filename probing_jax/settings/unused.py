"""Flags that a run will not use. A flagfile may well hold some, so they are pointed out and not refused."""

import os
from collections.abc import Iterator

from probing_jax.activations.extraction import ONE_LAYER_SITES
from probing_jax.models.replies import GENERATION_OPTIONS, Sampling
from probing_jax.settings import stages
from probing_jax.settings.fields import Settings
from probing_jax.settings.stages.data import COLUMNS, FOR_TEXTS, LAYOUTS
from probing_jax.settings.study import Study


def unused_flags(study: Study) -> Iterator[str]:
    """A sentence for each reason why flags that were set have no effect."""
    left = set(study.changed)
    for names, reason in _reasons(study):
        if unused := sorted(left & names):
            left -= names
            yield f"{', '.join(f'--{name}' for name in unused)} will not be used, since {reason}."


def _names(*groups: type[Settings]) -> set[str]:
    return {name for group in groups for name, declared in group.flags().items() if not declared.local}


def _reasons(study: Study) -> Iterator[tuple[set[str], str]]:
    experiments = set(study.run.experiment)
    fitting = _names(stages.SplitSettings, stages.ProbeSettings, stages.ControlSettings) - {"probes"} | {"recipe"}
    files = _names(stages.DataSettings) | {"activations", "labels"}
    reading = _names(stages.ModelSettings) - {"layers"}
    sampling = set(vars(Sampling())) - {"seed"}
    if "generate" in experiments:
        needed = {*FOR_TEXTS, *GENERATION_OPTIONS, *sampling, "class_files", "group_column", "seed"}
        yield (fitting | files | reading | {"layers", "probes"}) - needed, "generating reads and fits nothing"
    else:
        yield sampling, "no replies are generated"
    if "score" not in experiments:
        yield {"fpr", "confidence"}, "no texts are scored"
    if "combine" in experiments:
        yield fitting | files | reading | {"models", "datasets", "layers", "probes"}, "combining fits nothing"
    if "score" in experiments:
        needed = {*FOR_TEXTS, "class_files", "keep_columns", "label_columns", "group_column", "trim", "api_base_url"}
        yield (fitting | files | reading) - needed - {"all_layers"}, "scoring follows the saved run, on every text"
    if study.run.activations is not None:
        is_pooled_here = study.data.file_column or os.path.isdir(str(study.run.activations)[:4096])
        yield (
            reading - ({"pooling"} if is_pooled_here else set()) | {*LAYOUTS, "deduplicate", "lexicon"},
            "the activations are given",
        )
        yield {"keep_groups"}, "the groups of given activations are always kept together"
        if not isinstance(study.run.labels, str):
            yield set(COLUMNS) - {"task", "positive"}, "the labels are not in a file"
    elif set(sites := study.model.site) <= set(ONE_LAYER_SITES):
        yield {"layers"}, f"--site={sites[0]} has one layer (--site=residual has all)"
    if not study.model.sae:
        yield {"sae_check"}, "there is no --sae"
    if study.run.activations is None:
        yield {"layer_ids"}, "no activations are given"
    if experiments == {"patching"}:
        loading = {"dtype", "quantize", "revision", "blocks"}
        yield (
            fitting | files | (reading - loading) | {"datasets", "probes"},
            "patching reads its own prompts as they stand",
        )
        yield set() if study.model.layers == "patching" else {"layers"}, "patching covers every layer"
    if "score" not in experiments and "openai:" not in str(study.changed.get("models")):
        yield {"api_base_url"}, "no model is an embedding API"
    if "transfer" not in experiments:
        yield {"eval_datasets", "eval_rows", "group_table"}, "--experiment has no transfer"
    if study.splits.holdout is not None or not experiments & {"sweep", "intervene"}:
        official = study.splits.holdout is None and isinstance(study.splits.folds, str)  # Which a transfer uses anyway.
        yield {"resplit"} if official else {"folds", "resplit"}, "one held-out part is scored in place of folds"
    if not study.controls.shots:
        yield {"draws"}, "--shots is not given"
    if study.splits.repeats == 1:
        yield {"resplit"}, "--repeats is 1"
    if "transfer" not in experiments and not isinstance(study.splits.folds, str):
        yield {"split_column"}, "a sweep makes its own folds unless --folds=official"
    if "intervene" not in experiments:
        yield _names(stages.InterventionSettings) - {"patch_pairs", "answers", "answer_space"}, "nothing is steered"
    if not study.patches:
        yield {"patch_pairs"}, "nothing is patched"
    if not study.patches and "intervene" not in experiments:
        yield {"answers", "answer_space"}, "nothing is patched or steered"
