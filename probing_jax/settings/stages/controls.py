"""What is fitted beside the real probes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from probing_jax.errors import InputError
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag


@dataclass(frozen=True, kw_only=True, eq=False)
class ControlSettings(Settings):
    """What is fitted beside the real probes, to show what their scores are worth."""

    title = "Controls"

    controls: Sequence[str] = flag(
        kinds.CHOICES,
        "Of baselines, shuffled, control_task, mdl, erasure, untrained, planted; or all, or none.",
        ("baselines",),
        key=True,
    )
    control_column: str | None = flag(
        kinds.NAME, "The control task draws a label for each value of this column; by default for each word type."
    )
    all_layers: Sequence[str] = flag(
        kinds.CHOICES, "Of stack and mix: linear probes that read all layers, each tested against the best layer.", ()
    )
    shots: Sequence[str] = flag(
        kinds.NUMBERS, "Also fit the linear probes on so many examples of each class, as in 1,2,4,8,16.", ()
    )
    draws: int = flag(kinds.INTEGER, "How often those examples are drawn in each fold.", 10, bounds=(1, 1000))

    def __post_init__(self) -> None:
        if unknown := [name for name in self.all_layers if name not in ("stack", "mix")]:
            raise InputError(f"all_layers (--all_layers) takes stack, mix or both, not {unknown[0]!r}.")
        if not all(1 <= each < 2**31 and each.is_integer() for each in kinds.numbers("shots", self.shots)):
            raise InputError(f"shots (--shots) takes whole numbers from 1, as in 1,4,16, not {','.join(self.shots)}.")

    @property
    def further_fits(self) -> dict[str, Any]:
        """The fields of a plan that ask for probes of all layers, and of few examples."""
        shots = sorted(set(map(int, kinds.numbers("shots", self.shots))))
        return {"all_layers": tuple(dict.fromkeys(self.all_layers)), "shots": tuple(shots), "draws": self.draws}

    @property
    def named(self) -> Sequence[str]:
        """Those that were asked for by name. Naming the control task's column is asking for it."""
        names = () if self.controls in (("all",), ("none",)) else self.controls
        return (*names, "control_task") if self.control_column and "control_task" not in names else names

    @property
    def everything(self) -> bool:
        return self.controls == ("all",)

    def wants(self, name: str) -> bool:
        return self.everything or name in self.named
