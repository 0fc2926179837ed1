"""How few examples does it need? The online code of Voita and Titov, whose blocks also give a learning curve."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import ClassVar

import numpy as np
import pandas as pd
import scipy

from probing_jax.activations.layers import Place
from probing_jax.controls.base import Control, Job
from probing_jax.scores.readout import Origin
from probing_jax.scores.records import OnlineBlock, Run
from probing_jax.scores.tables import records_table, with_optional
from probing_jax.support.findings import Finding
from probing_jax.train.outcomes import LayerOutcome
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
        if plan is None:
            return Run()
        return Run(online=list(_read_online_code(plan, job.fit(plan, job.x, self.name), job.x.places, job.origin)))

    def tables(self, run: Run) -> dict[str, pd.DataFrame]:
        makers = {"description_length": description_lengths, "learning_curve": learning_curves}
        return {name: make(run.online) if run.online else pd.DataFrame() for name, make in makers.items()}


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
    truth = scipy.special.softmax(logits.astype(np.float64), axis=1)[np.arange(len(y)), y.astype(int)]
    return float(-np.log2((trained_on * truth + 1) / (trained_on + logits.shape[1])).sum()), float(
        (logits.argmax(1) == y).mean()
    )


def _read_online_code(
    plan: Plan, outcomes: list[LayerOutcome], places: Sequence[Place], origin: Origin
) -> Iterator[OnlineBlock]:
    for index in plan.with_role("online"):
        fit = plan.fits[index]
        for i, label in enumerate(plan.train.label_names):
            y = plan.targets[0, :, i]
            known, seen = np.flatnonzero(~np.isnan(y[fit.test])), int((~np.isnan(y[fit.train])).sum())
            for (layer, head), outcome in zip(places, outcomes, strict=True):
                for name in plan.probes:
                    logits = outcome[name]["logits"][index].reshape(-1, plan.task.labels, plan.task.classes)
                    bits, accuracy = code_length(logits[known, i], y[fit.test[known]], seen)
                    yield OnlineBlock(
                        model=origin.model,
                        train=plan.train.name,
                        **origin.variant,
                        layer=layer,
                        head=head,
                        probe=name,
                        label=label,
                        trained_on=seen,
                        size=len(known),
                        bits=bits,
                        accuracy=accuracy,
                        classes=max(plan.task.classes, 2),
                    )


def description_lengths(online: Sequence[OnlineBlock]) -> pd.DataFrame:
    """Bits to send the labels by online coding, and their `compression` against a uniform code; mean over folds."""
    blocks = records_table(online)
    blocks["uniform_bits"] = blocks["size"] * np.log2(blocks["classes"])
    code = with_optional(_CODE, blocks)
    codes = blocks.groupby([*code, "fold"], sort=False, dropna=False)
    totals = codes[["bits", "uniform_bits"]].sum()
    # A block whose fit failed must not make the code look short.
    totals["bits"] = totals["bits"].where(codes["bits"].count() == codes.size())
    totals = totals.add(codes["trained_on"].min() * np.log2(codes["classes"].first()), axis=0)
    lengths = totals.groupby(code, sort=False, dropna=False).mean().reset_index()
    return lengths.assign(compression=lengths["uniform_bits"] / lengths["bits"])


def learning_curves(online: Sequence[OnlineBlock]) -> pd.DataFrame:
    """Accuracy by training size. Folds differ a little in size, so their blocks are matched by rank."""
    blocks = records_table(online).query("trained_on > 0").sort_values("trained_on", kind="stable")
    code = with_optional(_CODE, blocks)
    blocks["block"] = blocks.groupby([*code, "fold"], dropna=False).cumcount()
    return blocks.groupby([*code, "block"], sort=False, dropna=False)[["trained_on", "accuracy"]].mean().reset_index()
