"""What `probe.export` writes, as `load_monitor`, `load_probe` and plain PyTorch read it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

import extract
from probing_jax import InputError, ProbingWarning, Tokens, load_probe
from tests.extract.made_up_probes import made_up
from tests.extract.oracle import TEXTS
from tests.helpers import signal
from tests.tiny_models import WIDTH, save_tiny_model, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_child")


@pytest.mark.parametrize("layers", [(1,), (0, 2)])
@pytest.mark.parametrize("kind", ["linear", "mlp", "attention", "multimax", "rolling"])
def test_every_kind_scores_the_same_from_its_file(kind, layers, tmp_path):
    probe, file = made_up(kind, outputs=len(layers), layers=layers), tmp_path / "probe.safetensors"
    probe.export(file, threshold=0.5)
    x = np.random.default_rng(0).normal(size=(len(layers), 3, 16, WIDTH))
    mask = np.arange(16) % [[16], [1], [5]] < [[1], [1], [4]]  # One token, all, and runs with gaps.
    tokens = Tokens(x[:, mask], np.cumsum([0, *mask.sum(1)]))
    expected, module, opened = probe.decision_function(tokens), extract.load_monitor(file), load_probe(file)
    module.to(torch.bfloat16)  # As a model that holds it may be. That must not round its weights.
    padded = torch.tensor(np.where(mask[..., None], x, np.nan)).squeeze(0)
    np.testing.assert_allclose(module(padded, torch.tensor(mask)), expected, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(opened.decision_function(tokens), expected, atol=1e-4, rtol=1e-4)
    assert (repr(opened), opened.layers, opened.classes) == (repr(probe), layers, probe.classes)
    assert module.threshold == 0.5


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_several_layers_are_read_as_one_vector(kind):
    probe, x = made_up(kind, layers=(0, 2), _depth=3), np.random.default_rng(0).normal(size=(3, 4, WIDTH))
    expected = made_up(kind, width=2 * WIDTH).decision_function(np.hstack([x[0], x[2]]))
    for found in (probe.decision_function(x), probe.decision_function(x[::2]), probe.module(x[::2])):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    nudge = 1e-3 * (np.arange(3 * WIDTH) == 2 * WIDTH + 5).reshape(3, 1, WIDTH)
    slope = (probe.decision_function(x + nudge) - probe.decision_function(x - nudge)) / 2e-3
    np.testing.assert_allclose(probe.gradient(x)[:, 0, WIDTH + 5], slope, atol=5e-3)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A model's folder, and a probe of its last layer, where `hidden_states` is after the final norm."""
    name = save_tiny_model(tmp_path_factory.mktemp("model"))
    chat = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]
    x = extract.activations(name, [chat], layers=2, role="assistant", pooling="mean")
    return name, made_up(layers=(2,), reading=x.metadata.reading, _depth=3)


def test_the_file_says_what_to_read_and_plain_pytorch_passes_its_self_test(named, tmp_path):
    name, probe = named
    probe.export(tmp_path / "file", threshold=1.5, running_threshold=2.5)
    with safe_open(tmp_path / "file", "pt") as file:
        about, linear = file.metadata(), torch.nn.Linear(WIDTH, 1)
        linear.load_state_dict({key: file.get_tensor(key) for key in file.offset_keys()})
    wanted = {"probe": "linear", "layer": "2", "task": "binary", "model": name, "template": "{text}"}
    wanted |= {"module": "base_model.layers.2", "role": "assistant", "pooling": "mean", "threshold": "1.5"}
    assert wanted.items() <= about.items() and json.loads(about["classes"]) == ["no", "yes"]
    model, test, seen = tiny_model(), json.loads(about["self_test"]), []
    with model.get_submodule(about["module"]).register_forward_hook(lambda module, args, out: seen.append(out)):
        normed = model(torch.tensor([test["input_ids"]]), output_hidden_states=True).hidden_states[-1]
    assert linear(seen[0][0, test["read"]].mean(0)).item() == pytest.approx(test["score"], abs=1e-4)
    assert linear(normed[0, test["read"]].mean(0)).item() != pytest.approx(test["score"], abs=0.1)
    x = extract.activations(name, [test["input"]], layers=2, role="assistant", pooling="mean")
    assert probe.decision_function(x) == pytest.approx(test["score"], abs=1e-4)


def test_another_model_is_refused_and_the_same_in_fewer_bits_is_not(named, tmp_path):
    named[1].export(file := tmp_path / "file")
    extract.load_monitor(file, tiny_model())
    extract.load_monitor(file, tiny_model().bfloat16())
    tuned = tiny_model()
    tuned.model.layers[0].mlp.down_proj.weight.data *= 1.2
    for model in (tuned, tiny_model(seed=1).bfloat16()):
        with pytest.raises(InputError, match="fails the probe's self-test"):
            extract.load_monitor(file, model)
    for probe in (extract.load_monitor(file), load_probe(file)):
        with pytest.raises(InputError, match="fails the probe's self-test"), extract.monitor(tuned, probe):
            pass


