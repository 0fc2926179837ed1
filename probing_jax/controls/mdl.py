"""How few examples does it need? The online code of Voita and Titov, whose blocks also give a learning curve."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import softmax

from probing_jax.controls.base import Control, Job, learning_curve
from probing_jax.scores.charts import Chart, Curves
from probing_jax.scores.records import OnlineBlock, Run, group_by
from probing_jax.scores.tables import records_table, with_optional
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Plan

_BLOCK_ENDS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5)  # As shares of the data.
_FEWEST_ROWS, _FEWEST_GROUPS = 32, 4  # To train on, with an inner split.
_CODE = ["model", "train", "layer", "probe", "label"]


class DescriptionLength(Control):
    name = "mdl"
    sentences: ClassVar = {
        "mdl_needs_sweep": "Description length is measured in a sweep only, and not in a transfer.",
        "mdl_skipped": "Description length is not measured for {probes}, whose scores are not logits.",
    }

    def obstacle(self, plan: Plan) -> str | None:
        if plan.experiment != "sweep":
            return None
        if plan.task.kind == "regression":
            return "counts bits for classes. Remove it from controls (--controls)."
        if not online_blocks(plan.train.together, plan.seeds[0]):
            return (
                f"needs at least {2 * _FEWEST_ROWS} examples in {2 * _FEWEST_GROUPS} groups. Remove it from controls "
                "(--controls), or add examples."
            )
        return None

    def cautions(self, plan: Plan) -> Iterator[Finding]:
        if plan.experiment != "sweep":
            yield Finding("mdl_needs_sweep")
        elif names := [name for name, probe in plan.probes.items() if not probe.traits.calibrated]:
            yield Finding("mdl_skipped", {"probes": names})

    def plan(self, real: Plan) -> Plan | None:
        probes = {name: probe for name, probe in real.probes.items() if probe.traits.calibrated}
        blocks = online_blocks(real.train.together, real.seeds[0]) if real.experiment == "sweep" else []
        fits = [real.new_fit("online", i, *block, real.seeds[0]) for i, block in enumerate(blocks)]
        return replace(real, probes=probes, fits=fits) if probes and fits else None

    def run(self, job: Job) -> Run:
        plan = self.plan(job.plan)
        return Run(online=list(_online_code(plan, job)) if plan else [])

    def tables(self) -> dict[str, Callable[[Run], pd.DataFrame]]:
        return {
            "description_length": lambda run: description_lengths(run.online) if run.online else pd.DataFrame(),
            "learning_curve": lambda run: learning_curves(run.online) if run.online else pd.DataFrame(),
        }

    def charts(self) -> dict[str, Callable[[Run], Iterator[Chart]]]:
        return {"description_length": _compression_charts, "learning_curve": _learning_charts}


def online_blocks(groups: np.ndarray, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each block of an online code, the rows before it and its own. Groups come in random order, and whole."""
    ids = np.unique(groups, return_inverse=True)[1]
    rank = np.random.default_rng([seed, 3]).permutation(ids.max() + 1)[ids]
    order, boundaries = np.argsort(rank, kind="stable"), np.cumsum(np.bincount(rank))
    ends = {int(np.searchsorted(boundaries, share * len(ids))) for share in _BLOCK_ENDS}
    cuts = {int(boundaries[end]) for end in ends if end + 1 >= _FEWEST_GROUPS and boundaries[end] >= _FEWEST_ROWS}
    return [(np.sort(order[:a]), np.sort(order[a:b])) for a, b in pairwise(sorted(cuts | {len(ids)}))]


def code_length(logits: np.ndarray, y: np.ndarray, trained_on: int) -> tuple[float, float]:
    """Bits and accuracy for one label, from logits [examples, classes or 1]. A probe that failed codes uniformly.

    Each class counts one more training example, or one that the probe has not seen would cost without bound.
    """
    if logits.shape[1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=1)
    if not len(y) or not np.isfinite(logits).all():
        return len(y) * float(np.log2(logits.shape[1])), np.nan
    truth = softmax(logits.astype(np.float64), axis=1)[np.arange(len(y)), y.astype(int)]
    bits = -np.log2((trained_on * truth + 1) / (trained_on + logits.shape[1])).sum()
    return float(bits), float((logits.argmax(1) == y).mean())


