"""From texts to report, beside a careful script: python -m benchmarks.whole_job [--data_dir DIR | --offline]

Each side is a whole process that starts from empty caches, with the model already downloaded, and fits both probes on
every layer and the same five grouped folds. Ours is the command line with its defaults, which also fits baselines and
writes probes, tests and figures. The peer is `benchmarks/whole_job_peer.py`, which writes one table.

On a CPU with bfloat16 instructions ours multiplies in bfloat16. The side "peer" runs in float32, and "mixed_peer"
multiplies as we do, so there are two ratios.

A stage's floor is the time that its matrix products would take at the best rate of one large product. Our extraction
stage also holds the compilation of the probes and the baselines, which run beside the model on the same cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers

from benchmarks import whole_job_peer as peer
from benchmarks.extraction_common import MODEL, SMOLLM2_SHAPE, machine, made_up_texts, random_model, timed
from extract import kernels
from extract.prefix_tree import grow
from probing_jax.data.loading import load_dataset
from probing_jax.data.splits import assign_folds
from probing_jax.models.dtypes import cpu_has_bfloat16
from probing_jax.scores.storage import load_run

CASES = {"hatecheck": None, "code": 1000}  # how many texts to take
FOLDS = 5
MIXES = cpu_has_bfloat16() and not torch.cuda.is_available()
SIDES = ("ours", "peer", "mixed_peer")
STAGES = ("start-up", "extraction", "fitting", "report")
COLUMNS = {"text_column": "text", "label_columns": "label", "group_column": "group"}


@dataclass
class Outcome:
    seconds: dict[str, float]
    table: pd.DataFrame

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def examples(case: str, flags: argparse.Namespace) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    if flags.offline:
        texts, groups = made_up_texts(case)
        noisy_length = np.log([text.count(" ") + 1 for text in texts]) + rng.normal(0, 0.2, len(texts))
        labels = noisy_length > np.median(noisy_length)
    else:
        data = load_dataset(case, data_dir=flags.data_dir)
        texts, groups, labels = list(data.texts), data.groups, data.labels
    table = pd.DataFrame({"text": texts, "label": labels.astype(int), "group": groups})
    return table.iloc[np.sort(rng.permutation(len(table))[: flags.sample or CASES[case]])]


def run(command: list[Any], output: Path) -> Outcome:
    """Times a process's stages by when it first and last speaks of extracting, and last of fitting."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PROBING_JAX_CACHE": str(output.with_suffix(".cache"))}
    heard: dict[bytes, list[float]] = {b"Extracting": [], b"Fitting": []}
    log, start = b"", time.perf_counter()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    with subprocess.Popen([sys.executable, *map(str, command)], env=environment, **pipes) as process:
        while said := process.stdout.read(1 << 16):
            log += said
            for word in filter(said.__contains__, heard):
                heard[word].append(time.perf_counter())
    end = time.perf_counter()
    if process.returncode or not all(heard.values()):
        sys.exit(f"{log.decode(errors='replace')}\n{command} failed, or did not name its stages.")
    for line in log.decode(errors="replace").splitlines():
        if "Warning" in line:
            print(f"  {line}")
    marks = [start, heard[b"Extracting"][0], heard[b"Extracting"][-1], heard[b"Fitting"][-1], end]
    return Outcome(dict(zip(STAGES, np.diff(marks), strict=True)), pd.read_csv(output / "results.csv"))


def product_peak(mixed: bool = False) -> float:
    """FLOP/s of the best library on one large product: in bfloat16 on a GPU or if `mixed`, and else in float32."""
    if torch.cuda.is_available():
        a = torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
        products = [lambda: (a @ a)[0, 0].item()]
    elif mixed:
        a = torch.ones(2048, 2048, dtype=torch.bfloat16)
        products = [lambda: a @ a.T]
    else:
        a = torch.ones(2048, 2048)
        products = [lambda: a @ a, lambda: a.numpy() @ a.numpy().T.copy()]
        products += [lambda: kernels._linear(a, a, None)] if kernels._onednn_is_faster() else []
    return 2 * len(a) ** 3 / min(timed(work)[0] for work in products for _ in range(6))


