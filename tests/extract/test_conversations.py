"""Conversations and roles. Each expected prompt is written out, with what is read between ⟦ and ⟧."""

import numpy as np
import pytest

import extract
from probing_jax.errors import InputError
from tests.extract.oracle import assert_close, count_tokens, residual_at
from tests.tiny_models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

# The habits of real templates: a default system prompt and trimming; no system turn; and Qwen3's, on thinking.
TRIMS = (
    "{% if messages[0].role != 'system' %}<turn>system\nsay yes</s>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</s>{% endfor %}"
)
FOLDS = (
    "{% for m in messages[1:] %}{% if m.role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
    "<turn>{% if loop.first %}{{ messages[0].content }}: {% endif %}{{ m.content }}</s>{% endfor %}"
)
THINKS = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}{% set thought = parts[0].split('<think>')[-1] if parts | length > 1 else '' %}"
    "<think>\n{{ (m.reasoning_content or thought).strip('\\n') }}\n</think>\n\n{% endif %}"
    "{{ parts[-1].lstrip('\\n') }}</s>{% endfor %}"
)


def turns(*contents, first="user"):
    roles = [first] * (first == "system") + ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


ECHO = turns("yes", "yes", "🙂 assistant", " assistant \n")
THOUGHT = turns("a", "<think>no</think>the cat", "b", "<think>\nthe mat\n</think>\n\nyes")
BEFORE = "<turn>user\na</s><turn>assistant\n{}</s><turn>user\nb</s><turn>assistant\n{}</s>"
CASES = [
    (CHAT_TEMPLATE, turns("a", "b"), {"role": None}, "⟦<s><turn>user\na</s><turn>assistant\nb</s>⟧"),
    (CHAT_TEMPLATE, turns("a"), {"role": None}, "⟦<s><turn>user\na</s><turn>model:⟧"),
    (CHAT_TEMPLATE, "user", {"role": "user", "chat": True}, "<s><turn>user\n⟦user⟧</s><turn>model:"),
    (CHAT_TEMPLATE, turns("a", " b\n"), {"trim": False}, "<s><turn>user\na</s><turn>assistant\n⟦ b\n⟧</s>"),
    (
        CHAT_TEMPLATE,
        turns("a", "<think>b</think> c"),
        {},
        "<s><turn>user\na</s><turn>assistant\n⟦<think>b</think> c⟧</s>",
    ),
    (
        CHAT_TEMPLATE,
        turns("a", "<think>b</think>c<think>d</think>e"),
        {"skip_thinking": True},
        "<s><turn>user\na</s><turn>assistant\n<think>b</think>⟦c⟧<think>d</think>⟦e⟧</s>",
    ),
    (
        CHAT_TEMPLATE,
        [{"role": "assistant", "tool_calls": []}, {"role": "tool", "content": [{"type": "text", "text": "no"}] * 2}],
        {"role": "tool"},
        "<s><turn>assistant\n</s><turn>tool\n⟦nono⟧</s><turn>model:",
    ),
    (
        TRIMS,
        ECHO,
        {"trim": False},
        "<turn>system\nsay yes</s><turn>user\nyes</s><turn>assistant\n⟦yes⟧</s><turn>user\n🙂 assistant</s>"
        "<turn>assistant\n⟦assistant⟧</s>",
    ),
    (
        TRIMS,
        ECHO,
        {"role": "user", "last_turn": True, "chat_options": {"system": "no"}},
        "<turn>system\nno</s><turn>user\nyes</s><turn>assistant\nyes</s><turn>user\n⟦🙂 assistant⟧</s>"
        "<turn>assistant\nassistant</s>",
    ),
    (FOLDS, turns("no", "no", "no", first="system"), {"role": "system"}, "<turn>⟦no⟧: no</s><turn>no</s>"),
    (FOLDS, turns("no", "no", "no", first="system"), {"role": "user"}, "<turn>no: ⟦no⟧</s><turn>no</s>"),
    (THINKS, THOUGHT, {}, BEFORE.format("⟦the cat⟧", "⟦<think>\nthe mat\n</think>\n\nyes⟧")),
    (THINKS, THOUGHT, {"skip_thinking": True}, BEFORE.format("⟦the cat⟧", "<think>\nthe mat\n</think>\n\n⟦yes⟧")),
    (
        THINKS,
        turns("a", "c", "b", "\nd"),
        {"last_turn": True, "trim": False},
        BEFORE.format("c", "<think>\n\n</think>\n\n⟦d⟧"),
    ),
    (
        THINKS,
        [*THOUGHT[:3], {"role": "assistant", "content": "yes", "reasoning_content": "no"}],
        {"last_turn": True},
        BEFORE.format("the cat", "⟦<think>\nno\n</think>\n\nyes⟧"),
    ),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def templated(template):
    tokenizer = tiny_tokenizer("llama")
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("template", "chat", "options", "prompt"), CASES, ids=lambda _: "")
def test_a_role_is_its_content_as_the_template_wrote_it(template, chat, options, prompt, model):
    tokenizer = templated(template)
    expected = residual_at(model, tokenizer, prompt, add_special_tokens=False)
    x = extract.activations(model, [chat], tokenizer, pooling=["none", "last"], **{"role": "assistant", **options})
    assert_close(x["residual", "none"], expected.numpy())
    assert_close(x["residual", "last"], expected[:, -1:].numpy())


