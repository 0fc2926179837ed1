import os
from pathlib import Path

import pytest

# Tests run side by side, and two PyTorch processes that each spin on every core all but stop each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiling takes most of the tests' time, and a quarter as long unoptimised. tests/probes compiles as users do.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

pytest_plugins = ["tests.shortcuts"]
CHECKOUT = Path(__file__).resolve().parents[1]
SHARED = CHECKOUT.parent / "shared"


def _shared(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"needs the published files in ../shared/{name}, which are not part of the project")
    return SHARED / name


@pytest.fixture(scope="session")
def data_dir():
    return _shared("data")


@pytest.fixture(scope="session")
def reference_dir():
    return _shared("reference")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Tests leave the user's cache alone, and their subprocesses share one of compiled programs and dumps."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if root.name.startswith("popen-gw") else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBING_JAX_CACHE", str(root / "cache"))
        patch.setenv("PYTHONPATH", str(CHECKOUT))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or each would compile all our source anew.
        yield


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-qwen3", num_hidden_layers=5)
