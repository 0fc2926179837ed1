"""The examples in the manual run, its commands have real flags, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from probing_jax.cli.flagfiles import expand
from probing_jax.cli.flags import TOPICS, describe_flag
from probing_jax.cli.parsing import parse
from tests.conftest import CHECKOUT

PAGES = [CHECKOUT / "README.md", CHECKOUT / "BUILD_NOTES.md", *sorted(CHECKOUT.glob("docs/*.md"))]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, tiny_qwen):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")).replace(REAL_MODEL, tiny_qwen))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_commands_parse():
    lines = "\n".join(block for page in PAGES for block in blocks(page, "(?:sh|bash)")).replace("\\\n", " ")
    commands = re.findall(r"-m probing_jax\.run (.*)", lines)
    assert len(commands) > 10
    for command in commands:
        words = shlex.split(command.replace('"', "") if command.count('"') % 2 else command, comments=True)
        parse(expand([word for word in words if word != "--help"]))


def test_the_page_of_flags_is_current():
    text = (CHECKOUT / "docs/flags.md").read_text()
    for usage, meaning in (describe_flag(*flag) for topic in TOPICS.values() for flag in topic):
        assert f"| `{usage.replace('|', ', ')}` | {meaning} |" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
