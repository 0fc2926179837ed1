"""Sparse autoencoders' latents, against their formulas in NumPy on one text at a time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import extract
from extract import autoencoder, tasks
from probing_jax import InputError, load_dataset, load_probe, load_results, study
from tests.extract.oracle import TEXTS, token_states
from tests.tiny_models import WIDTH, save_tiny_model, tiny_model, tiny_tokenizer

SIZE = 96
CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
MODEL, TOKENIZER = tiny_model("llama"), tiny_tokenizer("llama")
POOL = {"max": lambda f: f.max(0, keepdims=True), "mean": lambda f: f.mean(0, keepdims=True), "last": lambda f: f[-1:]}
POOL["none"] = lambda f: f
_RNG = np.random.default_rng(0)
_SHAPES = {"W_enc": (WIDTH, SIZE), "W_dec": (SIZE, WIDTH), "b_dec": WIDTH}
_SHAPES |= dict.fromkeys(["b_enc", "threshold", "b_gate", "r_mag", "b_mag"], SIZE)
W = {name: _RNG.normal(0, 0.3, shape).astype(np.float32) for name, shape in _SHAPES.items()}
pytestmark = pytest.mark.filterwarnings("ignore:.*reconstructs")


def saelens(folder, hook="blocks.1.hook_resid_post", weights=W, old=False, **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    place = {"hook_point": hook} if old else {"metadata": {"hook_name": hook, **config.pop("metadata", {})}}
    Path(folder, "cfg.json").write_text(json.dumps({"d_in": WIDTH, "d_sae": SIZE, **place, **config}))
    save_file(weights, Path(folder, "sae_weights.safetensors"))
    return str(folder)


def sparsify(folder, **config):
    Path(folder).mkdir(parents=True)
    Path(folder, "cfg.json").write_text(json.dumps({"d_in": WIDTH, "k": 8, "num_latents": SIZE, **config}))
    tensors = {
        "encoder.weight": W["W_enc"].T.copy(),
        "encoder.bias": W["b_enc"],
        "W_dec": W["W_dec"],
        "b_dec": W["b_dec"],
    }
    save_file(tensors, Path(folder, "sae.safetensors"))
    return str(folder)


def gemma_scope(folder):
    Path(folder).mkdir(parents=True)
    np.savez(Path(folder, "params.npz"), **W)
    return str(folder)


def exact(share=1.0, centre=False):
    """Each dimension's positive and negative part, of which it gives back a multiple that has this share."""
    eye = np.eye(WIDTH, dtype=np.float32)
    decoder = np.vstack([eye, -eye]) * np.float32(1 - (1 - share) ** 0.5)
    decoder = decoder - decoder.mean(1, keepdims=True) * centre
    return {"W_enc": np.hstack([eye, -eye]), "W_dec": decoder, "b_enc": np.zeros(2 * WIDTH, "f4"), "b_dec": 0 * eye[0]}


def states(texts=TEXTS, site="residual", layer=1):
    hooked = {"mlp": "mlp", "heads": "self_attn.o_proj", "neurons": "mlp.down_proj"}
    return [token_states(MODEL, TOKENIZER(text, return_tensors="pt"), hooked)[site][layer].numpy() for text in texts]


def pre(x, subtract=True):
    return (x - W["b_dec"] * subtract) @ W["W_enc"] + W["b_enc"]


def top(p, k=8):
    return np.maximum(p, 0) * (p >= np.sort(p, -1)[..., [-k]])


def gated(x):
    z = pre(x) - W["b_enc"]
    return (z + W["b_gate"] > 0) * np.maximum(z * np.exp(W["r_mag"]) + W["b_mag"], 0)


def relu(p):
    return np.maximum(p, 0)


def jump(p):
    return relu(p) * (p > W["threshold"])


def centred(x):
    return x - x.mean(1, keepdims=True)


