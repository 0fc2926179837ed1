import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

from probing_jax import (
    InputError,
    Logistic,
    ProbeClassifier,
    ProbingWarning,
    Ridge,
    Rolling,
    Tokens,
    load_probe,
    load_results,
    sweep,
)
from probing_jax.report import page
from tests.helpers import signal

X, Y = signal()
X[:, :, 1] *= 1000
STORED = Path(__file__).parents[1] / "formats" / "output_v1"


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "charts", lambda *_, **__: [])
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, sweep(X, Y, output_dir=folder)


@pytest.mark.parametrize("name", ["logistic", "mlp"])
@pytest.mark.slow
def test_a_saved_probe_gives_its_held_out_scores_and_the_default_is_their_mean(saved, name):
    folder, result = saved
    each = [load_probe(folder, 2, name, fold=fold).decision_function(X[2]) for fold in range(5)]
    np.testing.assert_allclose(np.choose(result.examples.fold, each), result.scores(name)[2], atol=1e-4)
    probe = load_probe(folder, layer="best", probe=name)
    assert probe.layer == 2
    np.testing.assert_allclose(probe.decision_function(X[2]), np.mean(each, axis=0), atol=1e-9)
    np.testing.assert_array_equal(probe.predict_proba(X[2]).argmax(1), probe.predict(X[2]))


@pytest.mark.slow
def test_a_threshold_comes_from_the_held_out_negatives(saved):
    folder, result = saved
    scores, probe = result.scores("logistic")[2], load_probe(folder)
    assert (scores[Y == 0] >= probe.threshold(fpr=0.2)).sum() == 18
    own = scores[(Y == 0) & (result.examples.fold == 3)]
    with pytest.warns(UserWarning, match="with 18 held out"):
        assert load_probe(folder, fold=3).threshold(fpr=0.1) == own.max()
    assert (probe.decision_function(X[0]) >= probe.threshold(0.1, negatives=X[0])).sum() == 18
    with pytest.raises(InputError, match="too few negatives"):
        probe.threshold(fpr=0.001)
    assert (scores[Y == 0] > probe.threshold(0.1, confidence=0.95)).sum() == 4  # binom.cdf(4, 90, 0.1) is 0.047.
    with pytest.raises(InputError, match="in 18 groups"):
        probe.threshold(0.1, X[0], confidence=0.95, groups=np.arange(180) // 10)


@pytest.mark.slow
def test_a_saved_probe_and_its_export_tell_shifted_activations(saved, tmp_path):
    probe, (new, y) = load_probe(saved[0]), signal(seed=1)
    new[:, :, 1] *= 1000
    probe.export(tmp_path / "file", threshold=1.0)
    table = probe.evaluate(new[2], y, 1.0)
    assert not table["shift"][0] and table.outside[0] < 0.1 and table.auroc[0] > 0.9
    pd.testing.assert_frame_equal(load_probe(tmp_path / "file").evaluate(new[2], y), table)
    with pytest.warns(ProbingWarning, match="unlike those"):
        assert load_probe(tmp_path / "file").evaluate(new[2] + 3)["shift"][0]


@pytest.mark.slow
def test_heads_and_tokens_are_found_and_pooled_as_they_were_fitted(tmp_path):
    heads = signal()[0][np.array([[0, 1], [2, 0]])]
    result = sweep(heads, Y, ["mass_mean"], folds=2, controls=[], output_dir=tmp_path / "heads")
    probe, held = load_probe(tmp_path / "heads", probe="mass_mean", fold=0), (result.examples.fold == 0).to_numpy()
    assert (probe.layer, probe.head) == (1, 0) and list(probe.features) == list(range(10))
    expected = result.scores("mass_mean").reshape(4, -1)[2, held]
    np.testing.assert_allclose(probe.decision_function(heads[1, 0, held]), expected, atol=1e-3)
    with pytest.raises(InputError, match="a head from 0 to 1"):
        load_probe(tmp_path / "heads", 0, "mass_mean")
    tokens = Tokens(X.transpose(1, 0, 2).reshape(-1, 10), np.arange(0, 541, 3))
    result = sweep(tokens, Y, ["mass_mean@last"], folds=2, controls=[], output_dir=tmp_path / "tokens")
    probe = load_probe(tmp_path / "tokens", probe="mass_mean@last")
    np.testing.assert_allclose(probe.decision_function(tokens), probe.decision_function(X[2]))
    folds = [load_probe(tmp_path / "tokens", probe="mass_mean@last", fold=fold) for fold in (0, 1)]
    each = [np.max([one.decision_function(layer) for layer in X], axis=0) for one in folds]
    highest = np.choose(result.examples.fold, each)[Y == 0]
    assert probe.threshold(0.2, running=True, tokens=tokens) == pytest.approx(np.sort(highest)[-18], abs=0.02)
    with pytest.raises(InputError, match="not its examples"):
        probe.threshold(0.2, running=True, tokens=Tokens(tokens[0][::-1], tokens.offsets))
    with pytest.raises(InputError, match="needs every token"):
        probe.threshold(0.2, running=True)


@pytest.mark.slow
def test_a_refit_is_scikit_learns_fit_on_all_rows():
    y = np.arange(180) % 4 % 3
    probe = sweep(X, y, [Logistic(C=1.0)], refit=True).probe(layer=-1)
    expected = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9)).fit(X[2], y)
    np.testing.assert_allclose(probe.predict_proba(X[1]), expected.predict_proba(X[1]), atol=1e-3)
    np.testing.assert_allclose(probe.decision_function(X[1]), expected.decision_function(X[1]), atol=3e-3)


