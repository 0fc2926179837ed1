from tests.extract.conftest import hub_cache, private_cache_and_one_thread  # noqa: F401