KINDS = {
    "standard": (lambda at: saelens(at), lambda x: relu(pre(x))),
    "jumprelu": (
        lambda at: saelens(at, architecture="jumprelu", apply_b_dec_to_input=False),
        lambda x: jump(pre(x, False)),
    ),
    "gated": (lambda at: saelens(at, "blocks.2.hook_resid_pre", architecture="gated"), gated),
    "topk": (
        lambda at: saelens(at, architecture="topk", k=8, rescale_acts_by_decoder_norm=True),
        lambda x: top(pre(x) * np.linalg.norm(W["W_dec"], axis=1)),
    ),
    "older topk": (
        lambda at: saelens(
            at, old=True, activation_fn_str="topk", activation_fn_kwargs={"k": 8}, normalize_activations="layer_norm"
        ),
        lambda x: top(pre(centred(x) / (x.std(1, ddof=1, keepdims=True) + 1e-5))),
    ),
    "rescaled": (
        lambda at: saelens(at, normalize_activations="constant_norm_rescale", metadata=CENTRED),  # but not Llama's
        lambda x: relu(pre(x / np.sqrt(np.square(x).mean(1, keepdims=True)))),
    ),
    "sparsify": (lambda at: sparsify(at / "layers.1"), lambda x: top(pre(x))),
    "groupmax": (
        lambda at: f"1={sparsify(at / 'unnamed', activation='groupmax')}",
        lambda x: top(pre(x).reshape(len(x), 8, -1), 1).reshape(len(x), -1),
    ),
    "gemma scope": (
        lambda at: gemma_scope(at / "gemma-scope-2b-pt-res/layer_1/width_16k/l0_8"),
        lambda x: jump(pre(x, False)),
    ),
    "npz": (lambda at: {-2: Path(gemma_scope(at / "own"), "params.npz")}, lambda x: jump(pre(x, False))),
}