@pytest.mark.parametrize(("kind", "layers", "site"), [("rolling", (0, 2), "residual"), ("mlp", (1,), "heads")])
def test_a_model_without_a_name_is_given_to_export(kind, layers, site, tmp_path):
    model, tokenizer, pooling = tiny_model(), tiny_tokenizer(), "max" if kind == "mlp" else "none"
    x = extract.activations(model, TEXTS[:1], tokenizer, site=site, pooling=pooling)
    probe = made_up(kind, 3, layers, x.metadata.reading, x.shape[-1], head=2 if site == "heads" else None)
    with pytest.warns(ProbingWarning, match="gets no self-test.*model="):
        probe.export(tmp_path / "bare")
    with pytest.warns(UserWarning, match="has no self-test"):
        extract.load_monitor(tmp_path / "bare", model)
    probe.export(tmp_path / "file", model=model, tokenizer=tokenizer)
    with extract.monitor(model, extract.load_monitor(tmp_path / "file")) as watch:
        model(torch.tensor([tokenizer.encode(TEXTS[0].strip())]))
    np.testing.assert_allclose(watch.score, probe.decision_function(x), atol=2e-4, rtol=1e-4)
    with pytest.raises(InputError, match="self-test"):
        extract.load_monitor(tmp_path / "file", tiny_model(seed=1))


@pytest.mark.parametrize(("task", "outputs"), [("binary", 1), ("multiclass", 3)])
def test_an_export_of_version_1_opens_and_cannot_judge_shift(task, outputs, tmp_path):
    normal = np.random.default_rng(0).standard_normal
    tensors, x = {"weight": normal((outputs, 4), np.float32), "bias": normal(outputs, np.float32)}, normal((6, 4))
    save_file(tensors, tmp_path / "old", {"probe": "logistic", "layer": "7", "task": task})
    probe, expected = load_probe(tmp_path / "old"), (x @ tensors["weight"].T + tensors["bias"]).squeeze()
    np.testing.assert_allclose(probe.decision_function(x), expected, atol=1e-5)
    np.testing.assert_allclose(extract.load_monitor(tmp_path / "old")(torch.tensor(x)), expected, atol=1e-5)
    with pytest.warns(ProbingWarning, match="cannot judge shift"):
        table = probe.evaluate(x, probe.predict(x))
    assert probe.layer == 7 and table["shift"].isna().all() and (table.fpr.dropna() == 0).all()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_export_scores_as_it_did(version):
    """Each is of `sweep(*signal(layers=1, n=40, width=3), ["mass_mean"], folds=2)`, by the code of its version."""
    file, (x, y) = Path(__file__).with_name(f"export_v{version}.safetensors"), signal(layers=1, n=40, width=3)
    expected = json.loads(file.with_name("export_scores.json").read_text())[str(version)]
    np.testing.assert_allclose(load_probe(file).decision_function(x[0, :3]), expected, atol=1e-5)
    np.testing.assert_allclose(extract.load_monitor(file)(torch.tensor(x[0, :3])), expected, atol=1e-5)
    assert version == 1 or load_probe(file).evaluate(x[0], y).outside[0] < 0.1


def test_files_that_are_no_export_are_refused(tmp_path):
    made_up().export(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-5])
    (tmp_path / "text").write_text("weight,bias\n")
    weights = {"weight": np.zeros((1, 2), np.float32)}
    save_file(weights, tmp_path / "model")
    save_file(weights, tmp_path / "newer", {"probe": "logistic", "format_version": "3"})
    save_file(weights, tmp_path / "lacking", safe_open(tmp_path / "whole", "np").metadata())
    messages = {"cut": "truncated", "text": "no export", "model": "no probe", "newer": "version 3", "lacking": "bias"}
    for name, message in (messages | {"absent.safetensors": "no file"}).items():
        for load in (load_probe, extract.load_monitor):
            with pytest.raises(InputError, match=message):
                load(tmp_path / name)
    with pytest.raises(InputError, match="already exists"):
        made_up().export(tmp_path / "whole")
    module, x = extract.load_monitor(tmp_path / "whole"), torch.zeros(2, 7, WIDTH)
    for given, message in [
        ([x[..., 0]], r"\[batch, 32\]"),
        ([(x, x, x)], "hidden_states"),
        ([x, torch.ones(2, 8)], r"shape \[2, 7\]"),
        ([x, torch.full((2, 7), -torch.inf)], "with 1 on the tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            module(*given)


@pytest.mark.slow
def test_serving_imports_no_jax(named, tmp_path):
    named[1].export(tmp_path / "file")
    code = f"""
import sys, extract, torch
module = extract.load_monitor({str(tmp_path / "file")!r})
module(torch.zeros(1, {WIDTH}))
assert "transformers" not in sys.modules
import extract.monitoring, extract.self_test
assert not {{"jax", "jaxlib", "flax"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
