"""`python -m probing_jax.run --flagfile=demo.flags`; `--help` lists the flags."""

import os
import sys

from probing_jax.cli.main import main
from probing_jax.errors import INTERRUPTED

if __name__ == "__main__":
    if (status := main(sys.argv[1:])) == INTERRUPTED:
        os._exit(status)  # Python would wait for threads that compile or write, and report on their remains.
    sys.exit(status)
