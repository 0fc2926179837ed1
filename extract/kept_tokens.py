"""Reading a generated reply from its kept token ids, since its text may be tokenised into others."""

import itertools
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from probing_jax.data.token_ids import TokenIds


def pieces_of(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's text. A character that spans several tokens is shown by the last."""
    if not tokenizer.is_fast:
        return [tokenizer.decode([token]) for token in ids]
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]


def after_thinking(tokenizer: Any, kept: TokenIds) -> range:
    """The positions of the reply that follow its thinking. The chat template may have written the opening tag."""
    pieces = pieces_of(tokenizer, kept.ids[: kept.end])
    own = pieces[kept.start :]
    opening = "<think>" if "".join(pieces[: kept.start]).rstrip().endswith("<think>") else ""
    thought, closing, said = (opening + "".join(own)).rpartition("</think>")
    if not closing:
        return range(0) if said.lstrip().startswith("<think>") else range(kept.start, kept.end)
    first = len(thought + closing + said) - len(said.lstrip()) - len(opening)  # the first character that is said
    ends = itertools.accumulate(map(len, own))
    thinking = sum(end - bool(piece) < first for end, piece in zip(ends, own, strict=True))
    return range(kept.start + thinking, kept.end)
