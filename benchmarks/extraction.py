"""Extraction beside the two common loops: python -m benchmarks.extraction [--data_dir DIR | --offline]

Each contender reads the last token of every layer for the same texts, from a model that is already loaded. Ours runs
on all of them, with its self-check and its writes to disk. The usual loop is the causal model on batches of 32 in file
order. The sorted loop has no head, no mask, next to no padding, our matrix kernels, and the best of several batch
sizes. A loop's batches are independent, so evenly spaced ones are timed and the time is scaled by padded tokens;
--tokens 0 times them all. With --mixed ours multiplies in bfloat16, and the sorted loop is timed both ways.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import extract
from benchmarks.extraction_common import add_model_flags, load, made_up_texts, random_words, timed
from benchmarks.whole_job_peer import MAX_LENGTH, last_tokens, sorted_batches
from extract.kernels import bfloat16_products, fast_products
from probing_jax.data.loading import load_dataset
from probing_jax.models.interventions import DEFAULT_PAIR

BATCH, PREFIX_TOKENS = 32, 100
BUDGETS = {"cpu": (256, 512, 1024, 2048), "cuda": (4096, 16384, 65536)}
CASES = ("hatecheck", "code", "few-shot")


def texts_of(case: str, flags: argparse.Namespace, tokenizer: Any) -> list[str]:
    rng = np.random.default_rng(0)
    if case == "few-shot":
        shots = random_words(rng, PREFIX_TOKENS) if flags.offline else DEFAULT_PAIR[0]
        prefix = tokenizer.decode(tokenizer(shots, add_special_tokens=False).input_ids[:PREFIX_TOKENS])
        return [f"{prefix} {text}" for text in texts_of("hatecheck", flags, tokenizer)]
    return made_up_texts(case)[0] if flags.offline else list(load_dataset(case, data_dir=flags.data_dir).texts)


@torch.inference_mode()
def usual_pass(model: Any, tokenizer: Any, batch: list[list[int]]) -> np.ndarray:
    inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(model.device)
    states = model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
    last = inputs.attention_mask.sum(1) - 1
    return torch.stack([state[torch.arange(len(batch)), last] for state in states[1:]]).cpu().numpy()


def time_loop(
    run: Callable[[list[list[int]]], np.ndarray], ids: list[list[int]], batches: list[np.ndarray], tokens: int, x: Any
) -> tuple[float, str]:
    """Seconds for all batches, from about this many padded tokens of them, and how that was measured."""
    padded = np.array([len(batch) * max(len(ids[i]) for i in batch) for batch in batches])
    count = min(max(2, round(tokens / padded.mean())), len(batches)) if tokens else len(batches)
    chosen = ((np.arange(count) + 0.5) * len(batches) / count).astype(int)
    seconds, parts = timed(lambda: [run([ids[i] for i in batches[n]]) for n in chosen])
    # The loops' last layer comes after the final norm, so it is not compared.
    theirs, ours = np.concatenate(parts, axis=1)[:-1], x[:-1, np.concatenate([batches[n] for n in chosen])]
    error = (np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max()
    share = padded[chosen].sum() / padded.sum()
    return seconds / share, f"{share:.1%} timed, relative difference {error:.0e}"


def race(model: Any, tokenizer: Any, texts: list[str], tokens: int, mixed: bool) -> None:
    ids = tokenizer(texts, truncation=True, max_length=MAX_LENGTH).input_ids
    lengths = np.array(list(map(len, ids)))
    ours, x = timed(lambda: extract.activations(model, texts, tokenizer, dtype="mixed" if mixed else "float32"))
    print(f"  {len(texts)} texts, {lengths.sum()} tokens; ours ({x.metadata.method}) {ours:.1f} s", flush=True)

    def show(name: str, seconds: float, how: str) -> None:
        print(f"  {name}: {seconds:.1f} s, {seconds / ours:.2f}x ({how})", flush=True)

    in_file_order = np.split(np.arange(len(ids)), range(BATCH, len(ids), BATCH))
    show("usual loop", *time_loop(partial(usual_pass, model, tokenizer), ids, in_file_order, tokens, x))
    loop = partial(time_loop, partial(last_tokens, model.base_model), ids, x=x)
    trials = {size: sorted_batches(lengths, size) for size in BUDGETS[model.device.type]}
    kernels = {"float32": fast_products} | ({"mixed": bfloat16_products} if mixed else {})
    for dtype, products in kernels.items():
        with products(model):
            best = min(trials, key=lambda size: loop(trials[size], 4 * max(trials))[0])
            show(f"sorted loop, {dtype}, {best} tokens a batch", *loop(trials[best], tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--data_dir")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tokens", type=int, default=6000, help="padded tokens of each loop to time; 0 for all")
    parser.add_argument("--sample", type=int, help="use a seeded sample of this many texts, kept in file order")
    parser.add_argument("--mixed", action="store_true", help="bfloat16 products, with a float32 residual stream")
    flags = parser.parse_args()
    model, tokenizer = load(flags)
    usual_pass(model, tokenizer, [[1, 2, 3]] * 4)  # warms the model up
    for case in flags.cases:
        texts = texts_of(case, flags, tokenizer)
        rows = np.sort(np.random.default_rng(0).permutation(len(texts))[: flags.sample])
        print(case)
        race(model, tokenizer, [texts[row] for row in rows], flags.tokens, flags.mixed)


if __name__ == "__main__":
    main()
