"""What is fitted beside the real probes."""

from collections.abc import Sequence
from dataclasses import dataclass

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
