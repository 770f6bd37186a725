import pytest


@pytest.fixture
def trio(cluster):
    """Three workers. After the test they must shut down cleanly."""
    # This file loads before the switch is on, and the harness must not.
    from harness import shut_down

    workers = cluster.group(3, rpc_timeout=20)
    yield workers
    shut_down(*workers)


@pytest.fixture
def user(trio):
    """w0 of those."""
    return trio[0]
