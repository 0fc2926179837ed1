"""`FittedProbe.evaluate` against scikit-learn, SciPy and simulation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr, softmax
from scipy.stats import binomtest
from sklearn import metrics

from probing_jax import FittedProbe, InputError, ProbingWarning, load_dataset
from probing_jax.probes.base import Probe
from probing_jax.probes.evaluation import label_matrix, measures
from probing_jax.probes.members import Member
from probing_jax.probes.shift import Sketch, sampled_rows

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = (X[:, 0] + RNG.normal(size=300) > 0.5).astype(int)
pytestmark = pytest.mark.filterwarnings("error")


def probe(task="binary", names=("tone",), classes=("civil", "rude")):
    """Its scores are the first features."""
    outputs = len(classes) if task == "multiclass" else len(names)
    fit = Member({"kernel": np.eye(3, outputs), "bias": np.zeros(outputs)}, np.zeros(3), np.ones(outputs), 0)
    return FittedProbe("p", 0, task, names, classes, True, Probe(), [fit], _sketch=Sketch.of(X, 0, np.arange(300)))


def test_the_measures_are_scikit_learns_and_the_intervals_of_rates_scipys():
    [row] = probe().evaluate(X, np.array(["civil", "rude"])[Y], threshold=1.0).to_dict("records")
    alarms = X[:, 0] > 1
    assert row["auroc"] == pytest.approx(metrics.roc_auc_score(Y, X[:, 0]))
    assert row["recall"] == pytest.approx(metrics.recall_score(Y, alarms))
    assert row["fpr"] == pytest.approx(1 - metrics.recall_score(Y, alarms, pos_label=0))
    for name, own in {"fpr": alarms[Y == 0], "recall": alarms[Y == 1]}.items():
        exact = binomtest(int(own.sum()), len(own)).proportion_ci()
        assert (row[f"{name}_low"], row[f"{name}_high"]) == pytest.approx(exact)
    assert (row["label"], row["alarm_rate"], row["shift"]) == ("tone", alarms.mean(), False)
    tied = probe().evaluate(X.round(), Y)
    assert tied.auroc[0] == pytest.approx(metrics.roc_auc_score(Y, X[:, 0].round()))


def test_other_tasks_missing_labels_and_one_class():
    y = (X + RNG.normal(size=X.shape)).argmax(1)
    table = probe("multiclass", classes=("a", "b", "c")).evaluate(X, np.array(["a", "b", "c"])[y])
    np.testing.assert_allclose(table.auroc, metrics.roc_auc_score(y, softmax(X, 1), multi_class="ovr", average=None))
    np.testing.assert_allclose(table.recall, metrics.recall_score(y, X.argmax(1), average=None))
    table = probe("regression", classes=()).evaluate(X, Y)
    assert table.r2[0] == pytest.approx(metrics.r2_score(Y, X[:, 0]))
    labels = pd.DataFrame({"b": np.zeros(300), "a": np.where(np.arange(300) < 100, Y, np.nan)})
    table = probe("multilabel", ("a", "b"), ()).evaluate(X, labels, [0, 2])
    assert table.auroc[0] == pytest.approx(metrics.roc_auc_score(Y[:100], X[:100, 0])) and np.isnan(table.auroc[1])
    assert table.fpr[1] == (X[:, 1] > 2).mean() and list(table.labelled) == [100, 300]
    assert probe().evaluate(X)[["auroc", "fpr", "recall"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (("rude", "civil"), [" Civil", "rude", ""], [1, 0, np.nan]),
        (("civil", "rude"), [True, False], [1, 0]),
        ((1, 2), [1, 1], [0, 0]),
        ((True, False), ["yes", "no"], [0, 1]),
        (("not spam", "spam"), ["ham", "spam"], [0, 1]),
        (("rude", "civil"), load_dataset({"text": ["a", "b"], "y": ["civil", "rude"]}), [1, 0]),
        (("not spam", "spam"), ["ham", "junk"], "hold 'ham'"),
        ((1, 2), [0, 1], "hold '0'"),
        (("civil", "rude"), ["civil", "toxic"], "hold 'toxic'"),
    ],
)
def test_labels_are_matched_by_what_they_mean(classes, labels, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            label_matrix(labels, "binary", ["tone"], classes)
    else:
        np.testing.assert_array_equal(label_matrix(labels, "binary", ["tone"], classes)[:, 0], expected)


def test_labels_of_other_examples_are_refused():
    with pytest.raises(InputError, match="300 examples, but 299 labels"):
        probe().evaluate(X, Y[1:])
    with pytest.raises(InputError, match="no examples"):
        probe().evaluate(X[:0], Y[:0])


@pytest.mark.parametrize("alike", [0.0, 0.8])
def test_the_intervals_cover_the_truth_in_groups(alike):
    rng, groups = np.random.default_rng(0), np.arange(240) // 6
    y = (groups % 2)[:, None]
    truth = pd.Series({"auroc": ndtr(2 / np.sqrt(2)), "fpr": ndtr(-1.5), "recall": ndtr(0.5)})
    noise = np.sqrt(alike) * rng.normal(size=(300, 40))[:, groups] + np.sqrt(1 - alike) * rng.normal(size=(300, 240))
    table = pd.DataFrame(next(measures(each[:, None] + 2 * y, y, groups, "binary", [1.5])) for each in noise)
    for name, value in truth.items():
        assert ((table[f"{name}_low"] <= value) & (value <= table[f"{name}_high"])).mean() > 0.92, name
        assert (table[f"{name}_high"] - table[f"{name}_low"]).mean() < 8 * table[name].std(), name


@pytest.mark.slow
def test_shift_is_found_where_there_is_one_and_not_where_only_the_classes_balance_differs():
    rng = np.random.default_rng(0)
    axes, concept = rng.normal(size=(20, 200)), rng.normal(size=200)

    def draw(groups, positives):
        ids = np.arange(3 * groups) // 3
        latent = rng.normal(size=(groups, 20))[ids] + 0.5 * rng.normal(size=(len(ids), 20))
        return latent @ axes + 4 * (rng.random(len(ids)) < positives)[:, None] * concept, ids

    found = []
    for _ in range(40):
        x, ids = draw(100, 0.5)
        rows = sampled_rows(ids)
        sketch, (same, ids), (rare, _) = Sketch.of(x[rows], 3, ids[rows]), draw(32, 0.5), draw(32, 0)
        moved = same + 4 * rng.normal(size=200)
        found.append([sketch.judge(new[:, None], [3], ids).is_shifted for new in (same, rare, moved)])
    same, rare, moved = np.mean(found, axis=0)
    assert same < 0.03 and rare < 0.03 and moved > 0.95
    with pytest.warns(ProbingWarning, match="unlike those that the p probe"):
        assert probe().evaluate(X + 4)["shift"].all()
    with pytest.warns(ProbingWarning, match="too few groups"):
        replace(probe(), _sketch=Sketch.of(X, 0, np.arange(300) % 3)).evaluate(X)
