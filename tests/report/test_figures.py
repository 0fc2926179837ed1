import pytest

from probing_jax.errors import InputError
from probing_jax.outputs.result import Result
from probing_jax.scores.records import Run
from tests.scores.examples import evaluation, with_scores


@pytest.mark.parametrize("layers", [1, 3])
def test_a_figure_of_log_loss_shows_only_probes_with_logits(layers):
    def shown(skill, metric):
        e = with_scores(evaluation(layers=layers, skill=skill), "ridge", calibrated=False)
        return Result(Run(evaluations=[e])).plot(metric=metric).axes[0].get_legend_handles_labels()[1]

    assert shown({"lda": 2, "ridge": 2}, "auroc") == ["lda", "ridge"]
    assert shown({"lda": 2, "ridge": 2}, "log_loss") == ["lda"]
    with pytest.raises(InputError, match="not logits"):
        shown({"ridge": 2}, "log_loss")
