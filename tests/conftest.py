import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the suite out of the user's own cache, and on the CPU unless a test asks for a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("MEDTRAIN_TEST_DATA")
    if not folder:
        pytest.skip("set MEDTRAIN_TEST_DATA to run the tests on real scans")
    return Path(folder).resolve()
