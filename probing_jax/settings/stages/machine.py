"""Where a run is stored, and what it may use."""

from collections.abc import Sequence
from dataclasses import dataclass

from probing_jax.backend.compute import PRECISIONS, Compute
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag


@dataclass(frozen=True, kw_only=True, eq=False)
class MachineSettings(Settings):
    """Where a run is stored, and what it may use."""

    title = "Machine"

    output_dir: str | None = flag(
        kinds.TEXT, "By default under outputs/: a new folder, or this command's unfinished one.", key=True, local=True
    )
    cache_dir: str | None = flag(
        kinds.TEXT, "For activations and programs; by default $PROBING_JAX_CACHE, or the user's.", local=True
    )
    dry_run: bool = flag(
        kinds.SWITCH,
        "Check the input, print the plan with its disk and memory needs, and stop.",
        False,
        key=True,
        local=True,
    )
    list_cache: bool = flag(kinds.SWITCH, "List the cached activations, and stop.", False, local=True)
    clear_cache: Sequence[str] = flag(
        kinds.TEXTS, "Remove cached activations by entry, by model, or all; and stop.", (), local=True
    )
    memory_gb: float | None = flag(
        kinds.NUMBER, "What the trainer's arrays may take on each device; by default half its memory.", local=True
    )
    precision: str = flag(
        kinds.choice(*PRECISIONS),
        "Of the products in gradient training. auto is the quickest that each probe tolerates.",
        "auto",
    )
    distributed: bool = flag(
        kinds.SWITCH, "Train over several hosts, found by JAX under Slurm or on a TPU pod.", False, local=True
    )
    coordinator: str | None = flag(kinds.TEXT, "HOST:PORT of process 0, where JAX cannot find it.", local=True)
    processes: int | None = flag(kinds.INTEGER, "The number of processes, with --coordinator.", local=True)
    process_id: int | None = flag(kinds.INTEGER, "This process's number, with --coordinator.", local=True)

    def compute(self, progress: bool | None) -> Compute:
        return Compute(memory_gb=self.memory_gb, precision=self.precision, progress=progress, cache_dir=self.cache_dir)
