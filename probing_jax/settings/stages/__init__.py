"""The settings of each stage. Every field is a flag, so --help reads these, and they must import quickly."""

from probing_jax.settings.stages.controls import ControlSettings
from probing_jax.settings.stages.data import DataSettings
from probing_jax.settings.stages.experiment import ExperimentSettings
from probing_jax.settings.stages.intervention import InterventionSettings
from probing_jax.settings.stages.machine import MachineSettings
from probing_jax.settings.stages.model import ModelSettings
from probing_jax.settings.stages.probes import ProbeSettings
from probing_jax.settings.stages.splits import SplitSettings

STAGES = (
    ExperimentSettings,
    DataSettings,
    SplitSettings,
    ProbeSettings,
    ControlSettings,
    ModelSettings,
    InterventionSettings,
    MachineSettings,
)
FLAGS = {name: declared for stage in STAGES for name, declared in stage.flags().items()}
