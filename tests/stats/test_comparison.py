from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.svm import SVC

from benchmarks import calibration, nulls
from probing_jax.errors import InputError
from probing_jax.scores.records import ProbeScores
from probing_jax.scores.tables import results_table
from probing_jax.stats.comparison import compare
from probing_jax.stats.estimates import difference, estimate
from probing_jax.stats.selection import at_best_layers, best_layer
from tests.scores.examples import evaluation, in_units, with_scores


def mlp_against_logistic(*evaluations, **options):
    return compare(evaluations, "mlp", "logistic", **options)


@pytest.mark.slow
def test_null_trials_are_rejected_at_the_stated_rate_and_wilcoxon_is_not():
    rates = calibration.rates(calibration.compared(nulls.drawn), trials=150)
    assert 0.02 <= rates["Overall"] <= 0.09 and rates["Any layer"] <= 0.09 and rates["Pooled Wilcoxon"] > 0.4


def test_the_error_covers_the_noise_in_fitted_directions():
    rng = np.random.default_rng(0)
    y, group = rng.integers(2, size=(200, 1)).astype(float), np.arange(200)
    x = rng.normal(size=(2, 400, 200, 16)) + np.eye(16)[0] * 1.2 * y  # Each layer is a trial.
    e = nulls.evaluation(
        y, group, {name: nulls.ridge(each, y, group[None] % 5) for name, each in zip("ab", x, strict=True)}
    )
    known, unknown = (difference(replace(e, width=width), "a", "b", "auroc") for width in (16, 0))
    assert known.value.var() / np.mean(known.error**2) == pytest.approx(1, abs=0.15)
    assert unknown.value.var() / np.mean(unknown.error**2) > 1.25


def test_the_error_is_that_of_a_bootstrap_over_groups():
    rng = np.random.default_rng(0)
    e = nulls.drawn(rng, groups=100)
    e = replace(e, folds=0 * e.folds)
    a, b = (e.probes[probe].logits[0, 0, :, 0] for probe in "ab")
    y, draws = e.labels[:, 0] == 1, []
    wins = (a[y, None] > a[~y]).astype(float) - (b[y, None] > b[~y])
    for _ in range(2000):
        weight = np.bincount(rng.integers(100, size=100), minlength=100)[e.groups]
        draws.append(weight[y] @ wins @ weight[~y] / (weight[y].sum() * weight[~y].sum()))
    ours = difference(e, "a", "b", "auroc")
    assert ours.value[0] == pytest.approx(roc_auc_score(y, a) - roc_auc_score(y, b))
    assert ours.error[0] == pytest.approx(np.std(draws), rel=0.06)


def test_when_each_group_is_a_fold_it_is_the_t_test_over_folds():
    e = evaluation(layers=1, folds=6, group_size=50, skill={"logistic": 2, "mlp": 2.2})
    by_fold = results_table([e]).pivot_table("auroc", "fold", "probe")
    expected = stats.ttest_rel(by_fold["mlp"], by_fold["logistic"]).pvalue
    assert mlp_against_logistic(e).pvalue == pytest.approx(expected)


def test_copies_of_layers_seeds_examples_and_models_are_no_more_evidence():
    e = evaluation(layers=1, skill={"logistic": 2, "mlp": 2.1})
    rows = np.tile(np.arange(300), 3)
    copied = replace(
        e,
        layers=range(5),
        seeds=range(2),
        **{name: getattr(e, name)[rows] for name in ("rows", "labels", "groups", "folds")},
        probes={
            name: ProbeScores(logits=np.tile(s.logits, (2, 5, 3, 1)), linear=s.linear) for name, s in e.probes.items()
        },
    )
    once = mlp_against_logistic(e)
    assert mlp_against_logistic(copied).interval == pytest.approx(once.interval)
    np.testing.assert_allclose(mlp_against_logistic(copied).by_layer["pvalue"], once.pvalue, atol=0.015)
    twin = replace(e, model="twin", groups=1000 - e.groups)
    assert mlp_against_logistic(e, twin).interval == pytest.approx(once.interval)
    elsewhere = mlp_against_logistic(e, replace(e, eval="other"))
    assert np.ptp(elsewhere.interval) == pytest.approx(np.ptp(once.interval) / np.sqrt(2), rel=0.01)


