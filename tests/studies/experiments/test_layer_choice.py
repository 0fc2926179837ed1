import json

import numpy as np
import pandas as pd
import pytest

from probing_jax import InputError
from probing_jax.models.interventions import PatchResult
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from probing_jax.studies.experiments.layer_choice import choose_layers, paper_layers


def choose(word, last, gap=4.0):
    grid = -1 + gap * np.c_[np.zeros(len(word)), word, last]
    return choose_layers("model", PatchResult(grid, ("a", "word", ":"), (1,), gap - 1, -1.0, ("yes", "no")))


def test_the_rule_on_a_typical_grid():
    word = [1, 0.9, 0.95, 0.95, 0.9, 0.88, 0.85, 0.8, 0.55, 0.5, 0.3, 0.2, 0.1, 0, 0, 0]
    found = choose(word, [0] * 10 + [0.3, 0.6, 0.8, 0.9, 1, 1])
    assert found.chosen == {"a": 3, "b": 7, "c": 11, "d": 15} and not found.warning


@pytest.mark.parametrize("noise", [1e-4, 3e-3])
def test_rounding_does_not_choose_among_layers_of_equal_effect(noise):
    word, last = np.r_[[1.0] * 9, 0.8, 0.6, 0.4, [0.0] * 8], np.r_[[0.0] * 12, [1.0] * 8]
    for seed in range(20):
        error = np.random.default_rng(seed).uniform(-noise, noise, (2, 20))
        assert choose(word + error[0], last + error[1]).chosen == {"a": 5, "b": 10, "c": 12, "d": 19}
        assert choose(error[0], last).chosen == {"a": 2, "b": 5, "c": 12, "d": 19}


def test_the_steps_of_bfloat16_do_not_choose_either():
    word = np.array([18, 19, 18, 17, 18, 18, 18, 18, 18, 18, 15, 13, 13, 10, 5, 4, 3, 0, 0, 0]) / 8
    grid = np.c_[word, np.arange(20) // 15 * 17 / 8]
    patched = PatchResult(grid, ("word", ":"), (0,), 17 / 8, 0.0, ("yes", "no"), rounding=0.3)
    assert json.dumps(choose_layers("model", patched).chosen) == '{"a": 6, "b": 13, "c": 15, "d": 19}'


def test_c_falls_back_where_only_the_last_layer_recovers():
    assert choose([1, 1, 1, 0] + [0] * 16, [0] * 19 + [1]).chosen["c"] == 12


@pytest.mark.parametrize(("gap", "words"), [(0.0, "barely"), (0.1, "barely"), (-2.0, "wrong way")])
def test_prompts_that_do_not_move_the_logits_are_warned_about(gap, words):
    result = Result(Run(patching=[choose([1, 1, 0, 0, 0], [0, 0, 0, 1, 1], gap)]))
    assert words in result.warnings[0] and result.findings[0].facts["gap"] == pytest.approx(gap)


def test_prompts_that_favour_the_same_answer_are_warned_about():
    assert "favour the same answer: 'no'" in choose([1, 1, 0, 0, 0], [0, 0, 0, 1, 1], gap=0.8).warning


@pytest.mark.parametrize("depth", range(1, 40, 2))
def test_any_grid_gives_distinct_rising_layers(depth):
    rng = np.random.default_rng(depth)
    for _ in range(20):
        layers = list(choose(rng.normal(size=depth), rng.normal(size=depth)).chosen.values())
        assert layers == sorted(set(layers)) and len(layers) == min(4, depth) and layers[-1] == depth - 1


def test_the_papers_layers_are_those_of_its_results(reference_dir):
    for model, rows in pd.read_csv(reference_dir / "toxicity_accuracies.csv").groupby("model"):
        assert paper_layers(f"publisher/{model}") == dict(zip(rows.slot, rows.layer0, strict=True))
    with pytest.raises(InputError, match="not of gpt2"):
        paper_layers("gpt2")
