"""`sweep`: probing arrays that are already at hand."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import check_texts
from probing_jax.activations.layers import Activations
from probing_jax.data.groups import link, text_key
from probing_jax.data.targets import as_targets
from probing_jax.errors import InputError
from probing_jax.experiments.cross_validation import cross_validation
from probing_jax.experiments.design import Design, Examples, named_controls
from probing_jax.experiments.execute import execute
from probing_jax.experiments.readout import Origin
from probing_jax.outputs.folder import OutputFolder
from probing_jax.outputs.result import Result
from probing_jax.probes.base import Probe
from probing_jax.probes.recipes import get_recipe
from probing_jax.support.files import StrPath
from probing_jax.train.compute import Compute
from probing_jax.train.devices import is_primary


def sweep(
    x: Any,
    labels: Any,
    probes: Sequence[str | Probe] | None = None,
    recipe: str = "default",
    folds: Any = None,
    groups: Any = None,
    seed: int = 0,
    *,
    layers: Sequence[int] | int | str = "all",
    task: str | None = None,
    holdout: float | None = None,
    repeats: int = 1,
    controls: Sequence[str] = (),
    texts: Sequence[str] | None = None,
    refit: bool = False,
    output_dir: StrPath | None = None,
    memory_gb: float | None = None,
    precision: str = "float32",
    progress: bool | None = None,
) -> Result:
    """Cross-validates probes on every layer.

    Args:
        x: [layers, examples, width] or [examples, width]: a NumPy, JAX or PyTorch array, a memory map or a dump.
        labels: [examples] or [examples, labels], with NaN where one is missing.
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
        refit: also fit on all examples, for `load_probe`.
        output_dir: a folder for the probes, tables and report. The same call resumes from it.
        memory_gb: what the arrays may take on each device; by default half of its memory.
        precision: "float32", "tensorfloat32" or "bfloat16", for gradient training on an accelerator.
        progress: whether to show a progress bar; by default only on a terminal.
    """
    if refit and output_dir is None:
        raise InputError("refit fits a probe for load_probe, which needs a place to save it. Give an output_dir.")
    activations = Activations(x, layers=layers)
    design = Design(
        recipe=get_recipe(recipe),
        probes=probes,
        folds=folds,
        holdout=holdout,
        seed=seed,
        repeats=repeats,
        controls=named_controls(controls),
        refit=refit,
    )
    trial = cross_validation(array_examples("data", activations, as_targets(labels, task), groups, texts), design)
    compute = Compute(memory_gb=memory_gb, precision=precision, progress=progress)
    origin = Origin(model=x.metadata.model, notes=x.warnings) if isinstance(x, Dump) else Origin()
    settings = {"recipe": recipe, "probes": ", ".join(trial.probes), "seed": str(seed), "repeats": str(repeats)}
    if output_dir is None:
        return Result(replace(execute(trial, activations, origin, compute, None), settings=settings))

    from probing_jax.outputs.writing import write_output  # Matplotlib is slow to import.

    folder, plan = OutputFolder(Path(output_dir)), trial.plans["probes"]
    identity = {"model": origin.model, "controls": sorted(design.controls), "layers": activations.layers}
    with folder.claimed(settings | identity, {"activations": activations.fingerprint, **plan.fingerprints()}):
        run = replace(execute(trial, activations, origin, compute, folder.path), settings=settings)
        if is_primary() and not folder.finished:
            write_output(run, folder.path)
            folder.finish()
    return Result(run)


def array_examples(name: str, x: Activations, targets: Any, groups: Any, texts: Sequence[str] | None) -> Examples:
    texts = None if texts is None else check_texts(texts)
    for what, values in {"labels": targets, "groups": groups, "texts": texts}.items():
        if values is not None and len(values) != x.examples:
            raise InputError(
                f"There are {len(values):,} {what}, but the activations have shape {list(x.shape)}, read as [layers, "
                f"examples, width], and so {x.examples:,} examples. Give one for each, or transpose the activations."
            )
    rows = np.arange(x.examples)
    keys = [] if groups is None else [np.asarray(groups)]
    if keys and keys[0].ndim != 1:
        raise InputError(f"groups must hold one id for each example, but has shape {list(keys[0].shape)}.")
    if texts is not None:
        keys.append(np.array([text_key(text) for text in texts], object))
    ids = link(*keys) if keys else rows
    return Examples(name=name, targets=targets, groups=ids, together=ids, rows=rows, texts=texts)
