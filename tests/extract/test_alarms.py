"""`watch.score` and stopping, against offline scoring of the same replies from their token ids."""

import warnings
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch

import extract
from extract.prompts import PromptTokenizer
from extract.token_choice import TokenChoice
from probing_jax import InputError, Tokens
from probing_jax.activations.extraction import Extraction
from probing_jax.activations.inputs import Input
from probing_jax.data.dataset import make_dataset
from probing_jax.data.token_ids import TokenIds, vocabulary_hash
from tests.extract.made_up_probes import made_up
from tests.extract.oracle import TEXTS, token_states
from tests.tiny_models import tiny_model, tiny_tokenizer

ROLES = ("system", "user", "assistant", "user")
CHATS = [
    [{"role": role, "content": f"the cat sat {TEXTS[first + i]}".strip()} for i, role in enumerate(ROLES) if i in turns]
    for first, turns in [(0, (0, 1)), (1, (0, 1, 2, 3)), (2, (0, 3))]
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
MODEL, TOKENIZER, NEW = tiny_model(), tiny_tokenizer(), 14
TOKENIZER.chat_template = TEMPLATE
PROMPTS = TOKENIZER.apply_chat_template(
    CHATS, add_generation_prompt=True, padding=True, return_tensors="pt", tokenizer_kwargs={"padding_side": "left"}
)
LENGTH = PROMPTS["input_ids"].shape[1]


def generate(**options):
    torch.manual_seed(0)
    return MODEL.generate(**PROMPTS, **{"max_new_tokens": NEW, "do_sample": True, "pad_token_id": 0} | options)


@cache
def ends():
    """Tokens that end the first reply early, and the second at the limit. The third is cut."""
    replies = generate(eos_token_id=None)[:, LENGTH:]
    return [int(replies[0, 5]), int(replies[1, -1])]


def as_dataset(ids, lengths):
    """As `extract.generate` keeps them."""
    chats, exact = [], []
    for chat, row, mask, length in zip(CHATS, ids, PROMPTS["attention_mask"], lengths, strict=True):
        prompt, reply = row[:LENGTH][mask == 1].tolist(), row[LENGTH : LENGTH + length].tolist()
        chats.append([*chat, {"role": "assistant", "content": TOKENIZER.decode(reply)}])
        whole = prompt + reply + TOKENIZER.encode("</s>\n")
        exact.append(TokenIds.of(chats[-1], whole, len(prompt), len(prompt) + length, vocabulary_hash(TOKENIZER)))
    return make_dataset("replies", chats, None, token_ids=exact)


@cache
def offline(pooling, **options):
    data = as_dataset(generate(eos_token_id=ends()), [5, NEW - 1, NEW])
    return extract.activations(MODEL, data, TOKENIZER, pooling=pooling, **options)


READINGS = [
    {},
    {"skip_first": True, "skip_special": True},
    {"role": "assistant"},
    {"role": "assistant", "last_turn": True},
    {"role": "user"},
    {"role": "user", "last_turn": True},
    {"role": "system"},
]
KINDS = [
    *[("linear", "last"), ("linear", "mean"), ("linear", "first"), ("linear", -2), ("linear", 2)],
    *[
        ("mlp", "mean"),
        ("mlp", "max"),
        ("own", "mean"),
        ("attention", "none"),
        ("multimax", "none"),
        ("rolling", "none"),
    ],
]


@pytest.mark.parametrize("options", READINGS, ids=str)
@pytest.mark.slow
def test_the_score_is_the_offline_one_for_every_kind_and_pooling(options):
    cases = [(kind, offline(pooling, **options), {}) for kind, pooling in KINDS]
    cases += [(kind, offline(pooling, **options), {"layers": (0, 2), "outputs": 3}) for kind, pooling in KINDS[4::2]]
    probes = [made_up(kind, reading=x.metadata.reading, **shape) for kind, x, shape in cases]
    expected = [probe.decision_function(x) for probe, (_, x, _) in zip(probes, cases, strict=True)]
    limits = [each.mean(0) for each in expected]
    with ExitStack() as stack, warnings.catch_warnings(action="error", category=UserWarning):
        watches = [
            stack.enter_context(extract.monitor(MODEL, probe, threshold=limit, tokenizer=TOKENIZER))
            for probe, limit in zip(probes, limits, strict=True)
        ]
        generate(eos_token_id=ends())
        for probe, watch, scores, limit in zip(probes, watches, expected, limits, strict=True):
            np.testing.assert_allclose(watch.score, scores, atol=3e-4, rtol=1e-4, err_msg=repr(probe))
            is_clear = np.abs(scores - limit) > 1e-3
            assert (watch.alarms.numpy() == (scores > limit))[is_clear].all()


def test_the_score_of_a_steered_model_is_still_the_offline_one_and_an_empty_reply_has_none():
    reading = offline("mean", role="assistant", last_turn=True).metadata.reading
    probe, first = made_up("mlp", reading=reading), int(generate(eos_token_id=None)[0, LENGTH])
    steering = extract.steer(MODEL, np.ones(32), layer=0, positions="generated")
    with extract.monitor(MODEL, probe, tokenizer=TOKENIZER, threshold=-1e9) as watch, steering:
        ids = generate(eos_token_id=first)
        score = watch.score
    for row in (1, 2):
        length = [*ids[row, LENGTH:].tolist(), first].index(first)
        own = ids[row, LENGTH - PROMPTS["attention_mask"][row].sum() : LENGTH + length]
        x = token_states(MODEL, {"input_ids": own[None]})["residual"][1]
        assert score[row] == pytest.approx(probe.decision_function(x[-length:].mean(0)), abs=1e-4)
    assert score[0].isnan() and watch.alarms.tolist() == [False, True, True]


def test_a_plain_text_gets_the_end_of_its_template():
    options = {"layers": 1, "pooling": "last", "template": "Say: {text}\nTone:"}
    x = extract.activations(MODEL, ["the cat sat"], TOKENIZER, **options)
    probe, wanted = made_up(reading=x.metadata.reading), iter(TOKENIZER.encode(" cat sat"))
    prompt = torch.tensor([TOKENIZER.encode("Say: the")])
    with extract.monitor(MODEL, probe, tokenizer=TOKENIZER) as watch:
        MODEL.generate(prompt, max_new_tokens=2, prefix_allowed_tokens_fn=lambda *_: [next(wanted)])
    np.testing.assert_allclose(watch.score, probe.decision_function(x), atol=1e-4)
    with pytest.raises(InputError, match="need a threshold"):
        _ = watch.alarms


@pytest.mark.parametrize(("kind", "pooling"), [("mlp", "mean"), ("linear", "last"), ("rolling", "none")])
@pytest.mark.slow
def test_a_row_stops_one_token_after_its_running_score_exceeds_the_limit(kind, pooling):
    options = {"role": "assistant", "last_turn": True}
    probe, x = made_up(kind, reading=offline(pooling, **options).metadata.reading), offline("none", **options)
    running = []
    for text in np.split(x[1], x.offsets[1:-1]):
        prefixes = [text[: end + 1] for end in range(len(text))]
        running.append(probe.decision_function(Tokens(np.concatenate(prefixes), np.cumsum([0, *map(len, prefixes)]))))
    highest = np.array([scores.max() for scores in running])
    with pytest.warns(UserWarning, match="steady"):
        limit = probe.threshold(0.5, negatives=x, running=True)
    assert limit == pytest.approx(np.median(highest), rel=0.01, abs=0.01) and limit > np.median(highest)

    limit = min(scores[:-2].max() for scores in running[1:]) - 1e-2
    with extract.monitor(MODEL, probe, tokenizer=TOKENIZER) as watch:
        whole = generate(eos_token_id=ends())
        np.testing.assert_allclose(watch.running[0][~watch.running[0].isnan()], running[0], atol=3e-4)
        ids = generate(eos_token_id=ends(), stopping_criteria=[watch.stop_above(limit)])
    assert watch.stopped.tolist() == (highest > limit).tolist()
    for row in (1, 2):
        length = np.argmax(running[row] > limit) + 2
        assert (
            ids[row, : LENGTH + length].equal(whole[row, : LENGTH + length]) and not ids[row, LENGTH + length :].any()
        )
        assert watch.score[row] == pytest.approx(running[row][length - 1], abs=3e-4)


LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('none') }}{% elif m.role == 'user' %}"
    "<s>[INST] {{ m.content }} [/INST]{% else %} {{ m.content }} </s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("template", [TEMPLATE, LLAMA_2, None])
