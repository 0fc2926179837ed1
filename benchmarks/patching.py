"""Activation patching beside one forward pass per cell: python -m benchmarks.patching [--offline]

The plain loop is given its best: it has our matrix kernels, skips the tokens before the substituted word, which no
patch can change, and computes logits at the last token alone. All its cells cost the same, so a seeded sample is timed.
"""

import argparse
from typing import Any

import numpy as np
import torch

import extract
from benchmarks.extraction_common import add_model_flags, load, random_words, timed
from extract.kernels import fast_products
from probing_jax.models.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR


@torch.inference_mode()
def one_pass_per_cell(
    model: Any, clean: Any, corrupted: Any, answers: list[int], cells: list[Any]
) -> tuple[float, Any]:
    """Seconds for these cells, leaving out the clean run, and their values."""
    blocks, outputs = model.model.layers, []
    handles = [block.register_forward_hook(lambda module, args, output: outputs.append(output)) for block in blocks]
    model(clean, logits_to_keep=1, use_cache=False)
    for handle in handles:
        handle.remove()

    def cell(layer: int, position: int) -> float:
        def put(module: Any, args: Any, output: torch.Tensor) -> None:
            output[0, position] = outputs[layer][0, position]

        with blocks[layer].register_forward_hook(put):
            logits = model(corrupted, logits_to_keep=1, use_cache=False).logits[0, -1]
        return float(logits[answers[0]] - logits[answers[1]])

    return timed(lambda: [cell(layer, position) for layer, position in cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--cells", type=int, default=60, help="cells of the plain loop to time; 0 for all")
    flags = parser.parse_args()
    model, tokenizer = load(flags)
    rng = np.random.default_rng(0)
    pair, answers = DEFAULT_PAIR, DEFAULT_ANSWERS
    if flags.offline:
        before, after = random_words(rng, 119), random_words(rng, 17)
        pair, answers = (f"{before} w1 {after}", f"{before} w2 {after}"), (" w3", " w4")
    clean, corrupted = (tokenizer(prompt, return_tensors="pt").input_ids.to(flags.device) for prompt in pair)
    if clean.shape != corrupted.shape:
        parser.error("the plain loop needs a model whose tokenizer gives both prompts the same length")
    with torch.inference_mode():
        model(clean)  # pages the weights in

    ours, result = timed(lambda: extract.patch(model, *pair, answers, tokenizer))
    depth, length = result.logit_diff.shape
    cells = [(layer, position) for layer in range(depth) for position in range(result.substituted[0], length)]
    sample = [cells[i] for i in rng.permutation(len(cells))[: flags.cells or None]]
    answer_ids = [tokenizer(answer, add_special_tokens=False).input_ids[0] for answer in answers]
    with fast_products(model):
        seconds, expected = one_pass_per_cell(model, clean, corrupted, answer_ids, sample)
    plain = seconds * len(cells) / len(sample)
    error = np.abs([result.logit_diff[cell] for cell in sample] - np.array(expected)).max()
    print(f"{len(cells)} cells of a {length}-token prompt; {len(sample)} timed in the plain loop")
    print(f"ours {ours:.1f} s, one pass per cell {plain:.1f} s: {plain / ours:.1f}x, largest difference {error:.1e}")


if __name__ == "__main__":
    main()
