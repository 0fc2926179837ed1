"""Which of the first release's dumps are served. Its keys and hashes are spelled out here as it computed them."""

import hashlib
import json

import numpy as np
import pytest
import torch
import transformers

import extract
from extract.hashing import weights_hash
from probing_jax.errors import InputError
from tests.extract.oracle import TEXTS
from tests.tiny_models import save_tiny_model, tiny_model, tiny_t5, tiny_tokenizer


def sha(content):
    return hashlib.sha256(
        content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    ).hexdigest()


def as_first_release(entry, model, texts, ran_in="float32", **changes):
    """Renames an entry to the key that the first release gave this request."""
    about = json.loads((entry / "dump.json").read_text())
    settings = {**about["settings"], "dtype": "auto", **changes}
    revision = sha({file.name: sha(file.read_bytes()) for file in model.iterdir() if file.suffix != ".md"})
    content = sha("".join(f"{len(text)}:{text}" for text in texts).encode())
    key = sha([[1, revision, content, settings], ["residual", about["pooling"]]])[:24]
    old = {
        name: value
        for name, value in about.items()
        if name not in ("weights", "origin", "notes", "same_input", "dtype_was_auto")
    }
    (entry / "dump.json").write_text(json.dumps({**old, "key": key, "settings": settings, "dtype": ran_in}))
    return entry.rename(entry.with_name(key + entry.name[24:]))


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "model", "llama")
    return tmp_path / "model"


@pytest.mark.parametrize(("ran_in", "is_served"), [("float32", True), ("bfloat16", False)])
def test_an_entry_keyed_by_auto_serves_only_the_dtype_that_ran(ran_in, is_served, folder):
    old = as_first_release(extract.activations(folder, TEXTS).path, folder, TEXTS, ran_in)
    x = extract.activations(folder, TEXTS)
    assert (x.path == old, x.metadata.dtype) == (is_served, "float32")
    assert extract.activations(folder, TEXTS, dtype=ran_in).path == old


@pytest.mark.parametrize(
    ("family", "text", "is_served"),
    [
        ("llama", "<s>the cat", False),
        ("bert", "the cat</s>", False),
        ("llama", "[a] <s> b", True),
    ],
)
def test_a_dump_with_a_doubled_special_token_is_not_served(family, text, is_served, tmp_path):
    save_tiny_model(folder := tmp_path / "model", family)
    texts = [text, "no"]
    old = as_first_release(extract.activations(folder, texts).path, folder, texts)
    assert (extract.activations(folder, texts).path == old) == is_served


def test_a_dump_that_ignored_an_adapter_is_not_served(folder, tmp_path):
    peft = pytest.importorskip("peft")
    entry = extract.activations(folder, TEXTS).path
    peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(folder)
    old = as_first_release(entry, folder, TEXTS)
    assert extract.activations(folder, TEXTS).path != old


def test_a_dump_of_the_encoder_is_not_served_as_the_decoder_s(tmp_path):
    for part in (tiny_t5(), tiny_tokenizer()):
        part.save_pretrained(folder := tmp_path / "t5")
    as_first_release(extract.activations(folder, TEXTS).path, folder, TEXTS, blocks="decoder.block")
    with pytest.raises(InputError, match="no list of blocks"):
        extract.activations(folder, TEXTS, blocks="decoder.block")


def test_a_dump_by_a_tokenizer_that_may_have_lost_its_spaces_is_not_served(folder, monkeypatch):
    entry, file = extract.activations(folder, TEXTS).path, folder / "tokenizer_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "tokenizer_class": "LlamaTokenizerFast"}))
    old = as_first_release(entry, folder, TEXTS)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *a, **k: tiny_tokenizer("llama"))
    assert extract.activations(folder, TEXTS).path != old


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("texts", "max_length", "is_served"),
    [(["the cat", "no"], None, True), (["the cat\n", "no"], None, False), (["no"], 16, True), (["no" * 20], 16, False)],
)
def test_an_untrimmed_dump_of_512_tokens_is_served_where_it_has_the_same_numbers(texts, max_length, is_served, folder):
    old = as_first_release(extract.activations(folder, texts, trim=False, max_length=512).path, folder, texts)
    assert (extract.activations(folder, texts, max_length=max_length).path == old) == is_served


def test_a_usual_loaded_model_keeps_its_hash():
    model = tiny_model()
    content = model.config.to_json_string(use_diff=False).encode()
    for name, tensor in model.state_dict().items():
        content += f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode() + tensor.numpy().tobytes()
    assert weights_hash(model) == sha(content)


@pytest.mark.slow
def test_the_key_of_a_loaded_model_covers_what_its_weights_do_not(folder, tmp_path):
    def path(model, **options):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        return extract.activations(model, ["the <turn> cat"], tokenizer, cache_dir=tmp_path).path

    def load(**options):
        return transformers.AutoModel.from_pretrained(folder, **options)

    def soft_cap():
        config = transformers.AutoConfig.from_pretrained(folder)
        config.attn_logit_softcapping = 0.5
        return config

    cast, narrow = load().to(torch.bfloat16), load(dtype=torch.bfloat16)
    cast.config.dtype = narrow.config.dtype
    capped = [path(load(attn_implementation=kind, config=soft_cap())) for kind in ("eager", "sdpa")]
    paths = [path(load()), path(load(), split_special_tokens=True), path(cast), path(narrow), *capped]
    assert len(set(paths)) == 6 and path(load(attn_implementation="eager")) == paths[0]


def test_the_key_of_a_folder_covers_its_other_chat_templates(folder):
    (folder / "additional_chat_templates").mkdir()
    dumps = []
    for ending in ("yes", "no"):
        (folder / "additional_chat_templates/short.jinja").write_text("{{ messages[0].content }} " + ending)
        dumps.append(extract.activations(folder, TEXTS, chat=True, chat_options={"chat_template": "short"})[:])
    assert not np.allclose(*dumps)
