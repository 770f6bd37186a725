"""The harness reports every way in which a command can end. Were it to swallow one, other tests would pass unearned."""

import os
import signal
import socket

import pytest

from harness import Died, Hung, post, stall, wait_for


def fail_an_assertion():
    assert os.getpid() == 0


def expect_an_error_in_vain():
    with pytest.raises(ValueError):
        pass


def test_a_command_runs_in_another_process_and_returns_its_value(cluster):
    worker = cluster.worker()
    assert worker.do(lambda: os.getpid()) == worker.pid != os.getpid()


@pytest.mark.parametrize("check", [fail_an_assertion, expect_an_error_in_vain])
def test_a_check_that_fails_in_a_worker_fails_in_the_test(cluster, check):
    with pytest.raises(AssertionError):
        cluster.worker().do(check)


def test_an_error_keeps_its_type(cluster):
    with pytest.raises(ValueError, match="invalid literal"):
        cluster.worker().do(int, "one")


def test_a_hang_is_told_from_a_return(cluster):
    worker = cluster.worker()
    worker.start(stall, 7)
    wait_for("stalled")
    with pytest.raises(Hung):
        worker.error(timeout=0.01)
    post("resume")
    assert worker.result() == 7


def test_a_death_is_reported_with_its_status(cluster):
    with pytest.raises(Died, match="status -9"):
        cluster.worker().do(signal.raise_signal, signal.SIGKILL)


def test_a_host_reaches_another_until_it_is_cut(cluster):
    near, far = cluster.hosts(2)
    server, client, address = cluster.worker(host=far), cluster.worker(host=near), (far.address, 7000)
    server.do(lambda: socket.create_server(address).detach())
    assert client.do(lambda: socket.create_connection(address).getsockname()[0]) == near.address
    near.cut()
    with pytest.raises(OSError, match="unreachable"):
        client.do(socket.create_connection, address)
