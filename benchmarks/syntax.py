"""The parts of a run of ud_syntax.flags in one figure: python -m benchmarks.syntax OUTPUT_DIR docs/syntax.png"""

import sys
from pathlib import Path

import pandas as pd

import probing_jax
from probing_jax.report.figures.canvas import render
from probing_jax.report.figures.forms import draw
from probing_jax.scores.charts import GREY, Curves, Style, style

PARTS = {
    "ud_tags": ("Parts of speech (accuracy)", "accuracy"),
    "ud_labels": ("Dependency labels (accuracy)", "accuracy"),
    "": ("The tree (UUAS)", "uuas"),
}
SERIES = {  # By the report's names.
    "logistic": "BERT",
    "distance": "BERT",
    "logistic, first span alone": "the word without its head",
    "distance, untrained": "untrained",
    "bag of words": "no model",
    "chain": "no model",
}
STYLES = {
    "BERT": style(0),
    "the word without its head": Style(style(1).colour, "<", "--", faint=True),
    "untrained": Style(style(2).colour, "^", "-.", faint=True),
    "no model": Style(GREY, "x", ":", faint=True),
}


def main(folder: str, file: str) -> None:
    panels = []
    for part, (panel, metric) in PARTS.items():
        numbers = probing_jax.load_results(Path(folder, part)).plot("layers", metric=metric).numbers
        panels.append(numbers.assign(panel=panel, series=numbers["series"].map(SERIES)).dropna(subset="series"))
    numbers = pd.concat(panels)
    print(
        numbers.fillna({"layer": -1})
        .pivot(index=["panel", "series"], columns="layer", values="value")
        .round(3)
        .to_string()
    )
    chart = Curves(title="Syntax in bert-base-cased", numbers=numbers, x="layer", y="held-out score", styles=STYLES)
    Path(file).write_bytes(render(draw(chart), ["png"], dpi=150)["png"])


if __name__ == "__main__":
    main(*sys.argv[1:])
