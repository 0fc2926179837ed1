"""The manual's tables of flags. `python -m probing_jax.settings.manual docs/flags.md` writes them anew."""

import sys
from pathlib import Path

from probing_jax.settings.fields import Flag
from probing_jax.settings.stages import STAGES


def tables_of_flags() -> str:
    """In Markdown, under a heading for each stage."""
    sections = []
    for stage in STAGES:
        rows = "".join(map(_row, stage.flags().values()))
        sections.append(f"## {stage.title}\n\n| Flag | Meaning |\n|---|---|\n{rows}")
    return "\n".join(sections)


def _row(declared: Flag) -> str:
    default = declared.default
    shown = ",".join(default) if isinstance(default, tuple) else "on" if default is True else default
    suffix = "" if shown is None or shown is False or shown == "" else f" Default: {shown}."
    return f"| `{declared.usage.replace('|', ', ')}` | {declared.help}{suffix} |\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(f"## {STAGES[0].title}\n")[0] + tables_of_flags())
