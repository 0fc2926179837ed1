from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def _shared(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"needs the published files in ../shared/{name}, which are not part of the project")
    return SHARED / name


@pytest.fixture(scope="session")
def data_dir():
    return _shared("data")


@pytest.fixture(scope="session")
def reference_dir():
    return _shared("reference")