def floors(model: str, layers: int, texts: list[str], table: pd.DataFrame) -> dict[str, float]:
    """FLOPs: the linear layers on each distinct prefix, and the two large products of each step that a probe took."""
    config = transformers.AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        blocks = transformers.AutoModel.from_config(config).layers[:layers]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prefixes = len(grow(sorted(tokenizer(texts, truncation=True, max_length=peer.MAX_LENGTH).input_ids)).ids)
    steps = table.groupby("probe").steps.sum()
    rows = steps["logistic"] * len(texts) * (1 - 1 / FOLDS) + steps["mlp"] * peer.BATCH * peer.HIDDEN
    return {
        "extraction": 2 * prefixes * sum(weight.numel() for weight in blocks.parameters()),
        "fitting": 4 * rows * config.hidden_size,
    }


def race(case: str, flags: argparse.Namespace, model: str, folder: Path, peaks: dict[str, float]) -> None:
    folder.mkdir()
    file, layers = (
        folder / f"{case}.csv",
        flags.layers or transformers.AutoConfig.from_pretrained(model).num_hidden_layers,
    )
    examples(case, flags).to_csv(file, index=False)
    data = load_dataset(file, **COLUMNS | {"label_columns": ["label"]})
    folds = assign_folds(data.targets.values, "binary", FOLDS, groups=data.groups)
    arrays = {"labels": data.labels.astype(int), "groups": data.groups, "folds": folds}
    (folder / "data.json").write_text(json.dumps({"texts": data.texts} | {k: v.tolist() for k, v in arrays.items()}))
    ours = ["-m", "probing_jax.run", f"--models={model}", f"--datasets={file}", f"--output_dir={folder / 'ours'}"]
    ours += [f"--{name}={value}" for name, value in COLUMNS.items()] + [f"--layers=0-{layers - 1}"] * bool(flags.layers)
    theirs = [
        f"--model={model}",
        f"--layers={layers}",
        f"--mlp={flags.peer_mlp}",
        f"--batch_tokens={flags.peer_tokens}",
    ]
    theirs += ["--onednn"] * (kernels._onednn_is_faster() and not torch.cuda.is_available())

    print(f"\n{case}: {len(data.texts)} texts, {layers} layers x {FOLDS} folds x 2 probes", flush=True)
    outcomes = {}
    for side in flags.sides:
        command = [peer.__file__, folder / "data.json", folder / side, *theirs] + ["--mixed"] * (side == "mixed_peer")
        outcomes[side] = outcome = run(ours if side == "ours" else command, folder / side)
        stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in outcome.seconds.items())
        scores = ", ".join(
            f"{probe} {auroc:.4f}" for probe, auroc in outcome.table.groupby("probe").auroc.mean().items()
        )
        print(f"  {side}: {outcome.total:.1f} s ({stages}); mean AUROC: {scores}", flush=True)
    if mine := outcomes.get("ours"):
        if not np.array_equal(load_run(folder / "ours").evaluations[0].folds, folds):
            sys.exit("The command line chose other folds than the peer was given.")
        flops = floors(model, layers, list(data.texts), mine.table)
        least = {stage: flops[stage] / peak for stage, peak in peaks.items()}
        least["whole job"], spent = sum(least.values()), mine.seconds | {"whole job": mine.total}
        print("  our floors:", ", ".join(f"{name} {s:.1f} s ({s / spent[name]:.0%})" for name, s in least.items()))
        for side in (side for side in outcomes if side != "ours"):
            print(f"  ratio to {side}: {outcomes[side].total / mine.total:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--offline", action="store_true", help="random weights of SmolLM2's shape, and made-up texts")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES if MIXES else SIDES[:2])
    parser.add_argument("--peer_mlp", choices=peer.TRAINERS, default="early_stopping")
    parser.add_argument("--peer_tokens", type=int, default=0, help="in each of the peer's batches")
    parser.add_argument("--layers", type=int, help="only the first so many")
    parser.add_argument("--sample", type=int, help="only a seeded sample of this many texts")
    flags = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        model = str(Path(name, "model")) if flags.offline else MODEL
        if flags.offline:
            network, tokenizer = random_model(SMOLLM2_SHAPE)
            network.bfloat16().save_pretrained(model)
            tokenizer.save_pretrained(model)
        else:  # downloads it, and spares the first side a cold disk
            transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
            transformers.AutoTokenizer.from_pretrained(model)
        peaks = {"extraction": product_peak(MIXES), "fitting": product_peak()}
        rates = ", ".join(f"{peak / 1e9:.0f} for {stage}" for stage, peak in peaks.items())
        print(f"{'Random weights' if flags.offline else model} on {machine()}; peak GFLOP/s: {rates}")
        print(f"The peer's MLP: {flags.peer_mlp}")
        for case in flags.cases:
            race(case, flags, model, Path(name, case), peaks)


if __name__ == "__main__":
    main()
