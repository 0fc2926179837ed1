import pytest


@pytest.fixture(autouse=True)
def private_dumps(tmp_path, monkeypatch, request):
    """Tests of extraction start with an empty cache. Studies keep the session's, with its compiled programs."""
    if request.module.__name__.endswith("test_models"):
        monkeypatch.setenv("PROBING_JAX_CACHE", str(tmp_path / "default-cache"))
