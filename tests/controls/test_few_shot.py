import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probing_jax
from probing_jax import InputError, Logistic
from probing_jax.controls.few_shot import FewShot
from probing_jax.data.dataset import make_dataset
from probing_jax.solvers import row_space
from probing_jax.solvers.endings import Ending
from probing_jax.solvers.fits import Task
from tests.helpers import planned

ROWS = 480
FOLDS = np.arange(ROWS) % 3
Y = np.random.default_rng(0).random(ROWS) < 0.1
X = np.random.default_rng(1).normal(size=(2, ROWS, 48)) + np.reshape([0, 0.6], (2, 1, 1)) * Y[:, None]
SETTINGS = {"folds": FOLDS, "shots": [250, 1, 4], "draws": 3, "controls": "none"}
PROBE = Logistic(1.0, scaling="standardise", class_weight="balanced")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return probing_jax.sweep(X, Y, PROBE, **SETTINGS, output_dir=tmp_path_factory.mktemp("few_shot"))


@pytest.fixture(scope="module")
def fits():
    plan = planned(make_dataset("data", [], Y), probes=PROBE, **SETTINGS)
    return FewShot().plan(plan).fits


@pytest.mark.parametrize("width", [6, 48])
@pytest.mark.slow
def test_the_row_space_solver_reaches_scikit_learns_optimum(width):
    z, y = X[0, :24, :width] - X[0, :20, :width].mean(0), np.arange(24) % 4
    padded = (z.astype("f"), y.astype("f"), (np.arange(24) < 20).astype("f"))
    point, ended, _ = jax.jit(row_space.solve, static_argnums=0)(Task("multiclass", 1, 4), *padded, 3.0, 500)
    oracle = LogisticRegression(C=3.0, tol=1e-9, max_iter=1000).fit(z[:20], y[:20])
    assert ended == Ending.CONVERGED
    np.testing.assert_allclose(z @ point.w.T + point.b[None], oracle.decision_function(z), atol=0.03)


def test_draws_differ_nest_and_take_only_training_rows(fits):
    assert len(fits) == len({fit.train.tobytes() for fit in fits}) == 3 * 3 * 3
    for one, four, many in zip(fits[::3], fits[1::3], fits[2::3], strict=True):
        assert set(one.train) < set(four.train) < set(many.train) and not set(many.train) & set(many.test)
        assert np.bincount(Y[four.train]).tolist() == [4, 4]
        assert np.bincount(Y[many.train]).tolist() == [250, Y[many.fold != FOLDS].sum()]


@pytest.mark.slow
def test_every_draw_equals_scikit_learn_on_the_whole_held_out_part(result, fits):
    table = result.few_shot
    assert [name for name in table if name not in result.table] == ["shots", "draw", "trained_on"]
    assert table["converged"].all() and len(table) == 2 * len(fits)
    for fit, row in zip(fits, table.query("layer == 1").itertuples(), strict=True):
        oracle = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8))
        logits = oracle.fit(X[1, fit.train], Y[fit.train]).decision_function(X[1, fit.test])
        assert (row.fold, row.trained_on, row.n) == (fit.fold, len(fit.train), ROWS // 3)
        assert row.auroc == pytest.approx(roc_auc_score(Y[fit.test], logits), abs=0.01)
        if row.shots > 1:
            assert row.log_loss == pytest.approx(log_loss(Y[fit.test], 1 / (1 + np.exp(-logits))), rel=0.02)


@pytest.mark.slow
def test_a_class_with_too_few_rows_is_named(result):
    assert set(result.few_shot.query("note != ''")["shots"]) == {250}
    fewest = min(Y[fold != FOLDS].sum() for fold in range(3))
    assert any(f"give all that they have: True ({fewest})" in text for text in result.warnings)


@pytest.mark.slow
def test_the_figure_has_the_range_of_the_draws_at_the_best_layer(result):
    draws = result.few_shot.query("layer == 1 and shots == 4").groupby("draw")["auroc"].mean()
    point = result.plot("few_shot").numbers.set_index("examples of each class").loc[4]
    assert point[["value", "low", "high"]].tolist() == pytest.approx(draws.agg(["mean", "min", "max"]).tolist())
    assert f"{draws.mean():.3f} with 4" in (result.folder / "report.html").read_text()


@pytest.mark.slow
def test_the_curve_does_not_flatter_the_luckiest_layer():
    noise = probing_jax.sweep(np.random.default_rng(2).normal(size=(20, ROWS, 48)), Y, PROBE, **SETTINGS)
    luckiest = noise.table.groupby("fold")["auroc"].max().mean()
    assert noise.plot("few_shot").numbers["value"][2] < 0.57 < 0.6 < luckiest


@pytest.mark.slow
def test_a_run_resumes_with_what_it_has_measured(result, monkeypatch):
    (result.folder / "few_shot.csv").unlink()
    monkeypatch.setattr("probing_jax.train.scheduler._train", None)
    monkeypatch.setattr("probing_jax.report.page.charts", lambda _: ())
    again = probing_jax.sweep(X, Y, PROBE, **SETTINGS, output_dir=result.folder)
    assert again.few_shot.equals(result.few_shot) and probing_jax.load_results(result.folder).few_shot.equals(
        again.few_shot
    )


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y, {"shots": [0, 2]}, "whole numbers from 1"),
        (Y, {"shots": 0.5}, "whole numbers from 1"),
        (Y, {"shots": 2, "probes": "mlp"}, "fits linear probes"),
        (X[0, :, 0], {"shots": 2}, "regression task has none"),
    ],
)
def test_what_cannot_work_is_refused_before_any_fit(y, options, message):
    with pytest.raises(InputError, match=message):
        probing_jax.sweep(X, y, **options)
