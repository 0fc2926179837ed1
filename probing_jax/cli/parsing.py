"""From arguments to flag values, with the place of every mistake; and back to a flagfile."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags

from probing_jax.cli.flagfiles import Argument, format_flag, shipped_folder
from probing_jax.cli.flags import LOCAL, TOPICS, define_flags, describe_flag
from probing_jax.errors import InputError
from probing_jax.support.phrases import suggest

# A flag that overrides a flagfile also drops what that file said about the flags that depend on it.
_DROPS = {
    "datasets": ("eval_datasets", "also"),
    "eval_datasets": ("also",),
    "layers": ("also",),
    "experiment": ("also",),
    "folds": ("holdout",),
    "activations": ("models", "datasets", "also"),
}
_MOST_LAYERS = 10_000


def parse(arguments: Sequence[Argument]) -> flags.FlagValues:
    values = define_flags()
    set_in: dict[str, str] = {}
    for argument in arguments:
        name, source = _apply(values, argument), argument.origin.partition(", line ")[0]
        set_in[name] = source
        for dependent in _DROPS.get(name, ()):
            if set_in.get(dependent, source) != source:
                values[dependent].unparse()
    values.mark_as_parsed()
    return values


def _apply(values: flags.FlagValues, argument: Argument) -> str:
    name, value = argument.name.replace("-", "_"), argument.value
    negated = re.sub("^no_?", "", name)
    if name not in values and negated in values and values[negated].boolean and value is None:
        name, value = negated, "false"
    if name not in values:
        hint = suggest(name, list(values))
        raise InputError(f"{argument.origin}: unknown flag --{argument.name}.{hint} --help lists the flags.")
    if value is None and not values[name].boolean:
        raise InputError(f"{argument.origin}: --{name} needs a value. Write --{name}=VALUE.")
    if value == "" and values[name].default is None:
        values[name].unparse()
        return name
    try:
        values[name].parse("true" if value is None else value)
    except (flags.Error, ValueError):
        usage = next(describe_flag(*flag)[0] for topic in TOPICS.values() for flag in topic if flag[0] == name)
        raise InputError(f"{argument.origin}: --{name} cannot be {value!r}. Write {usage}.") from None
    if isinstance(items := values[name].value, list):
        values[name].value = [item for item in items if item]
    return name


def parse_layers(flag: str, text: str) -> list[int]:
    """Numbers and inclusive ranges: "0,4-8,-1"."""
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(?:(-?\d{1,9})|(\d{1,9})\s*-\s*(\d{1,9}))\s*", part)
        first, last = (int(match[1] or match[2]), int(match[1] or match[3])) if match else (1, 0)
        if not 0 <= last - first < _MOST_LAYERS:
            raise InputError(f"--{flag} has {part!r}, which is no layer or rising range. Write, for example, 0,4-8,-1.")
        layers += range(first, last + 1)
    return layers


def parse_numbers(flag: str, items: Sequence[str]) -> list[float]:
    try:
        return [float(item) for item in items]
    except ValueError:
        raise InputError(f"--{flag} takes numbers with commas between them, not {','.join(items)!r}.") from None


def changed(values: flags.FlagValues) -> dict[str, Any]:
    """The flags that differ from their defaults, by topic."""
    names = (name for topic in TOPICS.values() for name, *_ in topic)
    return {name: values[name].value for name in names if values[name].value != values[name].default}


def identity(values: flags.FlagValues) -> dict[str, Any]:
    """What a run must share with the one that it resumes."""
    return {f"--{name}": value for name, value in changed(values).items() if name not in LOCAL}


def as_flagfile(values: flags.FlagValues) -> str:
    kept = ("data_dir", "cache_dir", "memory_gb", "batch_tokens", "pack")
    settings = {"experiment": values.experiment, "recipe": values.recipe, "seed": values.seed, **changed(values)}
    lines = [format_flag(name, value) for name, value in settings.items() if name not in LOCAL or name in kept]
    return "\n".join(["# Repeats this run, from the folder in which it was started.", *lines, ""])


def help_text() -> str:
    shipped = ", ".join(sorted(path.name for path in shipped_folder().glob("*.flags")))
    lines = [
        "Usage: python -m probing_jax.run --flagfile=FILE [flags]",
        "",
        *textwrap.wrap(f"Later flags override earlier ones. The shipped flagfiles are {shipped}.", 100),
    ]
    for topic, members in TOPICS.items():
        lines += ["", f"{topic}:"]
        for usage, text in (describe_flag(*flag) for flag in members):
            wrapped = textwrap.wrap(text, 100, initial_indent=" " * 30, subsequent_indent=" " * 30)
            fits = len(usage) < 28
            lines += [f"  {usage:<28}{wrapped[0].lstrip()}", *wrapped[1:]] if fits else [f"  {usage}", *wrapped]
    return "\n".join(lines)
