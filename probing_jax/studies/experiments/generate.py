"""Generating: the model's own replies to prompts, as JSON Lines to be labelled."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from probing_jax.data.dataset import Dataset
from probing_jax.data.loading import load_dataset
from probing_jax.models.replies import Sampling, as_prompts
from probing_jax.results.folder import OutputFolder, Work
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from probing_jax.studies.probed_model import ProbedModel
from probing_jax.support.files import StrPath

REPLIES_FILE = "replies.jsonl"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Generated(Result):
    """A result that holds `replies`, and no scores."""

    replies: Dataset

    def __repr__(self) -> str:
        return f"{len(self.replies):,} replies, of which {self.replies.cut.sum():,} were cut at --max_new_tokens."

    def _repr_html_(self) -> None:
        return None

    def _write(self, folder: Path) -> Path:
        self.replies.save(folder / REPLIES_FILE)
        return folder / REPLIES_FILE


def check_generating(probed: ProbedModel, prompts: Dataset, sampling: Sampling, cache_dir: StrPath | None) -> Work:
    model, settings = probed.model, probed.settings_asked
    as_chat = replace(settings, chat=True)
    count = len(as_prompts(model.inputs(prompts, as_chat), settings))

    def run(folder: OutputFolder | None) -> Result:
        if folder and folder.finished:  # The file may have been labelled since.
            return Generated(Run(), replies=load_dataset(folder.path / REPLIES_FILE))
        return Generated(Run(), replies=model.generate(prompts, sampling, settings, cache_dir))

    def fingerprints() -> dict[str, str]:
        return {"prompts": prompts.fingerprint[:16], f"model {probed.title}": model.revision(settings, cache_dir)}

    def forecast(_: Counter[str]) -> list[str]:
        info = model.describe(as_chat, cache_dir)
        info.require_language_model()
        return [
            f"{probed.title} ({info.size.parameters:,} parameters): {count * sampling.samples:,} replies to {count:,} "
            f"prompts, of at most {sampling.max_new_tokens:,} tokens each."
        ]

    return Work(run, fingerprints, forecast)
