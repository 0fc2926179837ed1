from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from probing_jax.errors import InputError
from probing_jax.results.result import Result
from probing_jax.scores.records import ProbeScores, Run
from probing_jax.stats.selection import best_layer
from tests.scores.examples import evaluation, with_heads, with_scores


def result(*evaluations):
    return Result(Run(evaluations=evaluations))


def reading(skill, **fields):
    return evaluation(layers=np.size(skill), skill={"logistic": skill}, **fields)


def taken(e, rows):
    probes = {name: replace(s, logits=s.logits[:, :, rows]) for name, s in e.probes.items()}
    return replace(e, probes=probes, **{name: getattr(e, name)[rows] for name in ("rows", "labels", "groups", "folds")})


@pytest.mark.parametrize("by", ["model", "revision", "site", "pooling"])
def test_two_readings_of_one_layer_give_the_test_between_probes(by):
    e = evaluation(layers=1, skill={"logistic": 2, "lda": 2.3})
    sides = [replace(e, probes={"p": scores}, **{by: name}) for name, scores in e.probes.items()]
    ours, expected = result(*sides).compare("lda", "logistic", by=by), result(e).compare("lda", "logistic")
    assert (ours.interval, ours.pvalue, ours.verdict) == (expected.interval, expected.pvalue, "better")
    shuffled = taken(sides[0], np.random.default_rng(0).permutation(300))
    moved = result(replace(shuffled, groups=-shuffled.groups), sides[1]).compare("lda", "logistic", by=by)
    assert moved.interval == pytest.approx(expected.interval)


def test_models_of_different_depth_meet_at_their_best_layers_and_along_depth():
    deep, shallow = reading([0, 0, 0, 0, 0, 3, 0], model="deep"), reading([0, 1, 2], model="shallow")
    c = result(deep, shallow).compare("deep", "shallow", by="model", probe="logistic")
    assert c.scores == pytest.approx([best_layer(e, "logistic", "auroc").score for e in (deep, shallow)])
    assert c.verdict == "better" and c.difference == pytest.approx(c.scores[0] - c.scores[1])
    assert c.by_layer[["layer", "layer_b", "depth"]].to_numpy().tolist() == [[0, 0, 0], [3, 1, 0.5], [6, 2, 1]]
    assert list(c.by_layer["verdict"][1:]) == ["worse", "worse"]


@pytest.mark.parametrize("folds", [3, 1])
def test_many_layers_of_noise_win_nothing_without_an_inner_split(folds):
    noise = np.random.default_rng(1).normal(size=(1, 400, 300, 1))
    many = replace(reading(np.zeros(400), folds=folds), probes={"p": ProbeScores(logits=noise, linear=True)})
    one = replace(many, model="one", layers=[0], probes={"p": ProbeScores(logits=0 * noise[:, :1], linear=True)})
    c = result(many, one).compare("activations", "one", by="model")
    assert c.pvalue > 0.05 and abs(c.difference) < 0.06


def test_layers_and_heads():
    r = result(with_heads(skill={"logistic": [0, 0, 1, 0, 3, 0]}, site="heads"), reading([1, 2], site="mlp"))
    assert r.select(site="mlp").compare(1, 0, by="layer").verdict == "better"
    r = r.select(site="heads")
    auroc = r.table.groupby(["layer", "head"])["auroc"].mean()
    assert r.compare((0, 2), (1, 0), by="head").scores == pytest.approx([auroc[0, 2], auroc[1, 0]])
    assert r.compare(0, 1, by="layer").scores == pytest.approx([auroc[0, 2], auroc[1, 1]])
    assert (r.best_layer().layer, r.best_layer().head, r.scores("logistic").shape) == (1, 1, (2, 3, 300))
    whole = result(*r._run.real, reading([1, 3, 1], model="whole")).compare("activations", "whole", by="model")
    assert list(whole.by_layer["score_a"]) == pytest.approx([auroc[0, 2], auroc[1, 1]])


def test_probes_of_different_poolings():
    tokens = evaluation(skill={"logistic": 1, "logistic@last": 2, "attention": 3}, pooling="none")
    r = result(tokens, reading([0.2] * 3, pooling="first"))
    assert r.compare("last", "mean", by="pooling").verdict == "better"
    assert r.compare("first", "none", by="pooling", probe=["logistic", "attention"]).verdict == "worse"
    apart = result(evaluation(skill={"attention": 3}, pooling="none"), reading([1] * 3, pooling="last"))
    assert apart.compare("attention", "logistic").verdict == "better"


