import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import matplotlib as mpl
import numpy as np
import pytest

from probing_jax.report.figures.canvas import render
from probing_jax.report.figures.charts import charts
from probing_jax.report.figures.fonts import drawable
from probing_jax.report.figures.forms import draw
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from tests.report.runs import shaded
from tests.scores.examples import concepts_run, evaluation, full_run

AWKWARD = "=../<img src=x>$\\nope{$ {{7*7}} 毒\x00"

# Loads the report in a frame, so that it is inspected as it stands, at a phone's width.
INSPECTOR = """<iframe src="report.html" width="400" onload="
const page = this.contentDocument, examples = page.querySelector('#examples');
const seen = {
  opening: page.querySelector('h1 + dl').innerText,
  images: [...page.images].map(image => image.src.startsWith('data:') && image.naturalWidth > 0),
  external: page.querySelectorAll('script, link, [href]:not([href^=\\'#\\'])').length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  folded: examples.innerText,
};
examples.querySelector('summary').click();
seen.unfolded = examples.innerText;
document.querySelector('pre').textContent = JSON.stringify(seen);
"></iframe><pre></pre>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent") / "out"
    settings = mpl.rcParams.copy()
    real, *controls = (run := full_run(name=AWKWARD, model=AWKWARD)).evaluations
    columns = {AWKWARD: np.array([AWKWARD, "plain"], object)[real.groups % 2]}
    real = replace(real, columns=columns, sliced=[AWKWARD], shaded=shaded(AWKWARD))
    Result(replace(run, evaluations=[real, *controls])).save(folder)
    assert all(mpl.rcParams[name] == settings[name] for name in settings if name != "backend")
    return folder


@pytest.mark.slow
def test_the_folder_holds_every_table_and_figure_and_nothing_else(folder):
    kinds = ["layers", "differences", "description_length", "erasure", "pca", "cosines", "intervention", "patching"]
    kinds += ["slices", "gains", "learning_curve"]
    tables = [
        "results",
        "comparisons",
        "controls",
        "description_length",
        "learning_curve",
        "patching",
        "intervention",
        "failures",
        "summary",
        "slices",
    ]
    expected = {f"out/figures/{kind}.{suffix}" for kind in kinds for suffix in ("png", "pdf", "csv")}
    expected |= {"out/report.html", "out/scores.npz", "out/summary.tex", *(f"out/{name}.csv" for name in tables)}
    assert {p.relative_to(folder.parent).as_posix() for p in folder.parent.rglob("*") if p.is_file()} == expected
    assert b"/Type3" not in (folder / "figures" / "layers.pdf").read_bytes()


@pytest.mark.slow
def test_users_text_is_escaped(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<img src=x>" not in page and "&lt;img src=x&gt;$\\nope{$ {{7*7}}" in page


@pytest.mark.slow
def test_the_page_in_a_browser(folder, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("needs chromium on PATH")
    shutil.copy(folder / "report.html", tmp_path)
    (tmp_path / "inspect.html").write_text(INSPECTOR)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "inspect.html").as_uri()], capture_output=True, check=True, timeout=300)
    seen = json.loads(html.unescape(re.search(r"<pre>(.+)</pre>", dom.stdout.decode())[1]))

    assert seen["opening"].startswith("Is the concept decodable?\nYes")
    assert (seen["images"], seen["external"], seen["overflow"]) == ([True] * 11, 0, 0)
    assert "Content warning" in seen["folded"] and " about " not in seen["folded"]
    assert "about =../<img src=x>" in seen["unfolded"]


@pytest.mark.slow
def test_many_models_get_few_figures_with_safe_and_distinct_names():
    run = concepts_run(models=27, n=12, labels=2, transferred=9)
    run = Run(evaluations=[replace(e, model=f"../{e.model}\x00") for e in run.evaluations])
    names = [chart.name for chart in charts(run)]
    assert len(set(names)) == len(names) < 30
    assert all(re.fullmatch(r"[a-z0-9_-]+", name) for name in names)


@pytest.mark.slow
def test_a_run_in_which_every_fit_diverged_says_so(tmp_path):
    e = evaluation(layers=2)
    for scores in e.probes.values():
        for array in (scores.logits, scores.inner_loss, scores.directions):
            if array is not None:
                array[:] = np.nan
    page = Result(Run(evaluations=[e])).save(tmp_path).read_text(encoding="utf-8")
    assert "This run cannot tell" in page and "diverged" in page


def test_a_run_without_probes_has_a_report(tmp_path):
    page = Result(Run(patching=full_run().patching)).save(tmp_path).read_text(encoding="utf-8")
    assert "Chosen layers: a = 0" in page and "decodable" not in page


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.slow
def test_labels_in_any_script_are_drawn_or_spelt_out():
    """Of Matplotlib's own fonts only STIX has the script g, and no font has a private-use code of plane 16."""
    run = concepts_run(models=2, datasets=1, transferred=0)
    run = replace(run, evaluations=[replace(e, model=f"{e.model} \u210a 毒") for e in run.evaluations])
    for chart in charts(run):
        assert render(draw(chart.chart), ["png"], dpi=30)["png"]
    assert drawable("é\u210a\U0010fff0") == "é\u210a<10FFF0>"
