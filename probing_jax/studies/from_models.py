"""A study of models: checking them, patching, reading their activations, fitting and steering."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

from probing_jax.activations.aligned import Aligned
from probing_jax.activations.extraction import ONE_LAYER_SITES, Output
from probing_jax.backend.devices import is_primary
from probing_jax.errors import InputError
from probing_jax.models.model import Dumps, open_model
from probing_jax.models.ranks import is_rank_zero
from probing_jax.report.caveats import columns_taken
from probing_jax.results.folder import OutputFolder, Work
from probing_jax.results.result import Result
from probing_jax.scores.combining import joined
from probing_jax.scores.records import Failure, Run
from probing_jax.settings.stages.model import LAYER_RULES
from probing_jax.settings.study import Study
from probing_jax.studies.distributed import announce_backend, failed_hosts, several_hosts
from probing_jax.studies.driver import Driver, Reading
from probing_jax.studies.dry_run import describe_absent, describe_model
from probing_jax.studies.experiments.intervene import check_intervention, intervene, shifted_blocks
from probing_jax.studies.experiments.layer_choice import paper_layers
from probing_jax.studies.experiments.patch import patching_grid, read_pairs
from probing_jax.studies.latents import with_latents
from probing_jax.studies.planning import for_pooling, probe_fingerprints
from probing_jax.studies.precompile import getting_ready
from probing_jax.studies.probed_model import ProbedModel
from probing_jax.studies.shading import with_patches
from probing_jax.studies.sources import distinct, numbered, plan_study
from probing_jax.support.manifests import digest
from probing_jax.support.phrases import listing
from probing_jax.support.progress import Say, warn
from probing_jax.train.plan import Plan

_NOT_FOR_AN_API = ("layers", "site", "pooling", "max_length", "skip_first", "skip_special", "dtype", "blocks")
_UNTRAINED_SEED = 1_000_000  # Not a usual seed, which could give the very weights that the model began with.


def prepare_models(study: Study, say: Say) -> Work:
    if not study.run.models or not (
        study.run.datasets or study.data.class_files or study.run.experiment == ("patching",)
    ):
        raise InputError(
            "Nothing to probe: give --models and --datasets, or --activations and --labels. "
            "--flagfile=demo.flags is an example, and --help lists the flags."
        )
    settings = study.model.extraction()
    if study.model.layers in LAYER_RULES and set(settings.sites) <= set(ONE_LAYER_SITES):
        raise InputError(
            f"--layers={study.model.layers} chooses blocks, but --site={settings.sites[0]} has one layer only."
        )
    if settings.sae and (study.model.layers in LAYER_RULES or "intervene" in study.run.experiment):
        raise InputError(
            "With --sae the layers are the autoencoders', and nothing is steered. Run the rest without it."
        )
    if "intervene" in study.run.experiment and len(settings.outputs) > 1:
        raise InputError("An intervention takes one --site and one --pooling. Run one for each.")
    models = _Models(study, say)
    warnings = driver.warnings if (driver := models.planned.driver) else []
    return Work(models.run, models.fingerprints, models.forecast, warnings, models.failures, models.read)


class _Models:
    """Each step is taken for every model in turn. One that fails is recorded, and the others go on."""

    def __init__(self, study: Study, say: Say) -> None:
        self.study, self.say, self.pairs = study, say, read_pairs(study.intervention.patch_pairs)
        self.planned = plan_study(study, say)
        self.datasets, self.plans, self.failures = self.planned.datasets, self.planned.plans, self.planned.failures
        for plan in self.plans:
            _check_poolings(plan, study)
        if "intervene" in study.run.experiment:
            check_intervention(study.intervention, study.model.extraction(), self.plans)
        self.found: list[Run] = []
        self.models = list(models_of(study))
        self.loaded = not all(isinstance(source, str) for _, source in distinct(study.run.models))
        if study.tokenizer is not None and not self.loaded:
            raise InputError("tokenizer is for a model that is passed in loaded. A named model brings its own.")
        self._for_each(self._check)

    def fingerprints(self) -> dict[str, str]:
        """Of all that the flags name but do not spell out."""
        found = {f"dataset {name}": data.fingerprint[:16] for name, data in self.datasets.items()}
        for probed in self.models:
            found[f"model {probed.title}"] = probed.model.revision(probed.settings_asked, self.study.machine.cache_dir)
            if sae := probed.settings.sae:
                found[f"the autoencoder of {probed.title}"] = digest([each._replace(path="") for each in sae])[:16]
            for plan in self.plans:
                found |= probe_fingerprints(self.study.probes, plan, probed.info.width)
        return found | ({"patching prompts": digest(self.pairs)[:16]} if self.study.patches else {})

    def forecast(self, needs: Counter[str]) -> Iterator[str]:
        yield from describe_absent(self.planned)
        for probed in self.models:
            yield from describe_model(probed, self.planned, needs, self.study, self._has_untrained(probed))

    def read(self, folder: OutputFolder | None) -> None:
        """Every model's activations come first, since JAX would keep the GPU memory that the next model needs."""
        if any(probed.dumps for probed in self.models) or self.found:  # As the first of several parts.
            return
        overlaps = self.plans and not self.loaded and is_rank_zero()  # A loaded model leaves no idle time.
        compute = self.study.machine.compute(self.study.progress) if overlaps else None
        with getting_ready(self.plans, self.models[0], bool(folder), compute) if compute else nullcontext():
            self._for_each(lambda probed: self._read(probed, folder))

    def run(self, folder: OutputFolder | None) -> Result:
        if self.plans:
            announce_backend(self.study.machine, self.say)
        self.read(folder)
        if driver := self.planned.driver:
            driver.observe([_readings(probed)[0] for probed in self.models])
            # A host that skipped a model in the middle of its training would leave the others waiting.
            self._for_each(lambda probed: self._fit(driver, probed, folder), skips=not several_hosts())
            if "intervene" in self.study.run.experiment:
                self._for_each(lambda probed: self._steer(driver, probed))
        known = Run(failures=self.failures, settings=columns_taken(self.datasets))
        return Result(joined([known, *self.found]), complete=not self.failures)

    def _check(self, probed: ProbedModel) -> None:
        """Refuses what this model cannot do, before any long work."""
        study, steers = self.study, "intervene" in self.study.run.experiment
        if probed.is_api and (study.patches or steers):
            raise InputError(f"{probed.name} is an embedding API, which cannot be patched or steered. Use a sweep.")
        probed.check(self.datasets)
        if probed.is_api:
            if "untrained" in study.controls.named:
                warn(f"The untrained control is left out for {probed.name}, whose weights cannot be replaced.")
            if unused := [f"--{flag}" for flag in _NOT_FOR_AN_API if flag in study.changed]:
                warn(f"{listing(unused)} will not be used for {probed.name}, which gives one vector for each text.")
            _ = probed.info.size  # Warns of a missing client or key before the other models run.
        if study.patches or steers:
            probed.info.require_language_model()
        if study.model.layers == "paper":
            probed.choose(paper_layers(probed.model.name))
        if steers and study.model.layers != "patching":
            shifted_blocks(study.intervention, probed.layers_at(probed.settings.sites[0]), probed.info.depth)

    def _has_untrained(self, probed: ProbedModel) -> bool:
        return any("untrained" in plan.controls for plan in self.plans) and not probed.is_api

    def _read(self, probed: ProbedModel, folder: OutputFolder | None) -> None:
        if self.study.patches:
            self.say(f"Patching {probed.title}")
            path, cache_dir = folder.path if folder else None, self.study.machine.cache_dir
            asked, settings = self.study.intervention, probed.settings_asked
            grid = patching_grid(probed.title, probed.model, self.pairs, asked, settings, cache_dir, path)
            self.found.append(Run(patching=[grid]))
            self.say(f"Layers by patching: {dict(grid.chosen)}.")
            if self.study.model.layers == "patching":
                probed.choose(grid.chosen)
        if self.datasets:
            self.say(f"Reading the activations of {probed.title}")
            probed.dumps = probed.read(self.datasets)
        for name, dumps in probed.dumps.items():
            if about := next((dump.metadata for (site, _), dump in dumps.items() if site == "sae"), None):
                shares = (
                    f"{share:.0%} at layer {layer}"
                    for layer, share in zip(about.layers, about.reconstructed, strict=True)
                )
                self.say(f"Variance of {name} that the autoencoder reconstructs: {listing(shares)}.")
        if self.datasets and self._has_untrained(probed):
            try:
                probed.untrained = probed.read(self.datasets, _UNTRAINED_SEED + self.study.splits.seed)
            except InputError as error:
                if "untrained" in self.study.controls.named:
                    raise
                warn(f"The untrained control is left out for {probed.title}: {error}")

    def _fit(self, driver: Driver, probed: ProbedModel, folder: OutputFolder | None) -> None:
        for (site, pooling), reading in zip(probed.settings.outputs, _readings(probed), strict=True):
            run = driver.fit(reading, folder, self.say)
            if site == "sae" and is_primary():
                run = with_latents(run, driver.jobs(reading), probed, pooling)
            if is_primary():
                run = with_patches(run, driver.jobs(reading), probed, (site, pooling))
            self.found.append(run)

    def _steer(self, driver: Driver, probed: ProbedModel) -> None:
        [reading] = _readings(probed)
        stores = {(e.title, e.experiment, e.train): e.probes_in for run in self.found for e in run.real}
        for plan, x in driver.jobs(reading):
            if plan.experiment == "sweep" and is_primary():
                self.say(f"Intervening in {probed.title} on {plan.train.name}")
                store, asked = stores[reading.origin(plan).title, "sweep", plan.train.name], self.study.intervention
                self.found.append(intervene(plan, x, store, probed.title, probed.model, asked, probed.settings_asked))

    def _for_each(self, step: Callable[[ProbedModel], None], skips: bool = True) -> None:
        """A model that fails on any host is skipped on all. With no other left and nothing found, the run ends."""
        for probed in list(self.models):
            reason, cause = "", None
            try:
                step(probed)
            except Exception as error:
                if os.environ.get("PROBING_JAX_DEBUG") or not skips:
                    raise
                cause = None if isinstance(error, InputError) else error
                reason = f"{type(error).__name__}: {str(error)[:500]}" if cause else str(error)
            if hosts := failed_hosts(bool(reason)):
                reason = reason or f"It failed on process {listing(hosts)}, whose log says why."
                self.models.remove(probed)
                self.failures.append(Failure(probed.title, reason))
                if not self.models and not any(run.evaluations for run in self.found):
                    raise InputError(reason) from cause
                self.say(f"Skipping {probed.title}: {reason}")
                if not is_primary():  # Which says nothing else.
                    warn(f"Skipping {probed.title}: {reason}")


