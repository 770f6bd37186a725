import pytest


@pytest.fixture
def pair(cluster, way):
    # This file loads before the switch is on, and the harness must not.
    from ways import start_pair

    from harness import shut_down

    workers = start_pair(cluster, way)
    yield workers
    shut_down(*workers)
