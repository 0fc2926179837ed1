from collections import OrderedDict

import jax
import pytest

from probing_jax.backend import compiling

_PROGRAMS = OrderedDict()


@pytest.fixture
def optimised(monkeypatch):
    """The very programs that users run: for the oracles, and where running takes longer than compiling."""
    jax.jit(jax.lax.neg)(0)  # XLA reads its flags once, and the other tests need them.
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setitem(compiling._CPU_OPTIONS, "xla_cpu_use_fusion_emitters", True)
    monkeypatch.setattr(compiling, "_programs", _PROGRAMS)
