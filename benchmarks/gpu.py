"""Extraction, the default sweep and the toxicity recipe on a GPU, with no download: make gpu-benchmark

Each part is a process with a time limit, so that PyTorch and JAX do not share the card's memory, and a part that fails
costs only itself. Every figure goes to the JSON file at once. --tiny shrinks the work until a CPU does it in a minute.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# In seconds, and the most important first. Together they come to under eight minutes.
LIMITS = {"toxicity": 110, "toxicity_peer": 40, "default": 110, "default_peer": 40, "extraction": 100, "cpu": 70}
WORKS = {"extraction": "Extraction", "default": "Default sweep", "toxicity": "Toxicity recipe"}


def run_part(part: str, output: Path, scratch: str, tiny: bool) -> None:
    command = [sys.executable, "-m", "benchmarks.gpu_parts", part, str(output), scratch, *["--tiny"] * tiny]
    environment = os.environ | {"PROBING_JAX_CACHE": str(Path(scratch, part))}
    if part == "cpu":
        environment["JAX_PLATFORMS"] = "cpu"
    start = time.perf_counter()
    try:
        done = subprocess.run(command, env=environment, timeout=LIMITS[part] * (5 if tiny else 1), check=False)
        failure = f"ended with status {done.returncode}" if done.returncode else ""
    except subprocess.TimeoutExpired as error:
        failure = f"passed its limit of {error.timeout} s"
    print(f"{part}: {failure or 'done'} after {time.perf_counter() - start:.0f} s", flush=True)
    if failure:
        record(output, part, failure=failure)


def record(output: Path, work: str, **figures: Any) -> None:
    known = json.loads(output.read_text())
    known.setdefault(work, {}).update(figures)
    draft = output.with_suffix(".partial")
    draft.write_text(json.dumps(known, indent=1))
    draft.replace(output)


def table(figures: dict[str, dict[str, Any]]) -> str:
    """In Markdown. A dash stands for a figure that a failed part did not give."""
    lines = [
        "; ".join(f"{name}: {value}" for name, value in figures.get("machine", {}).items()),
        "",
        "| Work | Ours | Once compiled | PyTorch | Ratio | Floor | Agreement |",
        "|---|--:|--:|--:|--:|--:|---|",
    ]
    for work, title in WORKS.items():
        own = figures.get(work, {})
        ours, again, peer, floor = (f"{own[n]:.1f} s" if n in own else "-" for n in ("ours", "again", "peer", "floor"))
        ratios = [f"{own['peer'] / own[n]:.1f}x" for n in ("ours", "again") if "peer" in own and n in own]
        agreement = "; ".join(own[n] for n in ("scores", "peer_scores", "against_cpu") if n in own)
        cells = [f"{title}, {own.get('shape', '-')}", ours, again, peer, " / ".join(ratios) or "-", floor, agreement]
        lines.append(f"| {' | '.join(cells)} |")
    lines += [f"\n{part} {own['failure']}." for part, own in figures.items() if "failure" in own]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu_benchmark.json"))
    parser.add_argument("--parts", nargs="+", choices=LIMITS, default=list(LIMITS))
    flags = parser.parse_args()
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    flags.output.write_text("{}")
    with tempfile.TemporaryDirectory() as scratch:
        for part in flags.parts:
            run_part(part, flags.output, scratch, flags.tiny)
    figures = json.loads(flags.output.read_text())
    print(f"\n{table(figures)}\n\nThe figures are in {flags.output}.")
    sys.exit(any("failure" in own for own in figures.values()))


if __name__ == "__main__":
    main()
