"""Folds, hold-outs and subsets. `values` is [examples, labels] as in `Targets`; every result depends only on the seed.

One procedure serves all of them: iterative stratification (Sechidis et al., "On the Stratification of Multi-label
Data"), over whole groups. It takes one small step per group, and memory in proportion to the labels.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from probing_jax.data.targets import narrowed
from probing_jax.errors import InputError

_REGRESSION_BINS = 10
_CHUNK = 2048  # Groups whose counts are held densely at once.


def assign_folds(
    values: np.ndarray, task: str, folds: int, *, groups: Any = None, seed: int = 0, stratify: bool = True
) -> np.ndarray:
    """A fold id per example. Groups stay whole, no fold is empty, and each class or label is spread evenly."""
    if folds < 2:
        raise InputError(f"Cross-validation needs at least 2 folds, but folds (--folds) is {folds}.")
    ids = _group_ids(groups, len(values))
    if (count := ids.max(initial=-1) + 1) < folds:
        units = "examples" if groups is None else "groups (examples that must share a fold)"
        raise InputError(
            f"There are fewer groups than folds: {count} {units} cannot fill {folds} folds. "
            "Lower folds (--folds), add examples, or group them more finely."
        )
    return _deal(values, task, ids, np.full(folds, 1 / folds), seed, stratify)


def hold_out(
    values: np.ndarray, task: str, fraction: float, *, groups: Any = None, seed: int = 0, stratify: bool = True
) -> np.ndarray:
    """A mask that is True for about `fraction` of the examples. Groups stay whole, and neither side is empty."""
    if not 0 < fraction < 1:
        raise InputError(f"The share of examples to hold out must lie between 0 and 1, but it is {fraction}.")
    ids = _group_ids(groups, len(values))
    if ids.max(initial=0) == 0:
        raise InputError(
            f"Nothing can be held out, since all {len(ids)} examples are in one group. "
            "Add examples, or group them more finely."
        )
    held = _deal(values, task, ids, np.array([1 - fraction, fraction]), seed, stratify) == 1
    if held.all() or not held.any():
        sizes = np.bincount(ids)
        held ^= ids == np.random.default_rng(seed).choice(np.flatnonzero(sizes == sizes.min()))
    return held


def balance(values: np.ndarray, task: str, seed: int = 0, pairs: np.ndarray | None = None) -> np.ndarray:
    """Sorted indices that cut every class down to the smallest. Pairs, and tasks without classes, keep all."""
    if task not in ("binary", "multiclass") or pairs is not None:
        return np.arange(len(values))
    labels = np.asarray(values).reshape(len(values))
    members = [np.flatnonzero(labels == label) for label in np.unique(labels[~np.isnan(labels)])]
    size = min(map(len, members))
    rng = np.random.default_rng(seed)
    return np.sort(np.concatenate([rng.choice(rows, size, replace=False) for rows in members]))


def subsample(values: np.ndarray, task: str, count: int, seed: int = 0, pairs: np.ndarray | None = None) -> np.ndarray:
    """Sorted indices of `count` examples (or of all, if there are fewer) with the label shares of the whole.

    With `pairs`, it draws whole pairs, and so one example fewer if `count` is odd.
    """
    if count < 1:
        raise InputError(f"max_examples (--max_examples) must be at least 1, but it is {count}.")
    if count >= len(values):
        return np.arange(len(values))
    if pairs is not None:
        ids = np.random.default_rng(seed).permutation(np.unique(pairs))
        return np.flatnonzero(np.isin(pairs, ids[: max(count // 2, 1)]))
    chosen = hold_out(values, task, count / len(values), seed=seed)
    # Each class was rounded on its own, so the total may be a little off.
    shuffled = np.random.default_rng([seed, 1]).permutation(len(values))
    return np.sort(shuffled[np.argsort(~chosen[shuffled], kind="stable")[:count]])


def _group_ids(groups: Any, count: int) -> np.ndarray:
    if groups is None:
        return np.arange(count)
    groups = np.asarray(groups)
    if groups.shape != (count,):
        raise InputError(f"groups must hold one id for each of {count} examples, but has shape {list(groups.shape)}.")
    ids = pd.factorize(groups)[0]
    alone = ids < 0
    ids[alone] = ids.max(initial=-1) + 1 + np.arange(alone.sum())
    return ids


def _strata(values: np.ndarray, task: str) -> list[np.ndarray]:
    """For each label, every example's stratum: its class, or its quantile bin. Missing labels form one more."""
    strata = []
    for column in np.asarray(values).reshape(len(values), -1).T:
        if task == "regression":
            bins = min(_REGRESSION_BINS, max(1, len(column) // _REGRESSION_BINS))
            column = np.ceil(pd.Series(narrowed(column[:, None])[:, 0]).rank(pct=True).to_numpy() * bins)
        strata.append(pd.factorize(column, use_na_sentinel=False)[0].astype(np.int32))
    return strata


def _deal(values: np.ndarray, task: str, ids: np.ndarray, shares: np.ndarray, seed: int, stratify: bool) -> np.ndarray:
    """Deals groups into parts of the given shares, and returns each example's part.

    A group is a vector: the share that it holds of every stratum, and of all examples. The longest vectors, which are
    large groups and those with rare labels, go first, each to the part where it adds least to sum(load^2 / share).
    """
    rng = np.random.default_rng(seed)
    strata = [np.zeros(len(ids), np.int32), *(_strata(values, task) if stratify and task != "tree" else [])]
    offsets = np.cumsum([0, *(stratum.max() + 1 for stratum in strata)], dtype=np.int32)
    columns = (np.stack(strata, axis=1) + offsets[:-1]).ravel()
    starts = np.arange(0, len(columns) + 1, len(strata))
    examples = sparse.csr_array(((1 / np.bincount(columns))[columns], columns, starts))
    vectors = sparse.csr_array((np.ones(len(ids)), (ids, np.arange(len(ids))))) @ examples

    lengths = vectors.power(2).sum(axis=1)
    # Without the jitter, groups of distinct sizes would be dealt alike under every seed.
    priority = lengths * np.where(np.bincount(ids) > 1, rng.uniform(0.25, 1, len(lengths)), 1)
    stratum_of = np.empty(len(lengths), np.int32)
    stratum_of[ids] = strata[-1]
    order = np.lexsort((rng.random(len(lengths)), stratum_of, -priority))

    loads = np.zeros((len(shares), offsets[-1]))
    parts = np.empty(len(order), np.int64)
    for start in range(0, len(order), _CHUNK):
        chunk = order[start : start + _CHUNK]
        # Adding v to a part raises its load^2 / share by 2 (load . v + v . v / 2) / share.
        own_costs = lengths[chunk, None] / 2
        for group, vector, own_cost in zip(chunk, vectors[chunk].toarray(), own_costs, strict=True):
            parts[group] = part = ((loads.dot(vector) + own_cost) / shares).argmin()
            loads[part] += vector
    return parts[ids]
