"""What to run, and on what."""

# ruff: noqa: RUF009  (`flag` makes a dataclass field.)

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from probing_jax.errors import InputError
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag
from probing_jax.settings.recipes import RECIPES

EXPERIMENTS = ("sweep", "transfer", "patching", "intervene", "generate", "score", "combine")

Sources = Sequence[object] | Mapping[str, object]
"""Names, paths or the things themselves. A dict gives each the name that it has in the results."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ExperimentSettings(Settings):
    """What to run, and on what."""

    title = "Experiment"

    experiment: Sequence[str] = flag(
        kinds.TEXTS, f"What to run, in order: {', '.join(EXPERIMENTS)}.", ("sweep",), key=True
    )
    recipe: str = flag(kinds.choice(*RECIPES), "A named set of settings, which flags override.", "default")
    models: Sources = flag(kinds.SOURCES, "Hub names, folders, or openai:NAME.", (), key=True)
    datasets: Sources = flag(
        kinds.SOURCES,
        "Built-in names, files, or folders of train and test files; A+B joins; NAME:groups probes for identity groups.",
        (),
        key=True,
    )
    eval_datasets: Sources = flag(kinds.SOURCES, "What a transfer is scored on; by default --datasets.", ())
    activations: object = flag(
        kinds.DATA, "An .npy, .npz, .safetensors or .pt file, or a folder of a file per example, in place of models."
    )
    labels: object = flag(kinds.DATA, "The labels for --activations: an array or a table.")
    runs: Sequence[str] = flag(
        kinds.TEXTS, "Output folders whose probes score new texts, or whose results are combined.", ()
    )
    fpr: float | None = flag(kinds.NUMBER, "In scoring, add a column of alarms, at this false-positive rate.")
    confidence: float | None = flag(kinds.NUMBER, "Keep the true rate below --fpr with this confidence, such as 0.95.")
    also: Sequence[str] = flag(
        kinds.TEXTS, "Flagfiles that each run afterwards on top of these flags, into a subfolder.", (), local=True
    )

    def __post_init__(self) -> None:
        if not self.experiment or not set(self.experiment) <= set(EXPERIMENTS):
            known = ", ".join(EXPERIMENTS)
            raise InputError(f"Unknown experiment in {list(self.experiment)}. Choose --experiment among {known}.")
