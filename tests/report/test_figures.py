import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.text import Text

from probing_jax.errors import InputError
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from tests.report.runs import one_good_head, one_hard_slice, sparse, three_models
from tests.scores.examples import concepts_run, evaluation, full_run, transfer_run, with_scores


@pytest.mark.parametrize("layers", [1, 3])
def test_a_figure_of_log_loss_shows_only_probes_with_logits(layers):
    def shown(skill, metric):
        e = with_scores(evaluation(layers=layers, skill=skill), "ridge", calibrated=False)
        return Result(Run(evaluations=[e])).plot(metric=metric).axes[0].get_legend_handles_labels()[1][:-1]

    assert shown({"lda": 2, "ridge": 2}, "auroc") == ["lda", "ridge", "chance"]
    assert shown({"lda": 2, "ridge": 2}, "log_loss") == ["lda"]
    with pytest.raises(InputError, match="not logits"):
        shown({"ridge": 2}, "log_loss")


def test_layers_keep_a_transfers_own_datasets_apart_from_the_others():
    result = Result(replace(transfer_run(models=1), settings={"recipe": "toxicity"}))
    inside = result.table["train"] == result.table["eval"]
    axes = result.plot("layers").axes
    for ax, name, rows in zip(axes, ("in-domain", "cross-dataset"), (inside, ~inside), strict=True):
        expected = result.table[rows].query("probe == 'mlp'").groupby("layer")["accuracy"].mean()
        assert name in ax.get_title() and "model-0" in ax.get_title()
        np.testing.assert_allclose(ax.lines[1].get_ydata(), expected)
    line = result.plot("layer_groups").axes[0].lines[1]
    np.testing.assert_allclose(line.get_ydata(), axes[0].lines[1].get_ydata())

    numbers = result.plot("transfer_layers").numbers  # Corrected for all twelve cells, and for the layers.
    assert (numbers["pvalue"] >= np.minimum(12 * numbers["pvalue_uncorrected"], 1) - 1e-12).all()
    cells = result.table.query("slot == 'c'").pivot_table("accuracy", "train", ["probe", "eval"], sort=False)
    shown = result.plot("transfer_layers").axes[2]
    assert shown.get_title() == "layer 17 (c)"
    np.testing.assert_allclose(shown.images[0].get_array(), 100 * (cells["mlp"] - cells["logistic"]), atol=1e-9)


def test_a_transfer_shows_scores_and_stars_only_differences_that_are_significant():
    where = {"experiment": "transfer", "layers": 1, "folds": 1, "train": "a"}
    few = evaluation(n=40, eval="few", seed=3, **where)
    few.probes["mlp"].logits[:, :, :4] *= -1
    result = Result(Run(evaluations=[evaluation(n=600, eval="a", skill={"logistic": 2, "mlp": 2.5}, **where), few]))
    linear, mlp, gain = result.plot("transfer").axes
    scores = result.table.pivot(index="probe", columns="eval", values="auroc").to_numpy()
    np.testing.assert_allclose([linear.images[0].get_array()[0], mlp.images[0].get_array()[0]], scores)
    assert scores[0, 1] - scores[1, 1] > scores[1, 0] - scores[0, 0]
    assert [text.get_text().endswith("*") for text in gain.texts] == [True, False]


def test_the_concepts_figures_show_the_table_and_leave_unshared_cells_empty():
    result = Result(replace(concepts_run(labels=2, transferred=1), settings={"--recipe": "concepts"}))
    linear = result.table.query("experiment == 'sweep' and probe == 'logistic'")
    expected = linear.groupby(["model", "eval", "label"])["pr_auc"].mean().groupby(["model", "eval"]).mean().unstack()
    np.testing.assert_allclose(result.plot("models").axes[0].images[0].get_array(), expected)
    transfer = result.plot("transfer")
    np.testing.assert_array_equal(np.argwhere(transfer.axes[0].images[0].get_array().mask), [[0, 2], [2, 0]])
    assert "Hatched" in transfer.caption and "Hatched" not in result.plot("models").caption


def test_cosines_between_layers_are_kept_as_numbers():
    e = evaluation()
    first, _, last = e.probes["logistic"].directions[:, 0]
    figure = Result(Run(evaluations=[e])).plot("cosines")
    expected = pytest.approx(first @ last / np.linalg.norm(first) / np.linalg.norm(last))
    assert figure.axes[0].images[0].get_array()[0, 2] == expected
    assert figure.numbers.query("direction == 0 and against == 2")["value"].item() == expected
    with pytest.raises(InputError, match="no figure"):  # No two layers have the same neurons.
        Result(Run(evaluations=[replace(e, site="neurons")])).plot("cosines")


