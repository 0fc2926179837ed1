"""A study of models: describing them, patching, reading their activations, fitting and steering."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import Extraction
from probing_jax.activations.layers import Activations
from probing_jax.errors import InputError
from probing_jax.experiments.intervene import check_intervention, intervene, shifted_blocks
from probing_jax.experiments.layer_choice import SLOTS, paper_layers
from probing_jax.experiments.patch import patching_grid, read_pairs
from probing_jax.flags.study import LAYER_RULES, Study
from probing_jax.models.info import ModelInfo
from probing_jax.models.protocol import Model, open_model
from probing_jax.outputs.folder import OutputFolder, Work
from probing_jax.outputs.result import Result
from probing_jax.plans.execute import execute
from probing_jax.plans.planning import left_undone, probe_fingerprints
from probing_jax.plans.readout import Origin
from probing_jax.report.caveats import columns_taken
from probing_jax.scores.combining import joined
from probing_jax.scores.records import Failure, Run
from probing_jax.studies.forecast import describe_plan, size
from probing_jax.studies.meanwhile import getting_ready
from probing_jax.studies.sources import distinct, numbered, plan_study
from probing_jax.studies.together import announce_backend, failed_hosts, several_hosts
from probing_jax.support.manifests import digest
from probing_jax.support.phrases import listing
from probing_jax.support.progress import Say, warn
from probing_jax.train.devices import is_primary

_NOT_FOR_AN_API = ("layers", "site", "pooling", "max_length", "skip_first", "skip_special", "dtype", "blocks")


@dataclass
class _Probed:
    """A model, and what is known of it so far."""

    name: str
    model: Model
    info: ModelInfo
    settings: Extraction
    slots: Mapping[int, str] = field(default_factory=dict)
    dumps: Mapping[str, Dump] = field(default_factory=dict)

    def choose(self, layers: Mapping[str, int]) -> None:
        self.slots = {layer: slot for slot, layer in layers.items()}
        self.settings = replace(self.settings, layers=self.info.resolve_layers(list(self.slots)))

    @property
    def layers(self) -> tuple[int, ...]:
        return self.settings.layers_at(self.settings.sites[0], self.info.depth)


def check_models(study: Study, say: Say) -> Work:
    if not study.models or not (study.datasets or study.experiment == ("patching",)):
        raise InputError(
            "Nothing to probe: give --models and --datasets, or --activations and --labels. "
            "--flagfile=demo.flags is an example, and --help lists the flags."
        )
    if study.layers in LAYER_RULES and (site := study.chosen_recipe.site) in ("embeddings", "final"):
        raise InputError(f"--layers={study.layers} chooses blocks, but --site={site} has one layer only.")
    models = _Models(study, say)
    warnings = [warning for plan in models.plans for data in plan.datasets for warning in data.warnings]
    warnings += [warning for plan in models.plans for warning in left_undone(plan)]
    return Work(models.run, models.fingerprints, models.forecast, warnings, models.failures, models.read)


class _Models:
    """Each step is taken for every model in turn. One that fails is recorded, and the others go on."""

    def __init__(self, study: Study, say: Say) -> None:
        self.study, self.say, self.pairs = study, say, read_pairs(study.patch_pairs)
        self.extraction, self.compute = study.extraction, study.compute
        self.planned = plan_study(study, say)
        self.plans, self.failures = self.planned.plans, self.planned.failures
        if "intervene" in study.experiment:
            check_intervention(study, self.plans)
        self.found: list[Run] = []
        self.probed: dict[str, _Probed] = {}
        self.models: dict[str, Model] = {}
        for name, source in distinct(study.models):
            model = open_model(source, None if isinstance(source, str) else study.tokenizer)
            self.models[numbered(name or model.name, self.models)] = model
        self.loaded = not all(isinstance(source, str) for _, source in distinct(study.models))
        if study.tokenizer is not None and not self.loaded:
            raise InputError("tokenizer is for a model that is passed in loaded. A named model brings its own.")
        self._for_each(self._describe)

    def fingerprints(self) -> dict[str, str]:
        """Of all that the flags name but do not spell out."""
        found = {f"dataset {name}": data.fingerprint[:16] for name, data in self.planned.datasets.items()}
        for name, model in self.models.items():
            found[f"model {name}"] = model.revision(self.extraction, self.study.cache_dir)
            for plan in self.plans:
                found |= probe_fingerprints(self.study, plan, self.probed[name].info.width)
        return found | ({"patching prompts": digest(self.pairs)[:16]} if self.study.patches else {})

    def forecast(self, needs: Counter[str]) -> Iterator[str]:
        for name, file in self.planned.absent:
            how = "must be fetched by hand from" if file.by_hand else "will be downloaded from"
            large = f" ({size(file.size)})" if file.size else ""
            yield f"{name} is not here, and is left out of the figures below: {file.path}{large} {how} {file.url}"
        for name in self.models:
            info, layers = self.probed[name].info, self._count_layers(self.probed[name])
            dump = 4 * layers * info.width * sum(map(len, self.planned.datasets.values()))
            weights = f"{size(4 * info.parameters)} in float32, {size(2 * info.parameters)} in bfloat16"
            yield f"{name}: {info.depth} layers of width {info.width:,}"
            yield f"  download {size(info.download_bytes)}; memory for the weights {weights}; activations {size(dump)}"
            yield from (f"  {describe_plan(plan, layers, info.width, self.compute, needs)}" for plan in self.plans)
            needs[f"download {name}"] = info.download_bytes
            needs["activations"] += dump

    def read(self, folder: OutputFolder | None = None) -> None:
        """Every model's activations come first, since JAX would keep the GPU memory that the next model needs."""
        self._for_each(lambda name: self._read(self.probed[name], folder))

    def run(self, folder: OutputFolder | None) -> Result:
        first = self.probed[next(iter(self.models))]
        ahead = getting_ready(self.plans, first.info.width, self._count_layers(first), self.compute, bool(folder))
        with ahead if self.plans and not self.loaded else nullcontext():  # A loaded model leaves no idle time.
            self.read(folder)

        if self.plans:
            announce_backend(self.say)
        with tempfile.TemporaryDirectory(prefix="probing_jax-") as scratch:
            steers = "intervene" in self.study.experiment  # Which reads the probes from their checkpoints.
            folder = folder or (OutputFolder(scratch, {}) if steers else None)
            # A host that skipped a model in the middle of its training would leave the others waiting.
            self._for_each(lambda name: self._fit(self.probed[name], folder), skips=not several_hosts())
            if steers and folder:
                self._for_each(lambda name: self._steer(self.probed[name], folder))
        known = Run(failures=self.failures, settings=columns_taken(self.planned.datasets))
        return Result(joined([known, *self.found]), complete=not self.failures)

    def _count_layers(self, probed: _Probed) -> int:
        return min(len(probed.layers), len(SLOTS)) if self.study.layers == "patching" else len(probed.layers)

    def _describe(self, name: str) -> None:
        study, model, settings = self.study, self.models[name], self.extraction
        if model.name.startswith(API_PREFIX):
            if study.patches or "intervene" in study.experiment:
                raise InputError(f"{name} is an embedding API, which cannot be patched or steered. Use a sweep.")
            if unused := [f"--{flag}" for flag in _NOT_FOR_AN_API if flag in study.changed]:
                warn(f"{listing(unused)} will not be used for {name}, which gives one vector for each text.")
            settings = replace(settings, layers="all")
            _ = model.describe(settings).size  # Warns of a missing client or key before the other models run.
        probed = self.probed[name] = _Probed(name, model, model.describe(settings), settings)
        if study.layers == "paper":
            probed.choose(paper_layers(model.name))
        if "intervene" in study.experiment and study.layers != "patching":
            shifted_blocks(study, probed.layers, probed.info.depth)

    def _read(self, probed: _Probed, folder: OutputFolder | None) -> None:
        if self.study.patches:
            self.say(f"Patching {probed.name}")
            grid = patching_grid(probed.name, probed.model, self.pairs, self.study, folder.path if folder else None)
            self.found.append(Run(patching=[grid]))
            self.say(f"Layers by patching: {dict(grid.chosen)}.")
            if self.study.layers == "patching":
                probed.choose(grid.chosen)
        if texts := {name: data.texts for name, data in self.planned.datasets.items()}:
            self.say(f"Reading the activations of {probed.name}")
            dumps = probed.model.dumps(texts, probed.settings, self.study.cache_dir)
            probed.dumps = {data: dump for data, outputs in dumps.items() for dump in outputs.values()}

    def _fit(self, probed: _Probed, folder: OutputFolder | None) -> None:
        for plan in self.plans:
            dumps = {data.name: probed.dumps[data.name] for data in plan.datasets}
            origin = Origin(
                model=probed.name,
                family=probed.info.family,
                slots=probed.slots,
                warnings=[f"{probed.name} on {data}: {text}" for data, dump in dumps.items() for text in dump.warnings],
                extraction=probed.model.saved_extraction(dumps[plan.train.name], self.extraction),
            )
            self.say(f"{plan.experiment.capitalize()}: {probed.name} on {plan.train.name}")
            self.found.append(execute(plan, Activations(*dumps.values()), origin, self.compute, folder))

    def _steer(self, probed: _Probed, folder: OutputFolder) -> None:
        for plan in self.plans:
            if plan.experiment == "sweep" and is_primary():
                self.say(f"Intervening in {probed.name} on {plan.train.name}")
                x, store = Activations(probed.dumps[plan.train.name]), folder.checkpoints(plan, probed.name)
                self.found.append(intervene(plan, x, store, probed.name, probed.model, self.study))

    def _for_each(self, step: Callable[[str], None], skips: bool = True) -> None:
        """A model that fails on any host is skipped on all. With no other left and nothing found, the run ends."""
        for name in list(self.models):
            reason, cause = "", None
            try:
                step(name)
            except Exception as error:
                if os.environ.get("PROBING_JAX_DEBUG") or not skips:
                    raise
                cause = None if isinstance(error, InputError) else error
                reason = f"{type(error).__name__}: {str(error)[:500]}" if cause else str(error)
            if hosts := failed_hosts(bool(reason)):
                reason = reason or f"It failed on process {listing(hosts)}, whose log says why."
                del self.models[name]
                self.failures.append(Failure(name, reason))
                if not self.models and not any(run.evaluations for run in self.found):
                    raise InputError(reason) from cause
                self.say(f"Skipping {name}: {reason}")
                if not is_primary():  # Which says nothing else.
                    warn(f"Skipping {name}: {reason}")
