"""The shifts and their summary, on a stand-in model whose answer is known. The hooks are tested with `extract`."""

from types import SimpleNamespace

import numpy as np
import pytest

from probing_jax import load_probe
from probing_jax.activations.layers import Activations
from probing_jax.data.dataset import make_dataset
from probing_jax.experiments import intervene as module
from probing_jax.experiments.cross_validation import cross_validation
from probing_jax.experiments.design import Design, Examples
from probing_jax.experiments.execute import execute, plan_folder
from probing_jax.experiments.readout import Origin
from probing_jax.outputs.checkpoints import Checkpoints
from probing_jax.probes.recipes import RECIPES
from probing_jax.train.compute import Compute
from tests.helpers import signal


def test_shifts_follow_the_probe_and_random_ones_have_their_norm(tmp_path, monkeypatch):
    x, y = signal(n=400, width=40)
    data = make_dataset("data", [str(i) for i in range(400)], y)
    trial = cross_validation(
        Examples.of(data, data.groups), Design(recipe=RECIPES["default"], probes=["mass_mean", "mlp"])
    )
    execute(trial, Activations(x), Origin(), Compute(), tmp_path)
    asked = []

    def answer_by_first_feature(model, steering, settings):
        asked.append(steering)
        answers = x[2, list(map(int, steering.texts)), 0] + steering.shifts[:, 0, :, 0]
        return SimpleNamespace(prob_diff=answers, truncated=2)

    monkeypatch.setattr(module, "run_steering", answer_by_first_feature)
    plan = module.Intervention(layers=[-1], strengths=[1.0], random_directions=2)
    store = Checkpoints(plan_folder(tmp_path, trial, "activations"))
    run = module.intervene(trial, Activations(x), store, "model", 3, plan, None)

    rows, train = list(map(int, asked[0].texts)), trial.splits[0].train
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
