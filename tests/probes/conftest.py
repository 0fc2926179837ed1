import pytest


@pytest.fixture(autouse=True)
def optimised(monkeypatch):
    """The oracles check the very programs that users run."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)
