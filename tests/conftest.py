import gc
import os
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

# Tests run side by side, and two PyTorch processes that each spin on every core all but stop each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiling takes most of the tests' time, and a sixth as long like this. With `optimised`, a test compiles as users do.
_QUICKLY = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if version("jaxlib").startswith("0.10."):  # XLA is giving up its older code generator, and aborts on an unknown flag.
    _QUICKLY.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICKLY))
# The libraries make millions of objects that all stay, and looking for garbage among them is wasted time.
gc.set_threshold(100_000)

pytest_plugins = ["tests.shortcuts"]
CHECKOUT = Path(__file__).resolve().parents[1]
SHARED = CHECKOUT.parent / "shared"


def pytest_configure(config):
    config.option.loadscopereorder = False  # Or xdist would leave the files of a few long tests to the end.


def pytest_collection_modifyitems(items):
    """Files with the most slow tests go first, so that the workers end together."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])
    gc.freeze()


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


@pytest.fixture(scope="session", autouse=True)
def more_programs_kept():
    """Many files use the same few, and finding one on disk takes a second of tracing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probing_jax.backend.compiling._KEPT", 64)
        yield


@pytest.fixture(scope="module", autouse=True)
def blank_figures(request):
    """A report's figures are drawn, but laid out and printed only in tests/report and in child processes."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "report":
            patch.setattr("probing_jax.report.page.render", lambda _, formats: dict.fromkeys(formats, b"blank"))
        yield


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-qwen3", num_hidden_layers=5)
