"""Spans, positions, truncation at the start and ragged dumps, against each text run alone."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import extract
from extract import sharding
from extract.reader import Reader
from probing_jax.activations.extraction import Extraction
from probing_jax.data.dataset import make_dataset
from probing_jax.errors import InputError
from probing_jax.models.model import open_model
from tests.extract.oracle import POOL, TEXTS, assert_close, between, count_tokens, one_at_a_time, residual_at
from tests.tiny_models import DEPTH, WIDTH, tiny_model, tiny_tokenizer

MARKED = [
    "the ⟦cat⟧ sat on the cat",
    "🙂👩‍👩‍👧 cafe\u0301 ⟦naïve⟧ mat",
    "the cat sat on the ⟦cat⟧",
    "  ⟦the⟧ mat is good \n",
    "日⟦本⟧語 is fine",
    "the ⟦cat⟧ sat on the cat",
    "the c⟦at sat o⟧n the cat",
]
PLAIN, SPANS = zip(*map(between, MARKED), strict=True)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("family", "options", "prompt"),
    [
        ("qwen3", {}, "{}"),
        ("bert", {"trim": False}, "{}"),
        ("xlnet", {}, "{}"),
        ("llama", {"template": "the cat é: {text}. Tone:"}, "the cat é: {}. Tone:"),
        (
            "qwen3",
            {"chat": True, "template": "{text}?", "pack": False, "trim": False},
            "<s><turn>user\n{}?</s><turn>model:",
        ),
    ],
)
def test_a_span_pools_the_tokens_that_overlap_it(family, options, prompt):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    marked = [prompt.format(text if "trim" in options else text.strip()) for text in MARKED]
    expected = [residual_at(model, tokenizer, text) for text in marked]
    x = extract.activations(model, PLAIN, tokenizer, pooling=[*POOL, "none"], spans=SPANS, batch_tokens=16, **options)
    for pooling, pool in POOL.items():
        assert_close(x["residual", pooling], np.stack([pool(each.transpose(0, 1)) for each in expected], axis=1))
    ragged = x["residual", "none"]
    assert_close(ragged, torch.cat(expected, dim=1).numpy())
    assert np.diff(ragged.offsets).tolist() == [each.shape[1] for each in expected]
    assert ["".join(ragged.tokens(j)) for j in (0, 1, 4)] == [" cat", "naïve", "本"]
    assert ragged.kept is None and ragged.metadata.method != "single"


def test_offsets_hold_where_the_tokenizer_strips_accents_and_drops_characters():
    words = ["[UNK]", "[CLS]", "[SEP]", "cafe", "naive", "na", "##ive", "cat"]
    pieces = Tokenizer(models.WordPiece({word: i for i, word in enumerate(words)}))
    pieces.normalizer, pieces.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    pieces.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=pieces, cls_token="[CLS]"), tiny_model("bert")
    text = "🙂 Cafe\u0301 \u200b NAÏVE cat"
    with pytest.warns(UserWarning, match=r"1 of 3 examples are left out \(rows 1\).*holds no token"):
        x = extract.activations(model, [text] * 3, tokenizer, spans=[(10, 15), (8, 9), (2, 7)])
    states = model(torch.tensor([[1, 0, 3, 4, 7, 2]]), output_hidden_states=True).hidden_states
    assert_close(x, torch.cat(states[1:])[:, [3, 2]].detach().numpy())


def test_a_span_that_reaches_into_the_next_words_token_is_warned_of():
    with pytest.warns(UserWarning, match="1 of 3 spans end in whitespace"):
        x = extract.activations(
            tiny_model(), ["the cat sat "] * 3, tiny_tokenizer(), spans=[(4, 8), (3, 7), (8, 12)], trim=False
        )
    assert x.metadata.pooled_token == " sat"


def test_a_text_runs_once_for_all_its_spans():
    model, tokenizer = tiny_model("bert"), tiny_tokenizer("bert")
    texts, counts = [f"{i} the cat sat on the mat" for i in range(10)], count_tokens(model.encoder.layer[0])
    extract.activations(model, texts, tokenizer)
    whole = sum(counts)
    extract.activations(model, texts * 20, tokenizer, spans=[(i, i + 2) for i in range(20) for _ in texts])
    assert sum(counts) == 2 * whole


@pytest.mark.parametrize(
    ("truncate", "kept", "read"),
    [
        ("end", [0, 4], ["Tone:⟦ the⟧ cat sat.", "Tone:⟦ no⟧."]),
        ("start", [2, 3, 4], ["Tone:⟦ on⟧ the mat.", "Tone: on the⟦ mat⟧.", "Tone:⟦ no⟧."]),
    ],
)
def test_a_span_that_is_cut_even_in_part_is_left_out(truncate, kept, read, tmp_path):
    model, tokenizer = tiny_model("bert"), tiny_tokenizer("bert")
    texts, spans = [" the cat sat on the mat"] * 4 + [" no"], [(1, 4), (9, 15), (13, 15), (20, 23), (1, 3)]
    options = {
        "template": "Tone:{text}.",
        "trim": False,
        "pooling": "last",
        "max_length": len(tokenizer("Tone: the cat sat.").input_ids),
    }
    for _ in ("extracted", "cached"):
        with pytest.warns(UserWarning, match=f"{5 - len(kept)} of 5 examples are left out|truncated"):
            x = extract.activations(
                model, texts, tokenizer, spans=spans, truncate=truncate, cache_dir=tmp_path, **options
            )
        assert x.kept.tolist() == kept and f"{5 - len(kept)} of 5 examples are left out" in x.warnings[0]
    assert_close(x, np.stack([residual_at(model, tokenizer, text)[:, -1] for text in read], axis=1))
    with pytest.raises(InputError, match="No example is left"):
        extract.activations(model, texts[:1], tokenizer, spans=spans[1:2], truncate=truncate, **options)


@pytest.mark.parametrize("family", ["qwen3", "llama", "bert"])
def test_a_text_can_lose_its_start(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    with pytest.warns(UserWarning, match="truncated to 5 tokens"):
        x = extract.activations(model, TEXTS, tokenizer, pooling="mean", max_length=5, truncate="start")
    tokenizer.truncation_side = "left"
    assert_close(x, one_at_a_time(model, tokenizer, TEXTS, pooling="mean", truncation=True, max_length=5))


def test_a_position_counts_from_either_end_and_a_short_text_is_refused():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer("llama")
    states = [residual_at(model, tokenizer, text) for text in TEXTS]
    x = extract.activations(model, TEXTS, tokenizer, pooling=[-2, "1"])
    for position in (-2, "1"):
        assert_close(x["residual", position], np.stack([each[:, int(position)] for each in states], axis=1))
    within = extract.activations(model, TEXTS[:1], tokenizer, pooling=-2, spans=[(4, 14)])
    assert (within.metadata.pooling, within.metadata.pooled_token) == ("-2", " sat")
    for position in (3, -4):
        with pytest.raises(InputError, match=rf"position {position}, but 1 of 9 examples are too short.*\(rows 2\)"):
            extract.activations(model, TEXTS, tokenizer, pooling=position)


@pytest.mark.parametrize("seed", range(2))
def test_a_ragged_dump_is_sized_first_and_resumes_wherever_it_was_cut(seed, tmp_path, monkeypatch, capsys):
    rng, family = np.random.default_rng(seed), ("gemma3", "bert")[seed % 2]
    model, tokenizer, read, shards = tiny_model(family), tiny_tokenizer(family), Reader.read, []
    texts = ["".join(rng.choice([" cat", " mat", "é"], rng.integers(1, 6))) for _ in range(14)]
    expected = [residual_at(model, tokenizer, text) for text in texts]
    tokens = sum(each.shape[1] for each in expected)

    def interrupted_once(self, texts, *rest):
        shards.append([each.text for each in texts])
        if len(shards) == 2:
            raise KeyboardInterrupt
        return read(self, texts, *rest)

    monkeypatch.setattr(Reader, "read", interrupted_once)
    monkeypatch.setattr(sharding, "RAGGED_SHARD_BYTES", int(rng.integers(8, 25)) * DEPTH * WIDTH * 4)
    options = {"pooling": "none", "trim": False, "cache_dir": tmp_path, "batch_tokens": int(rng.integers(1, 20))}
    with pytest.raises(KeyboardInterrupt):
        extract.activations(model, texts, tokenizer, **options)
    assert f"kB: 3 layers x {tokens} tokens x 32 in float32" in capsys.readouterr().err.split("Extracting")[0]
    x = extract.activations(model, texts, tokenizer, **options)
    assert sorted(text for shard in (shards[0], *shards[2:]) for text in shard) == sorted(set(texts))
    assert_close(x, torch.cat(expected, dim=1).numpy())
    for j, text in enumerate(texts):
        assert len(x.tokens(j)) == x.offsets[j + 1] - x.offsets[j] == expected[j].shape[1]
        assert "".join(x.tokens(j)) == tokenizer.decode(tokenizer(text).input_ids)


def test_a_non_finite_token_is_named_by_its_row_as_it_was_given():
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer("gpt2")
    model.transformer.wte.weight.data[tokenizer(" stupid").input_ids] = torch.inf
    texts, spans = ["the cat sat on", "the cat", "a stupid", "a good"], [(12, 14), (0, 7), (0, 8), (0, 6)]
    with pytest.raises(InputError, match=r"non-finite.*row 2 "):
        extract.activations(model, texts, tokenizer, pooling="none", spans=spans, max_length=3)


def test_a_dataset_brings_its_spans_which_are_in_the_key_and_the_reading(tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    data = make_dataset("words", PLAIN[:3], [0, 1, 0], spans=np.array(SPANS[:3]))
    x = open_model(model, tokenizer).dumps({"words": data}, Extraction(), tmp_path)["words"]["residual", "last"]
    same, other, whole = (
        extract.activations(model, texts, tokenizer, spans=spans, cache_dir=tmp_path)
        for texts, spans in ((data.texts, SPANS[:3]), (data, [(0, 1)] * 3), (data.texts, None))
    )
    assert same.path == x.path and len({x.path, other.path, whole.path}) == 3
    assert whole.metadata.differences_from(x.metadata.reading) == ["spans was True and is now not set"]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 1)], "one pair for each of the 2 texts"),
        ([(0, 1), (0, 1, 2)], "one pair for each"),
        ([(0, 1), (0.5, 1)], "whole numbers"),
        ([(0, 1), (1, 1)], r"row 1, \(1, 1\), is empty"),
        ([(0, 1), (1, 3)], "row 1.*outside its text of 2"),
        ([(-1, 1), (0, 1)], "row 0"),
    ],
)
def test_bad_spans_are_refused_before_the_model_is_sought(spans, message):
    with pytest.raises(InputError, match=message):
        extract.activations("./absent", ["cat", "no"], spans=spans)