def test_a_span_is_found_in_a_text_that_the_template_trims(model):
    tokenizer = templated(TRIMS)
    x = extract.activations(model, ["\n yes or yes "], tokenizer, spans=[(9, 13)], chat=True, pooling="none")
    prompt = "<turn>system\nsay yes</s><turn>user\nyes or ⟦yes⟧</s>"
    assert_close(x, residual_at(model, tokenizer, prompt, add_special_tokens=False).numpy())


def test_a_shared_system_prompt_is_computed_once():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    counts = count_tokens(model.model.layers[0])
    chats = [turns("the cat sat " * 100, f"{i}", "no", first="system") for i in range(30)]
    x = extract.activations(model, chats, tokenizer, role="assistant", pooling="mean", batch_tokens=64)
    assert x.metadata.method == "packed"
    assert sum(counts) < 5 * 350 + 30 * 25  # the prompt, four conversations checked alone, and each one's own turns


@pytest.mark.parametrize(
    ("truncate", "kept", "last"),
    [
        ("end", [0], " the</s><turn>assistant\n⟦ cat cat⟧</s>"),
        ("start", None, " mat mat</s><turn>assistant\n⟦ no⟧</s>"),
    ],
)
def test_a_long_conversation_keeps_its_system_prompt_and_a_lost_role_is_left_out(truncate, kept, last, model):
    tokenizer, system = templated(CHAT_TEMPLATE), "<s><turn>system\nbe fine</s>"
    chats = [turns("be fine", *said, first="system") for said in ((" the", " cat" * 9), (" mat" * 30, " no"))]
    limit = len(tokenizer(f"{system}<turn>user\n the</s><turn>assistant\n cat cat</s>").input_ids) - 1
    with pytest.warns(UserWarning, match="truncated"):
        x = extract.activations(
            model, chats, tokenizer, pooling="none", role="assistant", max_length=limit, trim=False, truncate=truncate
        )
    assert (x.kept if x.kept is None else x.kept.tolist()) == kept
    expected = residual_at(model, tokenizer, f"{system}<turn>user\n{last}", add_special_tokens=False)
    assert_close(x[:, x.offsets[-2] :], expected.numpy())


def test_each_way_of_reading_a_conversation_has_its_own_dump(model, tmp_path):
    def read(**options):
        return extract.activations(model, [THOUGHT], templated(THINKS), pooling="mean", cache_dir=tmp_path, **options)

    narrowed = [{"role": "assistant", name: True} for name in ("last_turn", "skip_thinking")]
    dumps = [read(**options) for options in ({}, {"role": "user"}, {"role": "assistant"}, *narrowed)]
    assert len({x[:].tobytes() for x in dumps}) == len({str(x.metadata.reading) for x in dumps}) == 5
    assert read(chat=True).path == dumps[0].path


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a"], {"role": "user"}, "these are plain texts"),
        (["a"], {"chat_options": {"system": "a"}}, "chat is off"),
        ([ECHO, ECHO[:1]], {"role": "assistant"}, r"1 of 2 conversations have no turn.*\(rows 1\).*has 'user'"),
        ([ECHO], {"last_turn": True}, "Give role"),
        ([ECHO], {"template": "Q: {text}"}, "Drop template"),
        ([ECHO], {"spans": [(0, 1)]}, "spans are characters of plain texts"),
        (["a"], {"spans": [(0, 1)], "role": "user", "chat": True}, "Give one of them"),
        (ECHO, {}, "Put a single conversation in a list"),
        ([ECHO, "a"], {}, "Row 1 of the texts is 'a'"),
        ([ECHO, []], {}, "Row 1"),
        ([turns([{"type": "image_url", "image_url": "cat.png"}])], {}, "Row 0"),
        ([ECHO], {"chat_options": {"chat_template": "{{ messages[0].content + 1 }}"}}, "Row 0.*refuses these turns"),
        ([[{"from": "human", "value": "a"}]], {}, "Row 0.*load_dataset"),
        ([ECHO, turns("a", "")], {"chat_options": {"chat_template": FOLDS, "system": "a"}, "max_length": 3}, "no room"),
        (
            [ECHO, ECHO + turns("a", first="system")],
            {"chat_options": {"chat_template": FOLDS}},
            "Row 1.*No system turn",
        ),
        ([ECHO], {"role": "user", "chat_options": {"chat_template": "{{ messages[0].content[:2] }}"}}, "rewrites"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(texts, options, message, model):
    with pytest.raises(InputError, match=message):
        extract.activations(model, texts, templated(CHAT_TEMPLATE), **options)


def test_a_model_without_a_chat_template_can_be_given_one(model):
    with pytest.raises(InputError, match="no chat template"):
        extract.activations(model, [ECHO], templated(None))
    given = extract.activations(model, [ECHO], templated(None), chat_options={"chat_template": TRIMS})
    np.testing.assert_array_equal(given, extract.activations(model, [ECHO], templated(TRIMS)))
    assert not given.warnings
