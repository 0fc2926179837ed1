"""Copies share a fold, and what is rightly alike is left alone. Nothing here fits a probe."""

import numpy as np
import pytest

from probing_jax import load_dataset
from probing_jax.activations.aligned import Aligned
from probing_jax.copies import neighbours
from probing_jax.copies.guard import LeakGuard
from probing_jax.studies.from_arrays import dataset_for

SOURCE = np.arange(200) // 5
NOUNS = ["bridge", "garden", "violin", "harbour", "saddle", "mirror", "engine", "carpet"]
VERBS = ["I often paint", "We never clean", "She soon found", "He just sold", "They still guard", "You must move"]


def guarded(x, y, near=True, **given):
    guard = LeakGuard(dataset_for(x, y, **given), 0.2, trust_vectors=True)
    guard.observe(Aligned.of(x))
    return guard.guarded(near=near)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def same_sets(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


@pytest.mark.parametrize("width", [1, 3, 64])
def test_identical_rows_are_grouped_whatever_else_is_given(width):
    x, y = noise(2, 40, width)[:, SOURCE].astype(np.float32), SOURCE % 2
    for given in ({}, {"groups": np.arange(200)}, {"texts": [f"text {i}" for i in range(200)]}):
        assert same_sets(guarded(x, y, near=False, **given).together, SOURCE)


def test_rows_that_differ_by_rounding_are_identical():
    x = noise(40, 64)[SOURCE] * (1 + 1e-6 * noise(200, 64, seed=1))
    assert same_sets(guarded(x, SOURCE % 2, near=False).together, SOURCE)


@pytest.mark.parametrize(("width", "jitter"), [(16, 0.05), (64, 0.2), (700, 0.01), (700, 0.3)])
def test_near_copies_are_grouped_unless_groups_are_given(width, jitter):
    x = 1000 + noise(40, width)[SOURCE] + jitter * noise(200, width, seed=1)
    found = guarded(x, SOURCE % 2)
    assert same_sets(found.together, SOURCE) and same_sets(found.groups, SOURCE)
    assert len(set(guarded(x, SOURCE % 2, groups=np.arange(200)).together)) == 200
    assert len(set(guarded(x, SOURCE % 2, near=False).together)) == 200


def test_the_search_by_cells_finds_the_copies_too(monkeypatch):
    monkeypatch.setattr(neighbours, "_EXACT_UP_TO", 800)
    monkeypatch.setattr(neighbours, "_CELL_SIZE", 100)
    source = np.arange(3000) // 2
    together = guarded(noise(1500, 64)[source] + 0.2 * noise(3000, 64, seed=1), source % 2).together
    assert (together[::2] == together[1::2]).mean() > 0.98 and np.bincount(together).max() == 2


@pytest.mark.parametrize("seed", range(16))
def test_independent_rows_are_no_copies_however_narrow_or_far_apart_their_classes(seed):
    rng = np.random.default_rng(seed)
    n, width, classes = rng.choice([40, 300, 2000]), rng.choice([1, 2, 4, 8, 100]), rng.choice([2, 10])
    y = np.arange(n) % classes
    x = rng.normal(size=(n, width)) + rng.choice([0, 3, 30]) * rng.normal(size=(classes, width))[y]
    assert len(set(guarded(x, y).together)) >= 0.99 * n


def test_sparse_rows_that_share_a_feature_are_no_copies():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(500, 200)) * (rng.random((500, 200)) < 0.02)
    x = x[x.any(1)]
    assert len(set(guarded(x, x[:, 0] > 0).together)) == len(x)


@pytest.mark.parametrize("texts", [None, [f"a{i} b{i}" for i in range(200)]])
def test_the_texts_that_end_in_one_token_are_not_one_group_where_only_that_token_is_seen(texts):
    last_token = np.where(np.arange(200) < 170, 0, np.arange(200) % 2 + 1)
    y = np.random.default_rng(0).integers(2, size=200)
    assert len(set(guarded(noise(3, 32)[last_token], y, texts=texts).together)) == 200


def test_one_word_in_different_sentences_is_no_copy():
    word, sentence = np.random.default_rng(0).zipf(1.3, 600) % 60, np.arange(600) // 10
    found = guarded(noise(60, 32)[word], word % 3, groups=sentence)
    assert same_sets(found.together, sentence) and found.identical is None


def test_templates_are_grouped_and_a_prompt_that_all_share_groups_nothing():
    texts = [f"{verb} the {noun} on a cold day." for verb in VERBS for noun in NOUNS]
    template = np.arange(48) // 8
    assert same_sets(guarded(noise(48, 4), template % 2, texts=texts).together, template)
    data = load_dataset("demo")
    prompt = "You review code for a large project, and are asked to judge the tone of what others write. " * 3
    assert len(set(guarded(noise(300, 4), data.labels, texts=[prompt + t for t in data.texts]).together)) == 300


def test_templates_are_found_in_a_script_without_spaces():
    frames = [
        "我非常喜欢这里的{}",
        "他从来没有见过{}",
        "明天请把{}带到学校",
        "谁拿走了桌上的{}",
        "昨晚那只{}不见了",
        "别再给孩子买{}啦",
    ]
    texts = [frame.format(word) for frame in frames for word in "猫狗书笔车花"]
    template = np.arange(36) // 6
    assert same_sets(guarded(noise(36, 4), template % 2, texts=texts).together, template)


def test_a_chain_of_near_copies_does_not_swallow_the_dataset():
    texts = [" ".join(f"w{j}" for j in range(i, i + 12)) for i in range(300)]
    together = guarded(noise(300, 4), np.arange(300) % 2, texts=texts).together
    assert np.bincount(together).max() <= 60


def test_hatecheck_without_its_groups_keeps_most_templates_whole(data_dir):
    data = load_dataset("hatecheck", data_dir=data_dir)
    together = guarded(noise(len(data), 4), data.labels, texts=data.texts).together
    sizes = np.bincount(together)
    assert (sizes[together] > 1).mean() > 0.85 and sizes.max() < 100
