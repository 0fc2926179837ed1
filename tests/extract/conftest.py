import pytest
import torch


@pytest.fixture(autouse=True)
def private_cache_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBING_JAX_CACHE", str(tmp_path / "default-cache"))
    # Tiny models gain nothing from threads, and crawl when threads compete for a busy machine.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
