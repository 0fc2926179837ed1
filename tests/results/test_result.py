import doctest
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from probing_jax.errors import InputError
from probing_jax.results.result import Result, load_results
from probing_jax.scores.records import Run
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
@pytest.mark.parametrize("method", [Result.compare, Result.best_layer])
def test_the_methods_examples_run(method):
    [example] = doctest.DocTestFinder().find(method, globs={})
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@pytest.mark.slow
def test_importing_a_result_does_not_import_matplotlib():
    code = "import sys, probing_jax.results.result; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
