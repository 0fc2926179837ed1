"""Parsing new sentences with a saved run's structural probes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from probing_jax.activations.dump import Dump
from probing_jax.data.dataset import Dataset
from probing_jax.data.limits import MAX_TREE_WORDS
from probing_jax.data.trees import numbered
from probing_jax.errors import InputError
from probing_jax.probes.parser import Parser
from probing_jax.scores.tables import beside

_WORD = re.compile(r"\w+|(?P<mark>[^\w\s])")


def as_words(data: Dataset) -> Dataset:
    """An example for each word. Where the source has plain texts, each is one sentence, cut at spaces and marks."""
    if data.word_ids is None:
        if data.unit != "text":
            raise InputError(f"A structural probe parses plain texts, or words, but {data.name} holds {data.unit}s.")
        found = [(row, word) for row, text in enumerate(data.texts) for word in _WORD.finditer(str(text))]
        rows = np.array([row for row, _ in found])
        data = replace(
            data.take(rows),
            spans=np.array([word.span() for _, word in found]),
            word_ids=numbered(np.diff(rows, prepend=-1) > 0),
            punctuation=np.array([bool(word["mark"]) for _, word in found]),
        )
    if (longest := np.max(data.word_ids)) > MAX_TREE_WORDS:  # type: ignore[arg-type]
        raise InputError(f"{data.name} has a sentence of {longest:,} words, and the limit is {MAX_TREE_WORDS:,}.")
    return data


def parses(probe: Parser, words: Dataset, dump: Dump, about: Mapping[str, object], keep: Sequence[str]) -> pd.DataFrame:
    """A row for each word, whose `prediction` is its head or its depth."""
    data = words if dump.kept is None else words.take(dump.kept)
    ours = {**about, "row": data.rows, "text": data.texts, "id": data.word_ids, "word": data.words}
    kept = {name: data.columns[name] for name in keep if name in data.columns}
    return beside({**ours, "prediction": probe.parse(dump, words)}, kept)
