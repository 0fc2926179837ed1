"""The model, texts and timer that the extraction and patching benchmarks share."""

import argparse
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_WORDS = 1000


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--offline", action="store_true", help="random weights of SmolLM2's shape, and made-up texts")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


def load(flags: argparse.Namespace) -> tuple[Any, Any]:
    """A causal model in float32, and a tokenizer that pads on the right."""
    if flags.offline:
        model, tokenizer = random_model(SMOLLM2_SHAPE)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    device = torch.cuda.get_device_name() if flags.device == "cuda" else platform.machine()
    print(f"{'Random weights' if flags.offline else flags.model} on {device}, {torch.get_num_threads()} threads")
    return model.to(flags.device).eval(), tokenizer


def random_model(shape: dict[str, Any]) -> tuple[Any, Any]:
    """A Llama with random weights, and a tokenizer of the words w0, w1 and so on."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(_WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def random_words(rng: np.random.Generator, count: int) -> str:
    return " ".join(f"w{i}" for i in rng.integers(1, _WORDS, count))


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds and result. The work must bring its result to the host, which waits for a GPU."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result
