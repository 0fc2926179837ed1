import numpy as np
import pytest
import torch

from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models.interventions import Steering
from probing_jax.models.model import open_model
from tests.extract.oracle import blocks_of
from tests.tiny_models import WIDTH, tiny_model, tiny_tokenizer

BEFORE, AFTER = "the cat is fine. Tone: healthy\nComment:", "\nTone:"
TEXTS = [" this is a good change.", " no", " that is a stupid patch and you are wrong", " no", " this is a patch"]
ANSWERS = (" healthy", " toxic")


def steer_texts(model, tokenizer, steering, settings):
    return open_model(model, tokenizer).steer(steering, settings)


@torch.no_grad()
def naive(model, tokenizer, text, layers, shifts, last_tokens, projection=None):
    start, end = (len(tokenizer(prompt).input_ids) for prompt in (BEFORE, BEFORE + text))
    start = max(start, end - (last_tokens or end))
    handles = []
    for layer, shift in zip(layers, shifts, strict=True):

        def add(module, args, out, shift=shift):
            (out if torch.is_tensor(out) else out[0])[0, start:end] += torch.from_numpy(shift)

        block = blocks_of(model)[layer]
        if projection:
            handles.append(
                block.get_submodule(projection).register_forward_pre_hook(lambda m, x, add=add: add(m, (), x))
            )
        else:
            handles.append(block.register_forward_hook(add))
    logits = model(**tokenizer(BEFORE + text + AFTER, return_tensors="pt")).logits[0, -1]
    for handle in handles:
        handle.remove()
    (zero,), (one,) = tokenizer(list(ANSWERS), add_special_tokens=False).input_ids
    return float(logits.softmax(0)[one] - logits.softmax(0)[zero]), float(logits[one] - logits[zero])


@pytest.mark.parametrize(
    ("family", "layers", "last_tokens", "examples"),
    [
        ("qwen3", [0, 1], 2, len(TEXTS)),
        ("gemma3", [1, 0], None, 1),
        ("gpt2", [-2], 1, 1),
        ("pythia", [0, 2], None, len(TEXTS)),
        ("bloom", [0], 2, len(TEXTS)),
    ],
)
def test_steering_equals_a_naive_hook(family, layers, last_tokens, examples, recwarn):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    shifts = np.random.default_rng(0).normal(size=(4, len(layers), examples, WIDTH)).astype(np.float32)
    shifts[0] = 0
    steering = Steering(TEXTS, BEFORE + "{text}" + AFTER, ANSWERS, layers, shifts, last_tokens)

    result = steer_texts(model, tokenizer, steering, Extraction(batch_tokens=120))

    expected = np.array(
        [
            [naive(model, tokenizer, t, layers, s[:, i % examples], last_tokens) for i, t in enumerate(TEXTS)]
            for s in shifts
        ]
    )
    assert np.abs(expected[1:, :, 1] - expected[0, :, 1]).max() > 0.01
    np.testing.assert_allclose(result.prob_diff, expected[..., 0], atol=1e-7)
    np.testing.assert_allclose(result.logit_diff, expected[..., 1], atol=1e-5)
    assert not any("falling back" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize(
    ("family", "projection", "layers"), [("gemma3", "self_attn.o_proj", [1, 0, 1]), ("gpt2", "attn.c_proj", [1, 2, 1])]
)
def test_shifting_heads_equals_naive_hooks(family, projection, layers, recwarn):
    model, tokenizer, heads = tiny_model(family), tiny_tokenizer(family), [3, 0, 1]
    shifts = np.random.default_rng(0).normal(size=(2, 3, 1, 8)).astype(np.float32)
    steering = Steering(TEXTS, BEFORE + "{text}" + AFTER, ANSWERS, layers, shifts, None, heads)
    result = steer_texts(model, tokenizer, steering, Extraction())
    wide = [[np.pad(s[0], (8 * head, 24 - 8 * head)) for s, head in zip(each, heads, strict=True)] for each in shifts]
    expected = np.array([[naive(model, tokenizer, t, layers, s, None, projection)[1] for t in TEXTS] for s in wide])
    assert np.ptp(expected, axis=0).max() > 0.01 and not any("falling back" in str(w.message) for w in recwarn)
    np.testing.assert_allclose(result.logit_diff, expected, atol=1e-5)


def test_a_long_statement_loses_its_end_and_the_question_stays():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    template, shifts = BEFORE + "{text}" + AFTER, np.ones((1, 1, 1, WIDTH), np.float32)
    limit = len(tokenizer(BEFORE + " that is a" + AFTER).input_ids)
    result = steer_texts(
        model, tokenizer, Steering([TEXTS[2]], template, ANSWERS, [0], shifts), Extraction(max_length=limit)
    )
    assert result.truncated == 1
    assert result.logit_diff[0, 0] == pytest.approx(
        naive(model, tokenizer, " that is a", [0], shifts[0, 0], 1)[1], abs=1e-5
    )


def test_shifts_of_the_wrong_shape_are_refused():
    with pytest.raises(InputError, match=r"\[conditions, 2 layers, 5 or 1, width\]"):
        Steering(TEXTS, "{text}", ANSWERS, [0, 1], np.zeros((1, 1, 1, WIDTH)))
    with pytest.raises(InputError, match="width 7"):
        steer_texts(
            tiny_model(),
            tiny_tokenizer(),
            Steering(TEXTS, "{text}", ANSWERS, [0], np.zeros((1, 1, 1, 7))),
            Extraction(),
        )
