"""A sparse autoencoder in the report: what it reconstructs, and what excites the latents that sparse probes chose."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.report.shading import shaded
from probing_jax.report.tables import Table
from probing_jax.report.words import plain, titles
from probing_jax.scores.records import Evaluation, Run, ShadedText, group_by

_TOKENS = 5  # That are named for each latent.


def reconstruction_tables(run: Run) -> Iterator[Table]:
    rows = [
        {"latents of": title, "layer": layer, "latents": f"{e.width:,}", "variance reconstructed": f"{share:.0%}"}
        for e, title in titles([e for e in run.real if e.reconstructed]).items()
        for layer, share in zip(e.layers, e.reconstructed, strict=True)
    ]
    if rows:
        yield Table(
            "The sparse autoencoder",
            pd.DataFrame(rows),
            "Measured on a sample of tokens, without first and special ones.",
        )


def latent_tables(run: Run) -> Iterator[Table]:
    for e, title in titles([e for e in run.real if e.latents]).items():
        rows = [_row(e, texts) for texts in _by_latent(e)]
        note = "The latents that most folds chose. The tokens are from the texts below, which excite each latent most."
        yield Table(title, pd.DataFrame(rows), note)


def latent_blocks(run: Run) -> Iterator[dict[str, Any]]:
    """Shaded texts for each latent."""
    shown = titles([e for e in run.real if e.latents])
    for e, title in shown.items():
        for texts in _by_latent(e):
            name = f"Latent {texts[0].latent} at layer {texts[0].layer}"
            yield shaded(texts)[0] | {"title": f"{name} ({title})" if len(shown) > 1 else name}


def _by_latent(e: Evaluation) -> list[list[ShadedText]]:
    return list(group_by(e.latents, lambda text: (text.layer, text.latent)).values())


def _row(e: Evaluation, texts: list[ShadedText]) -> dict[str, object]:
    first, scores = texts[0], e.probes[texts[0].probe]
    assert scores.support is not None and scores.directions is not None
    place = list(e.layers).index(first.layer)
    weights = scores.directions[place, :, first.latent]
    output = int(weights.argmax() if e.task == "multiclass" else np.abs(weights).argmax())
    if e.task == "multilabel":
        sign = ("" if weights[output] > 0 else "not ") + e.label_names[output]
    else:
        sign = (
            e.classes[output if e.task == "multiclass" else int(weights[0] > 0)] if e.classes else f"{weights[0]:+.2g}"
        )
    peaks = sorted((-score, token) for text in texts for score, token in zip(text.scores, text.tokens, strict=True))
    tokens = dict.fromkeys(token.strip() or repr(token) for lowered, token in peaks if lowered < 0)
    return {
        "latent": first.latent,
        "layer": first.layer,
        "probe": first.probe,
        "folds that chose it": f"{scores.support[place, :, first.latent].max() / len(e.seeds):g} of {len(e.fold_ids)}",
        "points to": plain(sign),
        "top tokens": " | ".join(plain(token, 24) for token in list(tokens)[:_TOKENS]),
    }