def test_heads_have_a_heat_map_with_the_best_one_circled():
    result = Result(Run(evaluations=[one_good_head()]))
    linear, ax = result.table.query("probe == 'logistic'"), (figure := result.plot("heads")).axes[0]
    assert figure.numbers.query("tied")[["layer", "head"]].to_numpy().tolist() == [[1, 2], [1, 2]]
    np.testing.assert_allclose(ax.images[0].get_array(), linear.pivot_table("auroc", "head", "layer"))
    assert [(text.get_position(), text.get_text()) for text in ax.texts] == [((1, 2), "○")]
    curve = result.plot("layers").axes[0].lines[0]
    np.testing.assert_allclose(curve.get_ydata(), linear.groupby("layer")["auroc"].mean())


def test_curves_run_along_depth_checkpoints_and_k():
    lines = Result(three_models()).plot("depth").axes[0].lines
    assert [(len(x), x[0], x[-1]) for x in (line.get_xdata() for line in lines)] == [(4, 0, 1), (6, 0, 1), (8, 0, 1)]

    skills = {"main": 3, "step1000": 2, "step64": 1}
    run = Run(evaluations=[evaluation(revision=name, skill={"logistic": skill}) for name, skill in skills.items()])
    numbers = Result(run).plot("checkpoints").numbers
    assert list(numbers["checkpoint"]) == ["step64", "step1000", "main"] and numbers["value"].is_monotonic_increasing

    result = Result(Run(evaluations=[sparse()]))
    expected = [[k, result.best_layer(f"sparse(k={k})", metric="auroc").score] for k in (1, 4)]
    assert result.plot("sparsity").axes[0].lines[0].get_xydata().tolist() == expected


def test_the_sparsity_curve_counts_features_and_is_not_flattered_by_the_choice_of_layer():
    e = evaluation(layers=40, skill={"few": 0, "more": 0, "lasso": 0})
    for probe, sizes in {"few": 1, "more": 4, "lasso": np.arange(40)[:, None, None] % 7}.items():
        support = np.broadcast_to(3 * (np.arange(16) < sizes), (40, 1, 16))
        e = with_scores(e, probe, support=support, inner_loss=np.array(np.nan))
    result = Result(Run(evaluations=[e]))
    figure = result.plot("sparsity")
    assert list(figure.numbers["k"]) == [1, 4]
    assert figure.numbers["value"][0] < result.table.query("probe == 'few'").groupby("layer")["auroc"].mean().max()


def test_a_caption_speaks_only_of_marks_that_its_figure_has():
    bare, controlled = (Result(run).plot().caption for run in (Run(evaluations=[evaluation()]), full_run()))
    assert all(word in controlled and word not in bare for word in ("Shuffled", "baselines"))


@pytest.mark.parametrize("name", ["layers", "transfer", "slices", "gains", "pca"])
@pytest.mark.slow
def test_a_figure_fits_a_column_and_says_what_it_shows(name):
    where = {"model": "meta-llama/Llama-3.2-3B-Instruct", "family": "llama"}
    run = full_run(name="hatecheck", **where)
    if name == "transfer":
        run = Run(evaluations=[replace(e, **where) for e in transfer_run(models=1).real])
    elif name in ("slices", "gains"):
        e = one_hard_slice("a slice with a rather long name")
        run = Run(evaluations=[replace(e, train="hatecheck", eval="hatecheck", **where)])
    figure = Result(run).plot(name)
    figure.draw_without_rendering()
    titles = " ".join([figure.get_suptitle(), *(ax.get_title() for ax in figure.axes)]).lower()
    assert "llama-3.2-3b-instruct" in titles and "hatecheck" in titles
    assert re.search("accuracy|auroc|components", titles)
    assert figure.get_figwidth() <= 3.3 and min(t.get_fontsize() for t in figure.findobj(Text) if t.get_text()) >= 7
    drawn = figure.get_tightbbox()
    assert drawn.x0 >= 0 and drawn.x1 <= figure.get_figwidth()
    assert not any(key.get_window_extent().overlaps(ax.bbox) for key in figure.legends for ax in figure.axes)
    assert not any(ax.get_legend() for ax in figure.axes)
