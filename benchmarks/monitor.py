"""What a monitor adds to the time of `generate`: python -m benchmarks.monitor [--offline]

Plain and monitored generations of the same tokens take turns, and the median of their ratios is given. The monitored
time counts entering the block, with its check of the weights, and reading the scores. The probes are the default ones.
Every reply is cut at the limit, so `--read=score` pays for running it again as deep as the probe's layer.
"""

import argparse
import tempfile
import time
from typing import Any

import numpy as np
import torch

import extract
import probing_jax
from benchmarks.extraction_common import add_model_flags, load, random_words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--probes", default="logistic,mlp,attention")
    parser.add_argument("--read", choices=["scores", "score"], default="scores")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=48, help="to generate, after a prompt of as many")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu_time", action="store_true", help="for a machine that is busy with other work")
    flags = parser.parse_args()
    model, tokenizer = load(flags)
    rng, names = np.random.default_rng(0), flags.probes.split(",")
    texts = [random_words(rng, 3) for _ in range(60)]
    x = extract.activations(model, texts, tokenizer, layers=model.config.num_hidden_layers // 2, pooling="none")
    with tempfile.TemporaryDirectory() as folder:
        probing_jax.sweep(x, np.arange(60) % 2, names, controls=[], output_dir=folder, progress=False)
        probes = {name: probing_jax.load_probe(folder, probe=name) for name in names}
    prompt = torch.tensor(rng.integers(3, 1000, (flags.batch, flags.tokens)), device=flags.device)
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    clock = time.process_time if flags.cpu_time else time.perf_counter

    def seconds(probe: Any, tokens: int = flags.tokens) -> float:
        start = clock()
        if probe is None:
            model.generate(prompt, max_new_tokens=tokens, **options).cpu()
        else:
            with extract.monitor(model, probe) as watch:
                model.generate(prompt, max_new_tokens=tokens, **options)
            getattr(watch, flags.read).cpu()
        return clock() - start

    for probe in (None, *probes.values()):
        seconds(probe, 2)
    times = np.array([[seconds(probe) for probe in (None, *probes.values())] for _ in range(flags.rounds)])
    print(f"{flags.batch} x ({flags.tokens} + {flags.tokens}) tokens in {np.median(times[:, 0]):.2f} s")
    for name, ratios in zip(names, (times[:, 1:] / times[:, :1] - 1).T, strict=True):
        print(f"{name}: {np.median(ratios):+.1%} (from {ratios.min():+.1%} to {ratios.max():+.1%})")


if __name__ == "__main__":
    main()
