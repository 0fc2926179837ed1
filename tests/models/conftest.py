from tests.extract.conftest import private_cache_and_one_thread  # noqa: F401
