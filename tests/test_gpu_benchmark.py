import json
import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.conftest import CHECKOUT


@pytest.mark.slow
def test_the_tiny_benchmark_gives_every_figure(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", f"--output={tmp_path}/figures.json"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert all(figures[work][name] > 0 for work in gpu.WORKS for name in ("ours", "peer", "floor"))
    assert "logits within 0.0%" in figures["toxicity"]["against_cpu"] and "| Default sweep, 2 x 200 x 32" in done.stdout


def test_a_part_that_runs_too_long_is_recorded_and_leaves_the_others(tmp_path, monkeypatch):
    output = tmp_path / "figures.json"
    output.write_text('{"default": {"ours": 2.0, "peer": 5.0}}')
    monkeypatch.setitem(gpu.LIMITS, "toxicity", 0.001)
    gpu.run_part("toxicity", output, str(tmp_path), tiny=True)
    text = gpu.table(json.loads(output.read_text()))
    assert "toxicity passed its limit" in text and "| 2.0 s | - | 5.0 s | 2.5x |" in text
