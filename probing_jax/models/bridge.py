"""`Model`'s methods as functions of a model's name."""

from collections.abc import Mapping, Sequence

from probing_jax.activations.extraction import Extraction
from probing_jax.models.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR, PatchResult, Steering, SteerResult
from probing_jax.models.protocol import Dumps, open_model
from probing_jax.support.files import StrPath


def get_dumps(
    model: str,
    datasets: Mapping[str, Sequence[str]],
    settings: Extraction | None = None,
    cache_dir: StrPath | None = None,
) -> Dumps:
    return open_model(model).dumps(datasets, settings or Extraction(), cache_dir)


def run_patching(
    model: str,
    pairs: Sequence[tuple[str, str]] = (DEFAULT_PAIR,),
    answers: Sequence[str] = DEFAULT_ANSWERS,
    settings: Extraction | None = None,
) -> PatchResult:
    return open_model(model).patch(pairs, answers, settings or Extraction())


def run_steering(model: str, steering: Steering, settings: Extraction | None = None) -> SteerResult:
    return open_model(model).steer(steering, settings or Extraction())
