"""Which probes are fitted, and how."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag
from probing_jax.settings.kinds import numbers

if TYPE_CHECKING:
    from probing_jax.probes.base import Probe


@dataclass(frozen=True, kw_only=True, eq=False)
class ProbeSettings(Settings):
    """The probes. Each further setting goes to those that have a field of its name."""

    title = "Probes"

    probes: Sequence["str | Probe"] | None = flag(
        kinds.CHOICES,
        "Of logistic, mlp, mass_mean, lda, ridge, linear, sparse; ccs and pca on contrast pairs; attention, multimax "
        "and rolling on tokens; bilinear on two spans; distance and depth on trees, where they are the default; "
        "and MODULE:BUILDER for a Flax module of your own. By default logistic and mlp.",
        key=True,
    )
    solver: str | None = flag(
        kinds.choice("exact", "gradient"), "Solve the logistic probe to its optimum, or train it by gradient steps."
    )
    C: Sequence[str] = flag(
        kinds.NUMBERS, "Inverse penalties of the exact logistic probe; by default chosen for each fit.", ()
    )
    l1_ratio: Sequence[str] = flag(kinds.NUMBERS, "Shares of that penalty that are L1; 1 is the lasso.", ())
    k: Sequence[str] = flag(kinds.NUMBERS, "How many features the sparse probe reads.", ())
    rank: Sequence[str] = flag(kinds.NUMBERS, "Ranks of the bilinear, distance and depth probes.", ())
    max_steps: int | None = flag(kinds.INTEGER, "The most steps of the exact solver.")
    alpha: Sequence[str] = flag(
        kinds.NUMBERS, "Penalties of the ridge probe; by default chosen on the inner split.", ()
    )
    shrinkage: Sequence[str] = flag(
        kinds.NUMBERS, "Shrinkages of the lda probe; by default chosen on the inner split.", ()
    )
    class_weight: str | None = flag(
        kinds.choice("none", "balanced", "folds"), "Weights by class; folds is the concepts paper's rule."
    )
    hidden: int | None = flag(kinds.INTEGER, "The MLP's hidden units; 0 for the width of the activations.")
    dropout: float | None = flag(kinds.NUMBER, "The MLP's dropout.")
    bias: bool | None = flag(kinds.SWITCH, "Whether a gradient-trained linear probe has a bias.")
    scaling: str | None = flag(
        kinds.choice("robust", "standardise", "centre", "none"), "Of the features, for every probe."
    )
    whiten: bool | None = flag(kinds.SWITCH, "Partly whiten the features while the MLP trains.")
    linear_skip: bool | None = flag(
        kinds.SWITCH, "Mix a linear fit into the MLP, as far as the inner split favours it."
    )
    loss: str | None = flag(kinds.choice("standard", "double_sigmoid"), "double_sigmoid is the concepts paper's.")
    optimizer: str | None = flag(kinds.choice("adamw", "salsa"), "salsa finds its own step size.")
    learning_rate: float | None = flag(kinds.NUMBER, "Of AdamW.")
    schedule: str | None = flag(
        kinds.choice("constant", "cosine"), "Of the learning rate. cosine anneals it to zero over the epochs."
    )
    weight_decay: float | None = flag(kinds.NUMBER, "Decoupled, as in AdamW.")
    epochs: int | None = flag(kinds.INTEGER, "The most passes over the training rows.")
    batch_size: int | None = flag(kinds.INTEGER, "Rows in a step; 0 for all.")
    patience: int | None = flag(kinds.INTEGER, "Stop after this many epochs without a gain; 0 never stops early.")
    min_delta: float | None = flag(kinds.NUMBER, "The fall in validation loss that counts as a gain.")
    keep_best: bool | None = flag(kinds.SWITCH, "Keep the best epoch's weights, not the last.")

    @property
    def overrides(self) -> dict[str, Sequence[object]]:
        """The values of each setting that is given. Several make as many probes."""
        given = self.given(*(name for name in self.flags() if name not in ("probes", "solver")))
        if given.get("class_weight") == "none":
            given["class_weight"] = None
        lists = {name: numbers(name, value) if isinstance(value, tuple) else [value] for name, value in given.items()}
        counts = lists.keys() & {"k", "rank"}
        return lists | {name: [int(each) if each.is_integer() else each for each in lists[name]] for name in counts}
