import ast
import graphlib
import subprocess
import sys

import pytest

from tests.conftest import CHECKOUT

# A part may import those before it.
ORDER = [
    "errors",
    "support",
    "data",
    "activations",
    "copies",
    "models",
    "extract",
    "backend",
    "solvers",
    "probes",
    "train",
    "scores",
    "stats",
    "controls",
    "report",
    "results",
    "settings",
    "studies",
    "api",
    "cli",
    "run",
]


def imports():
    files = [file for package in ("probing_jax", "extract") for file in (CHECKOUT / package).rglob("*.py")]
    modules = {".".join(f.relative_to(CHECKOUT).with_suffix("").parts): f for f in files if f.stem != "__init__"}
    graph = {}
    for module, file in modules.items():
        names = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        graph[module] = names & modules.keys()
    return graph


@pytest.mark.slow
def test_imports_run_one_way():
    def rank(module):
        return ORDER.index(module.removeprefix("probing_jax.").split(".")[0])

    graph = imports()
    assert not [(module, name) for module, names in graph.items() for name in names if rank(name) > rank(module)]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 100


@pytest.mark.slow
def test_the_packages_keep_to_their_own_framework():
    code = (
        "import sys, probing_jax, probing_jax.cli.main; [getattr(probing_jax, n) for n in probing_jax.__all__];"
        "from jax._src import xla_bridge;"
        "assert 'torch' not in sys.modules and not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_model_waits_for_no_library_that_only_fitting_or_the_report_needs():
    code = (
        "import sys, probing_jax.studies.runner;"
        "sys.exit(str({'orbax.checkpoint', 'matplotlib', 'sklearn', 'scipy.stats'} & set(sys.modules) or '') or None)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
