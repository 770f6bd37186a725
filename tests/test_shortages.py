"""A worker that is refused memory, descriptors or threads fails only the calls that needed them, and says why."""

import ctypes
import functools
import gc
import os
import resource
import threading
import time
import types
import weakref

import psutil
import pytest
import torch

from farcall import rpc
from harness import MIB, ping, shut_down, until

# Above the 64 MiB that malloc keeps in reserve for a thread, which a limit on address space has already counted.
LARGE = 128 * MIB
NO_COPY, ONE_COPY = LARGE // 2, LARGE * 3 // 2
M_ARENA_MAX = -8
NOBODY = 65534
VALUES = {
    "tensor": lambda: torch.empty(LARGE, dtype=torch.uint8),
    "bytes": lambda: bytes(LARGE),
    "object": lambda: types.SimpleNamespace(field=bytes(LARGE)),
    # Each item is a byte of the message, and eight of the list.
    "list": lambda: [None] * (LARGE // 8),
}
tokens = weakref.WeakSet()


def set_limit(kind, value=None):
    """Set a soft limit, or lift it."""
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (hard if value is None else value, hard))


def leave_room(size):
    # A thread that starts later would otherwise take 64 MiB of the room for an arena.
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    set_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + size)


@functools.cache
def large(kind):
    return VALUES[kind]()


class Token:
    def __init__(self):
        tokens.add(self)


def tokens_alive():
    gc.collect()
    return len(tokens)


def take(_reference, _value):
    return "taken"


def give(kind):
    return rpc.RRef(Token()), large(kind)


def request(kind, function=take):
    return rpc.rpc_sync("w1", function, give(kind))


def reply(kind, function=give):
    rpc.rpc_sync("w1", function, (kind,))


def prepare(kind):
    # Keeps torch's objects out of the collections that `tokens_alive` makes.
    gc.freeze()
    large(kind)
    rpc.expose(take)
    rpc.expose(give)


def short_of_memory(cluster, kind, starved, room, **options):
    """Two linked workers that each have the large value. That of rank `starved` has only `room` bytes more."""
    workers = cluster.group(2, **options)
    for worker in workers:
        worker.do(prepare, kind)
    workers[0].do(ping, "w1")
    workers[starved].do(leave_room, room)
    return workers


def check_that_only_the_call_failed(workers, starved):
    error = workers[0].error()
    assert isinstance(error, MemoryError) and isinstance(error, RuntimeError), repr(error)
    assert f"w{starved}" in str(error) and "memory" in str(error)
    workers[0].do(ping, "w1", elements=MIB)
    workers[1].do(ping, "w0")
    until(lambda: not any(worker.do(tokens_alive) for worker in workers), "the message's reference to be released")
    shut_down(*workers)


@pytest.mark.parametrize("kind", ["bytes", "object", "by name"])
@pytest.mark.parametrize(
    ("call", "starved", "room"),
    [(request, 0, NO_COPY), (request, 1, ONE_COPY), (reply, 1, NO_COPY), (reply, 0, ONE_COPY)],
    ids=["encode a request", "decode a request", "encode a reply", "decode a reply"],
)
def test_no_memory_to_copy_large_bytes_fails_one_call(cluster, call, starved, room, kind):
    arguments = ("bytes", "take" if call is request else "give") if kind == "by name" else (kind,)
    workers = short_of_memory(cluster, arguments[0], starved, room)
    workers[0].start(call, *arguments)
    check_that_only_the_call_failed(workers, starved)


@pytest.mark.parametrize("function", [take, "take"], ids=["by function", "by name"])
def test_a_small_message_whose_value_does_not_fit_fails_one_call(cluster, function):
    workers = short_of_memory(cluster, "list", 1, NO_COPY)
    workers[0].start(request, "list", function)
    check_that_only_the_call_failed(workers, 1)


def test_no_memory_for_the_arguments_of_remote_fails_its_reference(cluster):
    workers = short_of_memory(cluster, "bytes", 1, ONE_COPY)
    workers[0].start(lambda: rpc.remote("w1", take, give("bytes")).to_here())
    check_that_only_the_call_failed(workers, 1)


def raise_with_a_large_field():
    error = ValueError("see the field")
    error.field = large("bytes")
    raise error


@pytest.mark.parametrize(("starved", "room"), [(1, NO_COPY), (0, ONE_COPY)], ids=["encode", "decode"])
def test_no_memory_for_a_large_exception_fails_one_call(cluster, starved, room):
    workers = short_of_memory(cluster, "bytes", starved, room)
    workers[0].start(rpc.rpc_sync, "w1", raise_with_a_large_field)
    check_that_only_the_call_failed(workers, starved)


def forbid_threads():
    # The limit does not bind root.
    if os.geteuid() == 0:
        os.setuid(NOBODY)
    set_limit(resource.RLIMIT_NPROC, 1)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        threading.Thread(target=int).start()


def run_python_for_good():
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize("activity", [run_python_for_good, rpc.barrier], ids=["runs Python", "waits in farcall"])
def test_a_worker_that_can_start_no_thread_still_logs(cluster, activity):
    survivor, victim, _ = cluster.group(3)
    survivor.do(forbid_threads)
    survivor.start(activity)
    victim.kill()
    until(lambda: "w0 lost w1" in survivor.output(), "the loss to be logged")
