"""The pooling, length limit, trimming and date that a request gets without asking."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

import extract
import probing_jax
from probing_jax.activations.cache import list_cache
from probing_jax.activations.extraction import Extraction
from probing_jax.models.defaults import is_encoder
from probing_jax.models.model import open_model
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time, residual_at
from tests.shortcuts import run_models_here
from tests.tiny_models import CAUSAL, ENCODERS, save_tiny_model, tiny_model, tiny_t5, tiny_tokenizer


def declare(folder, pooling, **limit):
    """Adds the files of a sentence-transformers model."""
    Path(folder, "1_Pooling").mkdir()
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(pooling))
    Path(folder, "sentence_bert_config.json").write_text(json.dumps(limit))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in (*CAUSAL, *ENCODERS)),
        ("bert", {"is_decoder": True}),
        ("gemma3", {"use_bidirectional_attention": True}),
    ],
)
def test_an_encoder_is_a_model_whose_first_token_sees_the_others(family, overrides):
    model = tiny_model(family, **overrides)
    with torch.no_grad():
        one, other = model.base_model(torch.tensor([[3, 4, 5], [3, 6, 7]]))[0][:, 0]
    assert is_encoder(model.config.to_dict()) == (not torch.allclose(one, other, atol=1e-5))


def test_every_masked_language_model_of_transformers_is_an_encoder():
    assert not [kind for kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES if not is_encoder({"model_type": kind})]
    assert is_encoder(tiny_t5().config.to_dict()) and is_encoder(tiny_t5().encoder.config.to_dict())


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize(
    ("family", "declared", "pooling", "max_length"),
    [
        ("bert", None, "mean", 512),
        ("gpt2", None, "last", 512),
        ("bert", {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean", 8),
        ("bert", {"pooling_mode": "cls", "include_prompt": True}, "first", 8),
        ("qwen3", {"pooling_mode_mean_tokens": True}, "mean", 8),
    ],
)
@pytest.mark.slow
def test_pooling_and_length_follow_the_model_and_are_recorded(family, declared, pooling, max_length, tmp_path):
    folder = save_tiny_model(tmp_path / "model", family)
    if declared:
        declare(folder, declared, max_seq_length=8)
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    expected = one_at_a_time(model, tokenizer, TEXTS, pooling=pooling, truncation=True, max_length=max_length)
    for source in (folder, type(model).from_pretrained(folder)):
        x = extract.activations(source, TEXTS)
        assert_close(x, expected)
        assert (x.metadata.pooling, x.metadata.settings["max_length"]) == (pooling, max_length)
    saved = open_model(folder).saved_extraction(x, Extraction())["settings"]
    assert (saved["poolings"], saved["max_length"], saved["trim"]) == ((pooling,), max_length, True)
    chosen = extract.activations(folder, TEXTS, pooling="max", max_length=20).metadata
    assert (chosen.pooling, chosen.max_length) == ("max", 20)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_hub_model_s_own_settings_are_downloaded_once(hub_server):
    declare(save_tiny_model(hub_server.folder / "some/embedder", "bert"), {"pooling_mode": "max"}, max_seq_length=77)
    save_tiny_model(hub_server.folder / "some/plain", "bert")

    def resolved():
        found = [open_model(name).resolve(Extraction()) for name in ("some/embedder", "some/plain")]
        return [(*each.poolings, each.max_length) for each in found]

    assert resolved() == [("max", 77), ("mean", 512)]
    hub_server.shutdown()
    hub_server.server_close()
    assert resolved() == [("max", 77), ("mean", 512)]


@pytest.mark.filterwarnings("error::UserWarning")
def test_white_space_is_trimmed_and_spans_and_roles_keep_their_words():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    x = extract.activations(model, ["the cat\n", " the cat"], tokenizer)
    assert_close(x, one_at_a_time(model, tokenizer, ["the cat"] * 2))

    words = extract.activations(model, ["\n the cat sat\n"] * 3, tokenizer, spans=[(6, 9), (6, 10), (10, 14)])
    marked = ["the ⟦cat⟧ sat", "the ⟦cat⟧ sat", "the cat ⟦sat⟧"]
    assert_close(words, np.stack([residual_at(model, tokenizer, each)[:, -1] for each in marked], 1))

    chat = [{"role": "user", "content": " no "}, {"role": "assistant", "content": "the cat\n"}]
    reply = extract.activations(model, [chat], tokenizer, role="assistant")
    expected = residual_at(model, tokenizer, "<s><turn>user\nno</s><turn>assistant\n⟦the cat⟧</s>")
    assert_close(reply, expected[:, -1:].numpy())


def test_a_template_that_prints_the_date_gets_a_fixed_one():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    assert extract.activations(model, ["no"], tokenizer, chat=True).metadata.chat_date is None
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}"
    x = extract.activations(model, ["no"], tokenizer, chat=True)
    assert_close(x, one_at_a_time(model, tokenizer, ["26 Jul 2024: no"]))
    assert x.metadata.chat_date == "2024-07-26"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("recipe", "pooling", "trim"), [("default", "mean", True), ("toxicity", "last", False)])
def test_a_study_fits_and_scores_by_the_model_or_the_recipe(recipe, pooling, trim, tmp_path, monkeypatch):
    run_models_here(monkeypatch)
    monkeypatch.chdir(tmp_path)
    folder = save_tiny_model(tmp_path / "bert", "bert")
    table = pd.DataFrame({"text": [f"{i} {TEXTS[i % 7]}\n" for i in range(40)], "label": np.arange(40) % 2})
    fitting = {"probes": "mass_mean", "layers": 1, "folds": 2, "controls": None}
    probing_jax.study(folder, table, recipe=recipe, output_dir="run", cache_dir="cache", **fitting)
    [about] = [entry.metadata for entry in list_cache("cache")]
    assert (about.pooling, about.max_length, about.untrimmed) == (pooling, 512, 0 if trim else len(table))

    probing_jax.study(experiment="score", runs="run", datasets=table[:5][["text"]], output_dir="new")
    texts = [text.strip() if trim else text for text in table.text[:5]]
    x = one_at_a_time(tiny_model("bert"), tiny_tokenizer("bert"), texts, pooling=pooling)[1]
    expected = probing_jax.load_probe("run", probe="mass_mean").decision_function(x)
    np.testing.assert_allclose(pd.read_csv("new/predictions.csv").score, expected, atol=1e-3)
