"""Speed, memory and calibration, each beside a peer. Run them from the checkout as `python -m benchmarks.NAME`."""

import os

# Some hosts set these for old builds of OpenBLAS. They slow NumPy and scikit-learn, and so would flatter us.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    if "PYTEST_VERSION" not in os.environ:
        os.environ.pop(_name, None)
