"""Speed, memory and calibration, each beside a peer. Run them from the checkout as `python -m benchmarks.NAME`."""
