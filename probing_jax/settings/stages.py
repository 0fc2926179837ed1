"""The settings of each stage of a study. Every field is a flag, so --help reads this, and it must import quickly."""

# ruff: noqa: RUF009  (`flag` makes a dataclass field.)

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from probing_jax.activations.extraction import AUTO, Extraction
from probing_jax.backend.compute import PRECISIONS, Compute
from probing_jax.data.task_names import TASKS
from probing_jax.errors import InputError
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag
from probing_jax.settings.kinds import layer_numbers, numbers
from probing_jax.settings.recipes import RECIPES

if TYPE_CHECKING:
    from probing_jax.probes.base import Probe

EXPERIMENTS = ("sweep", "transfer", "patching", "intervene", "score", "combine")
LAYER_RULES = ("patching", "paper")
COLUMNS = ("text_column", "label_columns", "group_column", "split_column", "task", "positive", "sheet")
LAYOUTS = ("span_column", "turn_columns", "text_format", "pair_columns", "choice_column")
FOR_TEXTS = ("text_column", "sheet", *LAYOUTS)  # The options that texts without labels have.

Sources = Sequence[object] | Mapping[str, object]
"""Names, paths or the things themselves. A dict gives each the name that it has in the results."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ExperimentSettings(Settings):
    """What to run, and on what."""

    title = "Experiment"

    experiment: Sequence[str] = flag(
        kinds.TEXTS, f"What to run, in order: {', '.join(EXPERIMENTS)}.", ("sweep",), key=True
    )
    recipe: str = flag(kinds.choice(*RECIPES), "A named set of settings, which flags override.", "default")
    models: Sources = flag(kinds.SOURCES, "Hub names, folders, or openai:NAME.", (), key=True)
    datasets: Sources = flag(
        kinds.SOURCES, "Built-in names or files; NAME:groups probes for identity groups.", (), key=True
    )
    eval_datasets: Sources = flag(kinds.SOURCES, "What a transfer is scored on; by default --datasets.", ())
    activations: object = flag(kinds.DATA, "An .npy, .npz or .safetensors file, in place of models and datasets.")
    labels: object = flag(kinds.DATA, "The labels for --activations: an array or a table.")
    runs: Sequence[str] = flag(
        kinds.TEXTS, "Output folders whose probes score new texts, or whose results are combined.", ()
    )
    also: Sequence[str] = flag(
        kinds.TEXTS, "Flagfiles that each run afterwards on top of these flags, into a subfolder.", (), local=True
    )

    def __post_init__(self) -> None:
        if not self.experiment or not set(self.experiment) <= set(EXPERIMENTS):
            known = ", ".join(EXPERIMENTS)
            raise InputError(f"Unknown experiment in {list(self.experiment)}. Choose --experiment among {known}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class DataSettings(Settings):
    """How files become datasets."""

    title = "Your files"

    text_column: str | None = flag(kinds.NAME, "The column of texts, where it is not obvious.", key=True)
    label_columns: Sequence[str] = flag(kinds.NAMES, "The columns of labels, where they are not obvious.", (), key=True)
    group_column: str | None = flag(
        kinds.NAME,
        "Rows with the same value here share a fold. By default a column called group; none for no column.",
        key=True,
    )
    span_column: str | None = flag(kinds.JOINED, "Holds the part of each text to read; or START,END, two of offsets.")
    turn_columns: Sequence[str] = flag(kinds.NAMES, "The turns of a conversation: user, assistant, user and so on.", ())
    text_format: str | None = flag(kinds.TEXT, "Builds each text from columns, as in Q: {question} A: {answer}.")
    pair_columns: Sequence[str] = flag(kinds.NAMES, "The negative and the positive text of a contrast pair.", ())
    choice_column: str | None = flag(kinds.NAME, "A list of choices, each of which becomes an example.")
    class_files: Sequence[str] = flag(kinds.TEXTS, "One file of texts for each class, the negative first.", ())
    split_column: str | None = flag(kinds.NAME, "Says train, dev or test, for a transfer and for --folds=official.")
    slice_columns: Sequence[str] = flag(kinds.NAMES, "Scores are also given for each value of these columns.", ())
    keep_columns: Sequence[str] = flag(kinds.NAMES, "Columns, such as an id, to carry into the tables of examples.", ())
    task: str | None = flag(kinds.choice(*TASKS), "Where the labels do not show it.")
    positive: str | None = flag(kinds.NAME, "The positive class.")
    sheet: str | None = flag(kinds.NAME, "The sheet of a workbook.")
    deduplicate: bool = flag(
        kinds.SWITCH, "Keep one copy of each text, and none of a text with conflicting labels.", False
    )
    lexicon: str | None = flag(kinds.TEXT, "Identity groups and their terms, in place of the shipped lexicon.")
    group_table: str | None = flag(
        kinds.TEXT, "Matches identity groups across datasets, in place of the shipped table."
    )
    data_dir: str | None = flag(kinds.TEXT, "Where the built-in datasets lie; missing ones are downloaded.", local=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitSettings(Settings):
    """Which rows take part, and which of them train and test each fit."""

    title = "Splits"

    folds: int | str | np.ndarray = flag(
        kinds.FOLDS, "Folds of a sweep; or the publisher's split, or its dev rows.", 5, key=True
    )
    holdout: float | None = flag(
        kinds.NUMBER, "Score one held-out share, in place of folds. A transfer's is 0.2 by default."
    )
    validation: float = flag(
        kinds.NUMBER, "The inner split's share of the training rows. If given, C is chosen on it.", 0.15
    )
    stratify: bool = flag(kinds.SWITCH, "Spread the labels evenly over the folds.", True)
    keep_groups: bool = flag(kinds.SWITCH, "Keep a dataset's groups on one side. Duplicate texts always are.", True)
    group_copies: str = flag(
        kinds.choice("near", "identical", "none"),
        "Which copies share a fold. Near ones only where no groups or split are given.",
        "near",
    )
    balance: bool = flag(kinds.SWITCH, "Cut every class down to the smallest.", False)
    max_examples: int | None = flag(
        kinds.INTEGER, "Take at most this many rows of each dataset, stratified; 0 for all."
    )
    eval_rows: str = flag(kinds.choice("held_out", "all"), "What a transfer scores of the other datasets.", "held_out")
    seed: int = flag(kinds.INTEGER, "For subsampling, splits and training.", 0, bounds=(0, 2**32 - 1))
    repeats: int = flag(kinds.INTEGER, "How many seeds to train with.", 1, bounds=(1, 1000))
    resplit: bool = flag(kinds.SWITCH, "Each of the repeats also draws new folds.", False)
    refit: bool = flag(kinds.SWITCH, "Also fit on all rows, for load_probe and scoring.", False)

    def __post_init__(self) -> None:
        for name, share in self.given("holdout", "validation").items():
            if not 0 < share < 1:
                raise InputError(f"{name} (--{name}) is a share of the examples between 0 and 1, not {share}.")

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.repeats)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProbeSettings(Settings):
    """The probes. Each further setting goes to those that have a field of its name."""

    title = "Probes"

    probes: Sequence["str | Probe"] | None = flag(
        kinds.CHOICES,
        "Of logistic, mlp, mass_mean, lda, ridge, linear, sparse; ccs and pca on contrast pairs; attention, multimax "
        "and rolling on tokens; and MODULE:BUILDER for a Flax module of your own. By default logistic and mlp.",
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
        return lists | ({"k": [int(k) if k.is_integer() else k for k in lists["k"]]} if self.k else {})


@dataclass(frozen=True, kw_only=True, eq=False)
class ControlSettings(Settings):
    """What is fitted beside the real probes, to show what their scores are worth."""

    title = "Controls"

    controls: Sequence[str] = flag(
        kinds.CHOICES,
        "Of baselines, shuffled, control_task, mdl, erasure, untrained, planted; or all, or none.",
        ("baselines",),
        key=True,
    )
    control_column: str | None = flag(
        kinds.NAME, "The control task draws a label for each value of this column; by default for each word type."
    )

    @property
    def named(self) -> Sequence[str]:
        """Those that were asked for by name. Naming the control task's column is asking for it."""
        names = () if self.controls in (("all",), ("none",)) else self.controls
        return (*names, "control_task") if self.control_column and "control_task" not in names else names

    @property
    def everything(self) -> bool:
        return self.controls == ("all",)

    def wants(self, name: str) -> bool:
        return self.everything or name in self.named


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSettings(Settings):
    """What is read from a model, and how it is run."""

    title = "Extraction"

    layers: str = flag(kinds.LAYERS, "all; numbers and ranges such as 0,4-8,-1; patching; or paper.", "all", key=True)
    site: Sequence[str] = flag(
        kinds.TEXTS,
        "What is read: residual, attention, mlp, heads, neurons, router, module:PATH, embeddings, final.",
        ("residual",),
    )
    pooling: Sequence[str] = flag(
        kinds.NAMES,
        "How tokens become a vector: last, first, mean, max, or a position such as -2. none keeps all. "
        "By default the model's own, the mean of an encoder, or a decoder's last.",
        (),
        key=True,
    )
    template: str = flag(kinds.TEXT, "A prompt, with {text} where the text goes.", "{text}")
    chat: bool = flag(kinds.SWITCH, "Send the prompt through the tokenizer's chat template.", False)
    chat_options: str | None = flag(kinds.JSON, 'JSON for that template, such as {"enable_thinking": false}.')
    role: str | None = flag(kinds.TEXT, "Read only what this role says in a conversation, such as assistant.")
    last_turn: bool = flag(kinds.SWITCH, "Read only that role's last turn.", False)
    skip_thinking: bool = flag(kinds.SWITCH, "Leave that role's thinking out of the pooling.", False)
    max_length: int | None = flag(
        kinds.INTEGER, "The most tokens in a prompt; by default the model's own limit, or 512."
    )
    truncate: str = flag(kinds.choice("end", "start"), "What a longer text loses.", "end")
    trim: bool = flag(kinds.SWITCH, "Remove the whitespace around each text.", True)
    skip_first: bool = flag(kinds.SWITCH, "Leave the first token out of the pooling.", False)
    skip_special: bool = flag(kinds.SWITCH, "Leave special tokens out of the pooling.", False)
    dtype: str = flag(
        kinds.TEXT,
        "float32, bfloat16, or mixed (float32 with bfloat16 products). auto is float32, unless the model is stored in "
        "bfloat16 and the device has instructions for it.",
        "auto",
    )
    storage: str = flag(kinds.choice("float32", "bfloat16"), "Of the activations. bfloat16 halves them.", "float32")
    quantize: str | None = flag(kinds.choice("int8", "int4"), "Quantise the model's weights as they are loaded.")
    revision: Sequence[str] = flag(
        kinds.TEXTS, "Branches, tags or commits of a hub model, such as its checkpoints.", ()
    )
    blocks: str | None = flag(
        kinds.TEXT, "The path of the module list that holds the blocks, where it cannot be found."
    )
    api_base_url: str | None = flag(kinds.TEXT, "The server of openai: models.")
    device_map: str = flag(kinds.JSON, "Where the model goes, as in transformers.", "auto", local=True)
    batch_tokens: int | None = flag(kinds.INTEGER, "Tokens in a forward pass.", local=True)
    pack: bool = flag(kinds.SWITCH, "Compute shared prefixes once.", True, local=True)
    trust_remote_code: bool = flag(kinds.SWITCH, "Run the Python code that comes with a model.", False, local=True)

    @property
    def layer_numbers(self) -> list[int]:
        """None are listed where all are meant."""
        return [] if self.layers == "all" else layer_numbers("layers", self.layers)

    def extraction(self, revision: str | None = None) -> Extraction:
        """For one of the revisions; by default the first."""
        namesakes = {each.name: getattr(self, each.name) for each in fields(Extraction) if hasattr(self, each.name)}
        converted: dict[str, Any] = {
            "layers": "all" if self.layers in LAYER_RULES else self.layer_numbers or "all",
            "sites": self.site,
            "poolings": self.pooling or [AUTO],
            "revision": revision or next(iter(self.revision), None),
            "chat_options": _json_object("chat_options", self.chat_options or "{}"),
            "device_map": _json_object("device_map", self.device_map)
            if self.device_map[:1] == "{"
            else self.device_map,
        }
        return Extraction(**namesakes | converted)