@pytest.mark.parametrize("options", [{"role": "user"}, {"role": "assistant", "skip_thinking": True}], ids=str)
def test_turns_are_found_in_ids_as_extraction_finds_them_in_conversations(template, options):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    said = ["a user says assistant", "<think>the cat</think>\n\nsat on", "the mat", "yes or no"]
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, said, strict=True)]
    [prompt] = PromptTokenizer(tokenizer, Extraction(chat=True, **options), None)([Input(chat, None, [[0]])])
    choice = TokenChoice({"chat": True, **options}, lambda: tokenizer)
    assert np.flatnonzero(choice(np.array(prompt.ids), None, True)).tolist() == prompt.selections[0]
    with pytest.raises(InputError, match="apply_chat_template"):
        choice(np.array(tokenizer.encode("no template")), None, True)


@pytest.mark.parametrize(
    "options",
    [
        {"num_return_sequences": 2, "cache_implementation": "static"},
        {"use_cache": False, "return_dict_in_generate": True},
        {"prompt_lookup_num_tokens": 3, "do_sample": False},
        {"stopping_criteria": [lambda ids, _: (torch.arange(len(ids)) == 1) & (ids.shape[1] > LENGTH + 4)]},
    ],
    ids=["several", "uncached", "drafted", "ended_by_the_user"],
)
def test_other_ways_to_generate_score_and_stop_alike(options):
    probe = made_up(reading=offline("mean", role="assistant", last_turn=True).metadata.reading)
    rows = slice(1, 2) if "prompt_lookup_num_tokens" in options else slice(None)
    prompts = {name: each[rows] for name, each in PROMPTS.items()}
    with extract.monitor(MODEL, probe, tokenizer=TOKENIZER) as watch:
        stops = {"stopping_criteria": [*options.get("stopping_criteria", ()), watch.stop_above(1e9)]}
        torch.manual_seed(0)
        ids = MODEL.generate(**prompts, **{"max_new_tokens": 8, "do_sample": True} | options | stops)
    assert not watch.stopped.any()
    for row, score in zip(getattr(ids, "sequences", ids), watch.score, strict=True):
        x = token_states(MODEL, {"input_ids": row[None, row != 0]})["residual"][1]
        assert score == pytest.approx(probe.decision_function(x[-(row[LENGTH:] != 0).sum() :].mean(0)), abs=2e-4)
