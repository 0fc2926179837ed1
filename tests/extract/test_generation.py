"""A probe on a running model, against offline scores of each text alone, and against plain hooks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import extract
from probing_jax import FittedProbe, InputError, MultiMax, Tokens
from probing_jax.probes.base import KINDS, Probe
from probing_jax.probes.members import Member
from probing_jax.probes.mlp import MLP
from tests.extract.made_up_probes import made_up
from tests.extract.oracle import TEXTS, blocks_of, token_states
from tests.extract.test_recent_families import build
from tests.tiny_models import WIDTH, tiny_model, tiny_tokenizer

PROMPTS = [TEXTS[4], TEXTS[2], TEXTS[0]]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
SPREAD = 3.0


def random_probe(width=WIDTH, layer=1, site="residual", hidden=0, outputs=1, head=None):
    """The mean of two fits, whose held-out scores have a spread of `SPREAD`."""
    normal = np.random.default_rng(0).normal

    def member():
        weights = {"kernel": normal(size=(hidden or width, outputs)), "bias": normal(size=outputs)}
        if hidden:
            weights |= {"hidden_kernel": normal(size=(width, hidden)), "hidden_bias": normal(size=hidden)}
        return Member(weights, normal(size=width), np.full(outputs, 0.5), np.zeros(outputs))

    task, names = "binary" if outputs == 1 else "multilabel", tuple("abc"[:outputs])
    held_out = SimpleNamespace(scores=np.tile([[-SPREAD], [SPREAD]], outputs))
    kind, reading = MLP() if hidden else Probe(), {"site": site, "pooling": "last"}
    return FittedProbe(
        "p", layer, task, names, (), True, kind, [member(), member()], reading, _held_out=lambda: held_out, head=head
    )


def batch(family="qwen3"):
    tokenizer = tiny_tokenizer(family)
    tokenizer.pad_token = "<pad>"
    return tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")


def alone(model, ids, inputs, site="residual", layer=1):
    """The states of each generated row without its padding, and where it starts."""
    for row, start in zip(ids[:, :-1], (1 - inputs.attention_mask).sum(1), strict=True):
        yield token_states(model, {"input_ids": row[None, start:]})[site][layer].numpy(), int(start)


def is_left_alone(model):
    hooks = [hook for m in model.modules() for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
    return "generate" not in vars(model) and all("transformers" in hook.__module__ for hook in hooks)


@pytest.mark.parametrize(
    ("family", "site", "shape", "options"),
    [
        ("qwen3", "residual", {}, {}),
        ("qwen3", "residual", {"hidden": 5}, {"use_cache": False}),
        ("qwen3", "residual", {"outputs": 3}, {"cache_implementation": "static"}),
        ("gemma3_multimodal", "residual", {}, {}),
        ("gpt2", "embeddings", {"layer": 0}, {}),
        ("opt", "final", {"layer": 2}, {}),
        ("mamba", "residual", {"layer": 2}, {}),
    ],
)
def test_a_left_padded_batch_gets_each_text_s_offline_scores(family, site, shape, options):
    model, inputs, probe = tiny_model(family), batch(family), random_probe(site=site, **shape)
    expected_ids = model.generate(**inputs, **GREEDY, **options)
    with extract.monitor(model, probe) as watch:
        model.generate(inputs.input_ids[:1], **GREEDY)
        ids = model.generate(**inputs, **GREEDY, **options)
    assert ids.equal(expected_ids) and is_left_alone(model)
    states = alone(model, ids, inputs, site, probe.layer if site == "residual" else 0)
    for scores, (x, start) in zip(watch.scores, states, strict=True):
        np.testing.assert_allclose(scores[start:], probe.decision_function(x), atol=2e-4, rtol=1e-4)
        assert scores[:start].isnan().all()


@pytest.mark.parametrize(
    ("family", "site", "head"),
    [("qwen3", "heads", 2), ("opt", "neurons", None), ("qwen3_moe", "router", None), ("xlnet", "mlp", None)],
)
def test_a_forward_pass_at_any_site_scores_as_a_dump(family, site, head):
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    x = extract.activations(model, PROMPTS, tokenizer, layers=1, site=site, pooling="last")[0]
    probe = random_probe(x.shape[-1], site=site, head=head)
    with extract.monitor(model, probe) as watch:
        model(**batch(family))
    assert watch.score.allclose(watch.scores[:, -1], atol=1e-5)
    np.testing.assert_allclose(watch.scores[:, -1], probe.decision_function(x if head is None else x[head]), atol=2e-4)


def test_drafted_tokens_and_those_after_a_row_s_end_have_no_score():
    model, inputs, probe = tiny_model(), batch(), random_probe()
    with extract.monitor(model, probe) as watch:
        prompt = inputs.input_ids[:1].repeat(1, 2)
        ids = model.generate(prompt, **GREEDY, prompt_lookup_num_tokens=3)
        drafted = watch.scores
        model(ids[:, :-1])
        np.testing.assert_allclose(drafted, watch.scores, atol=2e-4)
        first = int(model.generate(**inputs, **GREEDY)[1, -4])
        model.generate(**inputs, **GREEDY | {"eos_token_id": first})
    assert watch.scores[:, -3:].isnan().tolist() == [[False] * 3, [False, True, True], [False] * 3]


@pytest.fixture(scope="module")
def sequence_probe():
    x = extract.activations(tiny_model(), TEXTS[:1], tiny_tokenizer(), layers=1, pooling="none")
    return made_up("multimax", reading=x.metadata.reading, _depth=3)


@pytest.mark.parametrize("kind", ["attention", "multimax", "rolling"])
@pytest.mark.slow
def test_a_sequence_probe_scores_the_text_so_far(kind, sequence_probe):
    model, inputs, probe = tiny_model(), batch(), replace(sequence_probe, _probe=KINDS[kind]())
    with extract.monitor(model, probe) as watch, extract.monitor(model, probe, start=3) as later:
        ids = model.generate(**inputs, **GREEDY)
    states = list(alone(model, ids, inputs))
    texts = [x[: end + 1] for x, _ in states for end in range(len(x))] + [states[0][0][3:]]
    expected = probe.decision_function(Tokens(np.concatenate(texts), np.cumsum([0, *map(len, texts)])))
    found = torch.cat([watch.scores[~watch.scores.isnan()], later.scores[0, -1:]])
    assert max(map(len, texts)) > 12
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-5)


def test_a_cache_that_was_filled_earlier(sequence_probe):
    model, ids, probe = tiny_model(), batch().input_ids[:1], random_probe()
    caches = [DynamicCache(config=model.config) for _ in range(2)]
    for cache in caches:
        model(ids[:, :5], past_key_values=cache)
    with extract.monitor(model, probe) as watch:
        model(ids)
        whole = watch.scores
    with extract.monitor(model, probe) as watch:
        model(ids[:, 5:], past_key_values=caches[0])
    np.testing.assert_allclose(watch.scores, whole.index_fill(1, torch.arange(5), torch.nan), atol=2e-4)
    with extract.monitor(model, sequence_probe) as watch:
        model(ids[:, 5:], past_key_values=caches[1])
    with pytest.raises(InputError, match="start=5"):
        _ = watch.scores
    with pytest.raises(InputError, match="lacks their inputs"):
        _ = watch.score


def test_scores_can_be_read_at_each_step_and_after_many():
    model, inputs, seen = tiny_model(), batch(), []

    def look(ids, _):
        seen.append(watch.scores[:, -1])
        return torch.zeros(len(ids), dtype=torch.bool)

    with extract.monitor(model, random_probe()) as watch:
        model.generate(**inputs, **GREEDY, stopping_criteria=[look])
        model.generate(**inputs, **GREEDY)
    torch.testing.assert_close(watch.scores[:, -4:], torch.stack(seen, 1))


def test_a_network_of_one_s_own_is_monitored_and_an_array_of_other_layers_is_doubted():
    model, inputs = tiny_model(), batch()
    probe = made_up("own", _depth=4)
    with pytest.warns(UserWarning, match="array of 4 layers"), extract.monitor(model, probe) as watch:
        ids = model.generate(**inputs, **GREEDY)
    for scores, (x, start) in zip(watch.scores, alone(model, ids, inputs), strict=True):
        np.testing.assert_allclose(scores[start:], probe.decision_function(x), atol=1e-4)
    with pytest.warns(UserWarning, match="pools all tokens by 'mean'"):
        assert watch.score.isfinite().all()
    with pytest.raises(InputError, match="of your own"), extract.steer(model, replace(probe, _depth=3)):
        pass


def test_steering_equals_a_plain_hook():
    model, inputs, probe = tiny_model(), batch(), random_probe(outputs=3)
    options, slope = (
        GREEDY | {"return_dict_in_generate": True, "output_logits": True},
        probe.gradient(np.zeros(WIDTH))[1],
    )
    with extract.steer(model, probe, strength=-2.0, label="b"):
        ours = torch.stack(model.generate(**inputs, **options).logits)
    assert is_left_alone(model) and not ours.allclose(
        torch.stack(model.generate(**inputs, **options).logits), atol=0.01
    )
    shift = torch.tensor(-2 * SPREAD * slope / (slope @ slope)).float()
    with blocks_of(model)[1].register_forward_hook(lambda module, args, out: out + shift):
        torch.testing.assert_close(ours, torch.stack(model.generate(**inputs, **options).logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("positions", ["all", "prompt", "generated"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_any_vector_is_added_at_the_chosen_positions(positions, use_cache):
    model, inputs, vector = tiny_model("qwen3"), batch(), torch.linspace(-1, 1, WIDTH)
    with extract.steer(model, vector, layer=-2, strength=2.0, positions=positions):
        made = model.generate(**inputs, **GREEDY, use_cache=use_cache, return_dict_in_generate=True, output_logits=True)
    assert is_left_alone(model)
    for row, start in enumerate((1 - inputs.attention_mask).sum(1)):
        ids = made.sequences[row, start:-1]
        is_new = torch.arange(len(ids)) >= len(ids) - 3
        shift = 2 * vector * {"all": is_new | True, "prompt": ~is_new, "generated": is_new}[positions][:, None]
        with blocks_of(model)[1].register_forward_hook(lambda module, args, out, shift=shift: out + shift):
            expected = model(ids[None]).logits[0, -4:]
        torch.testing.assert_close(torch.stack(made.logits)[:, row], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text"])
def test_families_with_several_streams_or_shared_keys_have_their_whole_prompt_scored(kind):
    model, probe, tokenizer = build(kind), random_probe(layer=3), tiny_tokenizer()
    with extract.monitor(model, probe) as watch:
        ids = model.generate(torch.tensor([tokenizer.encode(TEXTS[0])]), **GREEDY | {"max_new_tokens": 2})
        score = watch.score
        scores = watch.scores
        model(ids)
    x = extract.activations(model, TEXTS[:1], tokenizer, layers=3, pooling="none")
    np.testing.assert_allclose(scores[0, :-1], probe.decision_function(x[0]), atol=1e-3)
    np.testing.assert_allclose(score, watch.scores[:, -1], atol=1e-3)


@pytest.mark.parametrize(
    "shape", [{"hidden": 9}, {"site": "heads", "head": 1, "width": 8}, {"site": "final", "layer": 2}]
)
def test_steering_raises_the_monitored_score_by_so_many_deviations(shape):
    model, inputs, probe = tiny_model(), batch(), random_probe(**shape)
    with extract.monitor(model, probe) as watch:
        model(**inputs)
        before = watch.scores
        with extract.steer(model, probe, strength=0.01):
            model(**inputs)
    assert (watch.scores - before).nanmedian() == pytest.approx(0.01 * SPREAD, rel=0.01)


def test_what_cannot_work_is_refused_and_leaves_no_hook(sequence_probe):
    class Median(MultiMax, by_name=False):
        kind = "median"

    model, probe = tiny_model(), random_probe()
    for context, message in [
        (extract.monitor(model, random_probe(width=7)), "7 numbers"),
        (extract.steer(model, random_probe(layer=3)), "has 3 layers"),
        (extract.monitor(tiny_model(num_hidden_layers=4), sequence_probe), "layer 1 of 3"),
        (extract.monitor("a name", probe), "loaded"),
        (extract.steer(model, sequence_probe), "no direction"),
        (extract.monitor(model, replace(sequence_probe, _probe=Median())), "of your own over whole texts"),
        (extract.monitor(model, random_probe(site="sae")), "no part of a running model"),
        (
            extract.monitor(model, replace(probe, _reading={"pooling": "last", "spans": 2})),
            "no part of a running model",
        ),
        (extract.monitor(model, probe, threshold=[1, 2]), "one for each label"),
        (extract.steer(model, np.ones(WIDTH)), "such as layer=16"),
        (extract.steer(model, np.ones(7), layer=1), "7 numbers"),
        (extract.steer(model, np.full(WIDTH, np.nan), layer=1), "finite numbers"),
        (extract.steer(model, probe, layer=2), "its own layer"),
        (extract.steer(model, probe, positions="reply"), "'all', 'prompt', 'generated'"),
        (extract.steer(model, random_probe(outputs=3)), "one of 'a', 'b', 'c'"),
    ]:
        with pytest.raises(InputError, match=message), context:
            pass
    with pytest.raises(InputError, match="Beam search"), extract.steer(model, probe), extract.monitor(model, probe):
        model.generate(**batch(), **GREEDY, num_beams=2)
    assert is_left_alone(model)
    with pytest.warns(UserWarning, match="weights are not those"), extract.monitor(tiny_model(seed=1), sequence_probe):
        pass
