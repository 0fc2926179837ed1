"""The sweep: cross-validation on every layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probing_jax.activations.aligned import Aligned
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.results.result import Result
from probing_jax.scores.combining import NAMELESS
from probing_jax.settings.study import Study, refuse_folds_with_holdout
from probing_jax.studies.from_arrays import (
    ActivationsLike,
    LabelsLike,
    check_names,
    dataset_for,
    is_join,
    labelled_activations,
)
from probing_jax.studies.runner import run_call
from probing_jax.support.files import StrPath

_TYPES = "control_column"


def sweep(
    x: ActivationsLike | Mapping[str, ActivationsLike] | Sequence[tuple],
    labels: LabelsLike | None = None,
    probes: Sequence[str | Probe] | str | Probe | None = None,
    recipe: str = "default",
    folds: int | str | ArrayLike | None = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
    *,
    layers: Sequence[int] | int | str = "all",
    task: str | None = None,
    holdout: float | None = None,
    repeats: int = 1,
    resplit: bool = False,
    group_copies: str | None = None,
    controls: Sequence[str] = ("baselines",),
    control_column: str | ArrayLike | None = None,
    all_layers: Sequence[str] | str = (),
    shots: Sequence[int] | int = (),
    draws: int = 10,
    slice_columns: Sequence[str] | str = (),
    keep_columns: Sequence[str] | str = (),
    texts: Sequence[str] | None = None,
    name: str | None = None,
    refit: bool = False,
    output_dir: StrPath | None = None,
    memory_gb: float | None = None,
    precision: str = "auto",
    progress: bool | None = None,
) -> Result:
    """Cross-validates probes on every layer.

    Args:
        x: a dump, `Tokens`, or a NumPy, JAX or PyTorch array or memory map of shape [layers, examples, width],
            [examples, width] or [layers, heads, examples, width]. Several in a dict are probed on the same folds, and
            their names go under `model`. Without `labels`, a list of (activations, labels) to join into one dataset.
        labels: a Dataset, which brings its task, classes, groups, texts and name; or [examples] or [examples, labels],
            with NaN where one is missing.
        probes: names, which the recipe sets up, or specs such as `Logistic(C=1.0)`. By default "logistic" ("ridge"
            for regression) and "mlp".
        recipe: "default", "toxicity" or "concepts".
        folds: a count (by default the recipe's: 5, or 4 for "concepts"), one fold id per example, "official" for
            a Dataset's own split, or "dev" to score that split's dev rows.
        groups: one id per example; those that share one share a fold.
        seed: for the splits and the training.
        layers: "all", or the layers to probe; negative ones count from the end.
        task: "binary", "multilabel", "multiclass" or "regression", where the labels do not show it.
        holdout: score one held-out share of the examples, in place of folds.
        repeats: how many seeds to train with, counting up from `seed`.
        resplit: give each of those seeds folds of its own.
        group_copies: "near" keeps identical rows and near-copies in one fold, unless groups or folds are given;
            "identical" only the first; "none" only duplicate texts. By default the recipe's.
        controls: any of "baselines", "shuffled", "control_task", "mdl", "erasure" and "planted"; "all"; or "none".
        control_column: the control task draws a label for each value of this: a Dataset's column, or one value per
            example. By default it does so for each word type.
        all_layers: "stack", "mix" or both: each linear probe on all layers at once, against the best single one.
        shots, draws: also fit the linear probes on so many examples of each class, drawn so often in each fold.
        slice_columns, keep_columns: a Dataset's columns, to give scores by, or to carry into `examples`.
        texts: one per example, for the baselines and the report. Duplicates then share a fold.
        name: of the examples, in the results; by default the Dataset's, or "data".
        refit: also fit on all examples, for `result.probe` and `load_probe`.
        output_dir: a folder for the probes, tables and report. The same call resumes from it.
        memory_gb: what the arrays may take on each device; by default half of its memory.
        precision: "float32", "tensorfloat32" or "bfloat16", for the products in gradient training. "auto" is the
            quickest that each probe tolerates on this device.
        progress: whether to show a progress bar; by default only on a terminal.

    Returns:
        The held-out scores, with their tests and figures and the fitted probes.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
    >>> probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"]).best_layer().layer
    1
    """
    refuse_folds_with_holdout(folds, holdout)
    flags: dict[str, Any] = {"folds": folds, "holdout": holdout, "seed": seed, "repeats": repeats}
    flags |= {"probes": probes, "recipe": recipe, "controls": controls, "refit": refit}
    flags |= {"all_layers": all_layers, "shots": shots, "draws": draws}
    flags |= {"output_dir": output_dir, "memory_gb": memory_gb, "precision": precision, "progress": progress}
    types = np.asarray(control_column) if np.ndim(control_column) else None  # type: ignore[arg-type]
    flags |= {
        "resplit": resplit,
        "group_copies": group_copies,
        "slice_columns": slice_columns,
        "keep_columns": keep_columns,
    }
    study = Study(**flags, control_column=control_column if types is None else _TYPES)  # type: ignore[arg-type]
    if labels is not None:
        named: Mapping = x if isinstance(x, Mapping) else {None: x}
        if isinstance(x, Mapping):
            check_names(x, "x")
        examples = dataset_for(next(iter(named.values())), labels, name, task, groups, texts)
        models = {model: Aligned.of(values, len(examples), layers=layers) for model, values in named.items()}
    elif is_join(x) and groups is None and texts is None:
        examples, joined = labelled_activations(x, name or "", task, layers)  # type: ignore[arg-type]
        models, labels = {None: joined}, examples
    else:
        raise InputError("Give labels, or as x a list of (activations, labels) or (activations, labels, groups).")
    # Labels that leave out what a dump lost suit another dump only if it lost the same.
    left_out = {
        tuple(each.dump.metadata.lost) for each in models.values() if each.dump is not None and not len(each.lost)
    }
    if len(left_out - {()}) > 1 or any(len(each.kept) + len(each.lost) != len(examples) for each in models.values()):
        sizes = [each.x.examples for each in models.values()]
        raise InputError(f"The activations in x must all be of the same examples, but they have {sizes} rows.")
    if types is not None:
        if types.shape != (len(examples),):
            raise InputError(f"control_column needs a value for each of {len(examples)} examples, not {types.shape}.")
        examples = replace(examples, columns={**examples.columns, _TYPES: types})
    activations = {model: {examples.name: each} for model, each in models.items()}
    # The first release's folders record no name, and their examples are called "data".
    dataset = None if examples.name == NAMELESS else examples.name
    return run_call(study, {examples.name: examples}, activations, {examples.name: labels}, dataset=dataset)
