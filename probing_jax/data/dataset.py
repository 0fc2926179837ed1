"""Texts with their labels and groups."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Real, Shaped
from numpy.typing import ArrayLike

from probing_jax.data.groups import Column, link, names_of, text_key
from probing_jax.data.label_values import Label
from probing_jax.data.media.examples import Media
from probing_jax.data.splits import hold_out
from probing_jax.data.targets import Targets, as_targets, narrowed
from probing_jax.data.texts import Columns, Spans, Text, show
from probing_jax.data.token_ids import TokenIds, text_hash
from probing_jax.data.trees import Trees
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath, replacing

UNLABELLED = "unlabelled"  # The task of texts without labels.
RELATIONS = ("second_spans", "word_ids", "punctuation")  # Fields that are set on what `make_dataset` gives.
_PER_EXAMPLE: tuple[str, ...] = ("labels", "groups", "split", "rows", "spans", "pairs", "split_by", "identical")
_PER_EXAMPLE += ("token_ids", "files", "media", "group_names", *RELATIONS)

Rows = Int[np.ndarray, " rows"]
"""Positions among the examples."""


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples, with their labels and groups.

    Texts to score have no labels, and their task is "unlabelled". Labels for stored activations may have no texts.

    Attributes:
        texts: for each example a string, or a conversation as a list of {"role": ..., "content": ...}.
        labels: [examples] of 0/1, class indices or float64 numbers; or [examples, labels], with NaN for unknown.
        groups: one id per example. Examples that share one must share a fold; duplicate texts always do.
        task: "binary", "multilabel", "multiclass", "regression", or "tree", whose labels are heads as in CoNLL-U.
        classes: the name of each class index; for a binary task, negative and then positive.
        split: the publisher's "train", "dev" or "test" for each example, if there is such a split.
        rows: each example's position among the data rows of its source, from zero.
        notes: what the user should know about how the source was read.
        warnings: what weakens any result on these examples, such as conflicting labels.
        spans: the start and end, in characters, of the part of each text that is the example, if there are such.
        second_spans: the same of a second part, if an example is a relation between two.
        word_ids, punctuation: for trees, each word's number in its sentence, from 1; and whether it is punctuation.
        pairs: the id that the two members of a contrast pair share, if there are pairs.
        columns: the source's other columns. They hold strings ("" where empty), or a typed source's numbers.
        grouped: whether the source gave the groups, by a column or as pairs. If not, they only join duplicate texts.
        sides: whether a pair's two members are two templates, such as a statement and its negation. None if unknown.
        split_by: ids that take the place of `groups` in splits, though not in statistics. The papers' recipes leave
            only duplicate texts together.
        identical: an id that identical examples share, where the given folds or groups part some. No fit trains on a
            copy of an example that it is tested on.
        token_ids: for generated replies, each one's `TokenIds`, or None. Extraction takes them from `exact_ids()`.
        files: the absolute path of each example's file, where a `file_column` names them. There need be no texts then.
        media: for images or clips, each one's `Media`, whose `open()` decodes it. They have `files`, and no texts.
        group_names: the value that gave each example its group, or None. When datasets are joined, equal ones unite.
        slices: the columns by which scores are given without being asked for, as a joined dataset's "source" is.

    >>> import probing_jax
    >>> data = probing_jax.load_dataset({"text": ["Thanks", "Get lost", "Nice"], "rude": ["no", "yes", "no"]})
    >>> data.task, data.classes, data.labels.tolist()
    ('binary', ('no', 'yes'), [0, 1, 0])
    >>> data.take([1]).texts
    ['Get lost']
    """

    name: str
    texts: list[Text]
    labels: Real[np.ndarray, " examples"] | Real[np.ndarray, "examples labels"]
    groups: Int[np.ndarray, " examples"]
    task: str
    label_names: tuple[str, ...]
    classes: tuple[str, ...]
    split: Shaped[np.ndarray, " examples"] | None
    rows: Int[np.ndarray, " examples"]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    spans: Spans | None = None
    pairs: Int[np.ndarray, " examples"] | None = None
    columns: Columns = field(default_factory=dict)
    grouped: bool = False
    sides: bool | None = None
    split_by: Int[np.ndarray, " examples"] | None = None
    identical: Int[np.ndarray, " examples"] | None = None
    token_ids: Shaped[np.ndarray, " examples"] | None = None
    files: Shaped[np.ndarray, " examples"] | None = None
    media: Shaped[np.ndarray, " examples"] | None = None
    group_names: Shaped[np.ndarray, " examples"] | None = None
    slices: tuple[str, ...] = ()
    second_spans: Spans | None = None
    word_ids: Int[np.ndarray, " examples"] | None = None
    punctuation: Bool[np.ndarray, " examples"] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}: {len(self):,} {self.unit}s in {len(np.unique(self.groups)):,} groups, "
            f"{self.task}: {', '.join(self.classes or self.label_names)})"
        )

    @property
    def unit(self) -> str:
        """What one example is: a "text", a "conversation", a "span", an "image", a "clip" or another "file"."""
        if self.media is not None and len(self):
            return self.media[0].kind
        if self.files is not None and not self.texts:
            return "file"
        if self.spans is not None:
            return "span"
        return "text" if all(isinstance(text, str) for text in self.texts) else "conversation"

    @cached_property
    def shown(self) -> list[str]:
        """One plain string for each example: a conversation has a line for each turn, and a span is marked ⟦so⟧."""
        return (
            show(self.texts, self.spans, self.second_spans)
            if self.media is None
            else [each.name for each in self.media]
        )

    @cached_property
    def text_keys(self) -> list[str]:
        """Equal for duplicate texts, for the spans of one text, and for images or clips with the same bytes."""
        return list(map(text_key, self.texts)) if self.media is None else [each.digest for each in self.media]

    @property
    def together(self) -> Int[np.ndarray, " examples"]:
        """The ids of the sets that a split keeps on one side."""
        return self.groups if self.split_by is None else self.split_by

    @property
    def vectors(self) -> int:
        """How many a model gives for one example, side by side."""
        return 1 if self.second_spans is None else 2

    @property
    def words(self) -> list[str] | None:
        """Each span's own text."""
        if self.spans is None:
            return None
        return [str(text[start:end]) for text, (start, end) in zip(self.texts, self.spans.tolist(), strict=True)]

    @property
    def cut(self) -> Bool[np.ndarray, " examples"]:
        """Which replies were cut at the limit of new tokens. It is the column "cut", so scores can be sliced by it."""
        return np.isin(self.columns.get("cut", np.zeros(len(self))).astype(str), ["True", "1"])

    def exact_ids(self) -> list[TokenIds | None] | None:
        """Each example's token ids, or None if no example has any. Those of an edited text are warned of and None."""
        if self.token_ids is None:
            return None
        found = [ids if ids and ids.fits(text) else None for ids, text in zip(self.token_ids, self.texts, strict=True)]
        if stale := found.count(None) - self.token_ids.tolist().count(None):
            message = f"{stale:,} texts of {self.name} were changed after they were generated, and are tokenised again."
            warnings.warn(message, stacklevel=2)
        return found if any(found) else None

    @cached_property
    def targets(self) -> Targets:
        """The labels with their task and names, as the trainer and the splits take them."""
        dtype = np.float64 if self.task == "regression" else np.float32
        values = self.labels.reshape(len(self), len(self.label_names)).astype(dtype)
        if self.task == "tree":  # As offsets to the heads, which also show where the sentences end.
            values = np.where(self.labels == 0, 0, self.labels - self.trees.ids).astype(dtype)[:, None]
        return Targets(values, self.task, self.label_names, self.classes)

    @property
    def trees(self) -> Trees:
        """The words of a tree task."""
        assert self.word_ids is not None and self.punctuation is not None
        return Trees(self.word_ids, self.labels, self.punctuation)

    def take(self, indices: ArrayLike) -> "Dataset":
        """The examples at some indices, or under a mask. Group ids and source rows keep their values."""
        chosen = np.asarray(indices)
        index = np.arange(len(self))[chosen if chosen.size else []]
        arrays = {name: values[index] for name in _PER_EXAMPLE if (values := getattr(self, name)) is not None}
        texts = [self.texts[i] for i in index] if self.texts else []
        return replace(
            self, texts=texts, columns={name: cells[index] for name, cells in self.columns.items()}, **arrays
        )

    def with_labels(self, labels: ArrayLike, *, task: str | None = None, positive: Label | None = None) -> "Dataset":
        """The same examples, groups and token ids, with other labels. No example is left out.

        Args:
            labels: [examples] or [examples, labels], in the examples' order, with None or NaN where unknown. One
                class is enough to evaluate a probe on.
            task, positive: as in `load_dataset`.

        >>> import probing_jax
        >>> data = probing_jax.load_dataset({"text": ["Thanks", "Get lost", "Nice"], "rude": [0, 1, 0]})
        >>> data.with_labels([" " in text for text in data.texts]).classes
        ('False', 'True')
        """
        targets = as_targets(labels, task, positive=positive, one_class=True)
        if len(targets) != len(self):
            raise InputError(f"{self.name} has {len(self):,} examples, but there are {len(targets):,} labels.")
        return replace(
            self,
            labels=_labels(targets),
            task=targets.task,
            label_names=targets.label_names,
            classes=targets.classes,
            notes=(),
            warnings=targets.warnings,
        )

    def save(self, path: StrPath) -> None:
        """Writes a JSON line for each example. `load_dataset` reads the file back, with any label that you add to it.

        Args:
            path: a .jsonl file. It is replaced once the new one is complete.

        >>> import probing_jax
        >>> data = probing_jax.load_dataset({"text": ["Thanks", "Get lost", "Nice"], "rude": ["no", "yes", "no"]})
        >>> data.save("remarks.jsonl")
        >>> probing_jax.load_dataset("remarks.jsonl").fingerprint == data.fingerprint
        True
        """
        file = Path(path).expanduser()
        if file.suffix.lower() != ".jsonl":
            raise InputError(f"A dataset is saved as JSON Lines, so {file.name} must end in .jsonl.")
        if not self.texts:
            raise InputError(f"{self.name} has no texts to save.")
        with replacing(file) as stream:
            for record in self._records():
                stream.write(json.dumps(record, ensure_ascii=False, default=str).encode() + b"\n")

    def _records(self) -> Iterator[dict[str, object]]:
        """`readers/saved.py` reads these fields."""
        fields = self._spelt_labels()
        fields["same_fold"] = self.groups.tolist() if self.grouped else [None] * len(self)
        if self.split is not None:
            fields["split"] = self.split.tolist()
        if self.spans is not None:
            fields["span_start"], fields["span_end"] = self.spans.T.tolist()
        if self.second_spans is not None:
            fields["second_start"], fields["second_end"] = self.second_spans.T.tolist()
        carried = {name: cells.tolist() for name, cells in self.columns.items()}
        if "cut" in carried:
            fields["cut"] = carried.pop("cut")
        for row, (text, ids) in enumerate(zip(self.texts, self.exact_ids() or [None] * len(self), strict=True)):
            record: dict[str, object] = {"text" if isinstance(text, str) else "messages": text}
            record |= {name: cells[row] for name, cells in fields.items()}
            if carried:
                record["columns"] = {name: cells[row] for name, cells in carried.items()}
            record["text_hash"] = text_hash(text)
            if ids:
                record |= {"tokenizer": ids.tokenizer, "reply_start": ids.start, "reply_end": ids.end}
                record["token_ids"] = ids.ids
            yield record

    def _spelt_labels(self) -> dict[str, list]:
        """Classes by their names, unless reading those would make the other one positive."""
        if self.task == "tree":
            return {self.label_names[0]: self.labels.tolist()}
        named = self.task == "multiclass" or (
            self.task == "binary" and as_targets(self.classes).classes == self.classes
        )
        spell = (lambda value: self.classes[int(value)]) if named else float
        columns = zip(self.label_names, self.targets.values.T, strict=True)
        return {name: [None if np.isnan(value) else spell(value) for value in values] for name, values in columns}

    def hold_out(self, rows: Rows, fraction: float, stratify: bool, *seeds: int) -> Rows:
        """A share of `rows`, chosen by their own labels and groups alone."""
        seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
        values, groups = self.targets.values[rows], self.together[rows]
        return rows[hold_out(values, self.task, fraction, groups=groups, seed=seed, stratify=stratify)]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that can change a result: texts, spans, labels, groups, pairs, split, ids and files."""
        split = None if self.split is None else self.split.tolist()
        digest = hashlib.sha256(json.dumps([self.task, self.label_names, self.classes, self.texts, split]).encode())
        values = narrowed(self.targets.values)
        digest.update(np.where(np.isnan(values), np.nan, values).astype(f"<f{values.itemsize}").tobytes())
        digest.update(pd.factorize(self.groups)[0].astype("<i8").tobytes())
        if self.spans is not None:
            digest.update(b"spans" + self.spans.astype("<i8").tobytes())
        for marks in (self.second_spans, self.punctuation):
            digest.update(b"" if marks is None else marks.astype("<i8").tobytes())
        if self.pairs is not None:
            digest.update(b"pairs" + pd.factorize(self.pairs)[0].astype("<i8").tobytes())
        if self.token_ids is not None and any(self.token_ids):
            digest.update(json.dumps([ids and vars(ids) for ids in self.token_ids]).encode())
        if self.media is not None:
            digest.update("".join(self.text_keys).encode())
        elif self.files is not None:  # Without their common folder, which may move.
            top = os.path.commonpath(self.files.tolist())
            digest.update(json.dumps([file.removeprefix(top) for file in self.files]).encode())
        return digest.hexdigest()


def make_dataset(
    name: str,
    texts: Sequence[Text],
    labels: Targets | ArrayLike | None,
    *,
    groups: Column | None = None,
    split: Column | None = None,
    rows: Column | None = None,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    spans: ArrayLike | None = None,
    pairs: Column | None = None,
    columns: Columns | None = None,
    sides: bool | None = None,
    token_ids: Column | None = None,
    files: Column | None = None,
    media: Sequence[Media] | np.ndarray | None = None,
) -> Dataset:
    """Builds a dataset from labels in any form that `as_targets` reads, merging duplicate texts into one group.

    `texts` is empty where there are none, and `labels` is None for texts without labels.
    """
    unlabelled = Targets(np.zeros((len(texts if files is None else files), 0), np.float32), UNLABELLED, ())
    targets = unlabelled if labels is None else as_targets(labels)
    bounds = None if spans is None else np.asarray(spans, dtype=np.int64)
    given = {"labels": targets, "groups": groups, "split names": split, "rows": rows, "spans": bounds, "pairs": pairs}
    for what, column in given.items():
        if column is not None and texts and len(column) != len(texts):
            raise InputError(f"{name} has {len(texts):,} texts but {len(column):,} {what}. They must match.")
    keys = [text_key(text) or None for text in texts] or [None] * len(targets)
    contents = files if media is None else [each.digest for each in media]
    group_names = None if groups is None else names_of(groups)
    return Dataset(
        name=name,
        texts=list(texts),
        labels=_labels(targets),
        groups=link(keys, *(key for key in (group_names, pairs, contents) if key is not None)),
        task=targets.task,
        label_names=targets.label_names,
        classes=targets.classes,
        split=None if split is None else np.asarray(split, dtype=str),
        rows=np.arange(len(targets)) if rows is None else np.asarray(rows, dtype=np.int64),
        notes=tuple(notes),
        warnings=tuple(warnings),
        spans=bounds,
        pairs=None if pairs is None else link(pairs),
        columns={key: np.asarray(cells) for key, cells in (columns or {}).items()},
        grouped=groups is not None or pairs is not None,
        sides=sides,
        token_ids=None if token_ids is None else np.array(token_ids, dtype=object),
        files=None if files is None else np.array(files, dtype=object),
        media=None if media is None else np.array(media, dtype=object),
        group_names=group_names,
    )


def require_labels(data: Dataset) -> None:
    if data.task == UNLABELLED and data.media is not None:
        raise InputError(f"{data.name} has no labels. Give each class a folder, or list the files with their labels.")
    if data.task == UNLABELLED:
        raise InputError(
            f"{data.name} has no labels yet. Add a field such as 'label' to each line of its file, or call with_labels."
        )


def _labels(targets: Targets) -> np.ndarray:
    values = targets.values
    if targets.task == "multilabel" or values.shape[1] != 1:
        return values
    whole = targets.task == "tree" or (targets.classes and not np.isnan(values).any())
    return values[:, 0].astype(np.int64) if whole else values[:, 0]
