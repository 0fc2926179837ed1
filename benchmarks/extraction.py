"""Extraction beside the two common loops: python -m benchmarks.extraction [--data_dir DIR | --offline]

Each contender reads the last token of every layer for the same texts, from a model that is already loaded. Ours runs
on all of them, with its self-check and its writes to disk. A loop's batches are independent, so evenly spaced ones are
timed and the time is scaled by padded tokens; --tokens 0 times them all. Where ours uses faster matrix kernels than
PyTorch's default, each loop is also timed with those kernels.
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

import extract
from benchmarks.extraction_common import add_model_flags, load, random_words, timed
from extract.kernels import fast_products
from probing_jax.data.loading import load_dataset
from probing_jax.models.interventions import DEFAULT_PAIR

BATCH, MAX_LENGTH, PREFIX_TOKENS = 32, 512, 100
CASES = ("hatecheck", "code", "few-shot")


def texts_of(case: str, flags: argparse.Namespace, tokenizer: Any) -> list[str]:
    rng = np.random.default_rng(0)
    if case == "few-shot":
        shots = random_words(rng, PREFIX_TOKENS) if flags.offline else DEFAULT_PAIR[0]
        prefix = tokenizer.decode(tokenizer(shots, add_special_tokens=False).input_ids[:PREFIX_TOKENS])
        return [f"{prefix} {text}" for text in texts_of("hatecheck", flags, tokenizer)]
    if not flags.offline:
        return list(load_dataset(case, data_dir=flags.data_dir).texts)
    if case == "code":  # a long tail of lengths, and nothing shared
        return [random_words(rng, int(length) + 1) for length in rng.lognormal(3, 1, 6500)]
    frames = [(random_words(rng, rng.integers(1, 8)), random_words(rng, rng.integers(1, 8))) for _ in range(530)]
    return [f"{before} w{slot} {after}" for before, after in frames for slot in range(1, 8)]


@torch.inference_mode()
def loop(model: Any, tokenizer: Any, batches: list[list[str]]) -> np.ndarray:
    vectors = []
    for batch in batches:
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        states = model(**inputs.to(model.device), output_hidden_states=True, use_cache=False).hidden_states
        last = inputs.attention_mask.sum(1) - 1
        vectors.append(torch.stack([state[torch.arange(len(batch)), last] for state in states[1:]]).cpu().numpy())
    return np.concatenate(vectors, axis=1)


def sample_batches(order: np.ndarray, lengths: np.ndarray, tokens: int) -> tuple[list[np.ndarray], float]:
    """Evenly spaced batches of about this many padded tokens in all, and the factor from them to every batch."""
    batches = np.split(order, range(BATCH, len(order), BATCH))
    padded = np.array([len(batch) * lengths[batch].max() for batch in batches])
    count = int(np.clip(round(tokens / padded.mean()), 2, len(batches))) if tokens else len(batches)
    chosen = ((np.arange(count) + 0.5) * len(batches) / count).astype(int)
    return [batches[i] for i in chosen], padded.sum() / padded[chosen].sum()


def race(model: Any, tokenizer: Any, texts: list[str], tokens: int) -> None:
    lengths = np.array([min(len(ids), MAX_LENGTH) for ids in tokenizer(texts).input_ids])
    ours, dump = timed(lambda: extract.activations(model, texts, tokenizer))
    print(f"  {len(texts)} texts, {lengths.sum()} tokens; ours ({dump.metadata.method}) {ours:.1f} s", flush=True)
    loops = {"usual": (model, np.arange(len(texts))), "sorted": (model.base_model, np.argsort(lengths, kind="stable"))}
    kernels: dict[str, Callable[..., Any]] = {"default kernels": nullcontext, "our kernels": fast_products}
    for name, (module, order) in loops.items():
        batches, scale = sample_batches(order, lengths, tokens)
        for label, context in kernels.items():
            with context(module):
                seconds, vectors = timed(partial(loop, module, tokenizer, [[texts[i] for i in b] for b in batches]))
            # The loops' last layer comes after the final norm, so it is not compared.
            difference = np.linalg.norm(dump[:-1, np.concatenate(batches)] - vectors[:-1], axis=-1)
            error = (difference / np.linalg.norm(vectors[:-1], axis=-1)).max()
            print(
                f"  {name} loop, {label}: {seconds * scale:.0f} s ({1 / scale:.1%} timed), "
                f"{seconds * scale / ours:.2f}x, relative difference {error:.0e}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--data_dir")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tokens", type=int, default=6000, help="padded tokens of each loop to time; 0 for all")
    parser.add_argument("--sample", type=int, help="use a seeded sample of this many texts, kept in file order")
    flags = parser.parse_args()
    model, tokenizer = load(flags)
    loop(model, tokenizer, [["w1 warms the model up"] * 4])
    for case in flags.cases:
        texts = texts_of(case, flags, tokenizer)
        rows = np.sort(np.random.default_rng(0).permutation(len(texts))[: flags.sample])
        print(case)
        race(model, tokenizer, [texts[row] for row in rows], flags.tokens)


if __name__ == "__main__":
    main()
