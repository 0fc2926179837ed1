"""Patching and steering."""

from collections.abc import Sequence
from dataclasses import dataclass

from probing_jax.errors import InputError
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag


@dataclass(frozen=True, kw_only=True, eq=False)
class InterventionSettings(Settings):
    """The prompts that are patched, and the shifts that steer a model."""

    title = "Patching and intervention"

    patch_pairs: object = flag(kinds.DATA, "A table of prompts with the columns clean and corrupted.")
    answers: Sequence[str] = flag(
        kinds.TEXTS, "The answers for class 0 (clean) and class 1 (corrupted).", ("healthy", "toxic")
    )
    answer_space: bool = flag(kinds.SWITCH, "Put a space before each answer.", True)
    intervene_template: str | None = flag(kinds.TEXT, "The question, with {text}; by default five shots on toxicity.")
    intervene_layers: str | None = flag(kinds.LAYERS, "Blocks that are shifted together; by default the middle one.")
    intervene_heads: int | None = flag(kinds.INTEGER, "Shift this many of the best heads, with --site=heads.")
    intervene_tokens: int = flag(
        kinds.INTEGER, "How many of the text's last tokens are shifted; 0 for all.", 0, bounds=(0, 10**6)
    )
    intervene_examples: int = flag(kinds.INTEGER, "Held-out texts to shift.", 60, bounds=(4, 10**6))
    strengths: Sequence[str] = flag(
        kinds.NUMBERS, "Shifts, as multiples of the distance between the class means.", ("-2", "-1", "1", "2")
    )
    random_directions: int = flag(
        kinds.INTEGER, "Random directions of equal norm to compare with.", 3, bounds=(0, 1000)
    )

    def __post_init__(self) -> None:
        if len(self.answers) != 2 or self.answers[0] == self.answers[1]:
            raise InputError(f"--answers takes two different answers, for classes 0 and 1, not {list(self.answers)}.")

    @property
    def answer_texts(self) -> list[str]:
        return [" " * self.answer_space + answer for answer in self.answers]
