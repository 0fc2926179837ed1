from dataclasses import replace

from probing_jax.scores.nameless import told_apart
from probing_jax.scores.records import Run
from tests.scores.examples import evaluation


def test_nameless_datasets_are_named_after_their_folders_only_where_they_differ():
    e = replace(evaluation(), train="data", eval="data")
    other, named = replace(e, labels=1 - e.labels), replace(e, train="code", eval="code")

    def names(*evaluations):
        runs = told_apart([Run(evaluations=[each]) for each in evaluations], "abcd")
        return [run.real[0].train for run in runs if run.real[0].train == run.real[0].eval]

    assert names(e, replace(e, model="another"), named) == ["data", "data", "code"]
    assert names(e, other, replace(e, model="another"), named) == ["data (a)", "data (b)", "data (a)", "code"]