@pytest.mark.parametrize("classes", [(1, 2), (False, True), (0.5, 2.5), ("007", "x")])
@pytest.mark.slow
def test_a_saved_probe_predicts_the_labels_themselves(classes, tmp_path):
    y = np.array(classes)[Y]
    sweep(X, y, ["lda"], layers=2, output_dir=tmp_path)
    assert (load_probe(tmp_path, probe="lda").predict(X[2]) == y).mean() > 0.9


@pytest.mark.slow
def test_a_spec_is_found_among_others_of_its_kind(tmp_path):
    sweep(X, Y, [Ridge(alpha=1.0), Ridge(alpha=9.0)], layers=2, folds=2, controls=[], output_dir=tmp_path)
    assert load_probe(tmp_path, probe=Ridge(alpha=9.0)).name == "ridge(alpha=9.0)"
    with pytest.raises(InputError, match="no probe 'ridge'"):
        load_probe(tmp_path, probe=Ridge(alpha=2.0))


@pytest.mark.slow
def test_exports_load_into_pytorch(saved, tmp_path):
    modules = {"logistic": nn.Linear(10, 1), "mlp": nn.Sequential(nn.Linear(10, 1280), nn.ReLU(), nn.Linear(1280, 1))}
    for name, module in modules.items():
        probe = load_probe(saved[0], probe=name)
        probe.export(tmp_path / name)
        module.load_state_dict(load_file(tmp_path / name))
        np.testing.assert_allclose(module(torch.tensor(X[2]))[:, 0].detach(), probe.decision_function(X[2]), atol=1e-4)


@pytest.mark.slow
def test_bad_requests_are_refused(saved, tmp_path):
    for arguments, message in [((9,), "no layer 9"), ((0, "lda"), "has logistic, mlp")]:
        with pytest.raises(InputError, match=message):
            load_probe(saved[0], *arguments)
    with pytest.raises(InputError, match=r"\[examples, 10\]"):
        load_probe(saved[0]).predict(X)
    with pytest.raises(InputError, match="no saved probes"):
        load_probe(tmp_path)


@pytest.mark.slow
def test_a_truncated_checkpoint_is_named_and_only_it_is_fitted_again(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "run")
    [layer] = folder.glob("probes/*/layer_001")
    for file in layer.iterdir():
        file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match="layer_001 is truncated"):
        load_probe(folder, 1)
    assert load_probe(folder, 2).layer == 2
    shutil.rmtree(layer)
    assert sweep(X, Y, output_dir=folder).table.equals(saved[1].table)
    assert load_probe(folder, 1).layer == 1


