"""From flag values to the library's settings."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from probing_jax.activations.extraction import Extraction
from probing_jax.cli.flags import TOPICS
from probing_jax.cli.parsing import parse_layers, parse_numbers
from probing_jax.errors import InputError
from probing_jax.experiments.design import Design, named_controls
from probing_jax.experiments.inputs import DataSettings
from probing_jax.experiments.intervene import DEFAULT_TEMPLATE, Intervention
from probing_jax.experiments.patching import read_pairs
from probing_jax.experiments.study import Study
from probing_jax.models.interventions import DEFAULT_PAIR
from probing_jax.probes.recipes import Recipe, get_recipe, with_solver
from probing_jax.train.compute import Compute

_LAYER_RULES = ("patching", "paper")


def given(f: FlagValues, *names: str) -> dict[str, Any]:
    return {name: f[name].value for name in names if f[name].value not in (None, [])}


def study(f: FlagValues) -> Study:
    if not f.models or not (f.datasets or f.experiment == ["patching"]):
        raise InputError(
            "Nothing to probe: give --models and --datasets, or --activations and --labels. "
            "--flagfile=demo.flags is an example, and --help lists the flags."
        )
    if f.layers in _LAYER_RULES and recipe(f).site in ("embeddings", "final"):
        raise InputError(f"--layers={f.layers} chooses blocks, but --site={recipe(f).site} has one layer only.")
    if len(f.answers) != 2:
        raise InputError(f"--answers takes two answers, for class 0 and class 1, not {f.answers}.")
    for name, least in {"intervene_tokens": 0, "intervene_examples": 4, "random_directions": 0}.items():
        if getattr(f, name) < least:
            raise InputError(f"--{name} must be at least {least}, not {f[name].value}.")
    answers = [" " * f.answer_space + answer for answer in f.answers]
    return Study(
        experiments=f.experiment,
        models=f.models,
        data=DataSettings(
            train=f.datasets,
            evaluate=f.eval_datasets,
            columns=given(f, "text_column", "label_columns", "group_column", "task", "positive", "sheet"),
            options=given(f, "trim", "deduplicate", "lexicon", "data_dir", "cache_dir"),
            group_table=f.group_table,
            max_examples=f.max_examples or None,
        ),
        design=design(f),
        extraction=extraction(f),
        layer_rule=f.layers if f.layers in _LAYER_RULES else "",
        pairs=read_pairs(f.patch_pairs) if f.patch_pairs else (DEFAULT_PAIR,),
        answers=answers,
        intervention=Intervention(
            template=f.intervene_template or DEFAULT_TEMPLATE,
            answers=answers,
            layers=parse_layers("intervene_layers", f.intervene_layers) if f.intervene_layers else (),
            last_tokens=f.intervene_tokens or None,
            strengths=parse_numbers("strengths", f.strengths),
            random_directions=f.random_directions,
            examples=f.intervene_examples,
        ),
        compute=compute(f),
        cache_dir=cache_dir(f),
    )


def recipe(f: FlagValues) -> Recipe:
    chosen = get_recipe(f.recipe)
    if f.group_column:  # Naming groups is asking for them to be kept together.
        chosen = replace(chosen, keep_groups=True)
    if solver := f.solver or ("exact" if f.C else None):
        chosen = with_solver(chosen, solver)
    return replace(
        chosen, **given(f, "validation", "stratify", "keep_groups", "balance", "site", "pooling", "eval_rows")
    )


def design(f: FlagValues) -> Design:
    overrides: dict[str, list[Any]] = {}
    for name, value in given(f, *(flag[0] for flag in TOPICS["Probes"] if flag[0] != "solver")).items():
        overrides[name] = parse_numbers(name, value) if isinstance(value, list) else [value]
    if overrides.get("class_weight") == ["none"]:
        overrides["class_weight"] = [None]
    return Design(
        recipe=recipe(f),
        probes=f.probes or None,
        overrides=overrides,
        controls=named_controls(f.controls),
        **given(f, "folds", "holdout", "seed", "repeats", "refit"),
    )


def listed_layers(f: FlagValues) -> list[int] | None:
    """None for all layers."""
    return None if f.layers == "all" else parse_layers("layers", f.layers)


def extraction(f: FlagValues) -> Extraction:
    chosen = recipe(f)
    plain = ("template", "chat", "max_length", "trim", "skip_first", "skip_special", "dtype", "revision", "blocks")
    return Extraction(
        layers="all" if f.layers in _LAYER_RULES else listed_layers(f) or "all",
        sites=[chosen.site],
        poolings=[chosen.pooling],
        chat_options=_json_object("chat_options", f.chat_options or "{}"),
        device_map=_json_object("device_map", f.device_map) if f.device_map.startswith("{") else f.device_map,
        **given(f, *plain, "api_base_url", "batch_tokens", "pack", "trust_remote_code"),
    )


def compute(f: FlagValues) -> Compute:
    return Compute(memory_gb=f.memory_gb, precision=f.precision, progress=True)


def cache_dir(f: FlagValues) -> Path | None:
    return Path(f.cache_dir) if f.cache_dir else None


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise InputError(f'--{flag} must be a JSON object, such as {{"name": true}}, not {text!r}.') from None
