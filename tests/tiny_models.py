"""Real transformers architectures with tiny random weights, and a small tokenizer that needs no download."""

from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY, DEPTH, WIDTH = 400, 3, 32
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>model:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_CORPUS = (
    "Comment: this is a good change and the tests are fine. Tone: healthy",
    "Comment: that is a stupid patch and you are wrong. Tone: toxic",
    "the cat sat on the mat, true or false, yes or no",
)
_SIZE = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4, "intermediate_size": 48}
_GROUPED = {**_SIZE, "num_key_value_heads": 2, "head_dim": 8}
_GEMMA = {**_GROUPED, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_DEBERTA = {**_SIZE, "relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
_OPT = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4, "ffn_dim": 48, "init_std": 0.1}

# Our name for a family: its model type in transformers, and its config.
CAUSAL = {
    "qwen3": ("qwen3", _GROUPED),
    "qwen2": ("qwen2", _GROUPED),
    "llama": ("llama", _GROUPED),
    "gemma3": ("gemma3_text", _GEMMA),
    "gemma3_multimodal": ("gemma3", _GEMMA),
    "pythia": ("gpt_neox", _SIZE),
    "opt": ("opt", _OPT),
    "opt_projected": ("opt", {**_OPT, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "gpt2": ("gpt2", {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 4}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 6}),
    "qwen3_moe": (
        "qwen3_moe",
        {**_GROUPED, "num_experts": DEPTH, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "bloom": ("bloom", {"hidden_size": WIDTH, "n_layer": DEPTH, "n_head": 4}),
    "mamba": ("mamba", {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "state_size": 4}),
}
ENCODERS = {
    "bert": ("bert", _SIZE),
    "distilbert": ("distilbert", {"dim": WIDTH, "n_layers": DEPTH, "n_heads": 4, "hidden_dim": 48}),
    "roberta": ("roberta", _SIZE),
    "albert": ("albert", {**_SIZE, "embedding_size": 16}),
    "deberta_v3": ("deberta-v2", {**_DEBERTA, "position_biased_input": False}),
    "deberta_v2": ("deberta-v2", {**_DEBERTA, "conv_kernel_size": 3}),
    "xlnet": ("xlnet", {"d_model": WIDTH, "n_layer": DEPTH, "n_head": 4, "d_inner": 48}),
}


@cache
def _trained_bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(_CORPUS, trainer)
    return bpe.to_str()


def tiny_tokenizer(family="qwen3"):
    """Byte-level, so it reads any text, with the family's habits of special tokens and padding."""
    bpe = Tokenizer.from_str(_trained_bpe())
    if family in ENCODERS or family.startswith(("gemma", "llama", "opt")):
        layout = "$A </s> <s>:2" if family == "xlnet" else "<s> $A </s>" if family in ENCODERS else "<s> $A"
        bpe.post_processor = processors.TemplateProcessing(single=layout, special_tokens=[("<s>", 1), ("</s>", 2)])
    types = ["token_type_ids"] if family in ("bert", "albert", "xlnet") else []
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=None if family in ("gpt2", "llama", "pythia") else "<pad>",
        padding_side="left" if family.startswith(("gemma", "xlnet")) else "right",
        model_input_names=["input_ids", *types, "attention_mask"],
        chat_template=None if family in ENCODERS else CHAT_TEMPLATE,
    )


def tiny_model(family="qwen3", seed=0, **overrides):
    """A model of 3 blocks of width 32 in evaluation mode; a causal one has its head. `overrides` go to the config."""
    model_type, size = {**CAUSAL, **ENCODERS}[family]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    # Weights larger than the default make attention matter, so that a wrong mask shows.
    fields = {**size, **tokens, "initializer_range": 0.1, **overrides}
    if family == "gemma3_multimodal":
        vision = {**_SIZE, "image_size": 16, "patch_size": 8}
        fields = {"text_config": fields, "vision_config": vision, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return (
            (transformers.AutoModelForCausalLM if family in CAUSAL else transformers.AutoModel)
            .from_config(config)
            .eval()
        )


def tiny_t5():
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=16, num_layers=2, num_heads=2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.T5Model(config).eval()


def save_tiny_model(folder, family="qwen3", seed=0, **overrides):
    """Saves a tiny model with its tokenizer, and returns the folder as a string that serves as the model's name."""
    tiny_model(family, seed, **overrides).save_pretrained(Path(folder))
    tiny_tokenizer(family).save_pretrained(Path(folder))
    return str(folder)
