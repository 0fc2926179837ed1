from dataclasses import replace
from typing import ClassVar

from probing_jax.controls import registry
from probing_jax.controls.base import Control, Look
from probing_jax.results.result import Result
from probing_jax.scores.records import Run
from probing_jax.support.findings import Finding
from tests.scores.examples import evaluation


class Noisy(Control):
    name = "noisy"
    roles = ("noisy",)
    question = "Does noise matter?"
    sentences: ClassVar = {"fragile": "The {probe} probe is fragile."}

    def answer_each(self, run, e):
        yield "It does."

    def findings(self, run, e, probe):
        yield Finding("fragile", {"probe": probe})

    def look(self, role, probe):
        return Look(f"{probe}, noisy", "--")


def test_a_new_control_reaches_the_table_the_report_and_the_figure_from_the_registry_alone():
    e = evaluation()
    registry.CONTROLS.append(Noisy())
    try:
        result = Result(Run(evaluations=[e, replace(e, control="noisy")]))
        assert result.warnings == ["The logistic probe is fragile."] and "Does noise matter? It does." in repr(result)
        assert set(result.controls["control"]) == {"noisy"} and "mlp, noisy" in set(result.plot().numbers["series"])
    finally:
        registry.CONTROLS.pop()
