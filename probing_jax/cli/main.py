"""The entry point: flags in, exit status out, and no traceback for anything that a user can mend."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from absl import app, flags, logging

from probing_jax.cli import head_start, interrupts
from probing_jax.errors import InputError
from probing_jax.settings.flagfiles import expand, shipped_folder
from probing_jax.settings.parsing import Assignment, define_flags, from_arguments, read_studies
from probing_jax.settings.stages import FLAGS
from probing_jax.settings.study import Study
from probing_jax.studies.cache_commands import manage_cache

_SHORT_HELP = {"help", "h", "helpshort", "?"}
_MAIN_OUTPUTS = {"score": ("Scores", "predictions.csv"), "generate": ("Replies", "replies.jsonl")}
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def start() -> None:
    """Runs the program under absl, whose own flags then work too. It ends with the exit status."""
    define_flags(flags.FLAGS)
    logging.set_verbosity(logging.WARNING)  # Or absl turns on the chatter of every library.
    # The imports make a million objects that all stay. Looking for garbage among them is wasted time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app.run(partial(run, owns_process=True), flags_parser=lambda argv: parse(argv[1:], flags.FLAGS))
    finally:
        gc.freeze()  # Or Python looks through them all several times more as it ends.


def main(argv: Sequence[str]) -> int:
    """The program inside a process that goes on, with flags of its own."""
    try:
        return run(parse(argv))
    except SystemExit as end:
        return int(end.code or 0)


def parse(argv: Sequence[str], values: flags.FlagValues | None = None) -> list[Assignment]:
    with _plain_messages():
        arguments = expand(argv)
        if not arguments or any(argument.name in _SHORT_HELP for argument in arguments):
            print(_short_help())
            sys.exit(0 if arguments else 2)
        try:
            return from_arguments(arguments, values)
        except SystemExit:  # After --helpfull or --helpxml, which absl counts as failures.
            sys.exit(0)


def run(assignments: Sequence[Assignment], owns_process: bool = False) -> int:
    """Returns 0, or 1 if a model or dataset was skipped. Exits with 2 for bad input, and with 130 after Ctrl-C."""
    with _plain_messages():
        return _run(*read_studies(assignments, progress=True), owns_process)


@contextmanager
def _plain_messages() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A log in a narrow encoding must not end the run at a user's label.
        sys.stdout.reconfigure(errors="backslashreplace")
    show_once, previous = cache(lambda text: print(f"Warning: {text}", file=sys.stderr)), warnings.showwarning
    warnings.showwarning = lambda message, *_, **__: show_once(str(message))
    try:
        yield
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("Error: out of memory. Set a budget (--memory_gb), or use fewer examples.", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(interrupts.announce())
    finally:
        warnings.showwarning = previous


def _run(study: Study, parts: Mapping[str, Study], owns_process: bool) -> int:
    if study.machine.list_cache or study.machine.clear_cache:
        print(manage_cache(study.machine))
        return 0
    # JAX would take most of each GPU at its start, and leave none for the model of an intervention.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    interrupts.catch_lost_interrupts()
    if owns_process:
        head_start.start_model(study)
    with interrupts.ending_at_once():
        from probing_jax.backend.executables import keep_executables
        from probing_jax.studies.distributed import speaker
        from probing_jax.studies.runner import run_study  # Imports JAX, which --help must not wait for.

    if owns_process and not any(":" in str(each.probes.probes) for each in (study, *parts.values())):  # MODULE:BUILDER
        keep_executables()
    say = speaker(True)
    result = run_study(study, parts, say, home=Path("outputs"))
    if result.message:
        say(repr(result))
    if not result.complete:
        print("Some of the work was skipped, as said above. The same command tries it again.", file=sys.stderr)
    if result.folder:
        what, file = _MAIN_OUTPUTS.get(study.run.experiment[0], ("Report", "report.html"))
        say(f"{what}: {result.folder / file}")
        if result._shaded:
            say(f"Shaded texts: {result.folder / 'shaded.html'}")
    return 0 if result.complete else 1


def _short_help() -> str:
    values, title = define_flags(flags.FlagValues()), "The flags that most runs need"
    for name in (name for name, declared in FLAGS.items() if declared.key):
        values.register_key_flag_for_module(title, values[name])
    shipped = ", ".join(sorted(path.name for path in shipped_folder().glob("*.flags")))
    return "\n".join(
        [
            "Usage: python -m probing_jax.run --models=NAME --datasets=FILE [flags]",
            "       python -m probing_jax.run --flagfile=FILE [flags]",
            values.module_help(title),
            "",
            flags.text_wrap(f"Later flags override earlier ones. The shipped flagfiles are {shipped}."),
            "--helpfull lists all flags.",
        ]
    )