@dataclass(frozen=True, kw_only=True, eq=False)
class InterventionSettings(Settings):
    """The prompts that are patched, and the shifts that steer a model."""

    title = "Patching and intervention"

    patch_pairs: object = flag(kinds.DATA, "A table of prompts with the columns clean and corrupted.")
    answers: Sequence[str] = flag(
        kinds.TEXTS, "The answers for class 0 (clean) and class 1 (corrupted).", ("healthy", "toxic")
    )
    answer_space: bool = flag(kinds.SWITCH, "Put a space before each answer.", True)
    intervene_template: str | None = flag(kinds.TEXT, "The question, with {text}; by default five shots on toxicity.")
    intervene_layers: str | None = flag(kinds.LAYERS, "Blocks that are shifted together; by default the middle one.")
    intervene_heads: int | None = flag(kinds.INTEGER, "Shift this many of the best heads, with --site=heads.")
    intervene_tokens: int = flag(
        kinds.INTEGER, "How many of the text's last tokens are shifted; 0 for all.", 0, bounds=(0, 10**6)
    )
    intervene_examples: int = flag(kinds.INTEGER, "Held-out texts to shift.", 60, bounds=(4, 10**6))
    strengths: Sequence[str] = flag(
        kinds.NUMBERS, "Shifts, as multiples of the distance between the class means.", ("-2", "-1", "1", "2")
    )
    random_directions: int = flag(
        kinds.INTEGER, "Random directions of equal norm to compare with.", 3, bounds=(0, 1000)
    )

    def __post_init__(self) -> None:
        if len(self.answers) != 2 or self.answers[0] == self.answers[1]:
            raise InputError(f"--answers takes two different answers, for classes 0 and 1, not {list(self.answers)}.")

    @property
    def answer_texts(self) -> list[str]:
        return [" " * self.answer_space + answer for answer in self.answers]


