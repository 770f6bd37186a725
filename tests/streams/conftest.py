import pytest


@pytest.fixture
def reader(cluster):
    """As `caller`, on one transport, for the rules that do not concern the link."""
    # This file loads before the switch is on, and the harness must not.
    from harness import shut_down

    workers = cluster.group(2, rpc_timeout=20)
    yield workers[0]
    shut_down(*workers)
