"""What cannot fit is refused before any work, and what runs out of memory is retried in smaller calls."""

import jax
import numpy as np
import pytest

from probing_jax import LDA, MLP, InputError, Logistic, sweep
from probing_jax.backend import devices
from probing_jax.backend.compute import Compute
from probing_jax.probes.base import Shape
from probing_jax.solvers.fits import Task
from probing_jax.train import calls
from probing_jax.train.chunks import Machine, plan_chunks
from probing_jax.train.plan import Fit, Plan
from tests.helpers import signal

ACCELERATOR = Machine(devices=1, cores=0, memory=8e9)


def test_a_hidden_layer_beyond_any_memory_is_refused():
    with pytest.raises(InputError, match=r"mlp probe .* GB.*--hidden"):
        sweep(*signal(), [MLP(10**10)])


@pytest.mark.parametrize("probe", [Logistic(), LDA()])
def test_too_many_classes_for_a_device_are_refused(probe):
    with pytest.raises(InputError, match="fewer than 10,000 classes"):
        plan_chunks([[probe]], Shape(30_000, 64, 10_000, classes=10_000), 1, 5, ACCELERATOR, None)


def test_scores_that_the_host_cannot_hold_are_refused():
    rows = np.arange(100_000)
    fit = Fit(train=rows[::2], validation=rows[:0], test=rows[1::2])
    task = Task("multiclass", 1, 10_000)
    plan = Plan(probes={"lda": LDA()}, fits=[fit], targets=np.zeros((1, len(rows), 1)), task=task, folds=rows % 2)
    with pytest.raises(InputError, match="held-out scores of 10,000 classes"):
        calls.cut_plan(plan, 8, 10_000, ACCELERATOR, Compute())


def fail_calls(monkeypatch, fails, message="RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes."):
    """Returns the chunks of every call that is made. One fails where `fails` holds for its number and its chunks."""
    made, compile_program = [], calls.Calls.compile

    def compile_failing(self, group):
        def program(*arguments):
            made.append(self.chunks)
            if fails(len(made), self.chunks):
                raise jax.errors.JaxRuntimeError(message)
            return compile_program(self, group)(*arguments)

        return program

    monkeypatch.setattr(devices, "this_machine", lambda: ACCELERATOR)
    monkeypatch.setattr(calls.Calls, "compile", compile_failing)
    return made


@pytest.mark.slow
def test_a_device_that_runs_out_of_memory_gets_smaller_calls(monkeypatch):
    x, y = signal(layers=4)
    expected = sweep(x, y, ["mass_mean"]).scores("mass_mean")
    made = fail_calls(monkeypatch, lambda number, chunks: number in (1, 3))
    np.testing.assert_allclose(sweep(x, y, ["mass_mean"]).scores("mass_mean"), expected, atol=1e-4)
    assert made[0].layers > made[1].layers and made[-1].bytes < made[1].bytes


def test_a_device_without_room_for_the_smallest_call_gives_a_clear_error(monkeypatch):
    fail_calls(monkeypatch, lambda *_: True)
    with pytest.raises(InputError, match="ran out of memory"):
        sweep(*signal(), ["mass_mean"])


def test_other_failures_of_a_device_are_not_retried(monkeypatch):
    made = fail_calls(monkeypatch, lambda *_: True, "INTERNAL: the device was lost")
    with pytest.raises(jax.errors.JaxRuntimeError):
        sweep(*signal(), ["mass_mean"])
    assert len(made) == 1
