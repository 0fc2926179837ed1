"""Scoring new texts with a saved run's probes, read from the same model, layer and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from probing_jax.activations.extraction import MACHINE_SETTINGS, Extraction
from probing_jax.data.loading import Texts
from probing_jax.errors import InputError
from probing_jax.models.bridge import get_dumps
from probing_jax.models.locate import model_revision
from probing_jax.outputs.saved import FittedProbe, read_probe, saved_plans
from probing_jax.support.manifests import digest
from probing_jax.support.progress import Say


@dataclass(frozen=True)
class Scorer:
    """The probes that one model and training set contribute."""

    model: str
    about: dict[str, str]
    settings: Extraction
    probes: list[FittedProbe]
    fingerprint: str


def find_scorers(
    runs: Sequence[str],
    models: Sequence[str],
    probes: Sequence[str],
    layers: Sequence[int],
    local: Extraction,
    cache_dir: Path | None,
) -> list[Scorer]:
    """What is not narrowed down is every model and probe, at its best layer. `local` gives the machine settings."""
    scorers, machine = [], {name: getattr(local, name) for name in MACHINE_SETTINGS}
    for store in (store for run in runs for store in saved_plans(run)):
        about = store.read()
        if models and about["model"] not in models:
            continue
        if not (stored := about["extraction"]):
            raise InputError(f"{store.folder} was fitted on arrays, with no model to read texts. Use load_probe.")
        wanted: Sequence[int | str] = layers or ["best"]
        fitted = [read_probe(store, layer, name) for name in probes or about["settings"]["probes"] for layer in wanted]
        settings = Extraction(**stored["settings"] | machine, layers=sorted({probe.layer for probe in fitted}))
        if model_revision(stored["model"], settings, cache_dir) != stored["revision"]:
            raise InputError(
                f"The model {stored['model']} has changed since the probes in {store.folder} were fitted, so their "
                "scores would be wrong. Restore the model (for an API, --api_base_url), or fit the probes again."
            )
        names = {"experiment": about["experiment"], "model": about["model"], "train": about["dataset"]}
        scorers.append(Scorer(stored["model"], names, settings, fitted, digest(about)))
    if not scorers:
        raise InputError(f"{', '.join(runs)} holds no probes for --models={','.join(models)}. Remove that flag.")
    return scorers


def score(scorer: Scorer, datasets: Sequence[Texts], cache_dir: Path | None, say: Say) -> pd.DataFrame:
    """One row per text, probe, and label or class."""
    dumps = get_dumps(scorer.model, {data.name: data.texts for data in datasets}, scorer.settings, cache_dir)
    parts = []
    for data in datasets:
        [dump] = dumps[data.name].values()
        for warning in dump.warnings:
            say(f"Warning: {data.name}: {warning}")
        for probe in scorer.probes:
            where = {"eval": data.name, "row": data.rows, "text": data.texts, "probe": probe.name, "layer": probe.layer}
            x = dump[dump.layers.index(probe.layer)]
            logits = probe.decision_function(x).reshape(len(x), -1)
            # A binary probe's one score is that of its positive class.
            classes = probe.classes[-logits.shape[1] :] or ("",)
            names = [{"label": label, "class": str(name)} for label in probe.label_names for name in classes]
            columns = {"score": logits}
            if probe.has_probabilities:
                columns["probability"] = probe.predict_proba(x)[:, -len(names) :]
            for i, name in enumerate(names):
                values = {column: each[:, i] for column, each in columns.items()}
                parts.append(pd.DataFrame({**scorer.about, **where, **name, **values}))
    return pd.concat(parts, ignore_index=True)
