"""The shifts and their summary, on a stand-in model whose answer is known. The hooks are tested with `extract`."""

from types import SimpleNamespace

import numpy as np
import pytest

from probing_jax import MLP, load_probe
from probing_jax.activations.layers import Activations
from probing_jax.backend.compute import Compute
from probing_jax.data.dataset import make_dataset
from probing_jax.results.folder import OutputFolder
from probing_jax.scores.readout import Origin
from probing_jax.settings.study import Study
from probing_jax.studies.execution import execute
from probing_jax.studies.experiments.intervene import intervene
from tests.helpers import planned, signal


@pytest.mark.slow
def test_shifts_follow_the_probe_and_random_ones_have_their_norm(tmp_path):
    x, y = signal(n=400, width=40)
    data = make_dataset("data", [str(i) for i in range(400)], y)
    study = Study(
        probes=["mass_mean", MLP(8, epochs=3)], intervene_layers=-1, strengths=1, random_directions=2, controls=None
    )
    plan, folder = (
        planned(data, probes=study.probes.probes, folds=study.splits.folds, controls=None),
        OutputFolder(tmp_path, {}),
    )
    execute(plan, Activations(x), Origin(), Compute(), folder)
    asked = []

    def answer_by_first_feature(steering, settings):
        asked.append(steering)
        answers = x[2, list(map(int, steering.texts)), 0] + steering.shifts[:, 0, :, 0]
        return SimpleNamespace(prob_diff=answers, truncated=2)

    model = SimpleNamespace(steer=answer_by_first_feature)
    run = intervene(
        plan, Activations(x), folder.checkpoints(plan, "activations"), "model", model, study.intervention, None
    )

    rows, train = list(map(int, asked[0].texts)), plan.splits[0].train
    _, mass_mean, first, second, mlp, third, _ = asked[0].shifts[:, 0]
    difference = x[2, train][y[train] == 1].mean(0) - x[2, train][y[train] == 0].mean(0)
    assert not set(rows) & set(train) and y[rows].mean() == 0.5
    assert [note[:17] for note in run.notes] == ["2 of the 60 texts"]
    np.testing.assert_allclose(mass_mean, np.tile(difference, (60, 1)), atol=1e-3)
    for shift, random in [(mass_mean, first), (mass_mean, second), (mlp, third)]:
        np.testing.assert_allclose(np.linalg.norm(random, axis=1), np.linalg.norm(shift, axis=1), rtol=1e-4)
    score = load_probe(tmp_path, 2, "mlp", fold=0).decision_function
    slope = np.array([score(x[2, rows] + 1e-6 * step) - score(x[2, rows]) for step in np.eye(40)]).T
    unit = slope / np.linalg.norm(slope, axis=1, keepdims=True)
    np.testing.assert_allclose(mlp, (unit @ difference)[:, None] * unit, atol=1e-2)
    assert run.interventions[0].share == pytest.approx(1, abs=0.25) and abs(run.interventions[1].share) < 0.45


def test_the_best_heads_are_chosen_without_the_held_out_rows(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 180, 10)), np.arange(180) % 2
    study = Study(probes=["mass_mean"], site="heads", intervene_heads=2, strengths=1, folds=2, controls=None)
    plan = planned(
        (make_dataset("data", list(map(str, range(180))), y)),
        probes=study.probes.probes,
        folds=study.splits.folds,
        controls=None,
    )
    train, test, folder = plan.splits[0].train, plan.splits[0].test, OutputFolder(tmp_path, {})
    x[1, 2, :, 0] += 4 * y
    x[0, 1, :, 3] += 2 * y
    x[0, 0, test, 5] += 50 * y[test]
    execute(plan, Activations(x), Origin(), Compute(), folder)
    asked = []

    def steer(steering, settings):
        asked.append(steering)
        return SimpleNamespace(prob_diff=steering.shifts[:, 0, :, 0], truncated=0)

    store = folder.checkpoints(plan, "activations")
    run = intervene(plan, Activations(x), store, "model", SimpleNamespace(steer=steer), study.intervention, None)
    assert (asked[0].layers, asked[0].heads, *run.settings.values()) == ([1, 0], [2, 1], "1.2, 0.1")
    chosen = x[[1, 0], [2, 1]][:, train]
    difference = chosen[:, y[train] == 1].mean(1) - chosen[:, y[train] == 0].mean(1)
    np.testing.assert_allclose(asked[0].shifts[1, :, 0], difference, atol=1e-3)
