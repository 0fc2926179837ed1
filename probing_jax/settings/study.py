"""A study: the values of all flags, checked, and sorted into the settings of each stage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from probing_jax.errors import InputError
from probing_jax.settings import stages
from probing_jax.settings.fields import Settings
from probing_jax.settings.recipes import RECIPES, SET_BY_A_RECIPE
from probing_jax.settings.stages import FLAGS
from probing_jax.support.manifests import digest

if TYPE_CHECKING:
    from probing_jax.models.model import TokenizerSource
    from probing_jax.probes.base import Probe

_Stage = TypeVar("_Stage", bound=Settings)
_ONE_OR_SEVERAL = ("site", "pooling", "revision")  # A single value is recorded as a string.


class Study:
    """What to run, on what, and where. `sweep` and `transfer` make one from their arguments too.

    A setting is the one that is given, or else the recipe's, or else the default of its field.

    Args:
        progress: whether to show progress; by default only on a terminal.
        tokenizer: for the models that are passed in loaded.
        flags: by name. None stands for one that is not given, but for no controls.
    """

    def __init__(self, *, progress: bool | None = None, tokenizer: "TokenizerSource" = None, **flags: Any) -> None:
        if flags.get("controls", ()) is None:
            flags["controls"] = ()
        self.given = {name: FLAGS[name].checked(value) for name, value in flags.items() if value is not None}
        self.progress = progress
        self.tokenizer = tokenizer

        values = dict(RECIPES[self.given.get("recipe", "default")])
        if self.given.get("group_column", "none") != "none":  # Naming groups is asking for them to be kept together.
            values["keep_groups"] = True
        values |= {
            name: value for name, value in self.given.items() if name not in SET_BY_A_RECIPE or _written(value) != ()
        }

        def stage(kind: type[_Stage]) -> _Stage:
            return kind(**{name: values[name] for name in kind.flags() if name in values})

        self.run = stage(stages.ExperimentSettings)
        self.data = stage(stages.DataSettings)
        self.splits = stage(stages.SplitSettings)
        self.probes = stage(stages.ProbeSettings)
        self.controls = stage(stages.ControlSettings)
        self.model = stage(stages.ModelSettings)
        self.intervention = stage(stages.InterventionSettings)
        self.machine = stage(stages.MachineSettings)

    @property
    def changed(self) -> dict[str, object]:
        """The flags that differ from their defaults or may override a recipe, as plain values."""
        written = {name: _written(self.given[name]) for name in FLAGS if name in self.given}
        written |= {name: values[0] for name in _ONE_OR_SEVERAL if len(values := self.given.get(name, ())) == 1}
        return {
            name: value
            for name, value in written.items()
            if value != FLAGS[name].default or (name in SET_BY_A_RECIPE and value != ())
        }

    @property
    def identity(self) -> dict[str, object]:
        """What a run must share with the one that it resumes."""
        return {f"--{name}": value for name, value in self.changed.items() if not FLAGS[name].local}

    @property
    def holds_objects(self) -> bool:
        """Whether Python passed anything that a flagfile cannot spell."""
        items = (item for value in self.given.values() for item in (value if isinstance(value, tuple) else [value]))
        return not all(isinstance(item, str | int | float) for item in items)

    @property
    def patches(self) -> bool:
        return "patching" in self.run.experiment or self.model.layers == "patching"

    @property
    def columns_asked(self) -> dict[str, Any]:
        """The columns of the examples that flags name, by those flags."""
        return self.data.given("slice_columns", "keep_columns") | self.controls.given("control_column")

    def probes_for(self, task: str) -> "dict[str, Probe]":
        """The probes for this kind of labels, by the names that they have in the results."""
        from probing_jax.probes.recipes import choose_probes, get_recipe, with_solver  # Imports JAX.

        settings, recipe = self.probes, get_recipe(self.run.recipe)
        if solver := settings.solver or ("exact" if settings.C or settings.l1_ratio else None):
            recipe = with_solver(recipe, solver)
        if "validation" in self.given and recipe.logistic.kind == "logistic":  # Sizing the split is asking for its use.
            recipe = replace(recipe, logistic=replace(recipe.logistic, search="split"))  # type: ignore[call-arg]
        return choose_probes(recipe, settings.probes, task, settings.overrides)


def refuse_folds_with_holdout(folds: object, holdout: object) -> None:
    """For keywords. Flags get a warning, since one of the two may come from a flagfile."""
    if folds is not None and holdout is not None:
        raise InputError("holdout takes the place of folds. Give folds or a share to hold out, but not both.")


def _written(value: object) -> object:
    """Objects go by their type and name here, and the fingerprints cover their content."""
    if isinstance(value, Mapping):
        return tuple(f"{name}={_written(source)}" for name, source in value.items())
    if isinstance(value, tuple):
        return tuple(map(_written, value))
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return f"<array {digest(value.astype(str).tolist())[:16]}>"
    if isinstance(value, str | int | float | None):
        return value
    names = (getattr(value, name, None) for name in ("name_or_path", "name"))  # A table's are its columns.
    return f"<{' '.join([type(value).__name__, *(name for name in names if isinstance(name, str))])}>"
