"""What experiments hand over: plain frozen records, from which every table, test and figure is derived."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from probing_jax.data.task_names import SEVERAL_OUTPUTS
from probing_jax.support.findings import Finding

VARIANTS = ("site", "pooling", "revision")  # What tells apart several readings of one model.
BASELINE_LAYER = -1
PER_FIT = ("converged", "steps", "inner_loss", "penalty", "ended")  # The fields of `ProbeScores` about each fit.
DERIVED = ("choice_variance", "source", "probes_in")  # Fields that follow from the rest, and are not stored.
RECORDS = ("evaluations", "online", "patching", "interventions")  # The fields of `Run` that hold a model's records.


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbeScores:
    """One kind of probe, fitted for every seed, layer, fold and label.

    Attributes:
        logits: [seeds, layers, examples, outputs], each from the fit that held the example out. Outputs are labels,
            or classes for a multiclass task; for regression these are predictions. NaN where a fit diverged or its
            label had one class in training.
        linear: whether the probe is linear in the activations.
        kind, pooling: the probe's own, as in `Probe`.
        unpooled: the name of a probe that is this one but for its pooling; the same for all such.
        converged, steps: [seeds, layers, folds, labels]; anything that broadcasts to that is accepted.
        inner_loss: the same shape; validation loss on the inner split, NaN where the recipe has none. For
            regression it is in the target's squared units if the probe takes no steps, and else in its variance.
        penalty: the same shape; the chosen C or alpha, or NaN.
        ended: the same shape; an `Ending`, which format 1 did not record.
        fixed_steps: trained for a set number of steps, so that `converged` is expected to be false.
        approximate: a linear probe that is not solved to the optimum of a loss, so that a better one may exist.
        calibrated: whether the scores are logits, which a log loss needs.
        reads_tokens: a sequence probe, which sees more than any pooled one.
        metric: that of a probe of trees, whose `logits` are `WORD_SCORES`. Other probes share their evaluation's.
        directions: [layers, outputs, width] in the space of the raw activations, for a linear probe.
        support: the same shape, for a sparse probe: how many fits, of all seeds and folds, gave the feature a weight.
        choice_variance: [layers], where each is a choice among real ones: the share that this adds to the variance.
    """

    logits: np.ndarray
    linear: bool
    kind: str = ""
    pooling: str = "mean"
    unpooled: str = ""
    converged: np.ndarray = field(default_factory=lambda: np.array(True))
    steps: np.ndarray = field(default_factory=lambda: np.array(0))
    inner_loss: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    penalty: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    ended: np.ndarray = field(default_factory=lambda: np.array(0))
    fixed_steps: bool = False
    approximate: bool = False
    calibrated: bool = True
    reads_tokens: bool = False
    metric: str = ""
    directions: np.ndarray | None = None
    support: np.ndarray | None = None
    choice_variance: np.ndarray | float = 0.0


@dataclass(frozen=True, eq=False)
class ShadedText:
    """One example's tokens, with a probe's score [tokens] for each. `label` is shown beside them.

    With a `latent`, the scores are that latent's activations. The tokens of an image or a clip are its patches or
    frames, and `preview` is a data URI of it.
    """

    probe: str
    layer: int
    row: int
    tokens: Sequence[str]
    scores: np.ndarray
    label: str = ""
    preview: str = ""
    latent: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class OfModel:
    """`site`, `pooling` and `revision` are set only where a run has several."""

    model: str = "activations"
    site: str = ""
    pooling: str = ""
    revision: str = ""

    @property
    def variant(self) -> dict[str, str]:
        return {name: value for name in VARIANTS if (value := getattr(self, name))}

    @property
    def title(self) -> str:
        return f"{self.model} ({', '.join(self.variant.values())})" if self.variant else self.model


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(OfModel):
    """Probes trained on `train` and scored on the held-out examples of `eval`.

    Attributes:
        reading: the site, pooling and revision, wherever they are known. They tell apart runs that are combined later.
        control: "" for the real thing, or else one of a control's roles. A control has the `key` of the evaluation
            that it belongs to, and the `labels` that it was trained on. What reads no layer is at `BASELINE_LAYER`.
        classes: class names by index, for a binary (negative, positive) or multiclass task; may be empty.
        layers: true block numbers.
        depth, width: the model's number of blocks, and the features that a probe reads; 0 where unknown.
        heads: the head at each position of `layers`, which then repeat: every layers axis is one of `places`.
        rows: [examples] integer ids in the source, which identify an example across evaluations of one `eval`.
        positions, total: [examples] where they stand in their dataset, and its size, scored or not.
        labels: [examples, labels], NaN where missing. A multiclass task has one column of class indices.
        groups: [examples] ids of examples that are not independent, duplicate texts included.
        folds: [examples] the fold that held each example out, for the first seed; all 0 for a hold-out or a
            transfer. The folds axis of `ProbeScores` follows the sorted distinct values.
        split_folds: [seeds, examples] where each seed has folds of its own, with the ids of `folds`.
        columns: name -> [examples], carried over from the source. `sliced` names those to slice by.
        latents, reconstructed: of a sparse autoencoder, the texts that excite the chosen latents most; and by layer,
            the share of variance that it reconstructs.
        previews: row -> a data URI, for those images or clips that the report shows. Their names are the `texts`.
        table: name -> array, of a control that has more to keep than scores, or keeps only their metrics.
        slots: layer -> "a".."d", where layers were chosen by patching.
        components: [layers, shown, 2] some examples on the training set's first two principal components, or NaN.
        component_rows: [shown] their positions among the examples.
        notes: findings or whole sentences on what weakens the answer, such as truncation.
        source: where `eval` is another dataset, the same probes' evaluation on their own. A `Run` fills it in.
        probes_in: where the fitted probes are kept: their checkpoints, or an output folder.
    """

    experiment: str = "sweep"
    family: str = ""
    reading: Mapping[str, str] = field(default_factory=dict)
    train: str = "data"
    eval: str = "data"
    control: str = ""
    task: str
    label_names: Sequence[str]
    classes: Sequence[str] = ()
    layers: Sequence[int]
    heads: Sequence[int] | None = None
    depth: int = 0
    width: int = 0
    seeds: Sequence[int] = (0,)
    rows: np.ndarray
    positions: np.ndarray | None = None
    total: int = 0
    labels: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    split_folds: np.ndarray | None = None
    probes: Mapping[str, ProbeScores]
    texts: Sequence[str] | None = None
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    sliced: Sequence[str] = ()
    shaded: Sequence[ShadedText] = ()
    previews: Mapping[int, str] = field(default_factory=dict)
    latents: Sequence[ShadedText] = ()
    reconstructed: Sequence[float] = ()
    table: Mapping[str, np.ndarray] = field(default_factory=dict)
    slots: Mapping[int, str] = field(default_factory=dict)
    components: np.ndarray | None = None
    component_rows: np.ndarray | None = None
    notes: Sequence[Finding | str] = ()
    source: "Evaluation | None" = field(default=None, repr=False)
    probes_in: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        n, labels = len(self.rows), len(self.label_names)
        shapes = {"labels": (self.labels.shape, (n, labels)), "groups": (self.groups.shape, (n,))}
        shapes |= {name: (column.shape, (n,)) for name, column in {**self.columns, "folds": self.folds}.items()}
        for name, scores in self.probes.items():
            outputs = (len(self.classes) or scores.logits.shape[-1]) if self.task in SEVERAL_OUTPUTS else labels
            shapes[f"logits of {name}"] = scores.logits.shape, (len(self.seeds), len(self.layers), n, outputs)
        for name, (shape, expected) in shapes.items():
            if shape != expected:
                raise ValueError(f"{name} has shape {shape}, but the evaluation needs {expected}.")

    @property
    def key(self) -> tuple[str, ...]:
        """What an evaluation shares with its controls, and with nothing else in a run."""
        return self.experiment, self.model, self.train, self.eval, self.site, self.pooling, self.revision

    @cached_property
    def places(self) -> list[tuple[int, int | None]]:
        """The layer, and the head or None, at each position of the layers axis."""
        return [(int(layer), None if self.heads is None else int(self.heads[i])) for i, layer in enumerate(self.layers)]

    def place_columns(self, positions: Sequence[int] | np.ndarray | slice = slice(None)) -> dict[str, np.ndarray]:
        """The column "layer" of a table, and "head" if there are heads."""
        named = {"layer": self.layers, "head": self.heads}
        return {name: np.asarray(values)[positions] for name, values in named.items() if values is not None}

    @property
    def seed_folds(self) -> np.ndarray:
        """[seeds, examples]: the fold that held each example out."""
        same = np.broadcast_to(self.folds, (len(self.seeds), len(self.folds)))
        return same if self.split_folds is None else self.split_folds

    @property
    def seeds_by_split(self) -> list[slice]:
        """The seeds that share their folds: all of them, or each alone."""
        return [slice(None)] if self.split_folds is None else [slice(i, i + 1) for i in range(len(self.seeds))]

    @cached_property
    def fold_ids(self) -> np.ndarray:
        return np.unique(self.folds)

    def by_metric(self) -> dict[str, "Evaluation"]:
        """Itself for each metric that its probes have of their own, with those probes alone. Mostly there is none."""
        probes = group_by(self.probes.items(), lambda each: each[1].metric)
        return {name: replace(self, probes=dict(own)) if len(probes) > 1 else self for name, own in probes.items()}

    def per_fit(self, probe: str, item: str) -> np.ndarray:
        """One of `PER_FIT` at its full shape [seeds, layers, folds, labels]."""
        shape = (len(self.seeds), len(self.layers), len(self.fold_ids), len(self.label_names))
        return np.broadcast_to(getattr(self.probes[probe], item), shape)


@dataclass(frozen=True, kw_only=True)
class OnlineBlock(OfModel):
    """One block of an online code: a probe trained on `trained_on` examples spent `bits` on the next `size`.

    The first block, which costs log2(classes) bits an example, is left out. `accuracy` is for the learning curve.
    """

    train: str
    layer: int
    probe: str
    label: str
    trained_on: int
    size: int
    bits: float
    accuracy: float
    classes: int = 2
    head: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchingGrid:
    """Logit differences [layers, tokens] with one block output patched, and the layers ("a".."d") chosen from them."""

    model: str
    grid: np.ndarray
    tokens: Sequence[str]
    clean: float
    corrupted: float
    chosen: Mapping[str, int] = field(default_factory=dict)
    warning: str = ""


@dataclass(frozen=True, kw_only=True)
class InterventionEffect:
    """The mean `change` in P(answer 1) - P(answer 0) from one shift of the residual stream.

    `direction` is "probe" or "random", and `draw` numbers the random ones. `share` is the change over the natural gap
    between the classes; `low` and `high` are the 95% interval of `change`.
    """

    model: str
    train: str
    probe: str
    direction: str
    draw: int = 0
    strength: float
    change: float
    share: float
    low: float
    high: float


@dataclass(frozen=True)
class Failure:
    """A model or dataset that was skipped, and why."""

    name: str
    reason: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """Everything that one run found. `settings` are shown in the report, and `notes` among what weakens it."""

    evaluations: Sequence[Evaluation] = ()
    online: Sequence[OnlineBlock] = ()
    patching: Sequence[PatchingGrid] = ()
    interventions: Sequence[InterventionEffect] = ()
    failures: Sequence[Failure] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[Finding | str] = ()

    def __post_init__(self) -> None:
        def probes_of(e: Evaluation) -> tuple[object, ...]:
            return e.experiment, e.title, e.train, e.control, *e.places

        sources = {probes_of(e): e for e in self.evaluations if e.train == e.eval}

        def linked(e: Evaluation) -> Evaluation:
            source = sources.get(probes_of(e))
            return e if source is None or e.source or e.train == e.eval else replace(e, source=source)

        object.__setattr__(self, "evaluations", [linked(e) for e in self.evaluations])

    @property
    def recipe(self) -> str:
        """A study records only the flags that differ from their defaults, and does so with their dashes."""
        return self.settings.get("recipe", self.settings.get("--recipe", "default"))

    @property
    def real(self) -> list[Evaluation]:
        """The evaluations that are not controls."""
        return [e for e in self.evaluations if not e.control]

    def control(self, evaluation: Evaluation, kind: str) -> Evaluation | None:
        """The control of this kind that belongs to `evaluation`, if the run has it."""
        return next((e for e in self.evaluations if e.control == kind and e.key == evaluation.key), None)


P = ParamSpec("P")
T = TypeVar("T")
Record = TypeVar("Record", Evaluation, Run)


def remembered(function: Callable[Concatenate[Record, P], T]) -> Callable[Concatenate[Record, P], T]:
    """Keeps each result for as long as its evaluation or run lives. A result that held that would never go."""
    results: WeakKeyDictionary[Record, dict[object, T]] = WeakKeyDictionary()

    @wraps(function)
    def recall(e: Record, /, *args: P.args, **kwargs: P.kwargs) -> T:
        known, key = results.setdefault(e, {}), (args, *kwargs.items())
        if key not in known:
            known[key] = function(e, *args, **kwargs)
        return known[key]

    return recall


def group_by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
