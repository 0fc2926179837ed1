from tests.extract.conftest import hub_cache  # noqa: F401