@pytest.mark.parametrize(
    ("n", "gap", "verdict"),
    [(600, 3, "better"), (600, 1, "worse"), (6000, 2.04, "equivalent"), (40, 2, "inconclusive")],
)
def test_verdicts(n, gap, verdict):
    e = evaluation(n=n, skill={"logistic": 2, "mlp": gap})
    c = mlp_against_logistic(e)
    assert c.verdict == verdict
    assert (c.pvalue < 0.05) == (verdict != "inconclusive")
    if verdict in ("better", "worse"):
        assert mlp_against_logistic(e, metric="log_loss").verdict == verdict
    if verdict == "equivalent":
        assert mlp_against_logistic(e, margin=0).verdict == "better"


def test_a_verdict_that_sits_on_the_margin_says_so():
    e = evaluation(n=600, skill={"logistic": 2, "mlp": 3})
    c = mlp_against_logistic(e)
    assert not c.on_margin and not c.note
    for share, verdict in ((0.95, "better"), (1.05, "inconclusive")):
        close = mlp_against_logistic(e, margin=share * c.difference)
        assert (close.verdict, close.on_margin) == (verdict, True) and "sits on the margin" in close.note
    assert mlp_against_logistic(e, margin=1.05 * c.interval[1]).on_margin
    assert not mlp_against_logistic(e, margin=1.02 * c.interval[0]).on_margin


def test_recall_needs_enough_negatives():
    e = evaluation(n=900, skill={"logistic": 2, "mlp": 4})
    assert mlp_against_logistic(e, metric="recall_at_fpr_0.01").verdict == "better"
    with pytest.raises(InputError, match=r"0\.1% false positives needs 1,000 negatives in a fold\. The most is 1\d\d"):
        best_layer(e, "mlp", "recall_at_fpr_0.001")


@pytest.mark.parametrize(("task", "labels"), [("multilabel", 3), ("multiclass", 1), ("regression", 2)])
def test_every_task_finds_the_one_layer_that_differs(task, labels):
    e = evaluation(task, n=900, labels=labels, layers=[3, 5, 9], skill={"logistic": 1, "mlp": [1, 2, 1]})
    by_layer = mlp_against_logistic(e).by_layer
    assert list(by_layer.query("verdict == 'better'")["layer"]) == [5]
    assert (by_layer["pvalue"] >= by_layer["pvalue_uncorrected"]).all()


@pytest.mark.parametrize(("concept", "better"), [("xor", True), ("ring", True), ("linear", False), ("noise", False)])
def test_planted_geometry(concept, better):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4))
    side = {
        "xor": x[:, 0] * x[:, 1],
        "ring": np.hypot(x[:, 0], x[:, 1]) - 1.2,
        "linear": x[:, 0],
        "noise": rng.normal(size=300),
    }
    y, e = side[concept] > 0, evaluation(layers=1, group_size=1)
    for name, model in (("logistic", LogisticRegression()), ("mlp", SVC())):
        scores = cross_val_predict(model, x, y, cv=PredefinedSplit(e.folds), method="decision_function")
        e = with_scores(e, name, logits=scores[None, None, :, None])
    assert (mlp_against_logistic(replace(e, labels=y[:, None].astype(float))).verdict == "better") == better


def test_a_missing_bias_or_a_small_scale_is_not_non_linearity():
    e = evaluation()
    e = with_scores(e, "logistic", logits=e.probes["mlp"].logits.astype(float) / 100 + 1)
    assert mlp_against_logistic(e).verdict == "equivalent"
    assert mlp_against_logistic(e, metric="accuracy").verdict == "better"