@dataclass(frozen=True, kw_only=True, eq=False)
class MachineSettings(Settings):
    """Where a run is stored, and what it may use."""

    title = "Machine"

    output_dir: str | None = flag(
        kinds.TEXT, "By default under outputs/: a new folder, or this command's unfinished one.", key=True, local=True
    )
    cache_dir: str | None = flag(
        kinds.TEXT, "For activations and programs; by default $PROBING_JAX_CACHE, or the user's.", local=True
    )
    dry_run: bool = flag(
        kinds.SWITCH,
        "Check the input, print the plan with its disk and memory needs, and stop.",
        False,
        key=True,
        local=True,
    )
    list_cache: bool = flag(kinds.SWITCH, "List the cached activations, and stop.", False, local=True)
    clear_cache: Sequence[str] = flag(
        kinds.TEXTS, "Remove cached activations by entry, by model, or all; and stop.", (), local=True
    )
    memory_gb: float | None = flag(
        kinds.NUMBER, "What the trainer's arrays may take on each device; by default half its memory.", local=True
    )
    precision: str = flag(
        kinds.choice(*PRECISIONS),
        "Of the products in gradient training. auto is the quickest that each probe tolerates.",
        "auto",
    )
    distributed: bool = flag(
        kinds.SWITCH, "Train over several hosts, found by JAX under Slurm or on a TPU pod.", False, local=True
    )
    coordinator: str | None = flag(kinds.TEXT, "HOST:PORT of process 0, where JAX cannot find it.", local=True)
    processes: int | None = flag(kinds.INTEGER, "The number of processes, with --coordinator.", local=True)
    process_id: int | None = flag(kinds.INTEGER, "This process's number, with --coordinator.", local=True)

    def compute(self, progress: bool | None) -> Compute:
        return Compute(memory_gb=self.memory_gb, precision=self.precision, progress=progress, cache_dir=self.cache_dir)


STAGES = (
    ExperimentSettings,
    DataSettings,
    SplitSettings,
    ProbeSettings,
    ControlSettings,
    ModelSettings,
    InterventionSettings,
    MachineSettings,
)
FLAGS = {name: declared for stage in STAGES for name, declared in stage.flags().items()}


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise InputError(f'--{name} must be a JSON object, such as {{"name": true}}, not {text!r}.') from None
