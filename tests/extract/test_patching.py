import numpy as np
import pytest
import torch

import extract
from extract import replay
from probing_jax.errors import InputError
from tests.extract.oracle import blocks_of
from tests.tiny_models import DEPTH, tiny_model, tiny_tokenizer

CLEAN = "Comment: this is a good change and the tests are fine. Tone:"
CORRUPTED = CLEAN.replace("good", "stupid")
ANSWERS = (" healthy", " toxic")


@torch.no_grad()
def one_pass_per_cell(model, clean, corrupted, answers, sources=None):
    """`sources` gives the clean position for each corrupted one to patch."""
    blocks, outputs = blocks_of(model), []
    handles = [block.register_forward_hook(lambda m, a, out: outputs.append(out)) for block in blocks]
    model(torch.tensor([clean]))
    for handle in handles:
        handle.remove()
    sources = range(len(corrupted)) if sources is None else sources
    grid = np.zeros((len(blocks), len(sources)))
    for layer, position in np.ndindex(grid.shape):

        def put(module, args, out, layer=layer, position=position):
            new, old = (x if torch.is_tensor(x) else x[0] for x in (out, outputs[layer]))
            new[0, position] = old[0, sources[position]]

        with blocks[layer].register_forward_hook(put):
            logits = model(torch.tensor([corrupted])).logits[0, -1]
        grid[layer, position] = logits[answers[0]] - logits[answers[1]]
    return grid


def ids(tokenizer, *answers):
    return [token for answer in answers for token in tokenizer(answer, add_special_tokens=False).input_ids]


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "gemma3_multimodal", "llama", "pythia", "gpt2", "opt", "bloom"])
def test_the_grid_equals_one_pass_per_cell(family, recwarn):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    clean, corrupted = tokenizer([CLEAN, CORRUPTED]).input_ids
    expected = one_pass_per_cell(model, clean, corrupted, ids(tokenizer, *ANSWERS))

    result = extract.patch(model, CLEAN, CORRUPTED, ANSWERS, tokenizer, batch_tokens=150)

    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(result.logit_diff, expected, atol=1e-5)
    assert not any("falling back" in str(warning.message) for warning in recwarn)
    assert [result.tokens[i] for i in result.substituted] == [" stupid"]
    assert result.clean_logit_diff == pytest.approx(expected[-1, -1], abs=1e-5)
    assert result.corrupted_logit_diff == pytest.approx(expected[0, 0], abs=1e-5)


def test_patching_a_run_with_itself_changes_nothing():
    result = extract.patch(tiny_model(), CLEAN, CLEAN, tokenizer=tiny_tokenizer())
    np.testing.assert_allclose(result.logit_diff, result.clean_logit_diff, atol=1e-5)
    assert result.substituted == ()


@pytest.mark.parametrize(
    ("clean", "corrupted", "sources", "substituted"),
    [
        ("the cat sat on the mat", "the xq sat on the mat", [0, 1, 1, 1, 2, 3, 4, 5], (1, 2, 3)),
        ("the xq sat on the mat", "the cat sat on the mat", [0, 3, 4, 5, 6, 7], (1,)),
        ("a cat sat", "b cat sat", [0, 1, 2], (0,)),
    ],
)
def test_words_of_different_lengths_are_aligned_at_their_last_token(clean, corrupted, sources, substituted):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    result = extract.patch(model, clean, corrupted, tokenizer=tokenizer)
    expected = one_pass_per_cell(
        model, ids(tokenizer, clean), ids(tokenizer, corrupted), ids(tokenizer, *ANSWERS), sources
    )
    np.testing.assert_allclose(result.logit_diff, expected, atol=1e-5)
    assert result.substituted == substituted


def test_long_answers_are_compared_at_their_first_different_token():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    result = extract.patch(model, CLEAN, CORRUPTED, (" a good change", " a stupid"), tokenizer)
    clean, corrupted = ids(tokenizer, CLEAN, " a"), ids(tokenizer, CORRUPTED, " a")
    expected = one_pass_per_cell(model, clean, corrupted, ids(tokenizer, " good", " stupid"))
    np.testing.assert_allclose(result.logit_diff, expected[:, :-1], atol=1e-5)
    assert result.answer_tokens == (" good", " stupid")


def test_pairs_are_averaged_with_their_words_and_endings_aligned():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    other = "the cat is a good mat. Tone:"
    result = extract.patch(model, [CLEAN, other], [CORRUPTED, other.replace("good", "stupid")], tokenizer=tokenizer)
    first, second = result.pairs

    np.testing.assert_array_equal(
        first.logit_diff, extract.patch(model, CLEAN, CORRUPTED, ANSWERS, tokenizer).logit_diff
    )
    assert result.logit_diff.shape == (DEPTH, len(first.tokens)) and result.tokens == first.tokens
    for ours, theirs in [(first.substituted[0], second.substituted[0]), (-3, -3), (-1, -1), (0, 0)]:
        mean = (first.logit_diff[:, ours] + second.logit_diff[:, theirs]) / 2
        np.testing.assert_allclose(result.logit_diff[:, ours], mean, atol=1e-6)
    assert result.logit_diff[-1, -1] == pytest.approx(result.clean_logit_diff, abs=1e-5)


def test_a_wrong_packed_pass_is_caught_and_the_model_is_left_as_it_was(monkeypatch, recwarn):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    expected = extract.patch(model, CLEAN, CORRUPTED, tokenizer=tokenizer).logit_diff
    run = replay.Branches.run
    monkeypatch.setattr(replay.Branches, "run", lambda *args: 1.5 * run(*args))

    np.testing.assert_allclose(
        extract.patch(model, CLEAN, CORRUPTED, tokenizer=tokenizer).logit_diff, expected, atol=1e-5
    )
    assert any("falling back" in str(warning.message) for warning in recwarn)
    assert not any("forward" in vars(block) or block._forward_hooks for block in blocks_of(model))


def test_what_cannot_be_patched_is_refused():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    with pytest.raises(InputError, match="causal language model with its head"):
        extract.patch(tiny_model("bert"), CLEAN, CORRUPTED, tokenizer=tokenizer)
    with pytest.raises(InputError, match="both clean and corrupted"):
        extract.patch(model, CLEAN, tokenizer=tokenizer)
    with pytest.raises(InputError, match="no option 'chat'"):
        extract.patch(model, tokenizer=tokenizer, chat=True)
    with pytest.raises(InputError, match="causal language model with its head"):
        extract.patch(model.model, CLEAN, CORRUPTED, tokenizer=tokenizer)
    with pytest.raises(InputError, match="one is the start of the other"):
        extract.patch(model, CLEAN, CORRUPTED, (" good", " good change"), tokenizer)
    with pytest.raises(InputError, match="2 clean prompts and 1 corrupted"):
        extract.patch(model, [CLEAN, CLEAN], [CORRUPTED], tokenizer=tokenizer)
    with pytest.raises(InputError, match="the model takes 8"):
        extract.patch(tiny_model("gpt2", n_positions=8), CLEAN, CORRUPTED, tokenizer=tokenizer)
