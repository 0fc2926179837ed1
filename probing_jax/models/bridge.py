"""`Model.dumps` as a function of a model's name, for the benchmarks."""

from collections.abc import Mapping, Sequence

from probing_jax.activations.extraction import Extraction
from probing_jax.models.protocol import Dumps, open_model
from probing_jax.support.files import StrPath


def get_dumps(
    model: str,
    datasets: Mapping[str, Sequence[str]],
    settings: Extraction | None = None,
    cache_dir: StrPath | None = None,
) -> Dumps:
    return open_model(model).dumps(datasets, settings or Extraction(), cache_dir)
