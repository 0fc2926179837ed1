"""A study: some experiments, over models and datasets, into one output folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import MACHINE_SETTINGS, Extraction
from probing_jax.activations.layers import Activations
from probing_jax.errors import InputError
from probing_jax.experiments.design import Design
from probing_jax.experiments.execute import execute, plan_folder
from probing_jax.experiments.inputs import DataSettings, Inputs, prepare
from probing_jax.experiments.intervene import Intervention, intervene
from probing_jax.experiments.layer_choice import paper_layers
from probing_jax.experiments.patching import Pairs, patching_grid
from probing_jax.experiments.readout import Origin
from probing_jax.models.bridge import get_dumps
from probing_jax.models.info import ModelInfo, describe_model
from probing_jax.models.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR
from probing_jax.models.locate import locate, model_revision
from probing_jax.outputs.checkpoints import Checkpoints
from probing_jax.scores.records import FINDINGS, Failure, Run
from probing_jax.support.manifests import digest
from probing_jax.support.progress import Say
from probing_jax.train.compute import Compute
from probing_jax.train.devices import describe_backend, is_primary


@dataclass(frozen=True, kw_only=True)
class Study:
    """`layer_rule` is "patching" or "paper", or empty where `extraction` gives the layers."""

    experiments: Sequence[str]
    models: Sequence[str]
    data: DataSettings
    design: Design
    extraction: Extraction
    layer_rule: str = ""
    pairs: Pairs = (DEFAULT_PAIR,)
    answers: Sequence[str] = DEFAULT_ANSWERS
    intervention: Intervention = field(default_factory=Intervention)
    compute: Compute = field(default_factory=Compute)
    cache_dir: Path | None = None

    @property
    def patches(self) -> bool:
        return "patching" in self.experiments or self.layer_rule == "patching"


@dataclass
class _Model:
    info: ModelInfo
    slots: Mapping[int, str] = field(default_factory=dict)
    dumps: Mapping[str, Dump] = field(default_factory=dict)


class ModelRun:
    """Checks a study's input when it is made. A model or dataset that fails is recorded, and the others go on."""

    def __init__(self, study: Study, say: Say) -> None:
        self.study, self.say = study, say
        self.inputs = Inputs({}, [], [])
        if study.data.train and set(study.experiments) != {"patching"}:
            self.inputs = prepare(study.experiments, study.data, study.design, say)
        self.failures = list(self.inputs.failures)
        self.models: dict[str, _Model] = {}
        self._parts: list[Run] = []
        self._check_intervention()
        for name in dict.fromkeys(study.models):
            with self._alone(name):
                self.models[name] = self._describe(name)

    @property
    def fingerprints(self) -> dict[str, Any]:
        """Of all that the flags name but do not spell out."""
        found = {f"dataset {name}": data.fingerprint[:16] for name, data in self.inputs.datasets.items()}
        for name in self.models:
            found[f"model {name}"] = model_revision(name, self.study.extraction, self.study.cache_dir)
        return found | ({"patching prompts": digest(self.study.pairs)[:16]} if self.study.patches else {})

    def extract(self, output: Path) -> None:
        """Every model's activations come first, since JAX would keep the GPU memory that the next model needs."""
        texts = {name: data.texts for name, data in self.inputs.datasets.items()}
        for name, model in list(self.models.items()):
            with self._alone(name):
                study = self.study
                if study.patches:
                    self.say(f"Patching {name}")
                    grid = patching_grid(name, study.pairs, study.answers, study.extraction, output)
                    self._parts.append(Run(patching=[grid]))
                    self.say(f"Layers by patching: {dict(grid.chosen)}. {grid.warning and 'Warning: '}{grid.warning}")
                    if study.layer_rule == "patching":
                        model.slots = {layer: slot for slot, layer in grid.chosen.items()}
                if texts:
                    self.say(f"Reading the activations of {name}")
                    dumps = get_dumps(name, texts, self.settings_for(name), study.cache_dir)
                    model.dumps = {data: dump for data, outputs in dumps.items() for dump in outputs.values()}

    def train(self, output: Path) -> Run:
        for line in describe_backend() if self.inputs.trials else ():
            self.say(line)
        for name, model in list(self.models.items()):
            with self._alone(name):
                self._train_model(name, model, output)
        joined: dict[str, Any] = {
            kind: [record for part in self._parts for record in getattr(part, kind)] for kind in (*FINDINGS, "notes")
        }
        return Run(**joined, failures=self.failures)

    def settings_for(self, name: str) -> Extraction:
        if name.startswith(API_PREFIX):
            return replace(self.study.extraction, layers="all")
        slots = self.models[name].slots
        return replace(self.study.extraction, layers=list(slots)) if slots else self.study.extraction

    def _describe(self, name: str) -> _Model:
        study = self.study
        if name.startswith(API_PREFIX) and (study.patches or "intervene" in study.experiments):
            raise InputError(f"{name} is an embedding API, which cannot be patched or steered. Use a sweep.")
        if name.startswith(API_PREFIX) and not os.environ.get("OPENAI_API_KEY"):
            self.say(f"Warning: OPENAI_API_KEY is not set, which {name} needs unless its embeddings are cached.")
        model = _Model(describe_model(name, study.extraction))
        if study.layer_rule == "paper":
            model.slots = {layer: slot for slot, layer in paper_layers(name).items()}
            model.info.resolve_layers(list(model.slots))
        if "intervene" in study.experiments and study.layer_rule != "patching":
            probed = model.info.resolve_layers(list(model.slots) or study.extraction.layers)
            study.intervention.blocks(probed, model.info.depth)
        return model

    def _check_intervention(self) -> None:
        if "intervene" not in self.study.experiments:
            return
        if tuple(self.study.extraction.sites) != ("residual",):
            raise InputError("An intervention shifts the residual stream, so its probes need --site=residual.")
        for trial in self.inputs.trials:
            if (task := trial.train.targets.task) != "binary":
                raise InputError(f"An intervention needs one yes/no label, but {trial.train.name} is {task}.")

    def _train_model(self, name: str, model: _Model, output: Path) -> None:
        study = self.study
        for trial in self.inputs.trials:
            dumps = {data.name: model.dumps[data.name] for data in trial.datasets}
            notes = [f"{name} on {data}: {warning}" for data, dump in dumps.items() for warning in dump.warnings]
            extraction = self._saved_extraction(name, dumps[trial.train.name])
            origin = Origin(model=name, family=model.info.family, slots=model.slots, notes=notes, extraction=extraction)
            self.say(f"{trial.experiment.capitalize()}: {name} on {trial.train.name}")
            x = Activations(*dumps.values())
            self._parts.append(execute(trial, x, origin, study.compute, output))
            if trial.experiment == "sweep" and "intervene" in study.experiments and is_primary():
                self.say(f"Intervening in {name} on {trial.train.name}")
                store = Checkpoints(plan_folder(output, trial, name))
                run = intervene(trial, x, store, name, model.info.depth, study.intervention, study.extraction)
                self._parts.append(run)
                for note in run.notes:
                    self.say(f"Warning: {note}")

    def _saved_extraction(self, name: str, dump: Dump) -> dict[str, Any]:
        """What `score` needs to read new texts the same way: also from another folder, and after the hub moves on."""
        settings = self.study.extraction
        saved = {
            f.name: getattr(settings, f.name) for f in fields(settings) if f.name not in ("layers", *MACHINE_SETTINGS)
        }
        if not name.startswith(API_PREFIX):
            location = locate(name, settings.revision)
            name = name if location.commit else str(location.folder)
            saved |= {"revision": location.commit, "dtype": dump.metadata.dtype}
        return {"model": name, "revision": dump.metadata.revision, "settings": saved}

    @contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        """Keeps one model's failure from the others. With no other left, it ends the run."""
        try:
            yield
        except Exception as error:
            if os.environ.get("PROBING_JAX_DEBUG"):
                raise
            reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {str(error)[:500]}"
            self.models.pop(name, None)
            self.failures.append(Failure(name, reason))
            failed = {failure.name for failure in self.failures}
            if failed >= set(self.study.models) and not any(part.evaluations for part in self._parts):
                raise InputError(reason) from None
            self.say(f"Skipping {name}: {reason}")
