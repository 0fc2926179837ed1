"""The transfer: probes that are trained on one dataset, and scored on others."""

from collections.abc import Mapping, Sequence
from typing import Any

from probing_jax.activations.aligned import check_alike
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.results.result import Result
from probing_jax.settings.study import Study
from probing_jax.studies.from_arrays import Labelled, check_names, labelled_activations
from probing_jax.studies.runner import run_call
from probing_jax.support.files import StrPath


def transfer(
    datasets: Mapping[str, Labelled | Sequence[Labelled] | Mapping[str, Labelled]],
    probes: Sequence[str | Probe] | str | Probe | None = None,
    recipe: str = "default",
    *,
    seed: int = 0,
    layers: Sequence[int] | int | str = "all",
    task: str | None = None,
    holdout: float | None = None,
    eval_rows: str | None = None,
    repeats: int = 1,
    group_copies: str | None = None,
    controls: Sequence[str] = ("baselines",),
    control_column: str | None = None,
    all_layers: Sequence[str] | str = (),
    shots: Sequence[int] | int = (),
    draws: int = 10,
    slice_columns: Sequence[str] | str = (),
    keep_columns: Sequence[str] | str = (),
    refit: bool = False,
    output_dir: StrPath | None = None,
    memory_gb: float | None = None,
    precision: str = "auto",
    progress: bool | None = None,
) -> Result:
    """Trains on each dataset in turn, and scores on its held-out part and on every other dataset.

    Args:
        datasets: by name, (activations, labels) or (activations, labels, groups), each as `sweep` takes them. No row
            or text that was trained on is scored. With a Dataset for labels, a publisher's split is used. A list or
            dict of such tuples is joined: groups of one name unite, and scores are also given by source.
        holdout: the share of each dataset that is held out; by default 0.2.
        eval_rows: "held_out" or "all": what is scored of the other datasets; by default the recipe's.

    The other arguments are those of `sweep`.

    >>> import numpy as np, probing_jax
    >>> a, b = np.random.default_rng(0).normal(size=(2, 200, 8))
    >>> result = probing_jax.transfer({"a": (a, a[:, 0] > 0), "b": (b, b[:, 0] > 0)}, probes=["mass_mean"])
    >>> bool(result.select(train="a", eval="b").table.auroc.item() > 0.9)
    True
    """
    flags: dict[str, Any] = {"holdout": holdout, "eval_rows": eval_rows, "seed": seed, "repeats": repeats}
    flags |= {"probes": probes, "recipe": recipe, "controls": controls, "refit": refit}
    flags |= {"all_layers": all_layers, "shots": shots, "draws": draws}
    flags |= {"output_dir": output_dir, "memory_gb": memory_gb, "precision": precision, "progress": progress}
    flags |= {"control_column": control_column, "slice_columns": slice_columns, "keep_columns": keep_columns}
    study = Study(**flags, experiment=("transfer",), group_copies=group_copies)
    check_names(datasets, "datasets")
    found, examples = {}, {}
    for name, parts in datasets.items():
        examples[name], found[name] = labelled_activations(parts, name, task, layers)
    unnamed = {name: len(names) for name, e in examples.items() if (names := e.label_names)[0] == "label_0"}
    if len(set(unnamed.values())) > 1:
        raise InputError(
            f"The labels have no names, and their numbers of columns differ: {unnamed}. Give them as DataFrames, in "
            "which those that match have one name."
        )
    check_alike(found)
    scored = {f"examples of {name}": data.fingerprint[:16] for name, data in examples.items()}
    return run_call(study, examples, {None: found}, examples, experiment="transfer", **scored)
