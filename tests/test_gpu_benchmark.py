import json
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, gpu_parts


@pytest.mark.slow
def test_the_tiny_benchmark_gives_every_figure(tmp_path, monkeypatch, capsys):
    """One part has its own process, as all have in the benchmark."""
    run_part = gpu.run_part

    def run_here(part, output, scratch, tiny):
        if part == "toxicity":
            return run_part(part, output, scratch, tiny)
        return gpu_parts.PARTS[part](gpu_parts.Setup(output, Path(scratch), tiny))

    monkeypatch.setattr(gpu, "run_part", run_here)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)  # It would outlast the test.
    monkeypatch.setattr(sys, "argv", ["gpu", "--tiny", f"--output={tmp_path}/figures.json"])
    with pytest.raises(SystemExit) as end:
        gpu.main()
    said = capsys.readouterr().out
    assert not end.value.code, said
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert all(figures[work][name] > 0 for work in gpu.WORKS for name in ("ours", "peer", "floor"))
    assert "logits within 0.0%" in figures["toxicity"]["against_cpu"] and "| Default sweep, 2 x 200 x 32" in said


def test_a_part_that_runs_too_long_is_recorded_and_leaves_the_others(tmp_path, monkeypatch):
    output = tmp_path / "figures.json"
    output.write_text('{"default": {"ours": 2.0, "peer": 5.0}}')
    monkeypatch.setitem(gpu.LIMITS, "toxicity", 0.001)
    gpu.run_part("toxicity", output, str(tmp_path), tiny=True)
    text = gpu.table(json.loads(output.read_text()))
    assert "toxicity passed its limit" in text and "| 2.0 s | - | 5.0 s | 2.5x |" in text
