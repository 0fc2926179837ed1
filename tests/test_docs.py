"""The examples in the manual run, its commands have real flags, and its links lead somewhere."""

import re
import shlex

import pytest

from probing_jax.settings.flagfiles import expand
from probing_jax.settings.manual import tables_of_flags
from probing_jax.settings.parsing import from_arguments
from tests.conftest import CHECKOUT
from tests.helpers import REAL_MODEL

PAGES = [
    CHECKOUT / "README.md",
    CHECKOUT / "BUILD_NOTES.md",
    CHECKOUT / "CHANGELOG.md",
    *sorted(CHECKOUT.glob("docs/*.md")),
]
TRUTH = "sp_en_trans"  # Marks the example that needs published files.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_example(tiny_qwen, tmp_path, monkeypatch, capsys, no_child, no_figures):
    def run(code):
        exec(code.replace(REAL_MODEL, tiny_qwen), {"__name__": "example"})
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, run_example):
    """What a page shows in a block of `text` is printed, unless it depends on the model that a tiny one replaces."""
    code = "\n".join(block for block in blocks(page, "python") if TRUTH not in block)
    printed = run_example(code)
    for example, shown in re.findall(
        r"^```python\n((?:(?!```).)*)```\n\n```text\n(.*?)^```", page.read_text(), re.S | re.M
    ):
        assert shown in printed or "extract." in example or "study(" in example


@pytest.mark.slow
def test_the_example_of_truth_probes_runs(run_example, data_dir):
    [code] = [block for block in blocks(CHECKOUT / "docs/python.md", "python") if TRUTH in block]
    code = code.replace("load_dataset(name)", f"load_dataset(name, data_dir={str(data_dir)!r})")
    assert len(re.findall(r"^\d +[01]\.\d+ +[01]\.\d+$", run_example(code), re.MULTILINE)) == 5


def test_the_commands_parse():
    lines = "\n".join(block for page in PAGES for block in blocks(page, "(?:sh|bash)")).replace("\\\n", " ")
    commands = re.findall(r"-m probing_jax\.run (.*)", lines)
    assert len(commands) > 10
    for command in commands:
        words = shlex.split(command.replace('"', "") if command.count('"') % 2 else command, comments=True)
        from_arguments(expand([word for word in words if word != "--help"]))


def test_the_page_of_flags_is_current():
    assert (CHECKOUT / "docs/flags.md").read_text().endswith(tables_of_flags()), "Run: make flags"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
