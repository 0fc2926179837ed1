"""The sweep: cross-validation on every layer."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from probing_jax.activations.layers import Activations
from probing_jax.errors import InputError
from probing_jax.flags.study import Study, refuse_folds_with_holdout
from probing_jax.outputs.result import Result
from probing_jax.plans.cross_validation import plan_sweep
from probing_jax.plans.given import Given, Labels, Slab, check_names, examples_for, fit_given, origin_of
from probing_jax.probes.base import Probe
from probing_jax.scores.combining import NAMELESS
from probing_jax.support.files import StrPath


def sweep(
    x: Slab | Mapping[str, Slab],
    labels: Labels,
    probes: Sequence[str | Probe] | str | Probe | None = None,
    recipe: str = "default",
    folds: int | ArrayLike | None = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
    *,
    layers: Sequence[int] | int | str = "all",
    task: str | None = None,
    holdout: float | None = None,
    repeats: int = 1,
    controls: Sequence[str] = (),
    texts: Sequence[str] | None = None,
    name: str | None = None,
    refit: bool = False,
    output_dir: StrPath | None = None,
    memory_gb: float | None = None,
    precision: str = "float32",
    progress: bool | None = None,
) -> Result:
    """Cross-validates probes on every layer.

    Args:
        x: [layers, examples, width] or [examples, width]: a NumPy, JAX or PyTorch array, a memory map or a dump.
            Several in a dict are probed on the same folds, and their names go under `model`.
        labels: a Dataset, which brings its task, classes, groups, texts and name; or [examples] or [examples, labels],
            with NaN where one is missing.
        probes: names, which the recipe sets up, or specs such as `Logistic(C=1.0)`. By default "logistic" ("ridge"
            for regression) and "mlp".
        recipe: "default", "toxicity" or "concepts".
        folds: a count (by default the recipe's: 5, or 4 for "concepts"), or one fold id per example.
        groups: one id per example; those that share one share a fold.
        seed: for the splits and the training.
        layers: "all", or the layers to probe; negative ones count from the end.
        task: "binary", "multilabel", "multiclass" or "regression", where the labels do not show it.
        holdout: score one held-out share of the examples, in place of folds.
        repeats: how many seeds to train with, counting up from `seed`. The folds stay the same.
        controls: any of "baselines", "shuffled", "mdl" and "erasure"; or "all".
        texts: one per example, for the baselines and the report. Duplicates then share a fold.
        name: of the examples, in the results; by default the Dataset's, or "data".
        refit: also fit on all examples, for `load_probe`.
        output_dir: a folder for the probes, tables and report. The same call resumes from it.
        memory_gb: what the arrays may take on each device; by default half of its memory.
        precision: "float32", "tensorfloat32" or "bfloat16", for the products in gradient training.
        progress: whether to show a progress bar; by default only on a terminal.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
    >>> probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"]).best_layer().layer
    1
    """
    refuse_folds_with_holdout(folds, holdout)
    flags: dict[str, Any] = {"folds": folds, "holdout": holdout, "seed": seed, "repeats": repeats}
    flags |= {"probes": probes, "recipe": recipe, "controls": controls, "refit": refit}
    flags |= {"output_dir": output_dir, "memory_gb": memory_gb, "precision": precision, "progress": progress}
    study = Study(**flags)
    if isinstance(x, Mapping):
        check_names(x, "x")
    named: Mapping = x if isinstance(x, Mapping) else {None: x}
    slabs = [(Activations(slab, layers=layers), origin_of(slab, model)) for model, slab in named.items()]
    if len(sizes := {activations.examples for activations, _ in slabs}) > 1:
        raise InputError(f"The activations in x must all be of the same examples, but they have {sorted(sizes)} rows.")
    examples = examples_for(slabs[0][0], labels, name, task, groups, texts)
    plan = plan_sweep(examples, study)
    # The first release's folders record no name, and their examples are called "data".
    dataset = None if examples.name == NAMELESS else examples.name
    return fit_given(study, [Given(plan, *slab) for slab in slabs], {examples.name: labels}, dataset=dataset)
