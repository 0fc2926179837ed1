"""Requests that would give other activations than those meant: each is read rightly, warned of or refused."""

import logging
import warnings

import numpy as np
import pytest
import torch
import transformers
from tokenizers import decoders, pre_tokenizers

import extract
from probing_jax.errors import InputError
from probing_jax.models.interventions import PatchResult
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time
from tests.tiny_models import save_tiny_model, tiny_model, tiny_t5, tiny_tokenizer


@pytest.mark.parametrize(
    ("family", "written"),
    [("llama", "<s>{}"), ("bert", "<s>{}"), ("bert", "<s>{}</s>"), ("bert", "{}</s>"), ("xlnet", "{}</s><s>")],
)
def test_special_tokens_that_a_text_has_are_not_added_again(family, written):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    texts = [written.format(text) if i % 2 else text for i, text in enumerate(TEXTS[:3])]
    x = extract.activations(model, texts, tokenizer, pooling="mean")
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS[:3], pooling="mean"))


@pytest.mark.parametrize(
    "options", [{"template": "<s>{text}"}, {"template": "Q: {text}"}, {"chat": True, "template": "<s>{text}"}]
)
def test_a_template_and_a_text_that_both_carry_a_bos_give_one(options):
    model, tokenizer = tiny_model("llama"), tiny_tokenizer("llama")
    x = extract.activations(model, ["<s>the cat", "the cat"], tokenizer, pooling="none", **options)
    assert x.tokens(0) == x.tokens(1) and x.tokens(0).count("<s>") == 1
    word = extract.activations(model, ["<s>the cat"], tokenizer, spans=[(7, 10)], **options)
    assert_close(word, x[:, [x.tokens(0).index(" cat")]])


def test_a_bos_stays_where_the_tokenizer_adds_none():
    model, tokenizer, texts = tiny_model(), tiny_tokenizer(), ["<s>the cat", "<s><s>no"]
    assert_close(extract.activations(model, texts, tokenizer), one_at_a_time(model, tokenizer, texts))


def test_blocks_are_never_taken_from_another_part_of_the_model():
    t5, gemma, tokenizer = tiny_t5(), tiny_model("gemma3_multimodal"), tiny_tokenizer()
    vision = next(name for name, _ in gemma.named_modules() if "vision" in name and name.endswith(".layers"))
    for model, path in ((t5, "decoder.block"), (gemma, vision), (gemma, "nonsense.layers")):
        with pytest.raises(InputError, match=f"no list of blocks at '{path}'"):
            extract.activations(model, TEXTS, tokenizer, blocks=path)
    for model, path in ((t5, "encoder.block"), (gemma.model, "model.language_model.layers")):
        np.testing.assert_array_equal(*(extract.activations(model, TEXTS, tokenizer, blocks=b) for b in (path, None)))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"pooling": "first"}, "is causal.*identical vectors"),
        ("bloom", {"pooling": "first"}, "is causal"),
        ("qwen3", {"template": "Q: {question} A: {text}"}, r"\{question\} reaches the model.*text_format"),
        ("qwen3", {"template": "{{ a }} {b!r} {c:.2f} {d[e]} {text}"}, r"\{ a \}.*b!r.*c:.2f.*d\[e\]"),
        ("qwen3", {"chat": True, "chat_options": {"enable_thinkng": False}}, "option 'enable_thinkng'"),
        ("bert", {"pooling": "first"}, None),
        ("xlnet", {"pooling": "first"}, None),
        ("qwen3", {"template": '{"a": {}} {text}'}, None),
        ("qwen3", {"chat": True, "chat_options": {"enable_thinking": False, "system": "Hi"}}, None),
    ],
)
def test_a_warning_comes_from_the_cache_too(family, options, message, tmp_path):
    folder = save_tiny_model(tmp_path, family)
    for _ in range(2):
        with pytest.warns(UserWarning, match=message) if message else warnings.catch_warnings(action="ignore"):
            assert len(extract.activations(folder, TEXTS[:1], **options).warnings) == bool(message)


def test_settings_that_a_model_has_no_use_for_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="is a folder, so revision"):
        extract.activations(save_tiny_model(tmp_path), TEXTS, revision="step1")
    with pytest.warns(UserWarning, match="already loaded"):
        extract.activations(tiny_model(), TEXTS, tiny_tokenizer(), device_map="cuda:1")


def test_prompts_that_favour_the_same_answer_are_warned_of():
    def result(clean, corrupted, pairs=()):
        return PatchResult(np.zeros((1, 1)), ("a",), (0,), clean, corrupted, ("yes", "no"), pairs)

    assert not result(2, -1).warnings
    assert "1 of 2 pairs: 'no'" in result(1, -2, (result(3, -1), result(-1, -3))).warnings[0]
    with pytest.warns(UserWarning, match="favour the same answer"):
        extract.patch(tiny_model(), "the cat", "the cat", tokenizer=tiny_tokenizer())


