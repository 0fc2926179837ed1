"""The models of a study, each at one revision, and what has been read of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import Output, resolve_layers
from probing_jax.data.dataset import Dataset
from probing_jax.errors import InputError
from probing_jax.models.model import Dumps, Model
from probing_jax.scores.readout import Origin
from probing_jax.settings.stages import ModelSettings
from probing_jax.studies.experiments.layer_choice import SLOTS
from probing_jax.support.files import StrPath
from probing_jax.train.plan import Plan


class ProbedModel:
    """`revision` is empty unless the study has several.

    `settings` have the layers, the pooling and the length limit that this model is read with.
    """

    def __init__(
        self, name: str, model: Model, revision: str, flags: ModelSettings, may_mix: bool, cache_dir: StrPath | None
    ) -> None:
        self.name, self.model, self.revision = name, model, revision
        self._flags, self._cache_dir = flags, cache_dir
        self.title = f"{name} ({revision})" if revision else name
        self.is_api = model.name.startswith(API_PREFIX)
        self.settings_asked = self.settings = replace(flags.extraction(revision), may_mix=may_mix)
        self.slots: Mapping[int, str] = {}
        self.dumps: Dumps = {}
        self.untrained: Dumps = {}

    def check(self, datasets: Mapping[str, Dataset]) -> None:
        """Refuses what this model cannot read, before any long work."""
        if self.is_api:
            site, pooling = self.settings.outputs[0]
            self.settings = replace(self.settings, layers="all", sites=[site], poolings=[pooling])
        location = self.model.location(self.settings) if self.revision and type(self.model) is Model else None
        if self.revision and not (location and location.commit):
            raise InputError(
                f"Only a hub model has revisions (--revision), and {self.name} is none. List its checkpoints as models."
            )
        self.info = self.model.describe(self.settings, self._cache_dir)
        self.settings = self.model.resolve(self.settings, self._cache_dir)
        for data in datasets.values():
            self.model.inputs(data, self.settings)

    def choose(self, layers: Mapping[str, int]) -> None:
        self.slots = {layer: slot for slot, layer in layers.items()}
        self.settings = replace(self.settings, layers=resolve_layers(list(self.slots), self.info.depth, self.name))

    def layers_at(self, site: str) -> tuple[int, ...]:
        return self.settings.layers_at(site, self.info.depth)

    def expected_shape(self, site: str) -> tuple[int, int | None, int]:
        """Layers, heads and width, before anything is read."""
        layers = len(self.layers_at(site))
        if site == "sae":
            return layers, None, self.settings.sae[0].size
        return min(layers, len(SLOTS)) if self._flags.layers == "patching" else layers, *self.info.width_at(site)

    def read(self, datasets: Mapping[str, Dataset], untrained: int | None = None) -> Dumps:
        """An autoencoder knows nothing of a model with `untrained` weights, and so is left out there."""
        if untrained is None:
            return self.model.dumps(datasets, self.settings, self._cache_dir)
        sites = [site for site in self.settings.sites if site != "sae"]
        if not sites:
            raise InputError("An autoencoder cannot read an untrained model. Add the site that it reads to --site.")
        return self.model.dumps(
            datasets, replace(self.settings, untrained=untrained, sites=sites, sae=()), self._cache_dir
        )

    def read_latents(self, data: Dataset, layers: Sequence[int], latents: Sequence[int]) -> Dump:
        """Some latents at every token."""
        settings = replace(self.settings.only(("sae", "none")), layers=layers, latents=latents, sae_check=False)
        return self.model.dumps({data.name: data}, settings, self._cache_dir)[data.name]["sae", "none"]

    def read_tokens(self, data: Dataset, site: str, layers: Sequence[int]) -> Dump:
        """Some layers at every token."""
        settings = replace(self.settings.only((site, "none")), layers=layers)
        return self.model.dumps({data.name: data}, settings, self._cache_dir)[data.name][site, "none"]

    def origin(self, plan: Plan, output: Output) -> Origin:
        dumps = {data.name: self.dumps[data.name][output] for data in plan.datasets}
        (site, pooling), trained_on = output, dumps[plan.train.name]
        reading = {"site": site, "pooling": pooling, "revision": self.settings.revision or "main"}
        several = {
            "site": self._flags.site[1:] or self.settings.sites[1:],
            "pooling": self._flags.pooling[1:],
            "revision": self.revision,
        }
        return Origin(
            model=self.name,
            family=self.info.family,
            slots=self.slots,
            warnings=[f"{self.title} on {name}: {text}" for name, dump in dumps.items() for text in dump.warnings],
            extraction=self.model.saved_extraction(trained_on, self.settings.only(output)),
            reading=reading,
            variant={name: value for name, value in reading.items() if several[name]},
            tokens=None if trained_on.offsets is None else trained_on.tokens,
        )
