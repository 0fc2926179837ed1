"""The model's own replies, and reading them from their kept tokens."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

import extract
from extract import sampling
from extract.api import generate
from probing_jax import InputError, load_dataset, study
from probing_jax.data.dataset import make_dataset
from probing_jax.data.token_ids import TokenIds, vocabulary_hash
from tests.extract.oracle import assert_close, token_states
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

PROMPTS = ["the cat sat on the mat", "no", "this is a good change", "no"]
END = 2


def prompt_ids(tokenizer, text):
    return tokenizer(f"<s><turn>user\n{text}</s><turn>model:", add_special_tokens=False).input_ids


def reply_ids(chats):
    return [each.ids[each.start : each.end] for each in chats.exact_ids()]


def states(model, ids):
    return token_states(model, {"input_ids": torch.tensor([ids])})["residual"].numpy()


@pytest.fixture(scope="module")
def talkative():
    """It ends about one reply in two within eight tokens, and its checkpoint asks for penalties."""
    model = tiny_model("llama")
    model.lm_head.bias = torch.nn.Parameter(
        torch.zeros(len(model.lm_head.weight)).index_fill(0, torch.tensor(END), 3.7)
    )
    model.generation_config.repetition_penalty = 5.0
    return model, tiny_tokenizer("llama")


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "mamba"])
def test_greedy_replies_in_a_batch_are_those_of_one_forward_pass_a_token(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    model.generation_config.repetition_penalty = 5.0
    chats = generate(model, PROMPTS[:2], tokenizer, max_new_tokens=4, temperature=0)
    for text, kept, chat in zip(PROMPTS, chats.exact_ids(), chats.texts, strict=False):
        ids = prompt_ids(tokenizer, text)
        for _ in range(4):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert kept.ids == (*ids, END) and chat[-1] == {"role": "assistant", "content": tokenizer.decode(ids[-4:])}
    assert model.generation_config.repetition_penalty == 5.0


@pytest.mark.parametrize(("temperature", "top_p"), [(0.2, 1.0), (0.3, 0.4)])
def test_tokens_are_drawn_from_the_softmax(temperature, top_p):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    chats = generate(model, ["no"], tokenizer, max_new_tokens=1, samples=1500, temperature=temperature, top_p=top_p)
    logits = model(torch.tensor([prompt_ids(tokenizer, "no")])).logits[0, -1].detach()
    p, order = (each.numpy() for each in (logits.double() / temperature).softmax(0).sort(descending=True))
    p = p * (p.cumsum() - p < top_p)
    counts = Counter(ids[0] if ids else END for ids in reply_ids(chats))
    found, expected = np.array([counts[token] for token in order]), len(chats) * p / p.sum()
    bins = np.minimum(np.arange(len(p)), min(8, np.count_nonzero(p) - 1))
    assert not found[p == 0].any()
    assert scipy.stats.chisquare(np.bincount(bins, found), np.bincount(bins, expected)).pvalue > 0.001


def test_replies_are_grouped_marked_and_depend_only_on_seed_prompt_and_sample(talkative):
    model, tokenizer = talkative
    prompts = load_dataset({"text": PROMPTS, "label": [0, 1, 0, 1], "topic": list("abcd")}, label_columns="label")
    chats = generate(model, prompts, tokenizer, max_new_tokens=8, samples=3)
    replies = reply_ids(chats)
    assert chats.groups.tolist() == np.repeat([0, 1, 2, 1], 3).tolist() and chats.task == "unlabelled"
    assert chats.columns["topic"].tolist() == np.repeat(list("abcd"), 3).tolist()
    assert chats.cut.tolist() == [len(ids) == 8 for ids in replies] and 0 < chats.cut.sum() < 12
    assert not any(END in ids for ids in replies) and replies[3:6] != replies[9:]
    alone = generate(model, PROMPTS[2:3], tokenizer, max_new_tokens=8, samples=2, batch_tokens=1)
    assert reply_ids(alone) == replies[6:8]
    assert reply_ids(generate(model, PROMPTS[2:3], tokenizer, max_new_tokens=8, samples=2, seed=1)) != replies[6:8]


def test_an_interrupted_run_resumes_to_the_same_replies_and_then_needs_no_model(talkative, tmp_path, monkeypatch):
    (model, tokenizer), batches, batch = talkative, [], sampling._Sampler.batch
    asked = {"max_new_tokens": 6, "samples": 2, "batch_tokens": 70}
    unbroken = generate(model, PROMPTS, tokenizer, **asked)

    def interrupted_once(*arguments):
        batches.append(batch(*arguments))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return batches[-1]

    monkeypatch.setattr(sampling._Sampler, "batch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        generate(model, PROMPTS, tokenizer, cache_dir=tmp_path, **asked)
    assert generate(model, PROMPTS, tokenizer, cache_dir=tmp_path, **asked).fingerprint == unbroken.fingerprint
    assert batches[1] == batches[2] and sum(map(len, batches[2:])) == 8 - len(batches[0])
    next(tmp_path.glob("replies/*/*.json")).write_text("{")
    assert generate(model, PROMPTS, tokenizer, cache_dir=tmp_path, **asked).fingerprint == unbroken.fingerprint
    monkeypatch.setattr(sampling, "write_replies", None)
    assert generate(model, PROMPTS, tokenizer, cache_dir=tmp_path, **asked).fingerprint == unbroken.fingerprint


@pytest.mark.filterwarnings("ignore:.*left out")
def test_extraction_reads_the_kept_tokens_also_through_a_file(talkative, tmp_path):
    model, tokenizer = talkative
    generate(model, PROMPTS, tokenizer, max_new_tokens=8, samples=2).save(tmp_path / "replies.jsonl")
    chats = load_dataset(tmp_path / "replies.jsonl")
    kept, options = chats.exact_ids(), {"tokenizer": tokenizer, "cache_dir": tmp_path}
    x = extract.activations(model, chats, role="assistant", pooling=["mean", "none"], **options)
    expected = [states(model, each.ids)[:, each.start : each.end] for each in kept if each.end > each.start]
    assert_close(x["residual", "mean"], np.stack([each.mean(1) for each in expected], 1))
    assert_close(x["residual", "none"], np.concatenate(expected, 1))
    whole = extract.activations(model, chats, **options)
    assert_close(whole, np.stack([states(model, each.ids)[:, -1] for each in kept], 1))
    assert not np.allclose(extract.activations(model, chats.texts, **options), whole, atol=1e-3)

    tokenizer = tiny_tokenizer("llama")
    tokenizer.add_tokens(["<another>"])
    with pytest.warns(UserWarning, match="generated with another tokenizer"):
        other = extract.activations(model, chats, tokenizer)
    assert_close(other, extract.activations(model, chats.texts, **options)[:])


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({"role": "assistant"}, "yes<think>hm</think>\n\né cat"),
        ({"role": "assistant", "last_turn": True}, "<think>hm</think>\n\né cat"),
        ({"role": "assistant", "skip_thinking": True}, "yesé cat"),
        ({"role": "user"}, "nothe mat"),
        ({"role": "assistant", "last_turn": True, "max_length": -4}, "<think>hm</think>\n\né"),
        ({"role": "user", "max_length": -1, "truncate": "start"}, "the mat"),
    ],
)
def test_roles_thinking_and_truncation_apply_to_kept_tokens(options, read):
    model, tokenizer, reply = tiny_model(), tiny_tokenizer(), "<think>hm</think>\n\né cat"
    chat = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(["no", "yes", "the mat", reply])]
    before = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
    letters = [token for letter in reply for token in tokenizer.encode(letter)]  # as no tokenizer would cut it
    kept = TokenIds.of(chat, [*before, *letters, END], len(before), len(before + letters), vocabulary_hash(tokenizer))
    data = make_dataset("chat", [chat], None, token_ids=[kept])
    if "max_length" in options:
        options = options | {"max_length": len(kept.ids) + options["max_length"]}
    assert "".join(extract.activations(model, data, tokenizer, pooling="none", **options).tokens(0)) == read
    if options == {"role": "user"}:
        with pytest.raises(InputError, match=r"chat_options .* generated with"):
            extract.activations(model, data, tokenizer, chat_options={"system": "Hi"}, **options)
        other = replace(data, token_ids=np.array([replace(kept, ids=(*kept.ids[:-2], 9, END))]))
        assert len({extract.activations(model, each, tokenizer).metadata.key for each in (data, other)}) == 2


@pytest.mark.slow
def test_the_command_line_writes_replies_that_a_study_reads_once_labelled(command, no_figures, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    Path("prompts.txt").write_text("\n".join(f"the cat {i}" for i in range(10)))
    flags = ["--experiment=generate", f"--models={model}", "--datasets=prompts.txt", "--output_dir=out"]
    flags += ["--samples=3", "--max_new_tokens=5", "--seed=2", '--chat_options={"system": "Hi"}']
    assert "30 replies to 10 prompts" in command(*flags, "--dry_run")
    said = command(*flags)
    assert "30 replies, of which" in said and "Warning" not in said
    prompts = Path("prompts.txt").read_text().splitlines()
    expected = generate(model, prompts, samples=3, max_new_tokens=5, seed=2, chat_options={"system": "Hi"})
    records = list(map(json.loads, Path("out/replies.jsonl").read_text().split("\n")[:-1]))
    assert [record["messages"] for record in records] == expected.texts and len(expected.texts[0]) == 3
    labelled = "\n".join(json.dumps(record | {"label": i % 2}) for i, record in enumerate(records))
    Path("out/replies.jsonl").write_text(labelled)
    assert "Nothing was overwritten" in command(*flags) and Path("out/replies.jsonl").read_text() == labelled
    assert load_dataset("out/replies.jsonl").exact_ids() == expected.exact_ids()
    assert "30 conversations" in command(f"--models={model}", "--datasets=out/replies.jsonl", "--dry_run")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompts": ["fine", " "]}, "Prompt 1 is empty"),
        ({"prompts": [[{"role": "assistant", "content": "no"}]]}, "awaits no reply"),
        ({"max_new_tokens": 10**6}, "Prompt 0 has .* limit"),
        ({"samples": 0}, "samples must be a positive"),
        ({"samples": 2, "temperature": 0}, "one reply"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"pooling": "mean"}, "no option 'pooling'"),
        ({"model": "openai:some", "tokenizer": None}, "embedding API"),
    ],
)
def test_bad_input_is_refused_with_its_cause(given, message, talkative):
    with pytest.raises(InputError, match=message):
        generate(**{"model": talkative[0], "prompts": PROMPTS, "tokenizer": talkative[1], **given})


def test_an_encoder_and_several_models_are_refused():
    with pytest.raises(InputError, match="next-token logits"):
        generate(tiny_model("bert"), PROMPTS, tiny_tokenizer("bert"))
    with pytest.raises(InputError, match="one model"):
        study(["a/b", "c/d"], "demo", experiment="generate")
