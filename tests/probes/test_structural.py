"""The structural probes against PyTorch and SciPy, and on planted trees."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from probing_jax import Depth, Distance, InputError, load_dataset, load_probe, load_results, sweep
from probing_jax.scores import metrics
from probing_jax.solvers.features import Dense
from probing_jax.solvers.fits import Fits
from probing_jax.solvers.parsing import UNCOUNTED, WORD_SCORES, word_scores
from probing_jax.solvers.sentences import TreeTask
from tests.trees import by_sentence, embedded, measures, tree_distances, treebank

RECORDS = treebank(120)
TREES = load_dataset(RECORDS, task="tree")


@pytest.fixture
def optimised():
    """No test here is about rounding, so they compile as quickly as they can."""


@pytest.mark.parametrize("kind", [Distance, Depth])
def test_a_batch_has_the_loss_and_gradient_of_the_papers_definition(kind):
    records, rng = treebank(12, longest=40), np.random.default_rng(0)
    y = load_dataset(records, task="tree").targets.values.T
    x, probe = rng.normal(size=(y.size, 6)).astype(np.float32), kind(3, scaling="none")
    kernel, chosen = rng.normal(size=(6, 3)).astype(np.float32) / 3, [0, 1, 2, 3, 4, 6, 7, 8, 11]
    rows = np.concatenate([by_sentence(records, np.arange(y.size))[i] for i in chosen])
    assert len(rows) > 128  # More than one pack.

    @jax.jit
    def ours(x, rows):
        given = Fits(jnp.asarray(y), rows, rows, rows, rows, None, None, TreeTask("tree", 1, 6, longest=64))
        layer, fit = probe.in_sentences(Dense(x), given)

        def loss(kernel, part):
            return probe.batch_loss(fit.task, probe.forward(lambda x: x @ kernel, part.inputs), part.targets)

        batch = probe.batches(layer, fit).batch(fit.train[:10])
        return batch(lambda _, part: (jax.value_and_grad(loss)(kernel, part), None), None)[0]

    theirs, losses = torch.tensor(kernel, requires_grad=True), []
    for i in chosen:
        points = torch.tensor(by_sentence(records, x)[i]) @ theirs
        true = torch.tensor(tree_distances(records[i]["head"]))
        if kind is Distance:
            losses.append(((points[:, None] - points).square().sum(2) - true).abs().mean())
        else:
            losses.append((points.square().sum(1) - true[np.argmin(records[i]["head"])]).abs().mean())
    (expected := torch.stack(losses).mean()).backward()
    value, slope = ours(x, np.r_[rows, y.size].astype(np.int32))
    np.testing.assert_allclose(value, expected.item(), rtol=1e-5)
    np.testing.assert_allclose(slope, theirs.grad, atol=1e-4)


@pytest.mark.parametrize("metric", ["uuas", "root_accuracy"])
def test_the_measures_are_those_of_scipy(metric):
    records = treebank(40) + treebank(3, longest=60, seed=3)
    data = load_dataset(records, task="tree")
    points = embedded(records, 60) + 4 * np.random.default_rng(0).normal(size=(len(data), 60))
    each = [cdist(p, p, "sqeuclidean") if metric == "uuas" else (p**2).sum(1) for p in by_sentence(records, points)]
    found = metrics.measure("tree", data.labels, word_scores(metric, points, data.trees), metrics.TREE)
    assert 0.2 < found[metric] < 0.98 and np.isnan(found["uuas" if metric != "uuas" else "root_accuracy"])
    np.testing.assert_allclose([found[metric], found["spearman"]], measures(records, each), atol=1e-6)


def test_words_of_one_token_are_joined():
    records = [{"tokens": ["I", "can", "not", "go"], "head": [4, 4, 2, 0], "upos": ["X"] * 4}]
    points = np.array([[0.0], [3], [3], [1]])
    found = word_scores("uuas", points, load_dataset(records, task="tree").trees)
    assert found[:, WORD_SCORES.index("uuas")].tolist() == [1, 1, 1, UNCOUNTED]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Layer 0 is noise, layer 1 holds the trees in noise, and layer 2 holds them exactly."""
    exact, noise = embedded(RECORDS), np.random.default_rng(1).normal(size=(len(TREES), 16))
    x, folder = np.stack([noise, exact + noise, exact]), tmp_path_factory.mktemp("trees")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probing_jax.report.page.charts", lambda *_, **__: [])
        return x, folder, sweep(x, TREES, folds=2, output_dir=folder, slice_columns="upos")


