"""Does it take a model? What the majority class, an example's size, and its words, pixels or spectrum predict.

They use the probes' own splits. Word counts are sparse, which scikit-learn fits faster than a dense trainer can.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_matrix, hstack, spmatrix
from threadpoolctl import threadpool_limits

from probing_jax.activations.layers import Place
from probing_jax.controls.base import Control, Job, Look, clearly_above_chance, unbeaten
from probing_jax.controls.mdl import code_length
from probing_jax.controls.media_features import media_features
from probing_jax.scores.readout import evaluation
from probing_jax.scores.records import BASELINE_LAYER, Evaluation, ProbeScores, Run
from probing_jax.solvers.fits import Task
from probing_jax.solvers.parsing import WORD_SCORES, word_scores
from probing_jax.stats.comparison_table import reference_probe
from probing_jax.stats.estimates import Side, default_metric
from probing_jax.stats.sides import at_best
from probing_jax.support.findings import Finding
from probing_jax.train.plan import Fit, Plan

Scores = dict[str, Float[np.ndarray, "examples outputs"]]
FeatureMatrix: TypeAlias = np.ndarray | spmatrix

_PENALTIES = (1.0, 10.0, 100.0)  # C, for TF-IDF rows of unit length.
_TUNED = ("bag_of_words", "pixels", "mel_spectrogram")
_ABSENT = -30.0  # The logit of a class that the training rows lack.
_KNOWN: WeakKeyDictionary[Fit, Scores] = WeakKeyDictionary()  # By a plan's first fit, which all models and sites share.
_LOOKS = {
    "majority": Look("majority", ":", "|"),
    "length": Look("text length", "-.", "x"),
    "bag_of_words": Look("bag of words", (0, (6, 2)), "+"),
    "image_size": Look("image size", "-.", "x"),
    "pixels": Look("pixels", (0, (6, 2)), "+"),
    "duration": Look("duration", "-.", "x"),
    "mel_spectrogram": Look("mel spectrogram", (0, (6, 2)), "+"),
    "chain": Look("chain", "-.", "x"),
    "chain_depth": Look("first word as root", "-.", "x"),
}
_CHAINS = {"chain": "uuas", "chain_depth": "root_accuracy"}  # The tree in which each word heads the next.


class Baselines(Control):
    name = "baselines"
    roles = ("baseline",)
    takes_trees = True
    caption = "Grey marks are baselines, which never see the model."
    sentences: ClassVar = {
        "baseline_unbeaten": (
            "The {probe} probe does not clearly beat the {baseline} baseline, which never sees the model."
        ),
        "baseline_wins": "The {baseline} baseline, which never sees the model, beats the {probe} probe.",
        "only_baseline_works": (
            "The {baseline} baseline does beat chance, so the examples show the label and the activations miss it. "
            "Check the layers, the pooling and the order of the rows."
        ),
    }

    def run(self, job: Job) -> Run:
        plan, places = job.plan, [Place(BASELINE_LAYER)]
        logits = baseline_scores(plan)
        scores = {
            name: ProbeScores(logits=each[None, None], linear=True, metric=_CHAINS.get(name, ""))
            for name, each in logits.items()
        }
        found = [evaluation(plan, view, job.origin, scores, places, plan.seeds[:1], "baseline") for view in plan.views]
        return Run(evaluations=found)

    def rivals(self, run: Run, e: Evaluation) -> dict[str, Side]:
        baseline = run.control(e, "baseline")
        return {name: Side(baseline, name) for name in baseline.probes} if baseline else {}

    def findings(self, run: Run, e: Evaluation, probe: str) -> Iterator[Finding]:
        for name, rival in self.rivals(run, e).items():
            facts = {"baseline": _LOOKS[name].label}
            if probe and default_metric(e, probe) != default_metric(*rival):
                probe = reference_probe(e.by_metric()[default_metric(*rival)])
            if not probe and clearly_above_chance(rival):
                yield Finding("only_baseline_works", facts)
            elif probe and unbeaten(c := at_best([(Side(e, probe), rival)], probe, name)):
                yield Finding(
                    "baseline_wins" if c.verdict == "worse" else "baseline_unbeaten", facts | {"probe": probe}
                )

    def look(self, role: str, probe: str) -> Look:
        return _LOOKS[probe]


def baseline_scores(plan: Plan) -> Scores:
    """Held-out logits of each baseline. Without texts, images or clips there is only the majority."""
    if plan.fits[0] not in _KNOWN:
        with threadpool_limits(1):  # Threads slow these small fits down several times.
            _KNOWN[plan.fits[0]] = _chains(plan) if plan.task.kind == "tree" else _fit(plan)
    return _KNOWN[plan.fits[0]]


def _chains(plan: Plan) -> Scores:
    rows = np.unique(np.concatenate([fit.test for fit in plan.splits]))
    trees = plan.trees.take(rows)
    paths = np.arange(1, trees.ids.max()) < trees.ids[:, None]  # As `ancestors` would give them.
    scores = {}
    for name, metric in _CHAINS.items():
        if any(probe.traits.metric == metric for probe in plan.probes.values()):
            scores[name] = np.full((len(plan.folds), len(WORD_SCORES)), np.nan, np.float32)
            scores[name][rows] = word_scores(metric, paths, trees)
    return scores


def _fit(plan: Plan) -> Scores:
    task, targets = plan.task, plan.targets[0]
    features_for, scores = _featuriser(plan), {}
    for fit in plan.splits:
        features = features_for(fit.train)
        for name in ("majority", *features):
            if name not in scores:
                scores[name] = np.full((len(targets), task.labels, task.classes), np.nan, targets.dtype)
        for label, y in enumerate(targets.T):
            train, validation = (rows[~np.isnan(y[rows])] for rows in (fit.train, fit.validation))
            if len(np.unique(y[train])) < 2:
                continue
            scores["majority"][fit.test, label] = _prior(task, y[train])
            for name, x in features.items():
                c = _choose_penalty(task, x, y, train, validation) if name in _TUNED else 1.0
                scores[name][fit.test, label] = _predict(task, c, x[train], y[train], x[fit.test])
    return {name: values.reshape(len(targets), -1) for name, values in scores.items()}


def _featuriser(plan: Plan) -> Callable[[np.ndarray], Mapping[str, FeatureMatrix]]:
    """Gives each baseline's features of all examples, scaled by some training rows."""
    if all(data.media is not None for data in plan.datasets):
        return partial(
            media_features, [each for data in plan.datasets if data.media is not None for each in data.media]
        )
    if not all(data.texts for data in plan.datasets):  # A file's name is no text, and often holds its label.
        return lambda train: {}
    # The words of a sentence share its text, so a span's baselines read the span alone.
    lengths, words = _counts([text for data in plan.datasets for text in data.words or data.shown])
    if plan.train.second_spans is not None:
        seconds = (replace(data, spans=data.second_spans).words or () for data in plan.datasets)
        more_lengths, more_words = _counts([text for own in seconds for text in own])
        lengths, words = np.hstack([lengths, more_lengths]), hstack([words, more_words], format="csr")
    return partial(_features, lengths, words)


