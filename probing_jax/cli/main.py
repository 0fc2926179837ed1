"""The entry point: flags in, exit status out, and no traceback for anything that a user can mend."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from absl.flags import FlagValues

from probing_jax.cli import interrupts
from probing_jax.cli.flagfiles import Argument, expand
from probing_jax.cli.flags import EXPERIMENTS
from probing_jax.cli.parsing import help_text, parse
from probing_jax.errors import InputError

_HELP = {"help", "h", "helpshort", "helpfull", "?"}


def main(argv: Sequence[str]) -> int:
    """Returns 0; 1 if a model or dataset was skipped; 2 for bad input; 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A log in a narrow encoding must not end the run at a user's label.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = expand(argv)
        if not arguments or any(argument.name in _HELP for argument in arguments):
            print(help_text())
            return 0 if arguments else 2
        values = parse(arguments)
        if values.list_cache or values.clear_cache:
            return _manage_cache(values)
        if not values.also and any(argument.name == "also" and argument.value for argument in arguments):
            print("The flagfile's further parts (--also) are left out, since flags override what they set.")
        runs = [values, *(parse(_with_flagfile(arguments, name)) for name in values.also)]
        for each in runs:
            _check_experiments(each.experiment)
        return _run_all(runs)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
    except MemoryError:
        print("Error: out of memory. Set a budget (--memory_gb), or use fewer examples.", file=sys.stderr)
    except KeyboardInterrupt:
        return interrupts.announce()
    return 2


def _run_all(runs: list[FlagValues]) -> int:
    # JAX would take most of each GPU at its start, and leave none for the model of an intervention.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    interrupts.catch_lost_interrupts()
    with interrupts.ending_at_once():
        from probing_jax.cli import commands  # Imports JAX, which --help must not wait for.
        from probing_jax.data.builtin.downloads import DatasetUnavailable
        from probing_jax.experiments.forecast import Needs

    flags, needs, status = runs[0], Needs(), 0
    commands.start_jax(flags)
    first = commands.Command(flags, Path(flags.output_dir) if flags.output_dir else None)
    following = {}
    for name, values in zip(flags.also, runs[1:], strict=True):
        try:
            following[name] = commands.Command(values, first.folder.path / Path(name).stem)
        except DatasetUnavailable:
            commands.say(f"Skipping {name}, since none of its datasets is here.")
            status = 1
    first.run(needs)
    for name, command in following.items():
        commands.say(f"\nNext: {name}")
        try:
            command.run(needs)
        except InputError as error:
            print(f"Error in {name}: {error}", file=sys.stderr)
            status = 1
    status = max(status, *(int(command.job.incomplete) for command in (first, *following.values())))
    commands.close(flags, first.folder.path, needs, status)
    return status


def _with_flagfile(arguments: Sequence[Argument], name: str) -> list[Argument]:
    """The arguments with a flagfile in the place of --also, so that what overrode that one overrides this one too."""
    place = max(i for i, argument in enumerate(arguments) if argument.name == "also")
    merged = [*arguments[:place], *expand([f"--flagfile={name}"]), *arguments[place + 1 :]]
    return [argument for argument in merged if argument.name != "also"]


def _check_experiments(experiments: list[str]) -> None:
    if not experiments or any(name not in EXPERIMENTS for name in experiments):
        raise InputError(f"Unknown experiment in {experiments}. Choose --experiment among {', '.join(EXPERIMENTS)}.")


def _manage_cache(values: FlagValues) -> int:
    from probing_jax.activations.cache import list_cache, remove_from_cache

    if values.clear_cache and values.dry_run:
        raise InputError("--clear_cache has no dry run. --list_cache shows what the cache holds.")
    for entry in remove_from_cache(values.clear_cache, values.cache_dir) if values.clear_cache else ():
        print(f"Removed {entry}")
    if values.list_cache:
        print("\n".join(map(str, list_cache(values.cache_dir))) or "The cache holds no activations.")
    return 0
