"""Examples whose label the held-out scores confidently dispute, after Northcutt et al., "Confident Learning"."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax

from probing_jax.scores.records import Evaluation, remembered
from probing_jax.scores.tables import beside, class_names
from probing_jax.stats.estimates import Side, chance
from probing_jax.stats.selection import best, best_layer


def can_dispute(e: Evaluation) -> bool:
    """A probe from another dataset disagrees for other reasons than a wrong label."""
    return e.task not in ("regression", "tree") and e.train == e.eval


@remembered
def suspects(e: Evaluation, probe: str | None = None) -> pd.DataFrame:
    """The most confident first; by default from the probe that scores best. One at chance disputes nothing."""
    scores = {name: best_layer(e, name) for name in ([probe] if probe else e.probes)}
    probe = max(scores, key=lambda name: np.nan_to_num(scores[name].score, nan=-np.inf))
    found = []
    if can_dispute(e) and scores[probe].interval[0] > chance(e):
        logits = best(Side(e, probe)).e.probes[probe].logits.astype(np.float64)
        for label, y in enumerate(e.labels.T):
            own = logits if e.task == "multiclass" else logits[..., [label]] * [-0.5, 0.5]
            p = softmax(own[:, 0], axis=-1).mean(axis=0)
            rows = np.flatnonzero(~np.isnan(y) & np.isfinite(p).all(axis=1))
            rows = rows[disputed(y[rows].astype(int), p[rows])]
            found += [(i, label, y[i], p[i].argmax(), p[i].max(), p[i, int(y[i])] - p[i].max()) for i in rows]
    *indices, confidence, _ = np.reshape(sorted(found, key=lambda each: each[-1]), (-1, 6)).T
    rows, labels, given, suggested = np.array(indices, int)
    ours = {
        "probe": probe,
        "row": e.rows[rows],
        "text": [e.texts[row] if e.texts else "" for row in rows],
        "label": np.asarray(e.label_names, object)[labels],
        "given": class_names(e)[given],
        "suggested": class_names(e)[suggested],
        "confidence": confidence,
    }
    return beside(ours, {name: values[rows] for name, values in e.columns.items()})


def disputed(y: Int[np.ndarray, " examples"], p: Float[np.ndarray, "examples classes"]) -> np.ndarray:
    """[examples]: the paper's pruning by noise rate.

    An example counts for a class whose probability reaches the mean over that class's own examples. Scaled to each
    label's size, these counts say how many of its examples belong to each other class. Those with the widest margin go.
    """
    sizes, flagged = np.bincount(y, minlength=p.shape[1]), np.zeros(len(y), bool)
    thresholds = np.divide(np.bincount(y, p[np.arange(len(y)), y], len(sizes)), sizes, sizes + np.inf, where=sizes > 0)
    confident = p >= thresholds - 1e-6
    counted = np.where(confident.sum(axis=1) > 1, p.argmax(axis=1), confident.argmax(axis=1))
    for given in np.flatnonzero(sizes > 1):
        rows = np.flatnonzero(y == given)
        counts = np.bincount(counted[rows][confident[rows].any(axis=1)], minlength=len(sizes))
        wrong = np.rint(counts * len(rows) / counts.sum()).astype(int)
        for other in np.flatnonzero(wrong):
            if other != given:
                flagged[rows[np.argsort(p[rows, given] - p[rows, other])[: wrong[other]]]] = True
    return flagged & (p.argmax(axis=1) != y)
