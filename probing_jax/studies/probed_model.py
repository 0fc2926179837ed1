"""The models of a study, each at one revision, and what has been read of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import Output
from probing_jax.data.dataset import Dataset
from probing_jax.errors import InputError
from probing_jax.models.info import ModelInfo
from probing_jax.models.model import Dumps, Model, NamedModel, open_model
from probing_jax.scores.readout import Origin
from probing_jax.settings.study import Study
from probing_jax.studies.experiments.intervene import shifted_blocks
from probing_jax.studies.experiments.layer_choice import SLOTS, paper_layers
from probing_jax.studies.sources import distinct, numbered
from probing_jax.support.phrases import listing
from probing_jax.support.progress import warn
from probing_jax.train.plan import Plan

_NOT_FOR_AN_API = ("layers", "site", "pooling", "max_length", "skip_first", "skip_special", "dtype", "blocks")
_UNTRAINED_SEED = 1_000_000  # Not a usual seed, which could give the very weights that the model began with.


class ProbedModel:
    """`revision` is empty unless the study has several.

    After `check`, `settings` have the layers, the pooling and the length limit that this model is read with.
    """

    info: ModelInfo  # Known after `check`.

    def __init__(self, name: str, model: Model, study: Study, revision: str = "") -> None:
        self.name, self.model, self.revision = name, model, revision
        self.title = f"{name} ({revision})" if revision else name
        self.study = study
        self.is_api = model.name.startswith(API_PREFIX)
        self.settings_asked = replace(study.model.extraction(revision), may_mix=study.run.recipe == "default")
        self.settings = self.settings_asked
        if self.is_api:
            site, pooling = self.settings.outputs[0]
            self.settings = replace(self.settings, layers="all", sites=[site], poolings=[pooling])
        self.has_untrained = study.controls.wants("untrained") and not self.is_api
        self.slots: Mapping[int, str] = {}
        self.dumps: Dumps = {}
        self.untrained: Dumps = {}

    def check(self, datasets: Mapping[str, Dataset]) -> None:
        """Refuses what this model cannot do, before any long work."""
        study, steers = self.study, "intervene" in self.study.run.experiment
        if self.revision and (not isinstance(self.model, NamedModel) or Path(self.model.name).expanduser().is_dir()):
            raise InputError(
                f"Only a hub model has revisions (--revision), and {self.name} is none. List its checkpoints as models."
            )
        if self.is_api and (study.patches or steers):
            raise InputError(f"{self.name} is an embedding API, which cannot be patched or steered. Use a sweep.")
        self.info = self.model.describe(self.settings, study.machine.cache_dir)
        self.settings = self.model.resolve(self.settings)
        if self.is_api:
            if "untrained" in study.controls.named:
                warn(f"The untrained control is left out for {self.name}, whose weights cannot be replaced.")
            if unused := [f"--{flag}" for flag in _NOT_FOR_AN_API if flag in study.changed]:
                warn(f"{listing(unused)} will not be used for {self.name}, which gives one vector for each text.")
            _ = self.info.size  # Warns of a missing client or key before the other models run.
        for data in datasets.values():
            self.model.passages(data, self.settings)
        if study.patches or steers:
            self.info.require_language_model()
        if study.model.layers == "paper":
            self.choose(paper_layers(self.model.name))
        if steers and study.model.layers != "patching":
            shifted_blocks(study.intervention, self.layers_at(self.settings.sites[0]), self.info.depth)

    def choose(self, layers: Mapping[str, int]) -> None:
        self.slots = {layer: slot for slot, layer in layers.items()}
        self.settings = replace(self.settings, layers=self.info.resolve_layers(list(self.slots)))

    def layers_at(self, site: str) -> tuple[int, ...]:
        return self.settings.layers_at(site, self.info.depth)

    def expected_shape(self, site: str) -> tuple[int, int | None, int]:
        """Layers, heads and width, before anything is read."""
        layers = len(self.layers_at(site))
        return min(layers, len(SLOTS)) if self.study.model.layers == "patching" else layers, *self.info.width_at(site)

    def read(self, datasets: Mapping[str, Dataset]) -> None:
        self.dumps = self.model.dumps(datasets, self.settings, self.study.machine.cache_dir)
        if not self.has_untrained:
            return
        try:
            settings = replace(self.settings, untrained=_UNTRAINED_SEED + self.study.splits.seed)
            self.untrained = self.model.dumps(datasets, settings, self.study.machine.cache_dir)
        except InputError as error:
            if "untrained" in self.study.controls.named:
                raise
            self.has_untrained = False
            warn(f"The untrained control is left out for {self.title}: {error}")

    def origin(self, plan: Plan, output: Output) -> Origin:
        dumps: dict[str, Dump] = {data.name: self.dumps[data.name][output] for data in plan.datasets}
        (site, pooling), trained_on = output, dumps[plan.train.name]
        reading = {"site": site, "pooling": pooling, "revision": self.settings.revision or "main"}
        several = {
            "site": self.study.model.site[1:],
            "pooling": self.study.model.pooling[1:],
            "revision": self.revision,
        }
        settings = replace(self.settings, sites=[site], poolings=[pooling])
        return Origin(
            model=self.name,
            family=self.info.family,
            slots=self.slots,
            warnings=[f"{self.title} on {name}: {text}" for name, dump in dumps.items() for text in dump.warnings],
            extraction=self.model.saved_extraction(trained_on, settings),
            reading=reading,
            variant={name: value for name, value in reading.items() if several[name]},
            tokens=None if trained_on.offsets is None else trained_on.tokens,
        )


def models_of(study: Study) -> Iterator[ProbedModel]:
    names: list[str] = []
    revisions = list(dict.fromkeys(study.model.revision))
    for name, source in distinct(study.run.models):
        model = open_model(source, None if isinstance(source, str) else study.tokenizer)
        names.append(numbered(name or model.name, names))
        yield from (ProbedModel(names[-1], model, study, each) for each in (revisions if revisions[1:] else [""]))
