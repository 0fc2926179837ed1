"""Images and clips, beside a careful script: python -m benchmarks.media {extraction,job} --data_dir DIR

DIR holds eurosat/, a folder for each class, and fsdd/recordings/. The peer is `benchmarks/media_peer.py`.

extraction: from files to every layer's vector, with the model loaded. Ours also checks and hashes each file, and
    writes a dump. The peer's batch size is the fastest of those tried. Its padding changes wav2vec2-base's vectors,
    so there it is also timed a clip at a time, which is exact.
job: a whole process for each side, from empty caches, with the model downloaded. Both fit a logistic probe with one C
    on every layer and five folds. Ours also looks for copies, fits baselines, and writes probes and a report.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import extract
from benchmarks import media_peer as peer
from benchmarks.extraction_common import DEVICE, machine, timed

IMAGES, CLIPS = "eurosat/*/*.jpg", "fsdd/recordings/*.wav"
CASES = {  # The files, how many of them, and the peer's batch sizes.
    "facebook/dinov2-small": (IMAGES, 48, (4, 16)),
    "microsoft/resnet-50": (IMAGES, 48, (4, 16)),
    "facebook/wav2vec2-base-960h": (CLIPS, 64, (1, 8)),
    "openai/whisper-tiny": (CLIPS, 12, (1, 4)),
}
JOB_MODEL, JOB_IMAGES, JOB_BATCH = "facebook/dinov2-small", 200, 4


def some_files(flags: argparse.Namespace, pattern: str, count: int) -> list[Path]:
    files = sorted(flags.data_dir.resolve().glob(pattern))
    return [files[i] for i in np.linspace(0, len(files) - 1, max(round(count * flags.scale), 2)).astype(int)]


def extraction(flags: argparse.Namespace) -> None:
    print("| Model | Inputs | Ours, s | Peer's batch | Peer, s | Peer / ours | Largest difference |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in flags.models or CASES:
        pattern, count, batches = CASES[name]
        files = some_files(flags, pattern, count)
        model, processor = peer.load(name)
        model.to(DEVICE)
        extract.activations(model, files[:2], processor)  # Imports, and the kernels' first calls.
        peer.layers(model, processor, files[:2], 2)
        seconds, ours = timed(partial(extract.activations, model, files, processor))
        runs = {batch: timed(partial(peer.layers, model, processor, files, batch)) for batch in batches}
        fastest = min(runs, key=lambda batch: runs[batch][0])
        for batch in sorted({fastest, 1} if "wav2vec2" in name else {fastest}):
            theirs, layers = runs[batch]
            # Of the last layer, transformers may give what follows the final norm.
            errors = [np.abs(ours[i, :, : x.shape[1]] - x).max() / np.abs(x).max() for i, x in enumerate(layers[:-1])]
            times = f"{seconds:.1f} | {batch} | {theirs:.1f} | {theirs / seconds:.2f}"
            print(f"| {name} | {len(files)} | {times} | {max(errors):.0e} |", flush=True)


def job(flags: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root, files = Path(scratch), some_files(flags, IMAGES, JOB_IMAGES)
        for file in files:
            (root / "data" / file.parent.name).mkdir(parents=True, exist_ok=True)
            (root / "data" / file.parent.name / file.name).symlink_to(file)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
        environment["PROBING_JAX_CACHE"] = str(root / "cache")

        def seconds(*arguments: object) -> float:
            command = [sys.executable, "-m", *map(str, arguments)]
            return timed(partial(subprocess.run, command, env=environment, check=True, capture_output=True))[0]

        peer.load(JOB_MODEL)
        study = [f"--models={JOB_MODEL}", f"--datasets={root / 'data'}", "--probes=logistic", f"--C={peer.C}"]
        ours = seconds("probing_jax.run", *study, f"--output_dir={root / 'ours'}")
        theirs = seconds("benchmarks.media_peer", JOB_MODEL, root / "data", JOB_BATCH, root / "peer.csv")
        best = pd.read_csv(root / "ours/results.csv").groupby("layer")["accuracy"].mean().max()
        print(f"{JOB_MODEL} on {len(files)} images: ours {ours:.1f} s, peer {theirs:.1f} s, ratio {theirs / ours:.2f}.")
        print(f"Best accuracy, on each side's own folds: {best:.3f}, {np.loadtxt(root / 'peer.csv').max():.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["extraction", "job"])
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--models", nargs="*", choices=list(CASES), help="for extraction; by default all")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of inputs")
    flags = parser.parse_args()
    print(machine())
    (extraction if flags.part == "extraction" else job)(flags)


if __name__ == "__main__":
    main()