def test_a_stored_folder_of_format_1_opens_whole():
    """It was written by `sweep(*signal(layers=1, n=40, width=3), [Logistic(C=1.0), MLP(2)], folds=2)`."""
    x, result = signal(layers=1, n=40, width=3)[0][0], load_results(STORED)
    held = (result.examples.fold == 1).to_numpy()
    for name in ("logistic", "mlp"):
        ours = load_probe(STORED, "best", name, fold=1).decision_function(x[held])
        np.testing.assert_allclose(ours, result.scores(name)[0, held], atol=1e-5)
    with pytest.warns(ProbingWarning, match="cannot judge shift"):
        assert load_probe(STORED).evaluate(x)["shift"].isna().all()


@pytest.mark.slow
def test_loading_and_scoring_start_no_device(saved, tmp_path):
    """Starting JAX fails where the platform that it is told to use is absent."""
    tokens = Tokens(X[2], np.arange(61) * 3)
    result = sweep(tokens, Y[:60], [Rolling(4, 2, epochs=1)], folds=2, controls=[], output_dir=tmp_path)
    each = [load_probe(tmp_path, probe="rolling", fold=fold).decision_function(tokens) for fold in (0, 1)]
    np.testing.assert_allclose(np.choose(result.examples.fold, each), result.scores("rolling")[0], atol=1e-4)
    code = f"""
import numpy as np, probing_jax
x = np.ones((6, 10))
for name in ("logistic", "mlp"):
    probe = probing_jax.load_probe({str(saved[0])!r}, probe=name)
    probe.predict_proba(x), probe.gradient(x), probe.threshold(0.2), probe.evaluate(x), probe._export
probe = probing_jax.load_probe({str(tmp_path)!r}, probe="rolling")
probe.predict(probing_jax.Tokens(x, [0, 2, 6])), probe.token_scores(x), probe._export
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "absent"}, check=True)


@pytest.mark.parametrize("file", ["run.json", "probes/*/plan.json"])
@pytest.mark.slow
def test_a_newer_format_is_refused_by_name(saved, tmp_path, file):
    [path] = shutil.copytree(saved[0], tmp_path / "run").glob(file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        sweep(X, Y, output_dir=tmp_path / "run") if file == "run.json" else load_probe(tmp_path / "run")


@pytest.mark.slow
def test_the_classifier_passes_scikit_learns_checks():
    outcomes = check_estimator(ProbeClassifier(), on_skip=None)
    assert sum(outcome["status"] == "passed" for outcome in outcomes) > 45


@pytest.mark.slow
def test_a_search_can_vary_the_probes_settings():
    def scores(model, setting):
        search = GridSearchCV(model, {setting: [0.01]}, cv=2, scoring="neg_log_loss", refit=False)
        return search.fit(X[2], Y).cv_results_["mean_test_score"]

    oracle = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9))
    np.testing.assert_allclose(
        scores(ProbeClassifier(), "probe__C"), scores(oracle, "logisticregression__C"), atol=1e-3
    )


@pytest.mark.slow
def test_a_probe_finds_its_block_in_a_dump_of_some_layers(tiny_qwen, tmp_path):
    import extract

    x = extract.activations(tiny_qwen, [f"Text {i}" for i in range(180)], layers=[1, 2, 3])
    sweep(x, Y, ["mass_mean", "ridge"], output_dir=tmp_path)
    probe = load_probe(tmp_path, -3, "mass_mean")
    assert probe.layer == 2
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(probe.predict_proba(x), probe.predict_proba(x[1]))
    with pytest.warns(UserWarning, match="pooling was 'last' and is now 'mean'"):
        probe.predict(extract.activations(tiny_qwen, ["Text"], pooling="mean"))
    with pytest.raises(InputError, match="no layer -1"):
        load_probe(tmp_path, -1, "mass_mean")
    with pytest.raises(InputError, match="not logits"):
        load_probe(tmp_path, 1, "ridge").predict_proba(x)
