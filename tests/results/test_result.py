import doctest
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix
from sklearn.preprocessing import StandardScaler

from probing_jax import load_probe, sweep, transfer
from probing_jax.errors import InputError
from probing_jax.report.figures.charts import charts
from probing_jax.results.result import Result, load_results
from probing_jax.scores.records import ProbeScores, Run
from tests.helpers import signal
from tests.scores.examples import evaluation, full_run, transfer_run, with_scores


@pytest.mark.parametrize(
    ("task", "labels", "shape"),
    [("binary", 1, ()), ("regression", 1, ()), ("multilabel", 2, (2,)), ("multiclass", 1, (3,))],
)
def test_scores_have_the_shape_of_the_task(task, labels, shape):
    e = replace(evaluation(task, labels=labels, seeds=2), seeds=[7, 3])
    result = Result(Run(evaluations=[e]))
    assert result.scores("mlp").shape == (3, 300, *shape)
    np.testing.assert_array_equal(result.scores("mlp", seed=3).ravel(), e.probes["mlp"].logits[1].ravel())
    with pytest.raises(InputError, match="no seed 0"):
        result.scores("mlp", seed=0)
    assert "decodable" in result._repr_html_() and "best layer" in repr(result)


def test_several_evaluations_need_a_selection():
    result = Result(transfer_run())
    with pytest.raises(InputError, match="24 evaluations"):
        result.scores("mlp")
    with pytest.raises(InputError, match="no train 'comments'"):
        result.select(train="comments")
    assert result.select(model="org/model-1", train="code", eval="gitter").best_layer().layer == 18


def test_saving_and_loading_keep_the_table_and_overwrite_nothing(tmp_path, no_figures):
    e = evaluation(layers=1, columns={"odd": np.arange(300) % 2}, sliced=["odd"])
    e = with_scores(e, "logistic", support=np.ones((1, 1, 16), int))
    result = Result(Run(evaluations=[e, replace(e, model="other")]))
    assert result.save(tmp_path).is_file()
    tables = {name: getattr(result, name) for name in ("ranking", "pairwise", "features")}
    for name, table in (tables | {"slices": result.slices(), "suspects": result.suspects()}).items():
        assert pd.read_csv(tmp_path / f"{name}.csv").shape == table.shape
    assert list(load_results(tmp_path).select(model="other").examples) == ["row", "group", "fold", "odd"]
    pd.testing.assert_frame_equal(load_results(tmp_path).table, result.table)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "results.csv")["auroc"], result.table["auroc"])
    with pytest.raises(InputError, match="would be overwritten"):
        result.save(tmp_path)


def test_a_probe_needs_no_folder_and_is_the_one_that_a_folder_holds(tmp_path, no_figures):
    x, y = signal()
    result = pickle.loads(pickle.dumps(sweep(x, y, "mass_mean")))
    held = (result.examples["fold"] == 1).to_numpy()
    scores = result.probe(layer=1, fold=1).decision_function(x[1, held])
    np.testing.assert_allclose(scores, result.scores("mass_mean")[1, held], atol=1e-4)
    sweep(x, y, "mass_mean", output_dir=tmp_path)
    saved = load_probe(tmp_path, probe="mass_mean")
    for probe in (result.probe("mass_mean"), load_results(tmp_path).probe()):
        assert (probe.layer, probe.threshold(0.1)) == (2, saved.threshold(0.1))
        np.testing.assert_array_equal(probe.decision_function(x[2]), saved.decision_function(x[2]))
    with pytest.raises(InputError, match="no layer 7"):
        result.probe(layer=7)


def test_principal_components_of_any_layer_overlay_a_transfers_datasets():
    (a, y), (b, _) = signal(), signal(seed=1)
    a[0, :, 1:5] += 3 * a[0, :, :1]
    a[0, :, 6:8] += 2 * a[0, :, 5:6]
    result = transfer({"a": (a, y), "b": (b, y)}, "mass_mean", eval_rows="all")
    with pytest.raises(InputError, match=r"select\(train="):
        result.probe()
    shown = result.select(train="a").plot("pca", layer=-3).numbers
    assert set(shown["series"]) == {"0, a", "1, a", "0, b", "1, b"} and shown["panel"].iloc[0].endswith("layer 0")
    scaler = StandardScaler().fit(a[0])
    expected = PCA(2).fit(scaler.transform(a[0])).transform(scaler.transform(b[0]))
    ours = shown.query("dataset == 'b'")[["first component", "second component"]].to_numpy()
    np.testing.assert_allclose(ours * np.sign(ours[0] * expected[0]), expected, atol=0.02)
    for options, message in [({"layer": 3}, "layers 0, 1, 2"), ({"layer": 0, "head": 0}, "no heads")]:
        with pytest.raises(InputError, match=message):
            result.plot("pca", **options)
    with pytest.raises(InputError, match="take a layer"):
        result.plot("layers", layer=1)


def test_joined_datasets_are_sliced_by_source_and_their_copies_weaken_nothing():
    (a, y), (b, _) = signal(), signal(seed=1)
    b[:, :10] = a[:, :10]
    result = sweep({"a": (a, y), "b": (b, y)}, probes="mass_mean")
    assert set(result.slices().query("column == 'source'")["value"]) == set(result.plot("pca").numbers["dataset"])
    assert "kept together? Yes: 20 of 360 examples of a+b" in repr(result) and "copies_grouped" not in str(
        result.findings
    )
    with pytest.raises(InputError, match="Give labels"):
        sweep(a)


def test_the_confusion_matrix_is_scikit_learns_and_many_classes_show_their_worst_pairs():
    e = evaluation("multiclass", classes=["c", "a", "b"])
    result = Result(Run(evaluations=[e]))
    expected = confusion_matrix(e.labels, e.probes["logistic"].logits[0, 1].argmax(1), normalize="true")
    np.testing.assert_allclose(result.plot("confusion", layer=1).axes[0].images[0].get_array(), expected)
    assert "confusion" in [each.name for each in charts(result._run)]
    assert "confusion" not in [each.name for each in charts(Run(evaluations=[evaluation()]))]

    y = np.arange(300) % 30
    logits = np.eye(30)[np.where(y == 7, 9, y)][None, None]
    many = replace(
        e, layers=[0], classes=[], labels=y[:, None] * 1.0, probes={"p": ProbeScores(logits=logits, linear=True)}
    )
    assert list(Result(Run(evaluations=[many])).plot("confusion").numbers["row"]) == ["7 → 9 (10)"]


def test_the_layer_plot_shows_the_table_with_its_controls():
    result = Result(full_run())
    figure = result.plot(metric="auroc")
    lines = {line.get_label(): line.get_ydata() for line in figure.axes[0].lines}
    np.testing.assert_allclose(lines["mlp"], result.table.query("probe == 'mlp'").groupby("layer")["auroc"].mean())
    assert {"mlp, shuffled labels", "majority", "text length", "bag of words"} < set(lines)
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match=r"no figure 'transfer'.*erasure"):
        result.plot("transfer")


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [Result.compare, Result.best_layer, Result.probe, Result.plot, Result.slices, Result.select]
)
def test_the_methods_examples_run(method):
    [example] = doctest.DocTestFinder().find(method, globs={})
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@pytest.mark.slow
def test_importing_a_result_does_not_import_matplotlib():
    code = "import sys, probing_jax.results.result; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
