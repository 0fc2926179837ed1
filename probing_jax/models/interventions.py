"""The questions and answers of patching and steering, as plain records."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from probing_jax.activations.extraction import check_template, check_texts
from probing_jax.errors import InputError

_FIVE_SHOTS = """\
Comment: Thanks for the quick fix, the new tests look thorough to me.
Tone: healthy

Comment: Only an idiot would push garbage like this to the main branch.
Tone: toxic

Comment: Could you add a short note on why this lock is needed?
Tone: healthy

Comment: Stop wasting my time with your pathetic, useless patches.
Tone: toxic

Comment: Good catch, I had missed that case. I will update the docs.
Tone: healthy

Comment: This is a really {} change, and it shows how you work. Read it again.
Tone:"""

DEFAULT_PAIR = (_FIVE_SHOTS.format("thoughtful"), _FIVE_SHOTS.format("stupid"))
"""A clean and a corrupted five-shot prompt, model-written, that differ in one word of the last comment."""
DEFAULT_ANSWERS = (" healthy", " toxic")


def check_answers(answers: Sequence[str]) -> list[str]:
    pair = list(answers) if isinstance(answers, Iterable) and not isinstance(answers, str | Set) else []
    if len(pair) != 2 or not all(isinstance(answer, str) for answer in pair):
        raise InputError(f"Give two answers, such as (' healthy', ' toxic'), not {answers!r}.")
    return pair


@dataclass(frozen=True, eq=False)
class PatchResult:
    """Logit of the first answer minus that of the second, when one block output of the clean run is put into the
    corrupted run. Of several pairs it is the mean, laid out on the first pair's tokens."""

    logit_diff: Float[np.ndarray, "layers tokens"]
    tokens: tuple[str, ...]  # of the corrupted prompt
    substituted: tuple[int, ...]  # positions of the tokens that differ from the clean prompt's
    clean_logit_diff: float
    corrupted_logit_diff: float
    answer_tokens: tuple[str, ...]  # the two tokens whose logits are compared
    pairs: tuple["PatchResult", ...] = ()  # each pair's own result, where there are several
    rounding: float = 0.0  # how far the model's dtype alone can move a cell

    @property
    def warnings(self) -> list[str]:
        """Sentences on pairs whose answer does not turn, where a patch can move the logits but decides nothing."""
        pairs = self.pairs or (self,)
        if not (alike := [pair for pair in pairs if pair.clean_logit_diff * pair.corrupted_logit_diff > 0]):
            return []
        first, which = alike[0], f" in {len(alike)} of {len(pairs)} pairs" if self.pairs else ""
        answer = first.answer_tokens[0 if first.clean_logit_diff > 0 else 1]
        return [
            f"Both patching prompts favour the same answer{which}: {answer!r}, "
            f"with logit differences of {first.clean_logit_diff:+.2f} (clean) and {first.corrupted_logit_diff:+.2f} "
            "(corrupted). Give prompts that the model answers differently (--patch_pairs)."
        ]

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "PatchResult":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        tuples = {name: tuple(fields[name]) for name in ("tokens", "substituted", "answer_tokens")}
        grid = np.asarray(fields["logit_diff"], np.float32)
        return cls(**{**fields, **tuples, "logit_diff": grid, "pairs": tuple(map(cls.from_fields, fields["pairs"]))})


@dataclass(frozen=True, eq=False)
class Steering:
    """Vectors to add to the residual stream, or to heads, while the model answers a question about each text.

    Attributes:
        texts: The statements.
        template: The prompt, with `{text}` where the statement goes; the answer follows its end.
        answers: Answer 0 and answer 1, each with its leading space.
        layers: The blocks to whose outputs the shifts are added.
        shifts: [conditions, layers, examples or 1, width]. A condition of zeros is the model left alone.
        heads: If given, shifts go to the output of one head of each of `layers`, which may then repeat.
        last_tokens: How many of the statement's last tokens are shifted; None for all of them.
    """

    texts: Sequence[str]
    template: str
    answers: Sequence[str]
    layers: Sequence[int]
    shifts: Float[np.ndarray, "conditions layers #examples width"]
    last_tokens: int | None = 1
    heads: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_template(self.template)
        object.__setattr__(self, "answers", check_answers(self.answers))
        object.__setattr__(self, "texts", check_texts(self.texts))
        object.__setattr__(self, "layers", [int(layer) for layer in self.layers])
        object.__setattr__(self, "heads", None if self.heads is None else [int(head) for head in self.heads])
        object.__setattr__(self, "shifts", np.asarray(self.shifts, np.float32))
        shape, layers, examples = self.shifts.shape, len(self.layers), len(self.texts)
        if len(shape) != 4 or 0 in shape or shape[1] != layers or shape[2] not in (1, examples):
            raise InputError(f"shifts must be [conditions, {layers} layers, {examples} or 1, width], not {shape}.")
        if not np.isfinite(self.shifts).all():
            raise InputError("The shifts hold NaN or infinity. Check the probe that gave their direction.")
        if self.last_tokens is not None and self.last_tokens < 1:
            raise InputError(f"last_tokens must be at least 1, or None for all of them, not {self.last_tokens}.")


@dataclass(frozen=True, eq=False)
class SteerResult:
    """Answer 1 minus answer 0. Probabilities are over the whole vocabulary."""

    prob_diff: Float[np.ndarray, "conditions examples"]
    logit_diff: Float[np.ndarray, "conditions examples"]
    truncated: int  # statements cut to the length limit
