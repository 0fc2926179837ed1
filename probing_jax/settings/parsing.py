"""From absl flags and from keywords, in the order given, to studies; and back to a flagfile."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from absl import flags

from probing_jax.errors import InputError
from probing_jax.settings.flagfiles import Argument, expand, format_flag
from probing_jax.settings.kinds import SWITCH
from probing_jax.settings.recipes import SET_BY_A_RECIPE
from probing_jax.settings.stages import FLAGS, STAGES
from probing_jax.settings.study import Study
from probing_jax.support.phrases import suggest
from probing_jax.support.progress import warn

# A flag that overrides a flagfile also drops what that file said about the flags that depend on it.
_DROPS = {
    "datasets": ("eval_datasets", "class_files", "also"),
    "class_files": ("datasets", "eval_datasets", "also"),
    "eval_datasets": ("also",),
    "layers": ("also",),
    "experiment": ("also",),
    "folds": ("holdout",),
    "activations": ("models", "datasets", "class_files", "also"),
}


class Assignment(NamedTuple):
    """A flag's value, or None for its default, and the file or caller that gave it."""

    name: str
    value: Any
    source: str


def define_flags(values: flags.FlagValues) -> flags.FlagValues:
    """Makes an absl flag of every field. Each stage stands as a module, so that --helpfull groups by them."""
    for stage in STAGES:
        for name, declared in stage.flags().items():
            default: Any = list(declared.default) if isinstance(declared.default, tuple) else declared.default
            if declared.kind is SWITCH:
                made: flags.Flag = flags.BooleanFlag(name, default, declared.help)
            else:
                serializer: Any = (
                    flags.ListSerializer(",") if declared.kind.usage == "LIST" else flags.ArgumentSerializer()
                )
                made = flags.Flag(declared.kind.parser, serializer, name, default, declared.help)
            flags.DEFINE_flag(made, values, module_name=stage.title)
    return values


def from_arguments(arguments: Sequence[Argument], values: flags.FlagValues | None = None) -> list[Assignment]:
    """Has absl parse one flag at a time, so that an error can name its file and line.

    `values` may hold flags besides ours, such as absl's own. By default it is a new one with only ours.
    """
    values = define_flags(flags.FlagValues()) if values is None else values
    undefok = [argument.text for argument in arguments if argument.name == "undefok"]
    found = []
    for argument in arguments:
        name, word = _spelled_for_absl(argument)
        source = argument.origin.partition(", line ")[0]
        # An empty value, as in --holdout=, returns a flag to its default or to the recipe's.
        if name in FLAGS and argument.value == "" and (FLAGS[name].default is None or name in SET_BY_A_RECIPE):
            found.append(Assignment(name, None, source))
            continue
        _parse(word, name, argument, values, undefok)
        if name in FLAGS:
            value = values[name].value
            found.append(Assignment(name, list(filter(None, value)) if isinstance(value, list) else value, source))
    return found


def from_flagfiles(names: Iterable[str]) -> list[Assignment]:
    return from_arguments(expand([f"--flagfile={name}" for name in names]))


def from_keywords(keywords: dict[str, object]) -> list[Assignment]:
    """Keywords have no order, so `also` comes last, and its flagfiles override the rest."""
    if unknown := [name for name in keywords if name not in FLAGS]:
        raise InputError(f"Unknown keyword {unknown[0]!r}.{suggest(unknown[0], FLAGS)} The keywords are the flags.")
    return [Assignment(name, keywords[name], "Python") for name in sorted(keywords, key=lambda name: name == "also")]


def read_studies(assignments: Sequence[Assignment], **local: Any) -> tuple[Study, dict[str, Study]]:
    """The study, and its further parts by their flagfiles. `local` holds the arguments of `Study` that are no flags."""
    study, parts = Study(**_merge(assignments), **local), {}
    places = [i for i, each in enumerate(assignments) if each.name == "also"]
    if places and assignments[places[-1]].value and not study.run.also:
        warn("The flagfile's further parts (--also) are left out, since flags override what they set.")
    for name in study.run.also:  # In the place of --also, so that what overrode that flagfile overrides this one too.
        merged = [*assignments[: places[-1]], *from_flagfiles([name]), *assignments[places[-1] :]]
        parts[name] = Study(**_merge(each for each in merged if each.name != "also"), **local)
    return study, parts


def as_flagfile(study: Study) -> str:
    kept = ("data_dir", "cache_dir", "memory_gb", "batch_tokens", "pack")
    values = {"experiment": study.run.experiment, "recipe": study.run.recipe, "seed": study.splits.seed}
    values |= {name: value for name, value in study.changed.items() if not FLAGS[name].local or name in kept}
    lines = [format_flag(name, value) for name, value in values.items()]
    return "\n".join(["# Repeats this run, from the folder in which it was started.", *lines, ""])


def _merge(assignments: Iterable[Assignment]) -> dict[str, Any]:
    last: dict[str, Assignment] = {}
    for assignment in assignments:
        last[assignment.name] = assignment
        for dependent in _DROPS.get(assignment.name, ()):
            if last.get(dependent, assignment).source != assignment.source:
                del last[dependent]
    return {name: assignment.value for name, assignment in last.items()}


def _spelled_for_absl(argument: Argument) -> tuple[str, str]:
    """The flag's name, and its word. People also write --dry-run and --no_pack."""
    name = argument.name.replace("-", "_")
    negated = re.sub("^no_?", "", name)
    if name not in FLAGS and negated in FLAGS and FLAGS[negated].kind is SWITCH and argument.value is None:
        return negated, f"--no{negated}"
    return name, Argument(name, argument.value, argument.origin).text


def _parse(word: str, name: str, argument: Argument, values: flags.FlagValues, undefok: Sequence[str]) -> None:
    if name in values and argument.value is None and not values[name].boolean:
        raise InputError(f"{argument.origin}: --{name} needs a value. Write --{name}=VALUE.")
    try:
        values(["probing_jax", *undefok, word])
    except flags.UnrecognizedFlagError:
        hint = suggest(name, FLAGS)
        raise InputError(f"{argument.origin}: unknown flag --{argument.name}.{hint} --helpfull lists them.") from None
    except flags.Error as error:
        advice = f"Write {FLAGS[name].usage}." if name in FLAGS else str(error)
        raise InputError(f"{argument.origin}: --{name} cannot be {argument.value!r}. {advice}") from None
