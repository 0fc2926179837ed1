"""What the driver, the tables, the report and the figures ask of a control."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from probing_jax.activations.layers import Activations, Place
from probing_jax.backend.compute import Compute
from probing_jax.probes.base import Probe
from probing_jax.scores.charts import Chart, Curves
from probing_jax.scores.readout import Origin, read_evaluations
from probing_jax.scores.records import Evaluation, Run
from probing_jax.stats.comparison import Comparison
from probing_jax.stats.estimates import Side, chance, default_metric, estimate
from probing_jax.support.findings import Finding
from probing_jax.train.outcomes import LayerOutcome
from probing_jax.train.plan import Plan


class Job(NamedTuple):
    """What a control has at hand once the real probes are fitted.

    Attributes:
        plan, x, origin: the real fits, their activations, and where those come from.
        untrained: the activations of the same model with random weights, if they were read.
        best: the place at which a probe scored highest.
        fit: trains a plan on activations. With a name it keeps checkpoints in a folder of that name, and resumes. A
            fourth argument says what to keep of each place's outcome, as in `fit_or_resume`.
        real: the real probes' evaluation of each view.
        store, compute: the real probes' checkpoints, and how the machine may be used.
    """

    plan: Plan
    x: Activations
    origin: Origin
    untrained: Activations | None
    best: Place
    fit: Callable[..., list[LayerOutcome]]
    real: Sequence[Evaluation]
    store: Any
    compute: Compute

    def scores(self, plan: Plan, x: Activations, name: str | None) -> list[Evaluation]:
        """Fits a plan, and gives an evaluation for each role of its fits."""
        return list(read_evaluations(plan, self.fit(plan, x, name), x, self.origin))


class Look(NamedTuple):
    """A control's probe in tables and figures: its name, and its Matplotlib line style and marker."""

    label: str
    line: Any
    marker: str = "o"


class Control:
    """A subclass sets `name` and `roles`, and gives its fits in `plan`, and overrides what it has to say.

    Its scores are in controls.csv anyway. It is asked for answers and findings only where it ran.

    Attributes:
        name: as in `--controls`.
        flag: the setting of a plan that asks for it instead. It then has its own tables, in place of controls.csv.
        roles: the values of `Evaluation.control` under which its scores are recorded.
        question: the heading of its answers in the report.
        sentences: the wording of each kind of finding that it makes, as a format string over the finding's facts.
        caption: a sentence under a figure that shows it.
        figure: the title of a figure by layer that is its own. Without one, its curves join the real probes'.
        selectivity: whether controls.csv gives the real fit's score minus its own.
        takes_trees: whether it can work on a tree task.
    """

    name: ClassVar[str]
    flag: ClassVar[str] = ""
    roles: ClassVar[tuple[str, ...]] = ()
    question: ClassVar[str] = ""
    sentences: ClassVar[Mapping[str, str]] = {}
    caption: ClassVar[str] = ""
    figure: ClassVar[str] = ""
    selectivity: ClassVar[bool] = False
    takes_trees: ClassVar[bool] = False

    def is_baseline(self, plan: Plan) -> bool:
        """Whether "baselines" asks for it too."""
        return False

    def obstacle(self, plan: Plan) -> str | None:
        """Why it cannot work here, to follow "The NAME control". It is then refused, or left out of "all"."""
        return None

    def cautions(self, plan: Plan) -> Iterable[Finding]:
        """What it will leave undone or cannot show, known before anything is fitted."""
        return ()

    def plan(self, real: Plan) -> Plan | None:
        """Its fits, on the real fits' activations. Most are `real.refitted(role, labels)`."""
        return None

    def run(self, job: Job) -> Run:
        """Its scores. Override this where they are not those of `plan`."""
        plan = self.plan(job.plan)
        return Run(evaluations=job.scores(plan, job.x, self.name) if plan else [])

    def count_fits(self, real: Plan, places: int) -> int:
        """For a dry run."""
        plan = self.plan(real)
        return places * len(plan.fits) * len(plan.probes) if plan else 0

    def answer_each(self, run: Run, e: Evaluation) -> Iterable[str]:
        """Paragraphs on one real evaluation."""
        return ()

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterable[Finding]:
        """What weakens the result of `e`, in which `probe` is the simplest that beats chance, or else ""."""
        return ()

    def rivals(self, run: Run, e: Evaluation) -> Mapping[str, Side]:
        """What stands beside the probes in the main table, by the names that `compare` takes."""
        return {}

    def comparisons(self, run: Run, e: Evaluation) -> Iterable[Comparison]:
        """Further rows of comparisons.csv, with its name as their scope."""
        return ()

    def is_blind(self, run: Run, e: Evaluation, a: str, b: str) -> bool:
        """Whether it shows that a difference between these two probes could not have been seen."""
        return False

    def look(self, role: str, probe: str) -> Look | None:
        """None leaves these scores out of the figures."""
        return None

    def tables(self) -> Mapping[str, Callable[[Run], pd.DataFrame]]:
        """What makes each further table of the output folder, by its name. Empty ones are not written."""
        return {}

    def charts(self) -> Mapping[str, Callable[[Run], Iterable[Chart]]]:
        """The same for each further kind of figure."""
        return {}


def clearly_above_chance(side: Side) -> bool:
    """Over all layers, and at the level of 0.1%, since a run may hold hundreds of controls."""
    low, _ = estimate(*side, default_metric(*side)).mean().interval(0.001)
    return bool(low[0] > chance(side.e, default_metric(*side)))


def unbeaten(c: Comparison | None) -> bool:
    return c is not None and c.verdict != "better" and not np.isnan(c.difference)


def reads_one_vector(probe: Probe) -> bool:
    return not (probe.traits.tokens or probe.traits.pairs)


def linear_probes(plan: Plan) -> dict[str, Probe]:
    return {name: probe for name, probe in plan.probes.items() if probe.traits.linear and reads_one_vector(probe)}


def learning_curve(numbers: pd.DataFrame, x: str, y: str, **options: Any) -> Curves:
    """A score against a number of training examples, which is in the column `x`."""
    return Curves(title=f"learning curve: {y} by {x}", numbers=numbers, x=x, y=y, log=True, **options)