@pytest.mark.slow
def test_planted_trees_are_found_and_a_saved_probe_gives_the_runs_scores(planted):
    x, folder, result = planted
    assert [result.best_layer(probe).layer for probe in ("distance", "depth")] == [2, 2]
    assert result.best_layer().score > 0.95 and result.best_layer("depth").score > 0.95
    held = by_sentence(RECORDS, result.examples["fold"].to_numpy() == 0)
    records = [record for record, own in zip(RECORDS, held, strict=True) if own.all()]
    vectors = by_sentence(records, x[1, np.concatenate(held)])
    for name, metric in (("distance", "uuas"), ("depth", "root_accuracy")):
        probe = load_probe(folder, 1, name, fold=0)
        row = result.table.query("probe == @name and layer == 1 and fold == 0").iloc[0]
        expected = measures(records, list(map(probe.decision_function, vectors)))
        np.testing.assert_allclose([row[metric], row["spearman"]], expected, atol=2e-3)
        predicted = result.scores(name)[1, np.concatenate(held)]
        np.testing.assert_allclose(probe.parse(x[1], TREES)[np.concatenate(held)], predicted, atol=1e-3)
        np.testing.assert_allclose(probe.module(vectors[0]), probe.decision_function(vectors[0]), atol=1e-3)

    new = [{"head": [2, 0, 2, 3, 3, 2]}]
    np.testing.assert_array_equal(
        tree_distances(load_probe(folder).parse(embedded(new))), tree_distances(new[0]["head"])
    )
    with pytest.raises(InputError, match="Call parse"):
        load_probe(folder).export(folder / "probe.safetensors")


@pytest.mark.slow
def test_the_statistics_resample_sentences_and_know_each_probes_metric(planted):
    _, folder, _ = planted
    result, rng = load_results(folder), np.random.default_rng(0)

    assert set(result.slices()["metric"]) == {"uuas", "root_accuracy"}
    words = result._run.real[0].probes["distance"].logits[0, :, :, 1]
    sums = np.array([[(each == 1).sum(1), (each >= 0).sum(1)] for each in (s.T for s in by_sentence(RECORDS, words.T))])
    found, counted = sums[rng.integers(len(sums), size=(2000, len(sums)))].sum(1).transpose(1, 2, 0)
    low, high = np.quantile(found[2] / counted[2] - found[1] / counted[1], [0.025, 0.975])
    c = result.compare(2, 1, by="layer")
    assert c.n == len(RECORDS) and c.verdict == "better"
    assert 0.9 < np.diff(c.interval)[0] / (high - low) / 2**0.5 < 1.15  # Cross-validation doubles the variance.
    assert abs(words[0][words[0] >= 0].mean() - float(re.search(r"Chance is (0\.\d+)", repr(result))[1])) < 0.06

    chain = [abs(np.arange(len(each["head"])) - np.arange(len(each["head"]))[:, None]) for each in RECORDS]
    assert abs(result.compare("distance", "chain").scores[1] - measures(RECORDS, chain)[0]) < 0.01
    assert result.compare("depth", "chain_depth").metric == "root_accuracy"
    with pytest.raises(InputError, match="depth probe has no uuas"):
        result.compare("distance", "depth")
    assert set(result.plot("layers", metric="root_accuracy").numbers["series"]) == {
        "depth",
        "first word as root",
        "chance",
    }


@pytest.mark.slow
def test_the_report_draws_both_trees(planted):
    drawings = re.findall(
        r"(\d+) of (\d+) edges found.*?<svg(.*?)</svg>", (planted[1] / "report.html").read_text(), re.S
    )
    assert len(drawings) == 5
    for found, edges, svg in drawings:
        assert (svg.count("<path"), svg.count("dasharray")) == (2 * int(edges), 2 * (int(edges) - int(found)))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (TREES, {"probes": ["logistic"]}, "cannot fit tree targets.*depth, distance"),
        (TREES, {"controls": ["shuffled"]}, "baselines and untrained"),
        (TREES, {"probes": [Distance([8, 8])]}, "twice"),
        (TREES.labels > 0, {"probes": ["distance"]}, "cannot fit binary"),
        (TREES.labels, {"task": "tree"}, "needs sentences"),
        (TREES.take(np.flatnonzero(TREES.word_ids != 2)), {}, "a word before this one is missing"),
    ],
)
def test_what_makes_no_sense_for_trees_is_refused(labels, options, message):
    with pytest.raises(InputError, match=message):
        sweep(np.zeros((len(labels), 4)), labels, **options)