def _online_code(plan: Plan, job: Job) -> Iterator[OnlineBlock]:
    outcomes = dict(zip(job.x.places, job.fit(plan, job.x, "mdl"), strict=True))
    whose = {
        "model": job.origin.model,
        **job.origin.variant,
        "train": plan.train.name,
        "classes": max(plan.task.classes, 2),
    }
    for (index, fit), (i, label) in product(enumerate(plan.fits), enumerate(plan.train.label_names)):
        y = plan.targets[0, :, i]
        known = np.flatnonzero(~np.isnan(y[fit.test]))
        seen = int((~np.isnan(y[fit.train])).sum())
        block: dict[str, Any] = {**whose, "label": label, "trained_on": seen, "size": len(known)}
        for place, probe in product(outcomes, plan.probes):
            logits = outcomes[place][probe]["logits"][index].reshape(-1, plan.task.labels, plan.task.classes)
            bits, accuracy = code_length(logits[known, i], y[fit.test[known]], seen)
            yield OnlineBlock(**block, **place._asdict(), probe=probe, bits=bits, accuracy=accuracy)


def description_lengths(online: Sequence[OnlineBlock]) -> pd.DataFrame:
    """Bits to send the labels by online coding, and their `compression` against a uniform code."""
    blocks = records_table(online)
    blocks["uniform_bits"] = blocks["size"] * np.log2(blocks["classes"])
    codes = blocks.groupby(with_optional(_CODE, blocks), sort=False, dropna=False)
    totals = codes[["bits", "uniform_bits"]].agg(lambda bits: bits.sum(skipna=False))  # A failed block is not free.
    totals = totals.add(codes["trained_on"].min() * np.log2(codes["classes"].first()), axis=0)
    return totals.assign(compression=totals["uniform_bits"] / totals["bits"]).reset_index()


def learning_curves(online: Sequence[OnlineBlock]) -> pd.DataFrame:
    blocks = records_table(online).query("trained_on > 0").sort_values("trained_on", kind="stable")
    code = with_optional(_CODE, blocks)
    return blocks[code].assign(
        block=blocks.groupby(code, dropna=False).cumcount(), **blocks[["trained_on", "accuracy"]]
    )


def _compression_charts(run: Run) -> Iterator[Chart]:
    """By layer, over all labels and heads."""
    for panel, blocks in group_by(run.online, lambda block: f"{block.title}, {block.train}").items():
        lengths = description_lengths(blocks).dropna(subset="bits")
        totals = lengths.groupby(["probe", "layer"], as_index=False, sort=False)[["uniform_bits", "bits"]].sum()
        numbers = totals.assign(panel=panel, series=totals["probe"], value=totals["uniform_bits"] / totals["bits"])
        caption = (
            "The length of a uniform code for the labels over that of an online code: the higher, the fewer examples a "
            "probe needs. A label that is mostly one class compresses without any help from the model."
        )
        title = "compression of the labels by an online code"
        yield Curves(title=title, numbers=numbers, x="layer", y="compression", caption=caption, guides={1: "uniform"})


def _learning_charts(run: Run) -> Iterator[Chart]:
    for panel, blocks in group_by(run.online, lambda block: f"{block.title}, {block.train}").items():
        lengths = description_lengths(blocks)
        place = ["probe", *lengths.columns.intersection(["layer", "head"])]
        shortest = lengths.groupby(place, as_index=False)["compression"].mean().dropna().sort_values("compression")
        points = learning_curves(blocks).merge(shortest.groupby("probe").tail(1)).groupby([*place, "block"])
        numbers = points.agg(examples=("trained_on", "mean"), value=("accuracy", "mean")).reset_index()
        numbers = numbers.assign(panel=panel, series=numbers["probe"])
        yield learning_curve(numbers, "examples", "accuracy", caption="Each probe is shown where its code is shortest.")