def test_a_tokenizer_that_drops_spaces_is_refused():
    tokenizer = tiny_tokenizer("llama")
    # What transformers 5.17 makes of a byte-level tokenizer that calls itself Llama's.
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    with pytest.raises(InputError, match=r"drops spaces.*'thecatsatonthemat'"):
        extract.activations(tiny_model("llama"), TEXTS, tokenizer)


def test_a_tokenizer_that_only_shows_spaces_otherwise_is_not_refused():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer("llama")
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    assert_close(extract.activations(model, TEXTS, tokenizer), one_at_a_time(model, tokenizer, TEXTS))


def test_a_failure_to_load_tells_what_transformers_logged(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        logging.getLogger("transformers.tokenization").warning("Reading spm.model\nrequires sentencepiece.")
        raise ValueError("tiktoken is required")

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", fail)
    with pytest.raises(InputError, match=r"requires sentencepiece.*tiktoken"):
        extract.activations(save_tiny_model(tmp_path), TEXTS)


def test_the_caller_s_autocast_changes_no_number():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    with torch.autocast("cpu", torch.bfloat16):
        x = extract.activations(model, TEXTS, tokenizer)
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS))


def about(model, **options):
    return extract.activations(model, TEXTS[:1], **options).metadata


def in_first_release(metadata):
    return {name: value for name, value in metadata.reading.items() if name not in ("weights", "origin")}


@pytest.mark.slow
def test_a_reading_tells_other_weights_from_other_names(tmp_path):
    folder, load = save_tiny_model(tmp_path / "model"), transformers.AutoModelForCausalLM.from_pretrained
    named, loaded = about(folder), about(load(folder))
    readings = named.reading, loaded.reading, in_first_release(named)
    narrow, cached = about(load(folder, dtype=torch.bfloat16)), about(load(folder), cache_dir=tmp_path)
    for same in (named, loaded, narrow, cached, about(save_tiny_model(tmp_path / "copy"))):
        assert not any(map(same.differences_from, readings))
    assert not named.differences_from(in_first_release(loaded))

    untrained = about(transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder)))
    save_tiny_model(folder, seed=1)
    for other in (untrained, about(folder), about(load(folder))):
        assert other.model == named.model and all(map(other.differences_from, readings[:2]))
    assert about(folder).differences_from(in_first_release(named))


WRONG = {
    "layers": [None, 1.5, [[0]], True],
    "site": [None, 3, [["mlp"]]],
    "pooling": [-2.0, None, [True], "-0", np.array(1)],
    "tokenizer": [3, {}],
    "cache_dir": [3],
    "template": [None, ["{text}"]],
    "chat": ["no"],
    "chat_options": [None, "thinking"],
    "max_length": ["9", 9.5, True],
    "trim": ["false"],
    "dtype": [None, torch.float32, ["auto"]],
    "revision": [3],
    "trust_remote_code": ["no"],
    "device_map": [["cpu"]],
    "blocks": [3],
    "batch_tokens": ["many"],
    "api_base_url": [3],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in WRONG.items() for value in values])
def test_an_argument_of_a_wrong_type_is_named(name, value):
    with pytest.raises(InputError, match=name):
        extract.activations("./absent", TEXTS, **{name: value})


@pytest.mark.parametrize("arguments", [(3, "a"), ("a", [None]), ("a", "b", None), ("a", "b", (1, 2)), ("a", "b", "no")])
def test_prompts_and_answers_of_a_wrong_type_are_refused(arguments):
    with pytest.raises(InputError, match=r"string|two answers"):
        extract.patch("./absent", *arguments)


def wordpiece():
    """Lower-cases, and knows only the Latin alphabet."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", *letters, *(f"##{c}" for c in letters)]
    return transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})


@pytest.mark.filterwarnings("ignore")
def test_a_dump_records_which_texts_the_model_could_not_tell_apart():
    model = tiny_model("bert")
    texts = ["the cat", "a b c d", "The  CAT", "მზე", "no", "a b c e", "ღამე", "no", "a b d"]
    x = extract.activations(model, texts, wordpiece(), max_length=5, pooling="mean")
    assert x.metadata.same_input == [[0, 2], [1, 5], [3, 6], [4, 7]]
    assert len(np.unique(x[-1].round(4), axis=0)) == 5
    assert extract.activations(model, texts[:2], wordpiece()).metadata.same_input == []

    texts, spans = ["a b c d", "the cat", "a cat", "The cat"], [(6, 7), (4, 7), (2, 5), (0, 3)]
    words = extract.activations(model, texts, wordpiece(), spans=spans, max_length=5)
    assert words.metadata.lost == [0] and words.metadata.same_input == [[1, 3]]


def test_a_script_that_the_tokenizer_lacks_is_named_as_the_cause():
    model = tiny_model("bert")
    with pytest.warns(UserWarning, match=r"60% of the texts' tokens into its unknown token.* 2 of 3 distinct"):
        extract.activations(model, ["the cat", "მზე ანათებს", "ღამე"], wordpiece())
    assert not extract.activations(model, ["the cat " * 20 + "მზე"], wordpiece()).warnings
