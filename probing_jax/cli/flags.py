"""The flags, by topic. They live in a registry of their own, so that no library's flags mix with ours."""

from typing import Any

from absl import flags

from probing_jax.activations.extraction import POOLINGS, SITES
from probing_jax.data.tasks import TASKS
from probing_jax.train.compute import PRECISIONS

EXPERIMENTS = ("sweep", "transfer", "patching", "intervene", "score", "combine")

_TEXT, _LIST, _INT, _FLOAT, _BOOL = "text", "list", "integer", "number", "switch"

# Topic -> (name, kind or choices, default, help). A default of None leaves the matter to the recipe or the library.
TOPICS: dict[str, list[tuple[str, str | tuple[str, ...], Any, str]]] = {
    "Experiment": [
        ("experiment", _LIST, ["sweep"], f"What to run, in order: {', '.join(EXPERIMENTS)}."),
        ("recipe", ("default", "toxicity", "concepts"), "default", "A named set of settings, which flags override."),
        ("models", _LIST, [], "Hub names, folders, or openai:NAME."),
        ("datasets", _LIST, [], "Built-in names or files; NAME:groups probes for identity groups."),
        ("eval_datasets", _LIST, [], "What a transfer is scored on; by default --datasets."),
        ("layers", _TEXT, "all", "all; numbers and ranges such as 0,4-8,-1; patching; or paper."),
        ("probes", _LIST, [], "Of logistic, mlp, mass_mean, lda, ridge, linear; by default logistic and mlp."),
        ("controls", _LIST, ["baselines"], "Of baselines, shuffled, mdl, erasure; or all, or none."),
        ("refit", _BOOL, False, "Also fit on all rows, for load_probe and scoring."),
        ("runs", _LIST, [], "Output folders whose probes score new texts, or whose results are combined."),
        ("also", _LIST, [], "Flagfiles that each run afterwards on top of these flags, into a subfolder."),
    ],
    "Your files": [
        ("text_column", _TEXT, None, "The column of texts, where it is not obvious."),
        ("label_columns", _LIST, [], "The columns of labels, where they are not obvious."),
        ("group_column", _TEXT, None, "Rows with the same value in this column share a fold."),
        ("task", TASKS, None, "Where the labels do not show it."),
        ("positive", _TEXT, None, "The positive class."),
        ("sheet", _TEXT, None, "The sheet of a workbook."),
        ("trim", _BOOL, False, "Remove the whitespace around each text."),
        ("deduplicate", _BOOL, False, "Keep one copy of each text, and none of a text with conflicting labels."),
        ("activations", _TEXT, None, "An .npy, .npz or .safetensors file, in place of models and datasets."),
        ("labels", _TEXT, None, "The labels for --activations: an array or a table."),
        ("lexicon", _TEXT, None, "Identity groups and their terms, in place of the shipped lexicon."),
        ("group_table", _TEXT, None, "Matches identity groups across datasets, in place of the shipped table."),
    ],
    "Splits": [
        ("folds", _INT, None, "Folds of a sweep; by default the recipe's."),
        ("holdout", _FLOAT, None, "Score one held-out share, in place of folds. A transfer's is 0.2 by default."),
        ("validation", _FLOAT, None, "The share of the training rows in the inner split."),
        ("stratify", _BOOL, None, "Spread the labels evenly over the folds."),
        ("keep_groups", _BOOL, None, "Keep a dataset's groups on one side. Duplicate texts always are."),
        ("balance", _BOOL, None, "Cut every class down to the smallest."),
        ("max_examples", _INT, None, "Take at most this many rows of each dataset, stratified; 0 for all."),
        ("eval_rows", ("held_out", "all"), None, "What a transfer scores of the other datasets."),
        ("seed", _INT, 0, "For subsampling, splits and training."),
        ("repeats", _INT, 1, "How many seeds to train with, on the same folds."),
    ],
    "Probes": [
        ("solver", ("exact", "gradient"), None, "Solve the logistic probe to its optimum, or train it like the MLP."),
        ("C", _LIST, [], "Inverse penalties of the exact logistic probe; by default chosen on the inner split."),
        ("max_steps", _INT, None, "The most steps of the exact solver."),
        ("alpha", _LIST, [], "Penalties of the ridge probe; by default chosen on the inner split."),
        ("shrinkage", _LIST, [], "Shrinkages of the lda probe; by default chosen on the inner split."),
        ("class_weight", ("none", "balanced", "folds"), None, "Weights by class; folds is the concepts paper's rule."),
        ("hidden", _INT, None, "The MLP's hidden units; 0 for the width of the activations."),
        ("dropout", _FLOAT, None, "The MLP's dropout."),
        ("bias", _BOOL, None, "Whether a gradient-trained linear probe has a bias."),
        ("scaling", ("standardise", "centre", "none"), None, "Of the features, in gradient training."),
        ("loss", ("standard", "double_sigmoid"), None, "double_sigmoid is the concepts paper's."),
        ("optimizer", ("adamw", "salsa"), None, "salsa finds its own step size."),
        ("learning_rate", _FLOAT, None, "Of AdamW."),
        ("weight_decay", _FLOAT, None, "Decoupled, as in AdamW."),
        ("epochs", _INT, None, "The most passes over the training rows."),
        ("batch_size", _INT, None, "Rows in a step; 0 for all."),
        ("patience", _INT, None, "Stop after this many epochs without a gain; 0 never stops early."),
        ("min_delta", _FLOAT, None, "The fall in validation loss that counts as a gain."),
        ("keep_best", _BOOL, None, "Keep the best epoch's weights, not the last."),
    ],
    "Extraction": [
        ("site", SITES, None, "What is read from the model."),
        ("pooling", POOLINGS, None, "How a text's tokens become one vector."),
        ("template", _TEXT, "{text}", "A prompt, with {text} where the text goes."),
        ("chat", _BOOL, False, "Send the prompt through the tokenizer's chat template."),
        ("chat_options", _TEXT, None, 'JSON for that template, such as {"enable_thinking": false}.'),
        ("max_length", _INT, 512, "The most tokens in a prompt."),
        ("skip_first", _BOOL, False, "Leave the first token out of the pooling."),
        ("skip_special", _BOOL, False, "Leave special tokens out of the pooling."),
        ("dtype", _TEXT, "auto", "float32 or bfloat16; auto is float32 on a CPU and bfloat16 on a GPU."),
        ("revision", _TEXT, None, "A branch, tag or commit of a hub model."),
        ("blocks", _TEXT, None, "The path of the module list that holds the blocks, where it cannot be found."),
        ("api_base_url", _TEXT, None, "The server of openai: models."),
    ],
    "Patching and intervention": [
        ("patch_pairs", _TEXT, None, "A table of prompts with the columns clean and corrupted."),
        ("answers", _LIST, ["healthy", "toxic"], "The answers for class 0 (clean) and class 1 (corrupted)."),
        ("answer_space", _BOOL, True, "Put a space before each answer."),
        ("intervene_template", _TEXT, None, "The question, with {text}; by default five shots on toxicity."),
        ("intervene_layers", _TEXT, None, "Blocks that are shifted together; by default the middle one."),
        ("intervene_tokens", _INT, 0, "How many of the text's last tokens are shifted; 0 for all."),
        ("intervene_examples", _INT, 60, "Held-out texts to shift."),
        ("strengths", _LIST, ["-2", "-1", "1", "2"], "Shifts, as multiples of the distance between the class means."),
        ("random_directions", _INT, 3, "Random directions of equal norm to compare with."),
    ],
    "Folders": [
        (
            "output_dir",
            _TEXT,
            None,
            "By default a new folder under outputs/, or the one that this command left unfinished.",
        ),
        ("data_dir", _TEXT, None, "Where the built-in datasets lie; missing ones are downloaded."),
        (
            "cache_dir",
            _TEXT,
            None,
            "For activations and compiled programs; by default $PROBING_JAX_CACHE, or the user's.",
        ),
        ("dry_run", _BOOL, False, "Check the input, print the plan with its disk and memory needs, and stop."),
        ("list_cache", _BOOL, False, "List the cached activations, and stop."),
        ("clear_cache", _LIST, [], "Remove cached activations by entry, by model, or all; and stop."),
    ],
    "Machine": [
        ("memory_gb", _FLOAT, None, "What the trainer's arrays may take on each device; by default half its memory."),
        ("precision", PRECISIONS, "float32", "Of gradient training on an accelerator."),
        ("device_map", _TEXT, "auto", "Where the model goes, as in transformers."),
        ("batch_tokens", _INT, None, "Tokens in a forward pass."),
        ("pack", _BOOL, True, "Compute shared prefixes once."),
        ("trust_remote_code", _BOOL, False, "Run the Python code that comes with a model."),
        ("distributed", _BOOL, False, "Train over several hosts, found by JAX under Slurm or on a TPU pod."),
        ("coordinator", _TEXT, None, "HOST:PORT of process 0, where JAX cannot find it."),
        ("processes", _INT, None, "The number of processes, with --coordinator."),
        ("process_id", _INT, None, "This process's number, with --coordinator."),
    ],
}

