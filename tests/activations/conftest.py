from tests.data.conftest import write  # noqa: F401
from tests.extract.conftest import private_cache_and_one_thread  # noqa: F401
