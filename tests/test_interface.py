"""What releases have promised. Names may be added here, and none removed or reordered."""

import inspect
from operator import attrgetter

import pytest

import extract
import probing_jax
from probing_jax.cli.flags import define_flags
from tests.helpers import signal

TRAINING = (
    "name scaling optimizer learning_rate weight_decay epochs batch_size patience min_delta keep_best loss class_weight"
)
# Positional arguments, then keywords.
SIGNATURES = {
    "LDA": ("shrinkage", "name"),
    "Linear": ("", f"{TRAINING} bias"),
    "Logistic": ("C", "name class_weight max_steps"),
    "MLP": ("hidden", f"{TRAINING} dropout"),
    "MassMean": ("", "name"),
    "ProbeClassifier": ("probe recipe random_state", ""),
    "Ridge": ("alpha", "name"),
    "load_dataset": (
        "source",
        "text_column label_columns group_column task positive sheet trim deduplicate identity_groups lexicon data_dir "
        "cache_dir",
    ),
    "load_probe": ("output_dir layer probe", "model dataset experiment fold"),
    "load_results": ("folders", ""),
    "salsa": ("", ""),
    "stats.paired": ("a b test alternative", ""),
    "sweep": (
        "x labels probes recipe folds groups seed",
        "layers task holdout repeats controls texts refit output_dir memory_gb precision progress",
    ),
    "activations": ("model texts tokenizer layers site pooling", "cache_dir"),
    "patch": ("model clean corrupted answers tokenizer", ""),
}
FLAGS = """
experiment recipe models datasets eval_datasets layers probes controls refit runs also text_column label_columns
group_column task positive sheet trim deduplicate activations labels lexicon group_table folds holdout validation
stratify keep_groups balance max_examples eval_rows seed repeats solver C max_steps alpha shrinkage class_weight hidden
dropout bias scaling loss optimizer learning_rate weight_decay epochs batch_size patience min_delta keep_best site
pooling template chat chat_options max_length skip_first skip_special dtype revision blocks api_base_url patch_pairs
answers answer_space intervene_template intervene_layers intervene_tokens intervene_examples strengths random_directions
output_dir data_dir cache_dir dry_run list_cache clear_cache memory_gb precision device_map batch_tokens pack
trust_remote_code distributed coordinator processes process_id
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_and_places(name):
    function = attrgetter(name)(extract if name in extract.__all__ else probing_jax)
    parameters = inspect.signature(function).parameters
    positional, keywords = (names.split() for names in SIGNATURES[name])
    assert [p.name for p in parameters.values() if p.kind < p.KEYWORD_ONLY][: len(positional)] == positional
    assert set(keywords) <= set(parameters)


def test_everything_exported_is_recorded():
    assert {*probing_jax.__all__, *extract.__all__} == {"InputError", *(name.split(".")[0] for name in SIGNATURES)}
    assert set(define_flags()) == set(FLAGS.split())


def test_results_keep_their_attributes(tmp_path):
    result = probing_jax.sweep(*signal(layers=1), ["mass_mean", "lda"], output_dir=tmp_path)
    for value, names in [
        (result, "table controls examples scores compare best_layer plot save select"),
        (result.compare("lda", "mass_mean"), "difference interval pvalue verdict by_layer note"),
        (result.best_layer(), "layer score interval chosen_on by_fold"),
        (probing_jax.stats.paired([1, 2, 4], [0, 0, 1]), "statistic pvalue effect_size n"),
        (probing_jax.load_dataset("demo"), "texts labels groups task classes label_names split rows notes take"),
        (
            probing_jax.load_probe(tmp_path, probe="lda"),
            "name layer task classes label_names decision_function predict_proba predict gradient export",
        ),
    ]:
        assert set(names.split()) <= set(dir(value))
