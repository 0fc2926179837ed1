"""What the experiments ask of a model: dumps, patching and steering, without importing torch."""

from collections.abc import Mapping, Sequence

from probing_jax.activations.cache import Request
from probing_jax.activations.dump import DTYPE, Dump
from probing_jax.activations.extraction import Extraction, Output
from probing_jax.activations.space import check_free_space
from probing_jax.activations.writer import PARTIAL_FILE
from probing_jax.models.child import run_in_child
from probing_jax.models.info import ModelInfo, describe_model
from probing_jax.models.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR, PatchResult, Steering, SteerResult
from probing_jax.models.locate import model_revision
from probing_jax.support.files import StrPath, cache_root


def get_dumps(
    model: str,
    datasets: Mapping[str, Sequence[str]],
    settings: Extraction | None = None,
    cache_dir: StrPath | None = None,
) -> dict[str, dict[Output, Dump]]:
    """One model's activations on several named lists of texts, as `dumps[name][site, pooling]`.

    What the cache lacks is extracted by a child process that loads the model once. Under torchrun every rank makes
    this call, the ranks split the texts, and each returns when the dumps are whole.
    """
    settings = settings or Extraction()
    revision = model_revision(model, settings, cache_dir)
    requests = {name: Request(model, revision, texts, settings, cache_dir) for name, texts in datasets.items()}
    missing = {name: outputs for name, request in requests.items() if (outputs := request.missing())}
    if missing:
        info = describe_model(model, settings)
        needed = sum(_bytes_to_claim(requests[name], output, info) for name in missing for output in missing[name])
        check_free_space(cache_root(cache_dir), needed)
        work = [[name, requests[name].texts, outputs] for name, outputs in missing.items()]
        arguments = {"revision": revision, "cache_dir": str(cache_root(cache_dir)), "work": work}
        run_in_child("extract", model, settings, arguments)
    return {name: request.dumps() for name, request in requests.items()}


def run_patching(
    model: str,
    pairs: Sequence[tuple[str, str]] = (DEFAULT_PAIR,),
    answers: Sequence[str] = DEFAULT_ANSWERS,
    settings: Extraction | None = None,
) -> PatchResult:
    """`extract.patch` on (clean, corrupted) pairs, in a child process. `settings` say how to load the model."""
    arguments = {"pairs": [list(pair) for pair in pairs], "answers": list(answers)}
    return PatchResult.from_fields(run_in_child("patch", model, settings or Extraction(), arguments))


def run_steering(model: str, steering: Steering, settings: Extraction | None = None) -> SteerResult:
    """Steers in a child process. `settings` say how to load the model, and give the length limit."""
    return SteerResult(**run_in_child("steer", model, settings or Extraction(), {"steering": vars(steering)}))


def _bytes_to_claim(request: Request, output: Output, info: ModelInfo) -> int:
    layers = request.settings.layers_at(output[0], info.depth)
    if (request.entry(output, layers) / PARTIAL_FILE).exists():
        return 0
    return len(layers) * len(request.texts) * info.width * DTYPE.itemsize
