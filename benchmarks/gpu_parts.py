"""The parts of `benchmarks.gpu`, each of which it runs as a process. Each imports only the framework that it times.

A floor is the time that the work's matrix products would take at the rate of one large product in the same precision.
"""

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu import record

FOLDS = 5
QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TINY = {"vocab_size": 1000, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}


class Setup(NamedTuple):
    """Where figures and shared arrays go, and the size of the work."""

    output: Path
    scratch: Path
    tiny: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return (2, 200, 32) if self.tiny else (36, 3000, 2560)

    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Activations, labels and folds. The first part that asks makes them."""
        from benchmarks.scale import synthetic

        if not (self.scratch / "y.npy").exists():
            x = np.lib.format.open_memmap(self.scratch / "x.npy", "w+", np.float32, self.shape)
            labels = synthetic(x, 1)
            x.flush()
            np.save(self.scratch / "y.npy", labels)
        y = np.load(self.scratch / "y.npy")
        return np.load(self.scratch / "x.npy"), y, np.arange(len(y)) % FOLDS


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def mean_auroc(y: np.ndarray, logits: dict[str, np.ndarray]) -> str:
    from sklearn.metrics import roc_auc_score

    return " / ".join(f"{roc_auc_score(y[:, 0], each):.3f}" for each in logits.values())


def sweep(setup: Setup, recipe: str, **options: Any) -> Callable[[], Any]:
    import probing_jax

    x, y, folds = setup.data()
    warnings.simplefilter("ignore")
    return partial(probing_jax.sweep, x, y, recipe=recipe, folds=folds, controls=(), progress=False, **options)


def time_ours(setup: Setup, recipe: str) -> None:
    import jax

    from probing_jax.backend.devices import describe_backend

    work = sweep(setup, recipe)
    record(setup.output, "machine", JAX=f"{jax.__version__}, {describe_backend()[0]}")
    seconds, result = timed(work)
    record(setup.output, recipe, shape=" x ".join(f"{size:,}" for size in setup.shape), ours=seconds)
    first_layer = {probe: result.scores(probe)[0] for probe in ("logistic", "mlp")}
    np.savez(setup.scratch / f"{recipe}.npz", **first_layer)
    record(setup.output, recipe, scores=f"AUROC at layer 0 {mean_auroc(np.load(setup.scratch / 'y.npy'), first_layer)}")
    record(setup.output, recipe, again=timed(work)[0])

    _, examples, width = setup.shape
    steps = result.table.groupby("probe").steps.sum()
    batch, hidden = (32, 512) if recipe == "toxicity" else (128, 256)
    flops = 4 * width * (steps["logistic"] * examples * (1 - 1 / FOLDS) + steps["mlp"] * batch * hidden)
    square = jax.numpy.ones((256, 256) if setup.tiny else (8192, 8192))
    best = min(timed(lambda: (square @ square).block_until_ready())[0] for _ in range(6))
    record(setup.output, recipe, floor=float(flops * best / (2 * len(square) ** 3)))


def time_peer(setup: Setup, recipe: str) -> None:
    """On the first layer, after a short run that warms the card up, and scaled to all layers."""
    import torch

    from benchmarks import peers

    torch.set_float32_matmul_precision("high")  # TF32, as a careful user would set it.
    x, y, folds = setup.data()
    loop = peers.toxicity_loop if recipe == "toxicity" else peers.default_loop
    seconds, logits = 0.0, {}
    for probe in ("logistic", "mlp"):
        run = partial(loop, probe=probe, threads=torch.get_num_threads())
        run(x[0, :80], y[:80], np.arange(80) % 2)
        took, scores = timed(partial(run, x[0], y, folds))
        seconds += took
        logits[probe] = scores[0, :, 0]
    record(setup.output, recipe, peer=seconds * len(x), peer_scores=f"the peer's {mean_auroc(y, logits)}")


def check_on_cpu(setup: Setup) -> None:
    """Fits the first layer again."""
    for recipe in ("default", "toxicity"):
        stored, result = np.load(setup.scratch / f"{recipe}.npz"), sweep(setup, recipe, layers=0)()
        ours = {probe: result.scores(probe)[0] for probe in stored}
        errors = [np.linalg.norm(stored[probe] - each) / np.linalg.norm(each) for probe, each in ours.items()]
        auroc = mean_auroc(np.load(setup.scratch / "y.npy"), ours)
        record(setup.output, recipe, against_cpu=f"a CPU's {auroc}, logits within {errors[0]:.1%} / {errors[1]:.1%}")


def time_extraction(setup: Setup) -> None:
    """Texts with the lengths of code reviews, which share no beginnings. The peer is the length-sorted loop."""
    import torch
    import transformers

    import extract
    from benchmarks import whole_job_peer as peer
    from benchmarks.extraction_common import DEVICE, machine, made_up_texts, word_tokenizer

    record(setup.output, "machine", PyTorch=f"{torch.__version__}, {machine()}")
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    with torch.device(DEVICE):
        config = transformers.Qwen3Config(**QWEN3_4B | (TINY if setup.tiny else {}))
        model = transformers.AutoModel.from_config(config, dtype=dtype).eval()
    tokenizer, texts = word_tokenizer(), made_up_texts("code")[0][: setup.shape[1]]
    peer.last_tokens(model, [[1, 2, 3]] * 4)

    seconds, dump = timed(lambda: extract.activations(model, texts, tokenizer))
    ids = tokenizer(texts, truncation=True, max_length=peer.MAX_LENGTH).input_ids
    lengths = np.array(list(map(len, ids)))
    record(setup.output, "extraction", shape=f"{len(texts):,} texts of {lengths.sum():,} tokens", ours=seconds)

    def sorted_loop(tokens: int) -> np.ndarray:
        x = np.empty(dump.shape, np.float32)
        for batch in peer.sorted_batches(lengths, tokens):
            x[:, batch] = peer.last_tokens(model, [ids[i] for i in batch])
        return x

    seconds, theirs = min((timed(partial(sorted_loop, size)) for size in (4096, 16384)), key=lambda run: run[0])
    # The loop's last layer comes after the final norm, so it is not compared.
    error = np.median(np.linalg.norm(dump[:-1] - theirs[:-1], axis=-1) / np.linalg.norm(theirs[:-1], axis=-1))
    record(setup.output, "extraction", peer=seconds, scores=f"median relative difference {error:.0e}")

    square = torch.ones((256, 256) if setup.tiny else (8192, 8192), dtype=dtype, device=DEVICE)
    best = min(timed(lambda: (square @ square)[0, 0].item())[0] for _ in range(6))
    flops = 2 * lengths.sum() * sum(weight.numel() for weight in model.layers.parameters())
    record(setup.output, "extraction", floor=float(flops * best / (2 * len(square) ** 3)))


PARTS = {
    "toxicity": partial(time_ours, recipe="toxicity"),
    "toxicity_peer": partial(time_peer, recipe="toxicity"),
    "default": partial(time_ours, recipe="default"),
    "default_peer": partial(time_peer, recipe="default"),
    "extraction": time_extraction,
    "cpu": check_on_cpu,
}

if __name__ == "__main__":
    PARTS[sys.argv[1]](Setup(Path(sys.argv[2]), Path(sys.argv[3]), "--tiny" in sys.argv))
