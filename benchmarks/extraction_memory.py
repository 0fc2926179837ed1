"""Peak memory of an extraction as the texts grow tenfold: python -m benchmarks.extraction_memory

Each size runs in a fresh process, on a small random Llama, and downloads nothing.
"""

import multiprocessing
import resource
import sys

import numpy as np

import extract
from benchmarks.extraction_common import random_model, random_words, timed

SHAPE = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
}


def measure(examples: int) -> None:
    model, tokenizer = random_model(SHAPE)
    rng = np.random.default_rng(0)
    texts = [random_words(rng, rng.integers(2, 8)) for _ in range(examples)]
    seconds, dumps = timed(lambda: extract.activations(model, texts, tokenizer, pooling=["last", "mean", "max"]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    written = sum(dump.nbytes for dump in dumps.values())
    print(f"{examples} texts: {written / 1e6:.0f} MB written in {seconds:.1f} s, peak memory {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    for examples in (10_000, 100_000):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(examples,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
