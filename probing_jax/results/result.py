"""What every experiment returns. Matplotlib is imported only once a figure or a page is asked for."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from probing_jax.controls import registry
from probing_jax.errors import InputError
from probing_jax.probes.base import Probe
from probing_jax.probes.custom import Builder
from probing_jax.probes.fitted import FittedProbe
from probing_jax.report.caveats import caveats, findings
from probing_jax.report.figures.charts import AT_A_LAYER, charts
from probing_jax.report.summary import closing_table
from probing_jax.results.saved import load_probe
from probing_jax.scores import tables
from probing_jax.scores.columns import ColumnsLike, lined_up
from probing_jax.scores.combining import load_runs, narrowed
from probing_jax.scores.csv_files import write_csv
from probing_jax.scores.records import Evaluation, Run, ShadedText
from probing_jax.scores.storage import SCORES_FILE, save_run
from probing_jax.stats import comparison, ranking, selection, sides, slices, suspects
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import check_request
from probing_jax.support.files import StrPath
from probing_jax.support.findings import Finding
from probing_jax.support.phrases import listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PREDICTIONS_FILE = "predictions.csv"


def _tables() -> dict[str, Callable[[Run], pd.DataFrame]]:
    """What makes each table of the output folder."""
    return {
        "results": lambda run: tables.results_table(run.real),
        "comparisons": registry.comparisons,
        "controls": registry.controls_table,
        "ranking": lambda run: ranking.ranked(run)[0],
        "pairwise": lambda run: ranking.ranked(run)[1],
        "features": lambda run: tables.by_evaluation(run.real, tables.features_table),
        "slices": lambda run: tables.by_evaluation(filter(slices.has_slices, run.real), slices.slices),
        "suspects": lambda run: tables.by_evaluation(filter(suspects.can_dispute, run.real), suspects.suspects),
        "patching": tables.patching_table,
        "intervention": lambda run: tables.records_table(run.interventions),
        "failures": lambda run: tables.records_table(run.failures).reindex(columns=["name", "reason"]),
        **{name: make for control in registry.CONTROLS for name, make in control.tables().items()},
    }


def _table(name: str, what: str) -> cached_property[pd.DataFrame]:
    attribute = cached_property(lambda result: _tables()[name](result._run).copy())
    attribute.__doc__ = f"{what}, as in {name}.csv."
    return attribute


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Held-out scores and other findings, and the tables, tests and figures that follow from them.

    A table of something that was not run is empty.

    Attributes:
        folder: the output folder, if there is one.
        parts: the results of a study's further parts (`also`), by the names of their subfolders.
        message: what a dry run plans, or what the cache holds.
        complete: false if a model or dataset was skipped, which the same call would try again.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
    >>> result = probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"])
    >>> len(result.table), result.scores("mass_mean").shape
    (15, (3, 200))
    """

    _run: Run
    _: KW_ONLY
    _predictions: pd.DataFrame | None = None
    _evaluation: pd.DataFrame | None = None
    _shaded: Sequence[ShadedText] = ()
    folder: Path | None = None
    parts: Mapping[str, "Result"] = field(default_factory=dict)
    message: str = ""
    complete: bool = True

    table = _table("results", "One row per fit, evaluation set and label")
    controls = _table("controls", "The same for the controls and baselines")
    comparisons = _table("comparisons", "The tests between probes")
    all_layers = _table("all_layers", "The rows of `table` for each `method`: the best layer, a stack and a mix")
    layer_weights = _table("layer_weights", "Each layer's share in a stack or a mix")
    few_shot = _table("few_shot", "The rows of `table` for each number of `shots` and each `draw`")
    ranking = _table("ranking", "Several models in the order of their scores")
    pairwise = _table("pairwise", "The tests between those models")
    features = _table("features", "What sparse probes read, and how many folds agree on it")
    description_length = _table("description_length", "The bits that an online code needs for the labels")
    learning_curve = _table("learning_curve", "Accuracy by the number of training examples")
    patching = _table("patching", "The logit difference with each layer and token patched")
    intervention = _table("intervention", "How each shift changed the model's answer")
    failures = _table("failures", "What was skipped and why")

    @property
    def predictions(self) -> pd.DataFrame:
        """The scores of new texts, as in predictions.csv."""
        return pd.DataFrame() if self._predictions is None else self._predictions

    @property
    def evaluation(self) -> pd.DataFrame:
        """How the probes did on new texts, as in evaluation.csv."""
        return pd.DataFrame() if self._evaluation is None else self._evaluation

    @cached_property
    def warnings(self) -> list[str]:
        """Sentences on all that weakens the result."""
        return caveats(self._run)

    @cached_property
    def findings(self) -> list[Finding]:
        """The same as values, each with a `kind`, such as "at_chance" or "baseline_wins", and its `facts`."""
        return findings(self._run)

    @property
    def examples(self) -> pd.DataFrame:
        """The source row, group and fold of each example, in the order of `scores`, and the columns that were kept."""
        e = _only(self._evaluations())
        return tables.beside({"row": e.rows, "group": e.groups, "fold": e.folds}, e.columns)

    def scores(self, probe: str, seed: int | None = None) -> Float[np.ndarray, "layers examples *outputs"]:
        """Each example's logit (or prediction, or a word's head or depth) from the fit that held it out.

        Args:
            probe: its name in `table`.
            seed: by default the first.

        Returns:
            [layers, examples], or [layers, examples, labels or classes] where there are several. Heads add an axis
            after the layers. `examples` says which example each is.
        """
        e = _only(self._evaluations())
        check_request(e, probe)
        if seed is not None and seed not in e.seeds:
            raise InputError(f"There is no seed {seed} in this result. It has {listing(e.seeds)}.")
        logits = e.probes[probe].logits[0 if seed is None else list(e.seeds).index(seed)]
        if e.heads is not None:
            logits = logits.reshape(len(set(e.layers)), -1, *logits.shape[1:])
        one_each = e.task == "tree" or (logits.shape[-1] == 1 and e.task != "multilabel")
        return np.array(logits[..., 0] if one_each else logits)

    def compare(
        self,
        a: sides.Name,
        b: sides.Name,
        *,
        by: str = "probe",
        probe: str | Sequence[str] | None = None,
        metric: str | None = None,
        margin: float | None = None,
    ) -> comparison.Comparison:
        """Whether `a` is better than `b` on the same examples; by default in the run's metric.

        Args:
            a, b: with by="probe", also the baselines "majority", "length" and "bag_of_words"; and "stack" or "mix"
                ("stack of lda" for another probe than the linear one), against a probe at its best layer.
            by: what they are: "probe", "model", "revision", "site", "pooling", "layer", or "head" as (layer, head).
            probe: the probe that both use, or one for each; by default the linear one.
            metric: a metric of results.csv, such as "accuracy".
            margin: a difference that does not matter: by default 0.01, or for mse and mae 1% of a guess's error.

        Returns:
            The `difference` with its `interval`, `pvalue` and `verdict`, and the same `by_layer`.

        >>> import numpy as np, probing_jax
        >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
        >>> result = probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"])
        >>> result.compare(1, 2, by="layer").verdict, result.compare("mass_mean", "majority").verdict
        ('better', 'better')
        """
        self._evaluations()
        blind = partial(registry.is_blind, self._run)
        rivals = partial(registry.rivals, self._run)
        return sides.compare_by(self._run, a, b, by, probe, metric, margin, blind=blind, rivals=rivals)

    def slices(self, columns: ColumnsLike | None = None, *, probe: str | None = None) -> pd.DataFrame:
        """Each probe's scores within each value of each column, tested against the rest.

        Args:
            columns: a table or dict of [examples] values, or the names of columns that the run kept. By default the
                run's `slice_columns` and the label, as in slices.csv.
            probe: by default all.

        >>> import numpy as np, probing_jax
        >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
        >>> result = probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"])
        >>> result.slices({"early": np.arange(200) < 50})["n"].tolist()
        [150, 50]
        """

        def table(e: Evaluation) -> pd.DataFrame:
            if probe is not None:
                check_request(e, probe)
            found = slices.slices(e) if columns is None else slices.slices_by(e, lined_up(e, columns))
            return found[found["probe"] == probe] if probe and len(found) else found

        return tables.by_evaluation(self._evaluations(), table)

    def suspects(self, probe: str | None = None) -> pd.DataFrame:
        """The examples whose label the probe confidently disputes, as in suspects.csv: the most confident first.

        Args:
            probe: by default the one that scores best.
        """
        if not any(map(suspects.can_dispute, self._evaluations())):
            raise InputError("Suspect labels need classes, and probes that were scored on their own dataset.")
        return tables.by_evaluation(self._run.real, lambda e: suspects.suspects(e, probe))

    def best_layer(self, probe: str | None = None, *, metric: str | None = None) -> selection.BestLayer:
        """The layer and head to use, and a held-out score that the choice does not flatter.

        Args:
            probe: by default the linear one.
            metric: of the score, by default the run's. It does not change the choice.

        Returns:
            The `layer` and `head`, with the `score` of choosing them this way and its 95% `interval`.

        >>> import numpy as np, probing_jax
        >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
        >>> best = probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"]).best_layer()
        >>> best.layer, best.metric, best.score > 0.9
        (1, 'auroc', True)
        """
        e = _only(self._evaluations())
        return selection.best_layer(e, probe or reference_probe(e), metric)

    def select(
        self,
        *,
        experiment: str | None = None,
        model: str | None = None,
        train: str | None = None,
        eval: str | None = None,
        site: str | None = None,
        pooling: str | int | None = None,
        revision: str | None = None,
    ) -> "Result":
        """The evaluations of one experiment, model, training set, evaluation set, site, pooling or revision.

        Each argument is a value of the column of that name in `table`.

        >>> import numpy as np, probing_jax
        >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
        >>> result = probing_jax.sweep({"a": x, "b": x[::-1]}, x[0, :, 0] > 0, probes=["mass_mean"])
        >>> result.select(model="b").best_layer().layer
        2
        """
        wanted = {"experiment": experiment, "model": model, "train": train, "eval": eval}
        wanted |= {"site": site, "pooling": None if pooling is None else str(pooling), "revision": revision}
        return Result(narrowed(self._run, wanted))

    def probe(
        self,
        probe: str | Probe | Builder | None = None,
        layer: int | str = "best",
        *,
        fold: int | None = None,
        head: int | None = None,
        builder: Builder | Probe | None = None,
    ) -> FittedProbe:
        """A fitted probe, as `load_probe` gives it, whether or not the run had an output folder.

        Args:
            probe: its name in `table`, or the spec that was fitted; by default the linear one.
            layer: a block number, "best", "stack" or "mix".
            fold: take the probe that held out this fold, and not the mean logit of all.
            head: of that layer, where heads were probed.
            builder: that of a `Custom` probe.

        >>> import numpy as np, probing_jax
        >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
        >>> probe = probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"]).probe("mass_mean", layer=1)
        >>> probe.predict_proba(x[1]).shape
        (200, 2)
        """
        e = _only(list({(e.experiment, e.title, e.train): e for e in self._evaluations()}.values()), "eval")
        whose: dict[str, Any] = {"model": e.model, "dataset": e.train, "experiment": e.experiment, **e.variant}
        probe = probe or (None if builder else reference_probe(e))
        return load_probe(e.probes_in, layer, probe, fold=fold, head=head, builder=builder, **whose)

    def plot(
        self, name: str = "layers", *, metric: str | None = None, layer: int | None = None, head: int | None = None
    ) -> "Figure":
        """One of the report's figures, as a Matplotlib figure with the table that it shows in `numbers`.

        Args:
            name: as in figures/, such as "layers", "pca" or "confusion". Of several of a kind, that gives the first.
            metric: for a figure of scores; by default the run's.
            layer, head: for "pca" and "confusion"; by default the best.

        >>> import numpy as np, probing_jax
        >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
        >>> result = probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"])
        >>> int(result.plot("confusion", layer=0).numbers["n"].sum())
        200
        """
        from probing_jax.report.figures.forms import draw

        kind = name.partition("-")[0]
        if (layer is not None and kind not in AT_A_LAYER) or (layer is None and head is not None):
            raise InputError(f"Only {' and '.join(map(repr, AT_A_LAYER))} take a layer, and a head only with one.")
        for found in charts(self._run, metric, kind, layer=layer, head=head):
            if name in (found.name, found.kind):
                return draw(found.chart)
        known = listing((found.name for found in charts(self._run)), 30)
        raise InputError(f"This result has no figure {name!r}. It has {known or 'none'}.")

    def save(self, folder: StrPath) -> Path:
        """Writes the tables, figures and report into a folder that holds no results yet; returns the report's path."""
        csvs = (f"{name}.csv" for name in (*_tables(), "summary", "evaluation"))
        for name in (SCORES_FILE, _PREDICTIONS_FILE, *csvs, "summary.tex", "report.html", "figures"):
            if (Path(folder).expanduser() / name).exists():
                raise InputError(f"{folder} already holds {name}, which would be overwritten. Give a new folder.")
        return self._write(Path(folder).expanduser())

    def __repr__(self) -> str:
        scored = "" if self._predictions is None else f"{len(self._predictions):,} scores of new texts."
        return "\n".join(filter(None, [self.message, scored, closing_table(self._run)]))

    def _repr_html_(self) -> str | None:
        from probing_jax.report.page import fragment

        return fragment(self._run) if not self.message and self._predictions is None else None

    def _write(self, folder: Path) -> Path:
        """Each file appears whole or not at all. The scores come first, since the rest can be made again from them."""
        if self._predictions is not None:
            write_csv(self._predictions, folder / _PREDICTIONS_FILE)
            if len(self.evaluation):
                write_csv(self.evaluation, folder / "evaluation.csv")
            if self._shaded:
                from probing_jax.report.shading import write_shaded

                write_shaded(self._shaded, folder)
            return folder / _PREDICTIONS_FILE
        from probing_jax.report.page import write_report

        save_run(self._run, folder)
        for name, make in _tables().items():
            if len(table := make(self._run)) or name in ("results", "comparisons"):
                write_csv(table, folder / f"{name}.csv")
        if not self._run.failures:  # An earlier attempt's have been made good.
            (folder / "failures.csv").unlink(missing_ok=True)
        return write_report(self._run, folder)

    def _evaluations(self) -> list[Evaluation]:
        if not self._run.real:
            raise InputError("This result holds no probe scores. Run a sweep or a transfer to get some.")
        return self._run.real


def _only(evaluations: Sequence[Evaluation], *ignored: str) -> Evaluation:
    if len(evaluations) > 1:
        origins = tables.stacked([pd.DataFrame(map(tables.origin_columns, evaluations))]).drop(columns=list(ignored))
        choice = ", ".join(f"{name}=..." for name in origins if origins[name].nunique() > 1)
        raise InputError(
            f"This result holds {len(evaluations)} evaluations. Pick one with .select({choice}); .table lists them."
        )
    return evaluations[0]


def load_results(*folders: StrPath) -> Result:
    """The result in an output folder, or those of several folders as one analysis.

    Args:
        folders: each the `output_dir` of a finished run, of this release or an earlier one.

    >>> import numpy as np, probing_jax
    >>> x = np.random.default_rng(0).normal(size=(3, 200, 8))
    >>> _ = probing_jax.sweep(x, x[1, :, 0] > 0, probes=["mass_mean"], output_dir="first")
    >>> len(probing_jax.load_results("first").table)
    15
    """
    if not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise InputError("load_results takes output folders, each as an argument of its own: load_results(*folders).")
    return Result(load_runs(folders))
