import signal
import socket
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, time
from probing_jax.backend.devices import join_hosts
join_hosts(sys.argv[1], 1, 0)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(3)
"""


@pytest.mark.slow
def test_sigterm_stops_a_process_that_has_joined_its_hosts():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    assert subprocess.run([sys.executable, "-c", SCRIPT, f"127.0.0.1:{port}"]).returncode == -signal.SIGTERM