def read(sae, texts=TEXTS, **options):
    return extract.activations(MODEL, texts, TOKENIZER, sae=sae, **{"sae_check": False, **options})


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_encoded_in_blocks_and_then_pooled(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(autoencoder, "_BLOCK", 7 * SIZE)
    save, formula = KINDS[kind]
    dumps, latents = read(save(tmp_path), pooling=list(POOL), batch_tokens=20), list(map(formula, states()))
    for pooling, pool in POOL.items():
        x = dumps["sae", pooling]
        assert (x.layers, x.metadata.method) == ((1,), "packed")
        np.testing.assert_allclose(x[0], np.concatenate(list(map(pool, latents))), atol=1e-4)


@pytest.mark.parametrize(
    ("sae", "options", "site", "layer"),
    [
        (lambda at: saelens(at, "blocks.0.hook_resid_pre"), {}, "embeddings", 0),
        (lambda at: saelens(at, "blocks.2.attn.hook_z"), {}, "heads", 2),
        (lambda at: saelens(at, "blocks.2.hook_mlp_out"), {}, "mlp", 2),
        (lambda at: saelens(at, "model.layers.0.mlp"), {}, "mlp", 0),
        (lambda at: {1: saelens(at, "")}, {"site": "mlp"}, "mlp", 1),
    ],
)
def test_the_site_and_layer_come_from_the_files(sae, options, site, layer, tmp_path):
    x = read(sae(tmp_path), pooling="mean", **options)
    assert x.layers == (layer,)
    np.testing.assert_allclose(x[0], [relu(pre(h)).mean(0) for h in states(site=site, layer=layer)], atol=1e-4)


def test_gemma_s_autoencoders_read_its_mlp_after_the_norm(tmp_path):
    model, tokenizer = tiny_model("gemma3"), tiny_tokenizer("gemma3")
    sae = gemma_scope(tmp_path / "gemma-scope-2b-pt-mlp/layer_1/width_16k/l0_8")
    x = extract.activations(model, ["the cat"], tokenizer, sae=sae, sae_check=False, pooling="none")
    h = token_states(model, tokenizer("the cat", return_tensors="pt"), {"norm": "post_feedforward_layernorm"})["norm"]
    np.testing.assert_allclose(x[0], jump(pre(h[1].numpy(), False)), atol=1e-4)


def test_the_share_of_variance_is_measured_and_a_wrong_autoencoder_stops_the_run(tmp_path):
    texts = [f"{i} {text}" for i in range(4) for text in TEXTS[:8]]
    half = saelens(tmp_path / "half", weights=exact(0.6))
    x, tokens = read(half, texts, sae_check=True), np.concatenate([h[1:] for h in states(set(texts))])
    expected = 1 - 0.4 * np.square(tokens).sum() / np.square(tokens - tokens.mean(0)).sum()
    assert x.metadata.reconstructed == [pytest.approx(expected, abs=1e-4)] and 0.2 < expected < 0.5
    assert f"reconstructs {expected:.0%}" in x.warnings[0]
    assert not read(saelens(tmp_path / "whole", weights=exact()), ["a"], sae_check=True).warnings
    read(random := saelens(tmp_path / "random"), cache_dir=tmp_path)  # and the cache does not get round the check
    with pytest.raises(InputError, match=r"reconstructs -\d+%.*not on this model.*--nosae_check"):
        read(random, sae_check=True, cache_dir=tmp_path)


def test_a_first_token_that_swamps_the_pooled_latents_is_pointed_out(tmp_path):
    model, sae = tiny_model("llama"), saelens(tmp_path, weights=exact())
    model.model.embed_tokens.weight.data[TOKENIZER.bos_token_id] *= 1000
    with pytest.warns(UserWarning, match="first token are .*skip_first"):
        dumps = extract.activations(model, ["the cat"], TOKENIZER, sae=sae, pooling=["max", "last"])
    assert not dumps["sae", "last"].warnings and not read(sae, ["the cat"], pooling="max").warnings
    assert not extract.activations(model, ["the cat"], TOKENIZER, sae=sae, pooling="max", skip_first=True).warnings


@pytest.mark.parametrize(
    ("config", "is_centred"),
    [
        ({"metadata": CENTRED}, True),
        ({}, False),
        ({"metadata": CENTRED, "hook": "blocks.1.attn.hook_z"}, False),  # which is not written to the stream
        ({"old": True}, True),
        ({"old": True, "weights": exact(centre=True) | {"b_dec": np.full(WIDTH, 0.1, "f4")}}, False),
    ],
)
def test_vectors_are_centred_as_the_files_say_or_else_as_reconstructs_them_better(config, is_centred, tmp_path):
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer("gpt2")
    model.transformer.wte.weight.data += 0.1
    sae = saelens(tmp_path, **{"weights": exact(centre=True), **config}, apply_b_dec_to_input=False)
    x = extract.activations(model, ["the cat"], tokenizer, sae=sae, sae_check=False, pooling="none")
    found = token_states(model, tokenizer("the cat", return_tensors="pt"), {"heads": "attn.c_proj"})
    h = found["heads" if "hook" in config else "residual"][1].numpy()
    np.testing.assert_allclose(x[0, :, :WIDTH], relu(centred(h) if is_centred else h), atol=1e-4)


def test_several_layers_share_a_pass_with_the_raw_site_and_are_cached_by_content(tmp_path, hub_server):
    model = save_tiny_model(tmp_path / "model", "llama")
    folders = [saelens(hub_server.folder / f"some/saes/{i}", f"blocks.{i}.hook_resid_post") for i in (2, 0)]
    asked = {"pooling": "max", "sae_check": False}
    both = extract.activations(model, TEXTS, site=["residual"], sae=["some/saes/2", "some/saes/0/cfg.json"], **asked)
    x = both["sae", "max"]
    assert x.shape == (2, len(TEXTS), SIZE) and x.layers == both["residual", "max"].layers == (0, 2)
    np.testing.assert_allclose(x[1], [relu(pre(h)).max(0) for h in states(layer=2)], atol=1e-4)
    assert extract.activations(model, TEXTS, layers=[2], pooling="max").path == both["residual", "max"].path
    assert extract.activations(model, TEXTS, layers=[-1], sae=folders, **asked).path == x.path
    saelens(folders[0], "blocks.2.hook_resid_post", W | {"b_enc": -W["b_enc"]})
    assert extract.activations(model, TEXTS, sae=folders, **asked).path != x.path
    with pytest.raises(InputError, match=r"some/saes/5 holds no cfg\.json"):
        extract.activations(model, TEXTS, sae="some/saes/5")


@pytest.mark.slow
def test_one_command_compares_latents_with_raw_activations_and_shows_the_chosen_ones(command, no_figures, monkeypatch):
    done, run = [], tasks.run
    monkeypatch.setattr(tasks, "run", lambda task, *a, **k: done.append(task) or run(task, *a, **k))
    model, sae, data = save_tiny_model("model", "llama"), saelens("sae", weights=exact()), load_dataset("demo")
    flags = [f"--models={model}", "--datasets=demo", f"--sae={sae}", "--pooling=max", "--probes=sparse", "--k=4"]
    said = command(*flags, "--folds=2", "--controls=untrained", "--output_dir=out")
    assert "reconstructs: 100% at layer 1" in said and done.count("extract") == 3  # both sites; untrained; top texts
    result = load_results("out")
    assert result.select(site="sae").examples.equals(result.select(site="residual").examples)
    assert result.compare("sae", "residual", by="site").verdict
    latents = [relu(np.hstack([h, -h])) for h in states(data.texts)]
    [e] = result.select(site="sae")._run.real
    chosen = set(result.select(site="sae").features.feature)
    assert {text.latent for text in e.latents} == chosen and e.reconstructed == [pytest.approx(1)]
    for latent in chosen:
        texts = [text for text in e.latents if text.latent == latent]
        peaks = sorted((f[:, latent].max() for f in latents), reverse=True)
        np.testing.assert_allclose([text.scores.max() for text in texts], peaks[:3], atol=1e-4)
        np.testing.assert_allclose(texts[0].scores, latents[texts[0].row][:, latent], atol=1e-4)
        assert "".join(texts[0].tokens) == f"<s>{data.texts[texts[0].row]}"
    page = Path("out/report.html").read_text()
    assert all(f"Latent {latent} at layer 1" in page for latent in chosen) and "variance reconstructed" in page

    probe, few = load_probe("out", probe="sparse", site="sae"), data.take(range(3))
    scores = study(experiment="score", runs="out", datasets=few).predictions.query("site == 'sae'").score
    np.testing.assert_allclose(scores, probe.decision_function([f.max(0) for f in latents[:3]]), atol=1e-3)
    saelens(sae, weights=exact(0.9))
    with pytest.raises(InputError, match="the autoencoder of model was"):
        study(flagfile="out/run.flags", output_dir="out")
    with pytest.raises(InputError, match="has changed since"):
        study(experiment="score", runs="out", datasets=few)
    with pytest.raises(InputError, match="another sparse autoencoder"):
        probe.decision_function(extract.activations(model, few, sae=sae, pooling="max"))


def damaged(folder, name):
    Path(folder, name).write_bytes(Path(folder, name).read_bytes()[:-20])
    return folder


@pytest.mark.parametrize(
    ("sae", "options", "message"),
    [
        (lambda at: at, {}, "holds no cfg.json or params.npz"),
        (lambda at: 3, {}, "sae must be a folder"),
        (lambda at: None, {"site": "sae"}, "Name one with sae"),
        (lambda at: gemma_scope(at / "own"), {}, "do not say which layer"),
        (lambda at: {0: saelens(at)}, {}, "given for layer 0, but its files say"),
        (lambda at: saelens(at), {"layers": [0]}, r"the autoencoders read \[1\]"),
        (lambda at: saelens(at, "blocks.7.hook_resid_post"), {}, "has 3 layers"),
        (lambda at: saelens(at, "blocks.1.mlp.hook_post"), {}, "site neurons have 48"),
        (lambda at: saelens(at, "blocks.1.hook_resid_mid"), {}, "none of our sites"),
        (lambda at: [saelens(at), shutil.copytree(at, at / "copy")], {}, "a layer each"),
        (lambda at: saelens(at, normalize_activations=True, old=True), {}, "constant that is not in its files"),
        (lambda at: saelens(at, architecture="matching_pursuit"), {}, "architecture matching_pursuit"),
        (lambda at: saelens(at, architecture="topk"), {}, "not an autoencoder's config"),
        (lambda at: saelens(at, architecture="topk", k=np.inf), {}, "not an autoencoder's config"),
        (lambda at: saelens(at, weights=exact(), architecture="gated"), {}, "lacks 'b_gate'"),
        (lambda at: saelens(at, weights=W | {"b_dec": W["b_enc"]}), {}, "b_dec has shape"),
        (lambda at: sparsify(at / "layers.1.mlp", transcode=True), {}, "transcoder"),
        (lambda at: damaged(saelens(at), "cfg.json"), {}, "not an autoencoder's config"),
        (lambda at: damaged(saelens(at), "sae_weights.safetensors"), {}, "not a whole standard"),
        (lambda at: {1: damaged(gemma_scope(at / "own"), "params.npz")}, {}, "not a whole jumprelu"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(sae, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(sae(tmp_path), **options)
