"""What the tokenizer alone can tell of a request: which examples can be read, and which look alike to the model."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from extract.embedder import CheckedInputs, refuse_empty, shared_inputs
from extract.prompts import Prompt, PromptTokenizer
from probing_jax.activations.extraction import POOLINGS
from probing_jax.activations.passages import Group, Passages
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

_TEXTS_AT_ONCE = 256
_NOTABLE_UNKNOWN = 0.05  # share of all tokens
_NOTABLE_UNREADABLE = 0.01  # share of texts that are mostly unknown tokens


def check_inputs(tokenizer: PromptTokenizer, passages: Passages, poolings: Sequence[str]) -> CheckedInputs:
    """Tokenizes every distinct text once, and refuses examples that cannot be run."""
    ragged = "none" in poolings
    counts, tokens, unknown = {}, {}, []
    rows_by_input: dict[bytes, list[int]] = defaultdict(list)
    for group, prompt in _prompts(tokenizer, passages.grouped(), ragged):
        if not prompt.ids:
            raise refuse_empty(group.rows[0][0])
        unknown.append(tokenizer.count_unknown(prompt))
        ids_hash = hashlib.blake2b(np.array(prompt.ids).tobytes(), digest_size=16).digest()
        for selection, copies in zip(prompt.selections, group.rows, strict=True):
            rows_by_input[ids_hash] += copies
            counts.update(dict.fromkeys(copies, len(selection)))
            if ragged and selection:
                tokens.update(dict.fromkeys(copies, tuple(prompt.pieces[i] for i in selection)))
    lost = sorted(row for row, count in counts.items() if not count)
    if len(lost) == len(counts):
        raise InputError(
            "No example is left to read: every span or role holds no token, or is lost when its text is truncated to "
            f"{tokenizer.max_length} tokens. Check them, raise max_length (--max_length) or change truncate."
        )
    for position in (int(pooling) for pooling in poolings if pooling not in POOLINGS):
        if short := sorted(row for row, count in counts.items() if count and not -count <= position < count):
            raise InputError(
                f"pooling (--pooling) asks for the token at position {position}, but {len(short):,} of {len(counts):,} "
                f"examples are too short for that (rows {listing(short)}). Remove them, or choose another position."
            )
    return CheckedInputs(
        lost=lost,
        tokens=[tokens[row] for row in sorted(tokens)],
        same_input=shared_inputs(rows_by_input.values()),
        notes=_unknown_token_notes(unknown),
    )


def _prompts(tokenizer: PromptTokenizer, groups: Sequence[Group], pieces: bool) -> Iterator[tuple[Group, Prompt]]:
    def tokenize(batch: Sequence[Group]) -> list[Prompt]:
        spans = [group.spans for group in batch if group.spans] or None
        try:
            return tokenizer([group.text for group in batch], spans, pieces)
        except InputError as error:
            if len(batch) > 1:  # to find the row at fault
                return [tokenize([group])[0] for group in batch]
            raise InputError(f"Row {min(map(min, batch[0].rows))} of the texts: {error}") from None

    for start in range(0, len(groups), _TEXTS_AT_ONCE):
        batch = groups[start : start + _TEXTS_AT_ONCE]
        yield from zip(batch, tokenize(batch), strict=True)


def _unknown_token_notes(counts: Sequence[tuple[int, int]]) -> list[str]:
    """`counts` has each distinct text's unknown tokens, and all its tokens."""
    unknown, total = np.transpose(counts)
    share = unknown.sum() / max(total.sum(), 1)
    unreadable = 2 * unknown > total
    if share < _NOTABLE_UNKNOWN and unreadable.mean() < _NOTABLE_UNREADABLE:
        return []
    return [
        f"The tokenizer turns {share:.0%} of the texts' tokens into its unknown token (such as [UNK]), and most of the "
        f"tokens in {unreadable.sum():,} of {len(total):,} distinct texts. The model cannot see what they say, so a "
        "low score does not show that it lacks the concept. Use a model whose vocabulary covers their script."
    ]
