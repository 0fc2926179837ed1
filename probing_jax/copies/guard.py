"""Which examples of a dataset count as copies, and the groups that follow from that."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from probing_jax.activations.aligned import Aligned
from probing_jax.activations.layers import Activations
from probing_jax.copies.families import Ids
from probing_jax.copies.in_activations import Sketch
from probing_jax.copies.in_media import MediaCopies
from probing_jax.copies.in_texts import similar_texts
from probing_jax.data.dataset import Dataset
from probing_jax.data.groups import link

_MANY = 8  # Identical rows that are no accident: one word or token, if their labels or groups differ.


class LeakGuard:
    """The copies in one dataset. It keeps what it has found, so it can be asked before and after a model has run.

    Args:
        data: the examples, with the groups that were given.
        largest: the largest share of them that a new group may hold.
        trust_vectors: whether alike vectors can mean copies. Those of one word type are alike by design.
    """

    def __init__(self, data: Dataset, largest: float, trust_vectors: bool) -> None:
        self.data = data
        self._largest = max(2, largest * len(data))
        self._trust_vectors = trust_vectors and data.spans is None
        self._identical: list[Ids] = []
        self._sketches: list[tuple[Aligned, Sketch]] = []

    def observe(self, found: Aligned) -> None:
        """Takes note of the examples that one model's activations show to be identical.

        Images and clips are judged by their own content, and a certain copy of one counts as identical.
        """
        if self.data.media is not None:
            self._identical = [self._media_copies.ids(self._allowed, certain=True)]
            return
        if found.same_input is not None:
            self._identical.append(found.same_input)
            if self.data.texts or self.data.grouped:
                return
        if not self._trust_vectors or not shows_whole_input(found):
            return
        sketch = Sketch(found.x.with_all_layers())
        self._sketches.append((found, sketch))
        if found.same_input is None:
            self._identical.append(self._without_lookalikes(self._for_all(found, sketch.identical())))

    def guarded(self, *, near: bool, regroup: bool = True) -> Dataset:
        """The examples with their copies in one group. They are `data` itself if that changes nothing.

        Args:
            near: whether near-copies count too. Given groups are left as they are all the same.
            regroup: False where the folds are given. Copies of a test row then leave the training rows.
        """
        data = self.data
        identical = self._small(link(np.arange(len(data)), *self._identical))
        together = data.together
        if regroup:
            together = self._merged(identical)
        if regroup and near and not data.grouped:
            together = link(together, self._similar(together))
        changed = data
        if _count(together) < _count(data.together):
            groups = link(data.groups, together)
            changed = replace(data, groups=groups, split_by=together)
        # Copies that chain through the given groups in numbers are one word or token in different sentences.
        straddles = _count(link(together, identical)) < _count(together)
        if straddles and (not data.grouped or np.bincount(identical).max() < _MANY):
            changed = replace(changed, identical=identical)
        return changed

    def _merged(self, identical: Ids) -> Ids:
        """The given groups, joined by identical examples wherever that leaves a group that a fold can hold."""
        return link(self.data.together, self._small(link(self.data.together, identical)))

    def _small(self, ids: Ids) -> Ids:
        """Parts the sets that are too large for a fold."""
        return link(np.where(np.bincount(ids)[ids] <= self._largest, ids, np.nan))

    def _similar(self, together: Ids) -> Ids:
        if self.data.texts:
            return self._similar_texts
        if self.data.media is not None:
            return self._small(link(together, self._media_copies.ids(self._allowed, certain=False)))
        found = [self._similar_rows(together, *each) for each in self._sketches]
        return self._small(link(together, *found))  # The families of different models may form a chain.

    def _similar_rows(self, together: Ids, aligned: Aligned, sketch: Sketch) -> np.ndarray:
        """Compares one row of each group. NaN stands for the examples whose groups have no row."""
        groups, rows = np.unique(together[aligned.kept], return_index=True)
        members = np.isin(together, groups)
        position = np.searchsorted(groups, together[members])
        targets = self.data.targets
        labels = targets.values[aligned.kept[rows], 0] if targets.classes else np.zeros(len(rows))
        classes = pd.factorize(labels)[0]
        ids = np.full(len(together), np.nan)
        ids[members] = sketch.similar(rows, classes, lambda ids: self._allowed(ids[position], members))[position]
        return ids

    @cached_property
    def _media_copies(self) -> MediaCopies:
        assert self.data.media is not None
        return MediaCopies(list(self.data.media))

    @cached_property
    def _similar_texts(self) -> Ids:
        keys = [key or f"blank{row}" for row, key in enumerate(self.data.text_keys)]
        text_of, texts = pd.factorize(pd.Series(keys, dtype=object))
        return similar_texts(list(texts), lambda ids: self._allowed(ids[text_of]))[text_of]

    def _allowed(self, ids: Ids, members: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For each id, whether its set fits in a fold. One that holds most of a class is the concept, and no copy."""
        allowed = np.bincount(ids) <= self._largest
        targets = self.data.targets
        for column in targets.values[members].T if targets.task not in ("regression", "tree") else ():
            known = ~np.isnan(column)
            classes = column[known].astype(np.int64)
            sizes = np.bincount(classes)
            cells, counts = np.unique(ids[known] * len(sizes) + classes, return_counts=True)
            size = sizes[cells % max(len(sizes), 1)]
            allowed[cells[(2 * counts > size) & (size >= 4)] // max(len(sizes), 1)] = False
        return allowed

    def _without_lookalikes(self, ids: Ids) -> Ids:
        """Parts the identical rows that are no copies, such as those of every text that ends in a full stop."""
        ids = link(ids)
        sizes = np.bincount(ids)
        if sizes.max() == 1:
            return ids
        mixed = _mixed(ids, self.data.targets.values)
        lookalike = (mixed | ~self._allowed(ids))[ids] & (sizes[ids] > 1)
        if self.data.texts and mixed[ids].mean() > 0.1:  # These layers see one token only.
            lookalike[:] = True
        return link(np.where(lookalike, np.nan, ids))

    def _for_all(self, found: Aligned, ids: Ids) -> Ids:
        """With ids of their own for the examples that have no row."""
        every = np.full(len(self.data), np.nan)
        every[found.kept] = ids
        return link(every)


def shows_whole_input(found: Aligned) -> bool:
    """Whether alike vectors mean alike examples. In early layers, and for words, they often mean only one token."""
    if found.dump is None:
        return True
    about = found.dump.metadata
    deep = about.site == "final" or 2 * max(found.dump.layers) >= about.depth - 1
    return deep and about.site != "embeddings" and not about.settings.get("spans")


def copies_across(datasets: Sequence[Dataset], models: Sequence[Sequence[Aligned]]) -> Ids | None:
    """For the examples of all datasets in turn, an id that those share whose activations are identical in some model.

    None where the texts already tell that, or where the activations cannot.
    """
    starts = np.cumsum([0, *map(len, datasets)])
    media = [each for data in datasets if data.media is not None for each in data.media]
    if len(media) == starts[-1] and len({each.kind for each in media}) == 1:
        return link(MediaCopies(media).ids(lambda ids: np.bincount(ids) <= _MANY * len(datasets), certain=True))
    keys = []
    for found in models:
        told = all(
            data.texts and each.dump is not None and not each.dump.metadata.truncated
            for data, each in zip(datasets, found, strict=True)
        )
        if told or any(data.spans is not None for data in datasets) or not all(map(shows_whole_input, found)):
            continue
        identical = Sketch(Activations.joined([each.x for each in found])).identical()
        labels = np.concatenate([data.targets.values[each.kept, 0] for data, each in zip(datasets, found, strict=True)])
        sizes = np.bincount(identical)
        lookalike = _mixed(identical, labels[:, None]) | (sizes > max(2 * len(datasets), len(identical) / 5))
        ids = np.full(starts[-1], np.nan)
        rows = np.concatenate([start + each.kept for start, each in zip(starts, found, strict=False)])
        ids[rows] = np.where(lookalike[identical], np.nan, identical)
        keys.append(ids)
    return link(*keys) if keys else None


def _mixed(ids: Ids, labels: np.ndarray) -> np.ndarray:
    """For each id, whether its set is large and its labels differ, as no copies' would."""
    labellings = np.unique(np.c_[ids, np.nan_to_num(labels, nan=-1)], axis=0)[:, 0].astype(int)
    return (np.bincount(labellings) > 1) & (np.bincount(ids) >= _MANY)


def _count(ids: Ids) -> int:
    return len(np.unique(ids))
