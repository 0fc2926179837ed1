"""How models, datasets, layers and classes are named in sentences, tables and figures."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np

from probing_jax.errors import InputError
from probing_jax.scores.records import Evaluation, Run, group_by
from probing_jax.stats.estimates import default_metric
from probing_jax.stats.phrases import place_name
from probing_jax.support.phrases import listing

T = TypeVar("T")
Answers = Iterator[tuple[str, str]]  # Questions, each with a paragraph that answers it.
ERRORS = ("error_rate", "mae")  # The metrics of slices in which less is better.


def plotted_metric(run: Run, e: Evaluation) -> str:
    """The run's one metric, unless a paper's recipe asks for the paper's figures."""
    if run.recipe == "default" or e.task == "tree":
        return default_metric(e)
    return {"regression": "r2", "multilabel": "average_precision"}.get(e.task, "accuracy")


def plain(text: object, limit: int = 48) -> str:
    """One line without control characters, shortened in the middle."""
    line = "".join(c if c.isprintable() else " " for c in str(text))
    return line if len(line) <= limit else f"{line[: limit // 2 - 1]}…{line[-(limit // 2) :]}"


def excerpt(text: str, limit: int = 400) -> str:
    """An example in one line. A long one keeps its marked span, or else its ends, where a conversation's reply is."""
    start = max(text.find("⟦") - limit // 2, 0)
    if "⟦" in text and len(text) > limit:
        text = "…" * (start > 0) + text[start : start + limit - 2] + "…" * (start + limit - 2 < len(text))
    return plain(text, limit)


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Each model or file without its owner or folder, unless two would then read alike."""
    short = {name: re.split(r"[/\\]", name.rstrip("/\\"))[-1] or name for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def dataset_names(evaluations: Iterable[Evaluation]) -> dict[str, str]:
    return short_names(name for e in evaluations for name in (e.train, e.eval))


def data_name(e: Evaluation) -> str:
    names = dataset_names([e])
    return names[e.train] if e.train == e.eval else f"{names[e.train]} → {names[e.eval]}"


def model_names(evaluations: Sequence[Evaluation]) -> dict[str, str]:
    """Each title (the model, site, pooling and revision), and the same with the model's short name."""
    short = short_names(e.model for e in evaluations)
    return {e.title: e.title.replace(e.model, short[e.model], 1) for e in evaluations}


def in_domain(evaluations: Sequence[Evaluation]) -> Sequence[Evaluation]:
    """A transfer has too many pairs to show each, so the datasets that it was trained on stand in."""
    return [e for e in evaluations if e.train == e.eval] or evaluations


def titles(evaluations: Sequence[Evaluation]) -> dict[Evaluation, str]:
    models = model_names(evaluations)
    names = {e: f"{models[e.title]}, {data_name(e)}" for e in evaluations}
    if len({e.experiment for e in evaluations}) > 1:
        names = {e: f"{name}, {e.experiment}" for e, name in names.items()}
    # Files of one name in different folders.
    return names if len(set(names.values())) == len(names) else {e: ", ".join(filter(None, e.key)) for e in names}


def distinctions(evaluations: Sequence[Evaluation]) -> dict[Evaluation, str]:
    """Like `titles`, without the model or the data if all share it."""
    models = model_names(evaluations)
    if len({e.experiment for e in evaluations}) == 1:
        if len({(e.train, e.eval) for e in evaluations}) == 1:
            return {e: models[e.title] for e in evaluations}
        if len(models) == 1 and len({data_name(e) for e in evaluations}) == len(evaluations):
            return {e: data_name(e) for e in evaluations}
    return titles(evaluations)


def sources(found: Mapping[Evaluation, Iterable[T]], names: Mapping[Evaluation, str]) -> dict[T, list[str]]:
    """Each item once, with the names of the evaluations that gave it, or none if all did."""
    given = group_by(((item, e) for e in found for item in dict.fromkeys(found[e])), lambda pair: pair[0])
    return {item: [names[e] for _, e in pairs] if len(pairs) < len(found) else [] for item, pairs in given.items()}


def attributed(found: Mapping[Evaluation, Iterable[tuple[str, str]]]) -> Answers:
    for (question, text), who in sources(found, distinctions(list(found))).items():
        yield question, f"{listing(who, 4)}: {text}" if who else text


def subject(evaluations: Sequence[Evaluation]) -> str:
    """The models and the data of several evaluations."""
    models = short_names(e.model for e in evaluations) if len(names := model_names(evaluations)) > 1 else names
    return f"{listing(models.values(), 3)} on {listing(dataset_names(evaluations).values(), 4)}"


def unit_of(e: Evaluation) -> str:
    return "layer" if e.heads is None else "head"


def position_of(e: Evaluation, layer: int, head: int | None) -> int:
    """Of a layer that a user asks for, on the layers axis. Negative ones count from the end."""
    number = layer + max(e.depth, max(e.layers) + 1) if isinstance(layer, int) and layer < 0 else layer
    if (number, head) not in e.places:
        heads = f", each with heads 0 to {max(e.heads)}. Give a layer and a head" if e.heads else ", and no heads"
        raise InputError(
            f"There is no {place_name(layer, head)} here. It has layers {listing(dict.fromkeys(e.layers), 40)}{heads}."
        )
    return e.places.index((number, head))


def place_names(e: Evaluation, positions: Iterable[int]) -> str:
    """Such as "layers 3 and 14 to 20", where a range holds all the probed layers between its ends."""
    chosen = {e.places[position] for position in positions}
    if e.heads is not None or len(chosen) == 1:
        return listing((place_name(*place) for place in e.places if place in chosen), 4)
    runs = [[layer for layer, _ in run] for inside, run in groupby(sorted(e.places), chosen.__contains__) if inside]
    parts = [part for run in runs for part in ([f"{run[0]} to {run[-1]}"] if len(run) > 2 else run)]
    return f"layers {listing(parts, 10)}"


def class_name(e: Evaluation, value: int) -> str:
    if e.task != "multilabel" and value < len(e.classes):
        return e.classes[value]
    return f"{e.label_names[shown_label(e)]} = {value}"


def shown_label(e: Evaluation) -> int:
    """The label that stands for a multi-label task where only one can be shown: the commonest."""
    return int(np.nansum(e.labels, axis=0).argmax()) if e.task == "multilabel" else 0
