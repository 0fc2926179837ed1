"""What the tokenizer alone can tell of a request: which examples can be read, and which look alike to the model."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from extract.embedder import CheckedInputs, refuse_empty
from extract.prompts import Prompt, PromptTokenizer
from probing_jax.activations.extraction import AUTO, POOLINGS
from probing_jax.activations.inputs import Input
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

_TEXTS_AT_ONCE = 256
_NOTABLE_UNKNOWN = 0.05  # share of all tokens
_NOTABLE_UNREADABLE = 0.01  # share of texts that are mostly unknown tokens


def check_inputs(tokenizer: PromptTokenizer, inputs: Sequence[Input], poolings: Sequence[str]) -> CheckedInputs:
    """Tokenizes every input once, and refuses examples that cannot be run."""
    ragged = "none" in poolings
    readable, counts, tokens, unknown = [], {}, {}, []
    rows_by_input: dict[bytes, list[int]] = defaultdict(list)
    for each, prompt in _prompts(tokenizer, inputs, ragged):
        if not prompt.ids:
            raise refuse_empty(each)
        unknown.append(tokenizer.count_unknown(prompt))
        ids_hash = hashlib.blake2b(np.array(prompt.ids).tobytes(), digest_size=16).digest()
        for selection, copies in zip(prompt.selections, each.rows, strict=True):
            rows_by_input[ids_hash] += copies
            counts.update(dict.fromkeys(copies, len(selection)))
            if ragged and selection:
                tokens.update(dict.fromkeys(copies, tuple(prompt.pieces[i] for i in selection)))
        if rows := list(compress(each.rows, prompt.selections)):
            readable.append(each._replace(rows=rows, spans=list(compress(each.spans or (), prompt.selections)) or None))
    if not readable:
        raise InputError(
            "No example is left to read: every span or role holds no token, or is lost when its text is truncated to "
            f"{tokenizer.max_length} tokens. Check them, raise max_length (--max_length) or change truncate."
        )
    for position in (int(pooling) for pooling in poolings if pooling not in (AUTO, *POOLINGS)):
        if short := sorted(row for row, count in counts.items() if count and not -count <= position < count):
            raise InputError(
                f"pooling (--pooling) asks for the token at position {position}, but {len(short):,} of {len(counts):,} "
                f"examples are too short for that (rows {listing(short)}). Remove them, or choose another position."
            )
    notes = [*_unknown_token_notes(unknown), *_loose_span_notes(readable)]
    if foreign := sum(len(each.rows[0]) for each in inputs if each.tokens and not tokenizer.can_keep(each)):
        notes.append(f"{foreign:,} replies were generated with another tokenizer, so their texts are tokenised again.")
    return CheckedInputs(readable, list(rows_by_input.values()), tokens, notes)


def _prompts(tokenizer: PromptTokenizer, inputs: Sequence[Input], pieces: bool) -> Iterator[tuple[Input, Prompt]]:
    def tokenize(batch: Sequence[Input]) -> list[Prompt]:
        try:
            return tokenizer(batch, pieces)
        except InputError as error:
            if len(batch) > 1:  # to find the row at fault
                return [tokenize([each])[0] for each in batch]
            raise InputError(f"Row {batch[0].rows[0][0]} of the texts: {error}") from None

    for start in range(0, len(inputs), _TEXTS_AT_ONCE):
        batch = inputs[start : start + _TEXTS_AT_ONCE]
        yield from zip(batch, tokenize(batch), strict=True)


def _loose_span_notes(inputs: Sequence[Input]) -> Iterator[str]:
    ends = [str(each.text)[end - 1 : end + 1] for each in inputs for _, end in each.spans or ()]
    if loose := sum(end[0].isspace() and bool(end[1:].strip()) for end in ends):
        yield (
            f"{loose} of {len(ends)} spans end in whitespace, which most tokenizers count to the next word. "
            "Its first token is then read too, as the span's last. End each span where its word ends."
        )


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
