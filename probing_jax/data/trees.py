"""Dependency trees, as a row for each word. The words of a sentence stand together, in their order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Real

from probing_jax.data.limits import MAX_TREE_WORDS
from probing_jax.errors import InputError


class Trees(NamedTuple):
    """As in CoNLL-U, a word's id counts from 1 in its sentence, and its head is another's id, or 0 for the root."""

    ids: Int[np.ndarray, " words"]
    heads: Int[np.ndarray, " words"]
    punctuation: Bool[np.ndarray, " words"]

    def take(self, rows: np.ndarray) -> "Trees":
        return Trees(*(column[rows] for column in self))


def numbered(starts: Bool[np.ndarray, " words"]) -> Int[np.ndarray, " words"]:
    """Each word's id, given which words start a sentence."""
    rows = np.arange(len(starts))
    return rows + 1 - np.maximum.accumulate(np.where(starts, rows, 0))


def sentence_numbers(ids: Int[np.ndarray, " words"]) -> Int[np.ndarray, " words"]:
    return np.cumsum(np.diff(ids, prepend=ids[:1]) <= 0) - 1


def by_length(ids: Int[np.ndarray, " words"]) -> Iterator[Int[np.ndarray, "sentences length"]]:
    """The rows of all sentences of each length."""
    lengths = np.bincount(sentence_numbers(ids))
    starts = np.cumsum(lengths) - lengths
    return (starts[lengths == length, None] + np.arange(length) for length in np.unique(lengths))


def whole_sentences(ids: Int[np.ndarray, " words"], chosen: Bool[np.ndarray, " words"]) -> Bool[np.ndarray, " words"]:
    """The words of the sentences of which every word is chosen."""
    sentences = sentence_numbers(ids)
    return ~np.isin(sentences, sentences[~chosen])


def sampled_sentences(ids: Int[np.ndarray, " words"], most: int, seed: int) -> Int[np.ndarray, " rows"]:
    """The rows of random sentences that have at most so many words in all, or else of one sentence."""
    sentences = sentence_numbers(ids)
    order = np.random.default_rng(seed).permutation(sentences[-1] + 1)
    count = np.searchsorted(np.cumsum(np.bincount(sentences)[order]), most, "right")
    return np.flatnonzero(np.isin(sentences, order[: max(count, 1)]))


def ancestors(heads: Int[np.ndarray, "sentences length"]) -> Bool[np.ndarray, "sentences length length"]:
    """For each word, the words on its path to the root, with itself and without the root.

    As a vector, its squared norm is the word's depth, and the squared distance of two is the number of edges between.
    """
    count, length = heads.shape
    paths = np.zeros((count, length, length), bool)
    sentence, word = np.nonzero(heads)
    reached = word
    while len(word):
        paths[sentence, word, reached] = True
        reached = heads[sentence, reached] - 1
        going = heads[sentence, reached] > 0
        sentence, word, reached = sentence[going], word[going], reached[going]
    return paths


def check_trees(ids: Int[np.ndarray, " words"], heads: Real[np.ndarray, " words"], place: Callable[[int], str]) -> None:
    """Refuses the first sentence that is no tree. `place` says where a word is to be found."""

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            raise InputError(
                f"{place(int(wrong.argmax()))}: the heads of this sentence form no tree, since {problem}. Correct or "
                "remove the whole sentence. A head is the number of a word in it, from 1, and 0 marks the root."
            )

    sentences = sentence_numbers(ids)
    lengths = np.bincount(sentences)[sentences]
    if lengths.max() > MAX_TREE_WORDS:
        raise InputError(
            f"{place(int(lengths.argmax()))}: this sentence has {lengths.max():,} words, and the limit for a tree is "
            f"{MAX_TREE_WORDS:,}. Split or remove it."
        )
    refuse(ids != numbered(np.diff(sentences, prepend=-1) > 0), "a word before this one is missing")
    refuse(~np.isin(heads, np.arange(MAX_TREE_WORDS + 1)) | (heads > lengths), "this word's head is not one of them")
    roots = np.bincount(sentences, heads == 0)[sentences]
    refuse((roots > 1) & (heads == 0), "this word is one of several roots")
    refuse(roots == 0, "it has no root")
    above = np.arange(len(ids)) + np.where(heads == 0, 0, heads - ids).astype(np.int64)
    for _ in range(MAX_TREE_WORDS.bit_length()):  # Each round doubles the steps that are taken towards the root.
        above = above[above]
    refuse(np.isin(np.arange(len(ids)), above[heads[above] != 0]), "this word is its own ancestor")