def _counts(texts: Sequence[str]) -> tuple[np.ndarray, csr_matrix]:
    """Each text's log lengths and its words, which all folds share."""
    from sklearn.feature_extraction.text import CountVectorizer

    lengths = np.log1p([[len(text), len(text.split())] for text in texts])
    return lengths, CountVectorizer(token_pattern=r"\w+|[^\w\s]").fit_transform(texts)


def _features(lengths: np.ndarray, words: csr_matrix, train: np.ndarray) -> dict[str, FeatureMatrix]:
    """With the scales, the vocabulary and the document frequencies of the training rows alone."""
    from sklearn.feature_extraction.text import TfidfTransformer

    lengths = (lengths - lengths[train].mean(0)) / np.maximum(lengths[train].std(0), 1e-3)
    words = words[:, np.unique(words[train].indices)]
    return {"length": lengths, "bag_of_words": TfidfTransformer(sublinear_tf=True).fit(words[train]).transform(words)}


def _prior(task: Task, y: np.ndarray) -> np.ndarray:
    if task.kind == "regression":
        return y.mean(keepdims=True)
    logs = np.log(np.maximum(np.bincount(y.astype(int), minlength=task.classes) / len(y), np.exp(_ABSENT)))
    return logs if task.kind == "multiclass" else np.diff(logs)


def _choose_penalty(task: Task, x: FeatureMatrix, y: np.ndarray, train: np.ndarray, validation: np.ndarray) -> float:
    inner = np.setdiff1d(train, validation)
    if not len(validation) or len(np.unique(y[inner])) < 2:
        return _PENALTIES[1]

    def loss(c: float) -> float:
        predicted = _predict(task, c, x[inner], y[inner], x[validation])
        if task.kind == "regression":
            return float(np.square(predicted[:, 0] - y[validation]).sum())
        return code_length(predicted, y[validation], len(inner))[0]

    return min(_PENALTIES, key=loss)


def _predict(task: Task, c: float, x: FeatureMatrix, y: np.ndarray, held_out: FeatureMatrix) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression, Ridge

    if task.kind == "regression":
        mean, spread = y.mean(), y.std()  # So that the solver's tolerance does not depend on the units.
        return mean + spread * Ridge(alpha=1 / c).fit(x, (y - mean) / spread).predict(held_out)[:, None]
    model = LogisticRegression(max_iter=2000)
    penalty = {"alpha": 1 / c} if "alpha" in model.get_params() else {"C": c}  # Scikit-learn 1.10 deprecates C.
    model.set_params(**penalty).fit(x, y)
    decision = model.decision_function(held_out).reshape(held_out.shape[0], -1)
    if task.kind == "binary":
        return decision
    logits = np.full((len(decision), task.classes), _ABSENT)
    logits[:, model.classes_.astype(int)] = np.c_[np.zeros(len(decision)), decision][:, -len(model.classes_) :]
    return logits
