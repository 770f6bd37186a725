"""Workers that die, and strangers that connect."""

import contextlib
import os
import random
import select
import signal
import socket
import time

import pytest
import torch
from torch.distributed import rpc

from harness import DEADLINE, MIB, init, ping, post, shut_down, stall, until, wait_for

# Seconds. Shorter than both the RPC timeout and the silence after which a peer is lost, so neither can pass for it.
PROMPTLY = 10
spans = []


def test_a_dead_callee_fails_the_call_in_flight(cluster, transport):
    caller, callee = cluster.group(2, transport=transport)
    caller.start(rpc.rpc_sync, "w1", stall)
    wait_for("stalled")
    callee.kill()
    assert isinstance(caller.error(PROMPTLY), rpc.WorkerLostError)


def check_that_shutdown_ends(survivors):
    for worker in survivors:
        worker.start(rpc.shutdown)
    for worker in survivors:
        worker.result(PROMPTLY)


@pytest.mark.parametrize("victim", [2, 0])
def test_survivors_reach_each_other_and_shut_down(cluster, transport, victim):
    survivors = cluster.group(3, transport=transport)
    survivors.pop(victim).kill()
    for worker, other in (survivors, reversed(survivors)):
        worker.do(ping, other.name, 100)
    check_that_shutdown_ends(survivors)


def test_a_call_that_kills_its_callee_fails_and_spares_the_others(cluster, transport):
    caller, bystander, _ = cluster.group(3, transport=transport)
    caller.start(rpc.rpc_sync, "w2", signal.raise_signal, (signal.SIGKILL,))
    assert isinstance(caller.error(PROMPTLY), rpc.WorkerLostError)
    caller.do(ping, "w1")
    check_that_shutdown_ends([caller, bystander])


def test_a_dynamic_group_outlives_rank_0(cluster, transport):
    founder, first, second = cluster.group(3, dynamic=True, transport=transport)
    founder.kill()
    for worker, other in ((first, second), (second, first)):
        with pytest.raises(RuntimeError):
            worker.do(ping, "w0")
        worker.do(ping, other.name, 100)


@pytest.mark.parametrize("death_noticed", [False, True], ids=["at once", "after its death is noticed"])
def test_a_restarted_worker_retakes_its_name_in_a_dynamic_group(cluster, transport, death_noticed):
    hub, original = cluster.group(2, dynamic=True, transport=transport)
    assert hub.do(rpc.rpc_sync, "w1", os.getpid) == original.pid
    original.kill()
    if death_noticed:
        with pytest.raises(RuntimeError):
            hub.do(ping, "w1")
    successor = cluster.worker("w1")
    successor.do(init, 1, None, transport=transport)
    assert hub.do(rpc.rpc_sync, "w1", os.getpid) == successor.pid
    successor.do(ping, "w0")
    shut_down(successor)
    shut_down(hub)


def record_span(tensor):
    spans.append((tensor.min().item(), tensor.max().item()))


def recorded_spans():
    return spans


def send_sevens(function):
    big = torch.full((64 * MIB,), 7.0)
    post(f"{os.getpid()} sends")
    began = time.monotonic()
    rpc.rpc_sync("w1", function, (big,))
    return time.monotonic() - began


@pytest.mark.slow
def test_a_death_in_mid_transfer_delivers_no_part_and_leaves_no_file(cluster, transport):
    files_before = set(os.listdir("/dev/shm"))
    sender, receiver = cluster.group(2, transport=transport)
    whole_transfer = sender.do(send_sevens, len)
    sender.do(send_sevens, record_span)
    assert receiver.do(recorded_spans) == [(7, 7)]
    sender.kill()
    receiver.kill()

    for victim, progress in [(0, 0), (0, 0.2), (0, 0.4), (0, 0.6), (0, 0.8), (1, 0.5)]:
        sender, receiver = workers = cluster.group(2, transport=transport)
        sender.start(send_sevens, stall if victim else record_span)
        wait_for(f"{sender.pid} sends")
        time.sleep(progress * whole_transfer)  # spreads the kills; every moment must be safe
        workers[victim].kill()
        if workers[victim] is sender:
            check_that_shutdown_ends([receiver])  # and with it any call that had arrived
            assert [span for span in receiver.do(recorded_spans) if span != (7, 7)] == []
        else:
            assert isinstance(sender.error(PROMPTLY), rpc.WorkerLostError)
        workers[1 - victim].kill()
    assert set(os.listdir("/dev/shm")) <= files_before


STRAY_BYTES = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "random": random.Random(0).randbytes(1024),
    "silent": b"",
}


@pytest.mark.parametrize("payload", STRAY_BYTES.values(), ids=STRAY_BYTES)
def test_a_stranger_loses_its_connection_and_disturbs_nothing(cluster, payload):
    target, peer = cluster.group(2)
    ports = [c.laddr.port for c in target.process.net_connections("tcp") if c.status == "LISTEN"]
    assert ports
    with contextlib.ExitStack() as connections:
        for port in ports:
            stranger = connections.enter_context(socket.create_connection(("127.0.0.1", port), DEADLINE))
            with contextlib.suppress(ConnectionError):
                stranger.sendall(payload)
                # The store is torch's, and may go on listening to a stranger.
                if payload and port != int(os.environ["MASTER_PORT"]):
                    wait_until_closed(stranger)
                else:
                    wait_until_noticed(stranger, target)
        peer.do(ping, "w0", 10)


def wait_until_closed(stranger):
    while stranger.recv(4096):
        pass


def wait_until_noticed(stranger, target):
    def accepted():
        return any(c.raddr and c.raddr.port == stranger.getsockname()[1] for c in target.process.net_connections("tcp"))

    until(lambda: accepted() or select.select([stranger], [], [], 0)[0], "the connection to be accepted or closed")
