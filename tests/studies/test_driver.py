"""Every entry point gives the same folds, guards, controls and verdict, and none lets training rows into the test."""

import numpy as np
import pandas as pd
import pytest

import extract
from probing_jax import InputError, load_dataset, load_results, study, sweep, transfer

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("no_child", "no_figures")]
PROBES = ["mass_mean", "lda"]


def noise(rows, seed=0):
    """Wide enough that a probe can remember every row."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 200)).astype(np.float32), rng.permutation(rows) % 2


def auroc(result, **part):
    return result.select(**part).table.auroc.mean()


@pytest.mark.slow
def test_rows_that_stand_twice_score_chance():
    x, y = noise(150)
    twice = np.tile(np.arange(150), 2)
    assert auroc(sweep(x[twice], y[twice], "mass_mean", group_copies="none")) > 0.75
    assert auroc(sweep(x[twice], y[twice], "mass_mean")) < 0.62
    # Folds and groups that part the copies cannot be mended, so the copies leave the training rows.
    parted = np.random.default_rng(0).integers(5, size=300)
    assert auroc(sweep(x[twice], y[twice], "mass_mean", folds=parted)) < 0.62
    assert auroc(sweep(x[twice], y[twice], "mass_mean", groups=parted)) < 0.62


def test_an_oversampled_class_scores_chance():
    x, _ = noise(180)
    rows = np.r_[np.arange(150), np.repeat(np.arange(150, 180), 5)]
    assert auroc(sweep(x[rows], rows >= 150, "mass_mean")) < 0.65


def test_a_transfer_does_not_score_the_rows_that_it_trained_on():
    x, y = noise(450)
    result = transfer({"a": (x[:300], y[:300]), "b": (x[150:], y[150:])}, "mass_mean", eval_rows="all")
    held_out = set(result.select(train="a", eval="a").examples.row)
    scored = set(result.select(train="a", eval="b").examples.row + 150)
    assert scored == {row for row in range(150, 450) if row >= 300 or row in held_out}


def test_test_labels_that_are_placeholders_are_refused():
    split = np.repeat(["train", "dev", "test"], [200, 50, 50])
    x, y = noise(300)
    data = load_dataset({"text": [f"t{i}" for i in range(300)], "label": y * (split != "test"), "split": split})
    with pytest.raises(InputError, match=r"test rows of \S+ all have one class.*--folds=dev"):
        sweep(x, data, "mass_mean", folds="official")
    assert set(sweep(x, data, "mass_mean", folds="dev").examples.row) == set(range(200, 250))


def test_too_many_repeats_are_refused():
    with pytest.raises(InputError, match="from 1 to 1,000"):
        sweep(*noise(20), repeats=10**9)


def dirty_table(seed):
    """Reviews with duplicates, near-copies, and texts that differ only past the length limit."""
    rng, demo = np.random.default_rng(seed), load_dataset("demo")
    rows = rng.permutation(len(demo))[:60]
    texts = [demo.texts[row] for row in rows]
    long = [f"{text} " + " ".join(rng.choice(demo.texts, 6)) for text in texts[:5]]
    tails = [" ".join(f"{mark}{i}x{j}" for j in range(150)) for mark in "pq" for i in range(5)]
    texts += [*texts[5:10], *(f"{text} Thanks" for text in texts[10:15])]
    texts += [f"{text} {tail}" for text, tail in zip(2 * long, tails, strict=True)]
    return pd.DataFrame({"text": texts, "label": demo.labels[np.r_[rows, rows[5:15], rows[:5], rows[:5]]]})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_entry_point_gives_the_same_answer(seed, tiny_qwen, command):
    dirty_table(seed).to_csv("reviews.csv", index=False)
    data, shared = load_dataset("reviews.csv"), {"probes": PROBES, "seed": seed}
    dump = extract.activations(tiny_qwen, data, max_length=24)
    flags = f"--models={tiny_qwen}", "--datasets=reviews.csv", "--max_length=24", "--probes=mass_mean,lda"
    command(*flags, f"--seed={seed}", "--experiment=sweep,transfer", "--output_dir=run")
    by_model = study(tiny_qwen, "reviews.csv", ["sweep", "transfer"], max_length=24, **shared)
    sweeps = [
        sweep(dump, data, **shared),
        sweep(np.asarray(dump), data, **shared),
        study(activations=dump, labels=data, **shared),
        by_model.select(experiment="sweep"),
        load_results("run").select(experiment="sweep"),
    ]
    transfers = [
        transfer({"reviews": (dump, data)}, **shared),
        by_model.select(experiment="transfer"),
        load_results("run").select(experiment="transfer"),
    ]
    groups = sweeps[0].examples.group.to_numpy()
    assert (groups[60:70] == groups[5:15]).all() and (groups[70:75] == groups[75:]).all()
    for first, *others in (sweeps, transfers):
        for other in others:
            columns = ["row", "group", "fold"]
            np.testing.assert_array_equal(other.examples[columns], first.examples[columns])
            np.testing.assert_allclose(other.scores("lda"), first.scores("lda"), atol=1e-2, rtol=1e-2)
            assert list(other.controls.probe) == list(first.controls.probe)
            assert other.compare(*PROBES).verdict == first.compare(*PROBES).verdict


@pytest.mark.slow
def test_rows_lost_to_truncation_leave_the_same_folds(tiny_qwen):
    demo = load_dataset("demo")
    texts = [f"{text} end{i}" if i % 6 == 0 else f"end{i} {text}" for i, text in enumerate(demo.texts[:60])]
    table = {"text": texts, "label": demo.labels[:60], "word": [f"end{i}" for i in range(60)]}
    data = load_dataset(table, span_column="word")
    dump = extract.activations(tiny_qwen, data, max_length=8)
    assert dump.metadata.lost
    first, *others = [
        sweep(dump, data, "mass_mean"),
        study(activations=dump, labels=data, probes="mass_mean"),
        study(tiny_qwen, data, max_length=8, probes="mass_mean"),
    ]
    for other in others:
        np.testing.assert_array_equal(other.examples[["row", "fold"]], first.examples[["row", "fold"]])
