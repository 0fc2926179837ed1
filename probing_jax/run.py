"""`python -m probing_jax.run --flagfile=demo.flags`; `--help` lists the flags."""

import sys

from probing_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