# These say where and how a run is carried out, and not what it finds. So they may change when it resumes.
LOCAL = {name for topic in ("Folders", "Machine") for name, *_ in TOPICS[topic]} - {"precision"} | {"also"}

_DEFINE: dict[str, Any] = {
    _TEXT: flags.DEFINE_string,
    _LIST: flags.DEFINE_list,
    _INT: flags.DEFINE_integer,
    _FLOAT: flags.DEFINE_float,
    _BOOL: flags.DEFINE_boolean,
}


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    for name, kind, default, text in (flag for topic in TOPICS.values() for flag in topic):
        if isinstance(kind, tuple):
            flags.DEFINE_enum(name, default, kind, text, flag_values=values, module_name=__name__)
        else:
            _DEFINE[kind](name, default, text, flag_values=values, module_name=__name__)
    return values


def describe_flag(name: str, kind: str | tuple[str, ...], default: Any, text: str) -> tuple[str, str]:
    """How a flag is written, and what it does."""
    value = "|".join(kind) if isinstance(kind, tuple) else kind.upper()
    shown = ",".join(default) if isinstance(default, list) else default
    suffix = "" if shown is None or shown is False or shown == "" else f" Default: {'on' if shown is True else shown}."
    return f"--[no]{name}" if kind == _BOOL else f"--{name}={value}", text + suffix
