"""The model, texts and timer that the extraction and patching benchmarks share."""

import argparse
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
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
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WORDS = 1000


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--offline", action="store_true", help="random weights of SmolLM2's shape, and made-up texts")
    parser.add_argument("--device", default=DEVICE)


def load(flags: argparse.Namespace) -> tuple[Any, Any]:
    """A causal model in float32, and a tokenizer that pads on the right."""
    if flags.offline:
        model, tokenizer = random_model(SMOLLM2_SHAPE)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    print(f"{'Random weights' if flags.offline else flags.model} on {machine(flags.device)}")
    return model.to(flags.device).eval(), tokenizer


def machine(device: str = DEVICE) -> str:
    """The CPU's name, and the GPU's if it is used. A virtual CPU's name says little without its family."""
    name, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", info.read_text(), re.MULTILINE))
        name = ", family ".join(fields[key] for key in ("model name", "cpu family") if key in fields)
    cpu = f"{name or platform.machine()} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return cpu if device == "cpu" else f"{torch.cuda.get_device_name()} and {cpu}"


def random_model(shape: dict[str, Any]) -> tuple[Any, Any]:
    """A Llama with random weights, and its tokenizer."""
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)), word_tokenizer()


def word_tokenizer() -> Any:
    """Of the words w0, w1 and so on."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(_WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def random_words(rng: np.random.Generator, count: int) -> str:
    return " ".join(f"w{i}" for i in rng.integers(1, _WORDS, count))


def made_up_texts(case: str) -> tuple[list[str], np.ndarray]:
    """Texts and their groups, shaped like the code reviews or like HateCheck."""
    rng = np.random.default_rng(0)
    if case == "code":  # a long tail of lengths, and nothing shared
        return [random_words(rng, int(length) + 1) for length in rng.lognormal(3, 1, 6500)], np.arange(6500)
    frames = [(random_words(rng, rng.integers(1, 8)), random_words(rng, rng.integers(1, 8))) for _ in range(530)]
    return [f"{before} w{slot} {after}" for before, after in frames for slot in range(1, 8)], np.arange(530).repeat(7)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds and result. The work must bring its result to the host, which waits for a GPU."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result
