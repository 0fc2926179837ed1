import pytest


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBING_JAX_CACHE", str(tmp_path / "default-cache"))
