"""What releases have promised. Names may be added here, and none removed or reordered."""

import doctest
import inspect
import typing
from operator import attrgetter

import pytest

import extract
import probing_jax
from probing_jax.settings import stages
from tests.helpers import REAL_MODEL, signal

pytestmark = pytest.mark.usefixtures("no_child", "no_figures")

TRAINING = (
    "name scaling optimizer learning_rate weight_decay epochs batch_size patience min_delta keep_best loss class_weight"
)
# Positional arguments, then keywords.
SIGNATURES = {
    "Attention": ("hidden heads", TRAINING),
    "Bilinear": ("rank", TRAINING),
    "Depth": ("rank", f"{TRAINING} whiten"),
    "Distance": ("rank", f"{TRAINING} whiten"),
    "CCS": ("", "name sides restarts epochs learning_rate weight_decay"),
    "Custom": ("builder", TRAINING),
    "LDA": ("shrinkage", "name"),
    "Linear": ("", f"{TRAINING} bias"),
    "Logistic": ("C", "name class_weight max_steps l1_ratio"),
    "MLP": ("hidden", f"{TRAINING} dropout"),
    "MassMean": ("", "name"),
    "MultiMax": ("hidden heads", TRAINING),
    "PairPCA": ("", "name sides"),
    "ProbeClassifier": ("probe recipe random_state", ""),
    "Ridge": ("alpha", "name"),
    "Tokens": ("values offsets", ""),
    "Rolling": ("hidden heads", TRAINING),
    "Sparse": ("k", "name C class_weight"),
    "load_activations": ("source data", "pooling layer_ids cache_dir"),
    "load_dataset": (
        "source",
        "text_column label_columns group_column task positive sheet trim deduplicate identity_groups lexicon data_dir "
        "cache_dir file_column second_span_column",
    ),
    "load_probe": ("output_dir layer probe", "model dataset experiment fold head site pooling revision"),
    "load_results": ("folders", ""),
    "salsa": ("", ""),
    "stats.paired": ("a b test alternative", ""),
    "sweep": (
        "x labels probes recipe folds groups seed",
        "layers task holdout repeats controls texts name refit output_dir memory_gb precision progress resplit "
        "control_column slice_columns keep_columns all_layers shots draws",
    ),
    "study": ("models datasets experiment", "output_dir flagfile tokenizer progress"),
    "transfer": (
        "datasets probes recipe",
        "seed layers task holdout eval_rows repeats controls refit output_dir memory_gb precision progress "
        "control_column slice_columns keep_columns all_layers shots draws",
    ),
    "activations": ("model texts tokenizer layers site pooling", "cache_dir"),
    "generate": ("model prompts tokenizer", "max_new_tokens samples temperature top_p seed cache_dir"),
    "load_monitor": ("path model", "blocks"),
    "monitor": ("model probe", "start blocks threshold tokenizer"),
    "steer": ("model probe strength", "label blocks layer site head positions"),
    "patch": ("model clean corrupted answers tokenizer", ""),
}
TYPES = "Dataset Dump FittedProbe InputError Probe ProbingWarning Result"
FLAGS = """
second_span_column rank
all_layers shots draws
experiment recipe models datasets eval_datasets layers probes controls refit runs also text_column label_columns
group_column task positive sheet trim deduplicate activations labels lexicon group_table folds holdout validation
stratify keep_groups balance max_examples eval_rows seed repeats solver C max_steps alpha shrinkage class_weight hidden
dropout bias scaling loss optimizer learning_rate weight_decay epochs batch_size patience min_delta keep_best site
pooling template chat chat_options max_length skip_first skip_special dtype revision blocks api_base_url patch_pairs
answers answer_space intervene_template intervene_layers intervene_tokens intervene_examples strengths random_directions
output_dir data_dir cache_dir dry_run list_cache clear_cache memory_gb precision device_map batch_tokens pack
trust_remote_code distributed coordinator processes process_id schedule control_column span_column turn_columns
text_format pair_columns class_files split_column slice_columns keep_columns resplit l1_ratio k role last_turn
skip_thinking truncate storage quantize intervene_heads choice_column group_copies whiten linear_skip
file_column layer_ids max_new_tokens samples temperature top_p fpr confidence sae sae_check
"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_and_places(name):
    function = attrgetter(name)(extract if name in extract.__all__ else probing_jax)
    parameters = inspect.signature(function).parameters
    positional, keywords = (names.split() for names in SIGNATURES[name])
    assert [p.name for p in parameters.values() if p.kind < p.KEYWORD_ONLY][: len(positional)] == positional
    assert set(keywords) <= set(parameters)


def test_everything_exported_is_recorded():
    assert {*probing_jax.__all__, *extract.__all__} == {*TYPES.split(), *(name.split(".")[0] for name in SIGNATURES)}
    assert set(stages.FLAGS) == set(FLAGS.split())


@pytest.mark.slow
def test_results_keep_their_attributes(tmp_path):
    result = probing_jax.sweep(*signal(layers=1), ["mass_mean", "lda"], output_dir=tmp_path)
    for value, names in [
        (result, "table controls examples scores compare best_layer plot save select"),
        (result, "all_layers layer_weights few_shot"),
        (result, "comparisons description_length learning_curve patching intervention predictions failures warnings"),
        (result, "folder parts message complete"),
        (result.compare("lda", "mass_mean"), "difference interval pvalue verdict by_layer note"),
        (result.best_layer(), "layer score interval chosen_on by_fold"),
        (probing_jax.stats.paired([1, 2, 4], [0, 0, 1]), "statistic pvalue effect_size n"),
        (probing_jax.load_dataset("demo"), "texts labels groups task classes label_names split rows notes take"),
        (
            probing_jax.load_probe(tmp_path, probe="lda"),
            "name layer task classes label_names decision_function predict_proba predict gradient export",
        ),
        (probing_jax.load_probe(tmp_path, probe="lda"), "head features threshold token_scores evaluate layers"),
    ]:
        assert set(names.split()) <= set(dir(value))


PUBLIC = {name: getattr(package, name) for package in (probing_jax, extract) for name in package.__all__}
PUBLIC |= {"stats": probing_jax.stats.paired}


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.slow
def test_each_public_name_has_an_example_that_runs(name, tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (PUBLIC[name].__doc__ or "").replace(REAL_MODEL, tiny_qwen)
    example, report = doctest.DocTestParser().get_doctest(text, {name: PUBLIC[name]}, name, None, 0), []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, tried = doctest.DocTestRunner(optionflags=flags).run(example, out=report.append)
    assert tried and not failed, "".join(report) or "It has no example."


def test_functions_are_annotated_with_the_exported_types():
    returned = {"Result": "sweep transfer study load_results", "Dataset": "load_dataset", "FittedProbe": "load_probe"}
    for kind, functions in returned.items():
        for function in functions.split():
            assert typing.get_type_hints(PUBLIC[function])["return"] is PUBLIC[kind]
    assert probing_jax.Dataset in typing.get_args(typing.get_type_hints(probing_jax.sweep)["labels"])