def test_a_win_over_an_unfinished_linear_probe_is_withheld_or_qualified():
    e = with_scores(evaluation(skill={"logistic": 1, "mlp": 2}), "logistic", converged=np.array(False))
    c = mlp_against_logistic(e)
    assert {c.verdict, *c.by_layer["verdict"]} == {"inconclusive"} and "9 of 9 logistic fits" in c.note
    assert compare([e], "logistic", "mlp").verdict == "inconclusive"
    c = mlp_against_logistic(with_scores(e, "logistic", fixed_steps=True))
    assert c.verdict == "better" and "fixed number of steps" in c.note


def test_a_diverged_fit_is_left_out_for_both_probes():
    e = evaluation()
    e = with_scores(e, "mlp", logits=e.probes["logistic"].logits.copy())
    e.probes["mlp"].logits[:, 0, e.folds == 1] = np.nan
    e.probes["mlp"].logits[:, 2] = np.nan
    c = mlp_against_logistic(e)
    np.testing.assert_array_equal(c.by_layer["difference"], [0, 0, np.nan])
    assert (c.difference, c.pvalue, c.by_layer["verdict"][2]) == (0, 1, "inconclusive")


def test_one_group_gives_no_p_value():
    c = mlp_against_logistic(evaluation(folds=1, group_size=300, skill={"logistic": 0, "mlp": 3}))
    assert np.isnan(c.pvalue) and c.verdict == "inconclusive" and "Too few groups" in c.note


def test_three_groups_that_agree_exactly_prove_nothing():
    e = evaluation(layers=1, group_size=100, skill={"logistic": 0, "mlp": 50})
    c = mlp_against_logistic(with_scores(e, "logistic", logits=0 * e.probes["logistic"].logits))
    assert (c.difference, c.pvalue, c.verdict) == (0.5, 0.25, "inconclusive")


def test_folds_of_one_class_are_compared_on_accuracy():
    e = evaluation()
    folds = (e.labels[:, 0] * (1 + e.groups % 2)).astype(int)
    assert mlp_against_logistic(replace(e, folds=folds)).metric == "accuracy"


def test_only_cross_validated_scores_at_chance_are_widened():
    def ratio(gap):
        e = evaluation(n=3000, layers=1, skill={"p": gap})
        single = replace(e, folds=0 * e.folds, probes={"p": ProbeScores(logits=e.probes["p"].logits, linear=True)})
        return estimate(e, "p", "auroc").error[0] / estimate(single, "p", "auroc").error[0]

    assert (ratio(0), ratio(1)) == pytest.approx((np.sqrt(2), 1), rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"a": "svm"}, "no probe 'svm'"), ({"metric": "r2"}, "no metric 'r2'"), ({"margin": -1}, "margin")],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(InputError, match=message):
        compare([evaluation()], **{"a": "mlp", "b": "logistic", **options})


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_scores_that_are_no_logits_have_no_log_loss_and_no_softmax(task):
    e = with_scores(evaluation(task, folds=1, skill={"lda": 2, "ridge": 2}), "ridge", calibrated=False)
    for ask in (
        lambda: compare([e], "lda", "ridge", "log_loss"),
        lambda: compare([at_best_layers(e)], "ridge", "lda", "log_loss"),
        lambda: best_layer(e, "ridge", "log_loss"),
    ):
        with pytest.raises(InputError, match="ridge probe's scores are not logits"):
            ask()
    scores = e.probes["ridge"].logits[0, 1]
    truth = e.labels == (np.arange(3) if task == "multiclass" else 1)
    assert estimate(e, "ridge", "auroc").value[1] == pytest.approx(roc_auc_score(truth, scores))
    assert best_layer(e, "lda", "log_loss").score > 0


