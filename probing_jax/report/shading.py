"""Tokens, patches or frames shaded by a probe's score, for the report and for newly scored examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.report.previews import boxes
from probing_jax.report.template import SHADED_PAGE, fill
from probing_jax.report.words import plain
from probing_jax.scores.records import ShadedText, group_by
from probing_jax.support.files import write_atomically

_MOST_TOKENS = 400
_PARTS = {"data:image": "patches", "data:audio": "frames"}
_HIGH, _LOW = "230 159 0", "86 180 233"


def write_shaded(texts: Sequence[ShadedText], folder: Path) -> Path:
    write_atomically(folder / "shaded.html", fill(SHADED_PAGE, shaded=shaded(texts)).encode(errors="replace"))
    return folder / "shaded.html"


def shaded(texts: Sequence[ShadedText], subject: str = "") -> list[dict[str, Any]]:
    """A block for each probe and layer. Its texts share a scale, so that a mild one looks mild."""
    blocks = []
    for (probe, layer), own in group_by(texts, lambda text: (text.probe, text.layer)).items():
        sizes = np.abs(np.concatenate([text.scores for text in own]))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        # Not the largest, which is often a first token's and would leave all others blank.
        scale = float(np.quantile(sizes, 0.95)) if len(sizes) else 1.0
        title = ", ".join(filter(None, (subject, f"{probe} probe", f"layer {layer}")))
        parts = _PARTS.get(own[0].preview.partition("/")[0], "tokens")
        shown = [_text(text, scale) for text in own]
        blocks.append({"title": title, "parts": parts, "scale": f"{scale:.2g}", "texts": shown})
    return blocks


def _text(text: ShadedText, scale: float) -> dict[str, Any]:
    """Of a long text, the part around its highest score."""
    scores, count = np.nan_to_num(text.scores), len(text.tokens)
    most = count if text.preview else _MOST_TOKENS
    start = int(np.clip(scores.argmax() - most // 2, 0, count - most)) if count > most else 0
    part = slice(start, start + most)
    about = [f"row {text.row}", plain(text.label, 120)]
    if count > most:
        about.append(f"tokens {start + 1:,} to {part.stop:,} of {count:,}")
    tokens = [
        (
            "".join(c if c.isprintable() or c == "\n" else " " for c in token),
            f"{score:+.2f}",
            f"rgb({_HIGH if score > 0 else _LOW} / {min(abs(score) / scale, 1):.2f})",
        )
        for token, score in zip(text.tokens[part], scores[part].tolist(), strict=True)
    ]
    shown = {"boxes": boxes(tokens)} if text.preview else {"tokens": tokens}
    return {"about": ", ".join(filter(None, about)), "preview": text.preview, **shown}
