"""The gradient-trained probes against PyTorch."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from benchmarks import peers
from probing_jax import MLP, Linear, Logistic, load_probe, sweep
from probing_jax.activations.layers import Activations
from probing_jax.backend import compiling, linalg
from probing_jax.backend.compute import Compute
from probing_jax.probes.recipes import RECIPES, choose_probes
from probing_jax.solvers.fits import Task
from probing_jax.train.plan import Fit, Plan
from probing_jax.train.scheduler import train
from tests.helpers import signal


def weights_of(probe, x, y, rows, folds):
    fit = Fit(train=rows, validation=rows[:0], test=rows[:1])
    plan = Plan(probes={"p": probe}, fits=[fit], targets=y[None], task=Task("binary", y.shape[1]), folds=folds)
    [(_, outcome)] = train(Activations(x), plan, [(0, None)], Compute())
    return {name: values[0] for name, values in outcome["p"]["weights"].items()}


def start_of(probe, *data):
    weights = weights_of(replace(probe, learning_rate=1e-30), *data)
    return {name: torch.tensor(values, requires_grad=True) for name, values in weights.items()}


@pytest.mark.slow
def test_the_toxicity_logistic_probe_takes_pytorchs_steps():
    (x,), y = signal(layers=1)
    y, rows, probe = y[:, None].astype(np.float32), np.arange(140), RECIPES["toxicity"].logistic
    x[:, 0] += y[:, 0]
    kernel = start_of(probe, x, y, rows, np.zeros(len(y)))["kernel"]
    assert 0.5 < kernel.abs().max() * 10**0.5 <= 1
    optimizer, centred = torch.optim.AdamW([kernel], 1e-3, weight_decay=0.1), torch.tensor(x - x.mean(0))
    for _ in range(1000):
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(centred[rows] @ kernel, torch.tensor(y[rows])).backward()
        optimizer.step()
    ours = weights_of(probe, x, y, rows, np.zeros(len(y)))
    np.testing.assert_allclose(ours["kernel"], kernel.detach(), atol=1e-4)
    assert not ours["bias"].any()


@pytest.mark.slow
def test_the_concepts_loss_and_class_weights_take_pytorchs_steps():
    """One batch that is larger than the data, so that the order of the rows does not matter but their padding would."""
    (x,), _ = signal(layers=1)
    y = (np.random.default_rng(0).random((180, 3)) < [0.5, 0.12, 0.02]).astype(np.float32)
    folds, rows = np.arange(180) % 4, np.flatnonzero(np.arange(180) % 4)
    probe = replace(RECIPES["concepts"].mlp, optimizer="adamw", learning_rate=1e-2, patience=0, batch_size=200)
    counts = np.array([y[folds == fold].sum(0) for fold in (1, 2, 3)])
    weight = torch.tensor(np.where(counts < 5, 0, (45 - counts) / np.maximum(counts, 1)).mean(0))
    assert weight[2] == 0 < weight[1]
    w = start_of(probe, x, y, rows, folds)
    optimizer = torch.optim.Adam(w.values(), 1e-2)
    for _ in range(50):
        optimizer.zero_grad()
        z = (torch.tensor(x[rows]) @ w["hidden_kernel"] + w["hidden_bias"]).relu() @ w["kernel"] + w["bias"]
        functional.binary_cross_entropy_with_logits(z.sigmoid(), torch.tensor(y[rows]), pos_weight=weight).backward()
        optimizer.step()
    for name, values in weights_of(probe, x, y, rows, folds).items():
        np.testing.assert_allclose(values, w[name].detach(), atol=1e-3)


@pytest.mark.slow
def test_the_toxicity_mlp_scores_like_a_pytorch_loop():
    x, y = signal(layers=2, n=400)
    folds = np.arange(400) // 200
    ours = sweep(x[1], y, ["mlp"], "toxicity", folds)
    theirs = peers.toxicity_loop(x[1], y[:, None], folds, "mlp", threads=1)[0, :, 0]
    assert roc_auc_score(y, ours.scores("mlp")[0]) == pytest.approx(roc_auc_score(y, theirs), abs=0.015)
    assert np.std(ours.scores("mlp")) == pytest.approx(theirs.std(), rel=0.15)
    assert (ours.table.steps == 20 * 7).all()


@pytest.mark.slow
def test_a_full_batch_in_blocks_takes_the_same_steps_with_the_same_dropout(monkeypatch):
    (x,), y = signal(layers=1)
    data = x, y[:, None].astype(np.float32), np.arange(140), np.zeros(len(y))
    probe = MLP(8, dropout=0.3, batch_size=0, validate=False, linear_skip=False, epochs=8)
    whole = weights_of(probe, *data)
    monkeypatch.setattr(linalg, "_CACHE", 0)
    monkeypatch.setattr(linalg, "_BLOCK", 400)
    monkeypatch.setattr(compiling, "_programs", OrderedDict())
    for name, values in weights_of(probe, *data).items():
        np.testing.assert_allclose(values, whole[name], atol=1e-3)


@pytest.mark.slow
def test_a_diverging_fit_is_reported_and_harms_no_other(tmp_path):
    x, y = signal()
    spoilt = x.copy()
    spoilt[1] *= 1e36
    probes = [Linear(scaling="none", batch_size=0, patience=0), MLP(4, scaling="none")]
    sound, result = sweep(x, y, probes), sweep(spoilt, y, probes, output_dir=tmp_path)
    failed = result.table[result.table.layer == 1]
    assert not failed.converged.any() and failed.auroc.isna().all() and failed.note.str.contains("diverged").all()
    for probe in failed.probe.unique():
        np.testing.assert_array_equal(result.scores(probe)[[0, 2]], sound.scores(probe)[[0, 2]])
    with pytest.raises(ValueError, match="diverged"):
        load_probe(tmp_path, 1, "linear")


@pytest.mark.slow
def test_running_out_of_steps_is_reported():
    x, y = signal()
    table = sweep(x[2], y, [Logistic(C=100.0, max_steps=1), MLP(epochs=2, schedule="constant")]).table
    assert not table.converged.any() and table.auroc.notna().all() and (table.ended == "out_of_steps").all()


@pytest.mark.slow
def test_a_cosine_schedule_takes_pytorchs_steps():
    (x,), y = signal(layers=1)
    y, rows = y[:, None].astype(np.float32), np.arange(140)
    probe = Linear(scaling="none", learning_rate=0.05, weight_decay=0.1, epochs=40, batch_size=0, patience=0)
    w = start_of(probe, x, y, rows, np.zeros(len(y)))
    optimizer = torch.optim.AdamW(w.values(), 0.05, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    for _ in range(40):
        optimizer.zero_grad()
        z = torch.tensor(x[rows]) @ w["kernel"] + w["bias"]
        functional.binary_cross_entropy_with_logits(z, torch.tensor(y[rows])).backward()
        optimizer.step()
        schedule.step()
    ours = weights_of(replace(probe, schedule="cosine"), x, y, rows, np.zeros(len(y)))
    np.testing.assert_allclose(ours["kernel"], w["kernel"].detach(), atol=1e-4)


@pytest.mark.slow
def test_a_full_batch_takes_the_same_steps_whether_rows_or_weights_are_scaled():
    (x,), y = signal(layers=1)
    x[3] *= 1000
    data = x, y[:, None].astype(np.float32), np.arange(140), np.zeros(len(y))
    whole, one_batch = (weights_of(Linear(batch_size=size, epochs=20, patience=0), *data) for size in (0, 140))
    np.testing.assert_allclose(whole["kernel"], one_batch["kernel"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_the_default_mlps_optimiser_takes_pytorchs_steps():
    (x,), y = signal(layers=1)
    x, y, rows = x - 5, y[:, None].astype(np.float32), np.arange(140)
    probe = MLP(8, scaling="none", whiten=False, linear_skip=False, validate=False, batch_size=0, epochs=30)
    probe = replace(probe, learning_rate=0.05, weight_decay=0.2)
    w = start_of(probe, x, y, rows, np.zeros(len(y)))
    assert w["hidden_kernel"].abs().max() <= 0.1 * 10**-0.5
    head = {"params": [w["kernel"], w["bias"]], "lr": 0.005, "weight_decay": 2.0}  # It decays as the first layer does.
    groups = [{"params": [w["hidden_kernel"], w["hidden_bias"]]}, head]
    optimizer = torch.optim.AdamW(groups, 0.05, betas=(0.65, 0.99), weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for _ in range(30):
        optimizer.zero_grad()
        z = (torch.tensor(x[rows]) @ w["hidden_kernel"] + w["hidden_bias"]).relu() @ w["kernel"] + w["bias"]
        functional.binary_cross_entropy_with_logits(z, torch.tensor(y[rows])).backward()
        optimizer.step()
        schedule.step()
    for name, values in weights_of(probe, x, y, rows, np.zeros(len(y))).items():
        np.testing.assert_allclose(values, w[name].detach(), atol=1e-3)


def test_probes_of_one_kind_are_named_by_what_differs():
    probes = choose_probes(RECIPES["default"], [MLP(), MLP(epochs=50)], "binary")
    assert list(probes) == ["mlp(epochs=None)", "mlp(epochs=50)"]


@pytest.mark.parametrize(
    ("recipe", "logistic", "mlp"),
    [
        ("toxicity", [-0.6578, 0.1363, -0.5020], [-0.5113, 0.1653, -0.1941]),
        ("concepts", [-3.7987, -2.3298, 1.9824], [-0.9660, -1.8291, 1.2905]),
    ],
)
@pytest.mark.slow
def test_the_papers_recipes_give_the_logits_of_release_0_1(recipe, logistic, mlp):
    y = np.arange(180) % 2
    x = (np.random.default_rng(0).normal(size=(180, 10)) + 0.5).astype(np.float32)
    x[:, 0] += 2 * y
    labels = y if recipe == "toxicity" else np.c_[y, x[:, 1] > 1, x[:, 2] * x[:, 3] > 0]
    result = sweep(x, labels, recipe=recipe, folds=np.arange(180) % 3, controls=[])
    np.testing.assert_allclose(result.scores("logistic").ravel()[:3], logistic, atol=5e-3)
    np.testing.assert_allclose(result.scores("mlp").ravel()[:3], mlp, atol=5e-3)
