import os

import pytest


@pytest.fixture(autouse=True)
def _namespaces():
    if not os.environ.get("ERNE_TEST_NAMESPACES"):
        pytest.skip(
            "needs root, for the namespaces of scripts/offline: these tests stop Ray processes by name"
        )
