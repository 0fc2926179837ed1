"""Each setting of the MLP changes its own part of the training, and no other."""

from dataclasses import fields
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from probing_jax import MLP
from probing_jax.probes.epochs import Epochs, early_stopping
from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Fits, Task

ROWS, WIDTH = 300, 6
X = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
X[7] *= 1000
KEY = jnp.array([1, 2], jnp.uint32)
FIT = Fits(
    y=jnp.asarray(X[None, :, 0] > 0.5, jnp.float32),
    train=jnp.arange(ROWS),
    inner=jnp.arange(260),
    validation=jnp.arange(260, ROWS),
    half=jnp.arange(150),
    positive_weight=jnp.ones(1),
    key=KEY,
    task=Task("binary", 1),
)

# A value, and the parts that it changes. An automatic number of epochs is a number of steps, so it follows the batches.
CHANGES = {
    "hidden": (8, "start"),
    "dropout": (0.5, "noise"),
    "scaling": ("standardise", "inputs"),
    "whiten": (False, "inputs"),
    "linear_skip": (False, "skip start"),
    "init": ("pytorch", "start offset"),
    "optimizer": ("salsa", "step head_step"),
    "learning_rate": (0.003, "step head_step"),
    "head_rate": (1.0, "head_step"),
    "betas": ((0.9, 0.999), "step head_step"),
    "weight_decay": (0.1, "decay"),
    "schedule": ("constant", "schedule"),
    "epochs": (3, "epochs"),
    "batch_size": (32, "batches epochs"),
    "drop_last": (False, "batches epochs"),
    "patience": (4, "stopping held_out"),
    "min_delta": (0.5, ""),
    "keep_best": (False, ""),
    "validate": (False, ""),  # The skip path needs the inner split too.
    "loss": ("double_sigmoid", "loss"),
    "class_weight": ("balanced", "class_weights offset"),
}


@cache
def batches(scaling, whiten, class_weight):
    return MLP(scaling=scaling, whiten=whiten, class_weight=class_weight).batches(Dense(jnp.asarray(X)), FIT)


def parts(probe):
    """What the trainer gets from the probe, each measured in a way that leaves the others out."""
    data = batches(probe.scaling, probe.whiten, probe.class_weight)
    epochs = Epochs.of(probe, FIT, data)
    module = probe.module(WIDTH, 1, KEY)
    optimizer = probe.make_optimizer(data.size, jnp.int32(2), jnp.int32(4))

    def updates(weight, gradients):
        params = {"hidden": jnp.full(1, weight), "head": jnp.full(1, weight)}
        state = optimizer.init(params)
        for slope in gradients:
            grads = jax.tree.map(partial(jnp.full_like, fill_value=slope), params)
            update, state = optimizer.update(grads, state, params, value=jnp.float32(1), value_fn=lambda _: 0.0)
            yield update

    decay = [update["hidden"] for update in updates(1.0, [0.0, 0.0])]
    schedule = decay[1] / decay[0]
    step = list(updates(0.0, [1.0, -0.3]))[1]
    return {
        "inputs": data.read(jnp.arange(4)),
        "class_weights": data.targets.weights,
        "start": np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(nnx.state(module))]),
        "offset": probe.logit_offset(data),
        "noise": np.allclose(probe.forward(module, X[:4], KEY), probe.forward(module, X[:4])),
        "loss": probe.batch_loss(FIT.task, X[:, :1], batches("robust", True, None).targets),
        "step": step["hidden"] / schedule,
        "head_step": step["head"] / schedule,
        "decay": decay[0],
        "schedule": schedule,
        "batches": epochs.all_batches,
        "epochs": epochs.total,
        "held_out": round(float(epochs.held / epochs.total)) + (epochs.held == epochs.total),
        "stopping": (early_stopping(probe, None) or (None, 0))[1:],
        "skip": probe.linear_skip,
    }


def changed(before, after):
    def same(a, b):
        return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-4, atol=0)

    before, after = parts(before), parts(after)
    return {name for name in before if not same(before[name], after[name])}


def test_every_setting_is_covered():
    assert {field.name for field in fields(MLP)} == {*CHANGES, "name", "pooling", "pooled"}


@pytest.mark.parametrize("setting", CHANGES)
@pytest.mark.slow
def test_a_setting_changes_only_itself(setting):
    value, expected = CHANGES[setting]
    assert MLP(**{setting: getattr(MLP(), setting)}) == MLP()
    assert changed(MLP(), MLP(**{setting: value})) == set(expected.split())


@pytest.mark.slow
def test_settings_that_wait_for_another_then_change_only_themselves():
    assert changed(MLP(patience=4), MLP(patience=4, min_delta=0.5)) == {"stopping"}
    assert changed(MLP(patience=4), MLP(patience=4, keep_best=False)) == {"stopping"}
    assert changed(MLP(linear_skip=False), MLP(linear_skip=False, validate=False)) == {"held_out"}