def models_of(study: Study) -> Iterator[ProbedModel]:
    names: list[str] = []
    revisions, may_mix = list(dict.fromkeys(study.model.revision)), study.run.recipe == "default"
    for name, source in distinct(study.run.models):
        model = open_model(source, None if isinstance(source, str) else study.tokenizer)
        names.append(numbered(name or model.name, names))
        for revision in revisions if revisions[1:] else [""]:
            yield ProbedModel(names[-1], model, revision, study.model, may_mix, study.machine.cache_dir)


def _readings(probed: ProbedModel) -> list[Reading]:
    """One for each site and pooling."""

    def aligned(dumps: Dumps, output: Output) -> dict[str, Aligned]:
        return {name: Aligned.of(each[output]) for name, each in dumps.items() if output in each}

    return [
        Reading(
            activations=aligned(probed.dumps, output),
            untrained=aligned(probed.untrained, output),
            origin=partial(probed.origin, output=output),
            pooling=output[1],
        )
        for output in probed.settings.outputs
    ]


def _check_poolings(plan: Plan, study: Study) -> None:
    poolings = study.model.extraction().poolings
    if "none" not in poolings and (names := [name for name, probe in plan.probes.items() if probe.needs_tokens]):
        raise InputError(f"Every token's activations are needed for {listing(names)}. Add none to --pooling.")
    for pooling in poolings:
        for_pooling(plan, pooling)
