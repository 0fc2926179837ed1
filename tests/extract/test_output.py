"""Site output, against its modules written out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import extract
from probing_jax import InputError, load_dataset, load_probe, study
from tests.extract.oracle import TEXTS, assert_close, token_states
from tests.tiny_models import WIDTH, save_tiny_model, tiny_model, tiny_tokenizer

DENSE = torch.randn(8, 2 * WIDTH, generator=torch.Generator().manual_seed(0)) / 8
OLDER = {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
MODES = {
    "cls": lambda h: h[0],
    "max": lambda h: h.amax(0),
    "mean_sqrt_len_tokens": lambda h: h.sum(0) / len(h) ** 0.5,
    "weightedmean": lambda h: sum((i + 1) * row for i, row in enumerate(h)) / sum(range(len(h) + 1)),
    "lasttoken": lambda h: h[-1],
}
pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")


def save(folder, family="bert", pooling=OLDER, kinds=("Dense", "Normalize"), dense=None, **general):
    folder = Path(save_tiny_model(folder, family))
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in kinds}
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{x}"} for x, path in paths.items()],
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": general.pop("do_lower_case", False)},
        "config_sentence_transformers.json": general,
        "1_Pooling/config.json": pooling,
        "2_Dense/config.json": dense or {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save_file({"linear.weight": DENSE, "linear.bias": torch.full((8,), 0.1)}, folder / "2_Dense/model.safetensors")
    return str(folder)


def by_hand(family, texts, modes):
    model, tokenizer, found = tiny_model(family), tiny_tokenizer(family), []
    for text in texts:
        h = token_states(model, tokenizer(text, return_tensors="pt", truncation=True, max_length=12))["final"][0]
        y = torch.tanh(DENSE @ torch.cat([MODES[mode](h) for mode in modes]) + 0.1)
        found.append(y / y.norm())
    return torch.stack(found)[None].numpy()


@pytest.mark.parametrize(
    ("family", "pooling", "modes", "prompt"),
    [
        ("bert", OLDER, ["cls", "mean_sqrt_len_tokens"], ""),
        ("bert", {"pooling_mode": ["max", "cls"]}, ["max", "cls"], "no: "),
        ("qwen3", {"pooling_mode": ["lasttoken", "weightedmean"]}, ["lasttoken", "weightedmean"], ""),
    ],
)
@pytest.mark.slow
def test_the_embedding_has_the_model_s_pooling_modules_limit_and_prompt(family, pooling, modes, prompt, tmp_path):
    folder = save(tmp_path / "model", family, pooling, prompts={"query": prompt}, default_prompt_name="query")
    x = extract.activations(folder, TEXTS, site="output")
    assert_close(x, by_hand(family, [prompt + text for text in TEXTS], modes))
    assert x.layers == (2,) and x.metadata.method != "single"
    both = extract.activations(folder, TEXTS, site=["residual", "output"], pooling=["mean", "max"])
    assert list(both) == [("residual", "mean"), ("residual", "max"), ("output", "auto")]
    assert both["output", "auto"].path == x.path


def test_a_hub_model_s_modules_are_downloaded(hub_server):
    save(hub_server.folder / "some/embedder")
    x = extract.activations("some/embedder", TEXTS, site="output")
    assert_close(x, by_hand("bert", TEXTS, ["cls", "mean_sqrt_len_tokens"]))


@pytest.mark.slow
def test_a_saved_probe_scores_new_texts_until_a_module_changes(command, no_figures):
    folder, data = save("model"), load_dataset("demo").take(range(60))
    study(folder, data, site="output", probes="mass_mean", controls=None, folds=2, output_dir="run")
    scores = study(experiment="score", runs="run", datasets=data.take(range(3))).predictions.score
    x = by_hand("bert", data.texts[:3], ["cls", "mean_sqrt_len_tokens"])[0]
    np.testing.assert_allclose(scores, load_probe("run", probe="mass_mean").decision_function(x), atol=1e-3)
    before = extract.activations(folder, TEXTS, site="output")
    save_file({"linear.weight": -DENSE}, "model/2_Dense/model.safetensors")
    assert not np.allclose(extract.activations(folder, TEXTS, site="output"), before)
    with pytest.raises(InputError, match="modules have changed"):
        study(experiment="score", runs="run", datasets=data.take(range(3)))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (None, {}, "no modules.json"),
        ({}, {"pooling": "mean"}, "pooled as the model declares"),
        ({"kinds": ["LSTM"]}, {}, "has the modules Transformer, Pooling, LSTM"),
        ({"kinds": ["LayerNorm"]}, {}, "lacks files of its module 2_LayerNorm"),
        ({"pooling": {"pooling_mode": "mean"}}, {}, "cannot be run.*shapes"),
        ({"dense": {"activation_function": "mine.Swish"}}, {}, "not an activation of torch.nn"),
        ({"pooling": OLDER | {"include_prompt": False}}, {"template": "no: {text}"}, "leaves its prompt out"),
        ({"modality_config": {"message": {}}}, {}, "a way of its own"),
        ({"do_lower_case": True}, {}, "lower-cases"),
    ],
)
def test_what_would_not_be_the_model_s_embedding_is_refused(model, options, message, tmp_path):
    folder = save_tiny_model(tmp_path / "model", "bert") if model is None else save(tmp_path / "model", **model)
    with pytest.raises(InputError, match=message):
        extract.activations(folder, TEXTS, site="output", **options)