def test_several_datasets_are_averaged_and_the_unmatched_named():
    runs = [reading(gap, model=m, train=d, eval=d, seed=ord(d)) for m, gap in (("a", 2), ("b", 1)) for d in "xy"]
    r = result(*runs, reading(0, model="a", train="z", eval="z"))
    c = r.compare("a", "b", by="model")
    each = [r.select(eval=name).compare("a", "b", by="model").difference for name in "xy"]
    assert c.difference == pytest.approx(np.mean(each)) and c.n == 300 and "lacks them: a on z" in c.note


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: taken(e, np.arange(2, 300)), "a on data and b on data scored 300 and 298.*rows 0, 1.*truncation"),
        (lambda e: replace(e, labels=np.r_[e.labels[:-1], 1 - e.labels[-1:]]), "different labels in rows 299"),
        (lambda e: replace(e, texts=["other", *e.texts[1:]]), "different texts in rows 0"),
        (lambda e: replace(e, train="code"), "trained on different examples"),
    ],
)
def test_examples_that_differ_are_refused_by_name(change, message):
    a, b = reading(1, model="a"), reading(1, model="b")
    if "texts" in message:
        a, b = (replace(e, texts=list(map(str, e.rows))) for e in (a, b))
    with pytest.raises(InputError, match=message):
        result(a, change(b)).compare("a", "b", by="model")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no probe 'a'.*by='model'"),
        ({"by": "modle"}, "Choose from probe, model"),
        ({"by": "site"}, "no site 'a'.*none to tell apart"),
        ({"by": "model", "probe": "svm"}, "no probe 'svm'"),
        ({"probe": "logistic"}, "by='model'"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(InputError, match=message):
        result(reading(1, model="a"), reading(1, model="b")).compare("a", "b", **options)


def test_the_ranking_corrects_its_pairs_and_tests_only_shared_examples():
    models = [reading([0, gap], model=name) for name, gap in {"low": 1, "top": 2.52, "near": 2.5}.items()]
    r = result(*models)
    table, pairs = r.ranking.set_index("model"), r.pairwise.set_index(["a", "b"])
    assert list(table.index) == ["top", "near", "low"] and list(table["rank"]) == [1, 2, 3]
    alone = r.compare("top", "low", by="model")
    assert pairs.loc[("top", "low"), "pvalue"] == table.loc["low", "pvalue"] == pytest.approx(3 * alone.pvalue)
    assert table.loc["low", "difference"] == pytest.approx(-alone.difference)
    assert (table.loc["top", "better_than"], table.loc["top", "not_told_from"]) == ("low", "near")
    cut = result(models[1], taken(models[0], np.arange(200))).ranking
    assert cut["pvalue"].isna().all() and cut["note"].str.contains("examples differ").all()
    assert result(models[0]).ranking.empty


def test_where_only_the_seeds_differ_it_is_the_t_test_over_seeds():
    e = evaluation("regression", n=3000, layers=1, folds=1, seeds=4, skill={"a": 1, "b": 1})
    errors = np.array([[1, 1.2, 1.5, 1.1], [1, 1, 1, 1]])[..., None, None, None]
    e = with_scores(with_scores(e, "a", logits=e.labels + errors[0]), "b", logits=e.labels + errors[1])
    expected = stats.ttest_rel(*errors.reshape(2, 4))
    c = result(e).compare("a", "b", metric="mae")
    assert (c.pvalue, *c.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))


def test_each_split_chooses_its_own_layers():
    e = evaluation(layers=2, seeds=2, skill={"p": [1, 3]})
    loss = np.array([[0, 1], [9, 0]])[..., None, None]
    e = with_scores(replace(e, split_folds=np.stack([e.folds, e.groups // 50])), "p", inner_loss=loss)
    auroc = result(e).table.groupby(["seed", "layer"])["auroc"].mean()
    assert best_layer(e, "p", "auroc").score == pytest.approx((auroc[0, 0] + auroc[1, 1]) / 2)


def test_variants_and_heads_reach_the_table_of_comparisons():
    table = result(with_heads(site="heads"), evaluation(site="mlp")).comparisons
    layers = table.query("scope == 'layer'")
    assert layers.groupby("site")["head"].count().to_dict() == {"heads": 6, "mlp": 0}
    assert set(table.query("test == 'wilcoxon'")["n"]) == {9}
    pd.testing.assert_series_equal(layers["score_a"] - layers["score_b"], layers["difference"], check_names=False)
