"""The probes of the default recipe and of each paper, and the names by which probes are chosen."""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Number
from typing import Any

from probing_jax.errors import InputError
from probing_jax.probes.base import KINDS, Probe
from probing_jax.probes.custom import Custom
from probing_jax.probes.linear import Linear
from probing_jax.probes.logistic import Logistic
from probing_jax.probes.mlp import MLP


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What the names "logistic" and "mlp" stand for. A recipe's other flags are in `settings/recipes.py`."""

    logistic: Probe
    mlp: Probe


_POOLINGS = ("mean", "last", "first", "max")
# An MLP as a plain PyTorch loop trains it.
_PLAIN: dict[str, Any] = {
    "whiten": False,
    "linear_skip": False,
    "init": "pytorch",
    "head_rate": 1.0,
    "betas": (0.9, 0.999),
    "schedule": "constant",
    "drop_last": False,
    "validate": False,
}
_TOXICITY: dict[str, Any] = {"scaling": "centre", "patience": 0}
_CONCEPTS: dict[str, Any] = {
    "scaling": "none",
    "optimizer": "salsa",
    "weight_decay": 0.0,
    "epochs": 50,
    "batch_size": 64,
    "patience": 10,
    "min_delta": 0.01,
    "keep_best": False,
    "loss": "double_sigmoid",
    "class_weight": "folds",
}

RECIPES = {
    "default": Recipe(logistic=Logistic(), mlp=MLP()),
    "toxicity": Recipe(
        logistic=Linear(bias=False, learning_rate=1e-3, weight_decay=0.1, epochs=1000, batch_size=0, **_TOXICITY),
        mlp=MLP(
            512, dropout=0.1, learning_rate=1e-4, weight_decay=1e-4, epochs=20, batch_size=32, **_TOXICITY, **_PLAIN
        ),
    ),
    "concepts": Recipe(
        logistic=Linear(**_CONCEPTS),
        mlp=MLP(0, **_CONCEPTS, **_PLAIN),
    ),
}


def get_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise InputError(f"Unknown recipe {name!r}. Set recipe (--recipe) to one of {', '.join(RECIPES)}.")
    return RECIPES[name]


def choose_probes(
    recipe: Recipe,
    probes: Sequence[str | Probe] | str | Probe | None,
    task: str,
    overrides: Mapping[str, Sequence[Any]] | None = None,
) -> dict[str, Probe]:
    """The probes by the names that they have in the results. Those of one kind are told apart by what differs."""
    if probes is None:
        probes = {"regression": ["ridge", "mlp"], "tree": ["distance", "depth"]}.get(task, ["logistic", "mlp"])
    given = list(probes) if isinstance(probes, Iterable) and not isinstance(probes, str) else [probes]
    specs = [probe if isinstance(probe, Probe) else named_probe(recipe, probe) for probe in given]
    specs = [each for spec in specs for each in _by_rank(spec)]
    specs = _override(specs, overrides or {})
    if not specs:
        raise InputError("probes (--probes) is empty. Name at least one, such as logistic.")
    chosen: dict[str, Probe] = {}
    for spec in specs:
        base = base_name(spec)
        namesakes = [other for other in specs if base_name(other) == base]
        shown = [_settings(other) for other in namesakes]
        differing = [
            f"{setting}={value}"
            for setting, value in _settings(spec).items()
            if len({each.get(setting) for each in shown}) > 1
        ]
        name = f"{base}({', '.join(differing)})" if differing else base
        if name in chosen:
            raise InputError(f"probes (--probes) lists {name} twice. Remove one, or give them different names.")
        chosen[name] = spec
    return chosen


def base_name(probe: Probe) -> str:
    return probe.name or (probe.kind if probe.pooling == "mean" else f"{probe.kind}@{probe.pooling}")


def _by_rank(probe: Probe) -> list[Probe]:
    ranks = getattr(probe, "rank", None)
    return _override([probe], {"rank": ranks}) if isinstance(ranks, tuple) else [probe]


def _settings(probe: Probe) -> dict[str, Any]:
    """Those that can be written in a name."""
    values = {field.name: getattr(probe, field.name) for field in fields(probe) if field.compare}
    return {name: value for name, value in values.items() if isinstance(value, Number | str | None)}


def named_probe(recipe: Recipe, name: str) -> Probe:
    if isinstance(name, type):
        raise InputError(f"The probe {name.__name__} is a class. Call it, as in {name.__name__}().")
    if isinstance(name, str) and "@" in name:
        return _pooled_probe(recipe, name)
    if name in ("logistic", "mlp"):
        return replace(getattr(recipe, name), name=name)
    if isinstance(name, str) and ":" in name:
        return imported_probe(name)
    if not isinstance(name, str) or name not in KINDS:
        raise InputError(
            f"Unknown probe {name!r}. Choose probes (--probes) among {', '.join(sorted(KINDS))}; a network of your own "
            "is Custom(builder), or MODULE:BUILDER."
        )
    return KINDS[name]()


def _pooled_probe(recipe: Recipe, name: str) -> Probe:
    """From NAME@POOLING: that probe, on one vector made of each text's tokens."""
    bare, _, pooling = name.partition("@")
    probe = named_probe(recipe, bare)
    if probe.traits.tokens:
        raise InputError(f"The {bare} probe reads every token, so it takes no pooling. Write {bare}, and not {name}.")
    if pooling not in _POOLINGS:
        raise InputError(f"Unknown pooling in the probe {name!r}. After the @, write one of {', '.join(_POOLINGS)}.")
    return replace(probe, pooling=pooling, pooled=True, name=f"{probe.name or probe.kind}@{pooling}")


def imported_probe(reference: str) -> Probe:
    """From module:name, where the name is a builder or a spec. The probe goes by that name, unless it has its own."""
    try:
        found = pkgutil.resolve_name(reference)
    except Exception as error:  # Importing runs the user's code.
        raise InputError(
            f"Cannot import the probe {reference!r}: {type(error).__name__}: {error}. Write MODULE:BUILDER, without "
            '".py", for a module in the working folder or on PYTHONPATH.'
        ) from error
    probe = found if isinstance(found, Probe) else Custom(found)
    return replace(probe, name=probe.name or reference.partition(":")[2])


def with_solver(recipe: Recipe, solver: str) -> Recipe:
    """The recipe with its logistic probe solved to the optimum ("exact"), or trained by gradient steps ("gradient")."""
    if (solver == "exact") == isinstance(recipe.logistic, Logistic):
        return recipe
    return replace(recipe, logistic=Logistic() if solver == "exact" else Linear())


def _has(probe: Probe | type[Probe], setting: str) -> bool:
    return any(field.name == setting for field in fields(probe))


def _override(probes: Sequence[Probe], settings: Mapping[str, Sequence[Any]]) -> list[Probe]:
    """Gives each setting to the probes that have it. Several values make as many probes."""
    for setting, values in settings.items():
        if not any(_has(probe, setting) for probe in probes):
            kinds = sorted(kind for kind, probe in KINDS.items() if _has(probe, setting))
            raise InputError(
                f"--{setting} applies to none of the chosen probes. Remove it, or add one of {', '.join(kinds)} to "
                "--probes; --solver says whether logistic is solved exactly or trained like linear."
            )
        probes = [
            changed
            for probe in probes
            for changed in ([replace(probe, **{setting: v}) for v in values] if _has(probe, setting) else [probe])
        ]
    return list(probes)