@pytest.mark.parametrize("metric", ["r2", "mse", "mae"])
@pytest.mark.parametrize(("gap", "verdict"), [(3, "better"), (2.01, "equivalent")])
def test_a_targets_units_change_no_verdict(metric, gap, verdict):
    e = evaluation("regression", n=3000, skill={"logistic": 2, "mlp": gap})
    plain = mlp_against_logistic(e, metric=metric)
    for scale, offset in ((1e-9, 0), (1e6, 0), (50, 1.7e9)):
        c = mlp_against_logistic(in_units(e, scale, offset), metric=metric)
        assert c.verdict == plain.verdict == verdict
        np.testing.assert_allclose(c.by_layer["pvalue"], plain.by_layer["pvalue"], rtol=1e-3)
        assert c.difference / c.margin == pytest.approx(plain.difference / plain.margin, rel=1e-4)
    assert mlp_against_logistic(in_units(e, 1e6), metric=metric, margin=0.5).margin == 0.5


def test_a_mean_error_over_targets_says_that_units_weigh_them():
    assert "largest units" in mlp_against_logistic(evaluation("regression", labels=2), metric="mse").note


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("steps", [0, 100])
def test_every_target_has_the_same_say_in_the_best_layer(folds, steps):
    unexplained = np.array([[0.8, 0.9], [0.9, 0.1], [np.nan, 0.3]])[None, :, None]
    e = with_scores(evaluation("regression", labels=2, folds=folds, skill={"p": 1}), "p", inner_loss=unexplained)
    for scale in ([1, 1], [1000, 1], [1e-6, 1e-9]):
        moved = with_scores(in_units(e, scale), "p", steps=np.array(steps))
        best = best_layer(with_scores(moved, "p", inner_loss=unexplained) if steps else moved, "p")
        assert {best.layer, *best.by_fold} == {1}


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_an_mlp_far_below_the_linear_probe_has_failed_to_fit(task):
    e = evaluation(task, n=1000, skill={"logistic": 2, "mlp": 1})
    other = "accuracy" if task == "binary" else "mae"
    assert mlp_against_logistic(e).verdict == "worse"
    for c in (mlp_against_logistic(e), compare([e], "logistic", "mlp"), mlp_against_logistic(e, metric=other)):
        assert "mlp probe failed to fit:" in c.note and "cannot tell whether the concept is linear" in c.note
    mixed = evaluation(task, n=1000, layers=[3, 5, 9], skill={"logistic": 2, "mlp": [0.5, 2, 4]})
    assert "failed to fit at layer 3:" in mlp_against_logistic(mixed).note
    assert "in 1 of 2 evaluations" in mlp_against_logistic(e, evaluation(task, n=1000, model="other")).note


def test_noise_another_dataset_and_a_weaker_linear_probe_are_no_failure_to_fit():
    noise = mlp_against_logistic(evaluation(n=600, skill={"logistic": 0, "mlp": -0.3}))
    elsewhere = mlp_against_logistic(evaluation(skill={"logistic": 2, "mlp": 1}, eval="other"))
    linear = compare([evaluation(skill={"logistic": 2, "lda": 1})], "lda", "logistic")
    assert all(c.difference < -0.02 and "failed" not in c.note for c in (noise, elsewhere, linear))


def test_each_fold_is_scored_at_the_layer_that_its_inner_split_chose():
    loss = np.array([[1, 3, np.nan], [2, 1, 1], [3, 2, 2]])[None, :, :, None]
    e = with_scores(evaluation(layers=[4, 6, 8], skill={"p": [1, 1.5, 3]}), "p", inner_loss=loss)
    best = best_layer(e, "p", "accuracy")
    accuracy = results_table([e]).set_index(["fold", "layer"])["accuracy"]
    assert (best.layer, best.by_fold, best.chosen_on) == (6, (4, 6, 6), "inner split")
    assert best.score == pytest.approx(accuracy[[(0, 4), (1, 6), (2, 6)]].mean())

    guessed = best_layer(with_scores(e, "p", inner_loss=np.array(np.nan)), "p")
    assert (guessed.layer, guessed.chosen_on) == (8, "other held-out rows")
