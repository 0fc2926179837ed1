import json
import os
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors

import extract
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models import locate
from probing_jax.models import model as model_module
from probing_jax.models.model import open_model
from tests.models.hub import snapshot
from tests.tiny_models import DEPTH, WIDTH, save_tiny_model, tiny_model, tiny_tokenizer


def describe(model, **settings):
    return open_model(model, in_child=False).describe(Extraction(**settings))


def revision_of(model, cache, **settings):
    return open_model(model).revision(Extraction(**settings), cache)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("qwen3", "qwen3"),
        ("gemma3", "gemma3"),
        ("gemma3_multimodal", "gemma3"),
        ("gpt2", "gpt2"),
        ("distilbert", "distilbert"),
        ("xlnet", "xlnet"),
    ],
)
def test_sizes_are_those_of_the_model(name, family, tmp_path):
    info = describe(save_tiny_model(tmp_path, name))
    assert (info.family, info.depth, info.width) == (family, DEPTH, WIDTH)
    assert (info.size.depth, info.size.width) == (DEPTH, WIDTH)
    assert info.size.parameters == tiny_model(name).num_parameters()
    loaded = open_model(tiny_model(name), tiny_tokenizer(name)).describe(Extraction()).size
    assert (loaded.depth, loaded.width, loaded.parameters) == (DEPTH, WIDTH, info.size.parameters)
    with pytest.raises(InputError, match=r"asks for \[-4\], but .* has 3 layers"):
        describe(tmp_path, layers=[-4])


def test_a_model_that_is_not_here_is_measured_without_its_weights(hub_cache):
    model = tiny_model()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(snapshot(hub_cache, "main", "a" * 40))
    size = describe("some/model").size
    assert (size.parameters, size.stored_bytes) == (model.num_parameters(), 4 * model.num_parameters())


def test_a_run_needs_no_child_for_depth_and_width_and_still_refuses_a_wrong_layer(hub_cache, monkeypatch):
    tiny_model("gpt2").config.save_pretrained(snapshot(hub_cache, "main", "a" * 40))
    monkeypatch.setattr(model_module, "run_in_child", None)
    info = open_model("some/model").describe(Extraction(layers=[-1]))
    assert (info.family, info.depth, info.width) == ("gpt2", DEPTH, WIDTH)
    with pytest.raises(InputError, match="has 3 layers"):
        open_model("some/model").describe(Extraction(layers=[3]))


def test_a_depth_that_the_config_leaves_out_comes_from_its_class(hub_cache):
    (snapshot(hub_cache, "main", "a" * 40) / "config.json").write_text('{"model_type": "gpt2", "n_embd": 24}')
    with pytest.raises(InputError, match="has 12 layers"):
        describe("some/model", layers=[12])


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("openai:some", {"chat": True}, "no chat template"),
        ("openai:some", {"template": "long " * 2000 + "{text}"}, "no room"),
        ("openai:", {}, "Name a model"),
        ("bert", {"chat": True}, "no chat template"),
        ("bert", {"max_length": 2}, "no room"),
        ("bert", {"blocks": "decoder.layer"}, "no list of blocks"),
    ],
)
def test_measuring_refuses_what_the_run_would(model, settings, message, tmp_path):
    model = model if ":" in model else save_tiny_model(tmp_path, model)
    for attempt in (lambda: describe(model, **settings).size, lambda: extract.activations(model, ["a"], **settings)):
        with pytest.raises(InputError, match=message):
            attempt()


def test_a_hub_model_is_known_by_its_commit_without_the_network(hub_cache, tmp_path):
    save_tiny_model(snapshot(hub_cache, "main", "a" * 40))
    save_tiny_model(snapshot(hub_cache, "step1", "b" * 40))
    assert revision_of("some/model", tmp_path) == "a" * 40
    assert revision_of("some/model", tmp_path, revision="step1") == "b" * 40


def test_a_remembered_hash_does_not_outlive_a_change_of_the_same_size_and_date(tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "_REMEMBER_HASH_ABOVE", 0)
    folder, weights = save_tiny_model(tmp_path / "model"), tmp_path / "model" / "model.safetensors"
    before, stat = revision_of(folder, tmp_path), weights.stat()
    assert revision_of(folder, tmp_path) == before
    save_tiny_model(folder, seed=1)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert revision_of(folder, tmp_path) != before


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (errors.GatedRepoError, "is gated. Accept its terms at https://huggingface.co/some/model, then sign in"),
        (errors.RepositoryNotFoundError, "Check its spelling"),
        (errors.RevisionNotFoundError, "no such revision"),
        (errors.LocalEntryNotFoundError, "not on this machine"),
    ],
)
def test_a_gated_or_missing_model_gets_advice(kind, advice, hub_cache, monkeypatch):
    def refuse(*args, **kwargs):
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=advice):
        describe("some/model")


def test_a_broken_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="not a folder with a config"):
        describe(str(tmp_path / "absent"))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="not a model's config"):
        describe(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 2, "n_embd": 4}))
    with pytest.raises(InputError, match="lacks its weights"):
        describe(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="unreadable or damaged"):
        describe(str(tmp_path))


@pytest.mark.parametrize("lacking", ["OpenAI client", "OPENAI_API_KEY"])
def test_what_an_api_model_lacks_is_warned_of_on_measuring_and_refused_only_when_it_has_to_run(lacking, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "" if lacking == "OPENAI_API_KEY" else "made-up")
    if lacking == "OpenAI client":
        monkeypatch.setitem(sys.modules, "openai", None)
    else:
        pytest.importorskip("openai")
    with pytest.warns(UserWarning, match=lacking):
        assert describe("openai:some").size.depth == 1
    with pytest.raises(InputError, match=lacking):
        extract.activations("openai:some", ["a"])
