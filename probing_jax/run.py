"""Is this concept in this model, at which layer, and is it linear?

Usage: python -m probing_jax.run --models=NAME --datasets=FILE [flags]
"""

import os

from probing_jax.cli.main import start
from probing_jax.errors import INTERRUPTED

if __name__ == "__main__":
    try:
        start()
    except SystemExit as end:
        if end.code == INTERRUPTED:
            os._exit(INTERRUPTED)  # Python would wait for threads that compile or write, and report on their remains.
        raise
