"""A worker that is refused memory, descriptors or threads fails only the calls that needed them, and says why."""

import asyncio
import contextlib
import functools
import gc
import os
import resource
import threading
import time
import types
import weakref

import pytest
import torch

from farcall import rpc
from harness import MIB, ping, post, shut_down, stall, status, until, wait_for
from harness.build import IS_FREE_THREADED
from harness.limits import leave_room, set_limit

# Above the 64 MiB that malloc keeps in reserve for a thread, which a limit on address space has already counted.
LARGE = 128 * MIB
NO_COPY, ONE_COPY = LARGE // 2, LARGE * 3 // 2
NOBODY = 65534
VALUES = {
    "tensor": lambda: torch.empty(LARGE, dtype=torch.uint8),
    "bytes": lambda: bytes(LARGE),
    # Large bytes are sent from where they lie. These are copied into the message.
    "pieces": lambda: [bytes(32 << 10) for _ in range(LARGE >> 15)],
    "object": lambda: types.SimpleNamespace(field=large("pieces")),
    # Each item is a byte of the message, and eight of the list.
    "list": lambda: [None] * (LARGE // 8),
}
tokens = weakref.WeakSet()
futures, descriptors, runs = [], [], []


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


@pytest.mark.parametrize("kind", ["pieces", "object", "by name"])
@pytest.mark.parametrize(
    ("call", "starved", "room"),
    [(request, 0, NO_COPY), (request, 1, ONE_COPY), (reply, 1, NO_COPY), (reply, 0, ONE_COPY)],
    ids=["encode a request", "decode a request", "encode a reply", "decode a reply"],
)
@pytest.mark.slow
def test_no_memory_to_copy_large_bytes_fails_one_call(cluster, call, starved, room, kind):
    if IS_FREE_THREADED and room == ONE_COPY and kind != "by name":
        pytest.skip("the pieces are made in memory that this Python has mapped ahead")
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


@pytest.mark.parametrize("kind", ["tensor", "bytes"])
@pytest.mark.parametrize(("call", "starved"), [(request, 1), (reply, 0)], ids=["request", "reply"])
def test_no_memory_to_receive_a_message_fails_one_call(cluster, transport, call, starved, kind):
    workers = short_of_memory(cluster, kind, starved, NO_COPY, transport=transport)
    workers[0].start(call, kind)
    check_that_only_the_call_failed(workers, starved)


def test_no_memory_to_queue_a_request_for_a_stopped_callee_fails_one_call(cluster, transport):
    caller, callee = workers = short_of_memory(cluster, "tensor", 0, NO_COPY, transport=transport)
    callee.stop()
    caller.start(lambda: rpc.rpc_async("w1", take, give("tensor"), timeout=0).wait())
    until(caller.done, "the call to fail")
    callee.resume()
    check_that_only_the_call_failed(workers, 0)


def give_later(kind):
    stall()
    return give(kind)


def test_no_memory_to_queue_a_reply_for_a_stopped_caller_fails_one_call(cluster, transport):
    caller, callee = workers = short_of_memory(cluster, "tensor", 1, NO_COPY, transport=transport)
    caller.start(reply, "tensor", give_later)
    wait_for("stalled")
    caller.stop()
    post("resume")
    until(lambda: not callee.do(status)["running"], "the callee to be done with the call")
    caller.resume()
    check_that_only_the_call_failed(workers, 1)


def count_runs():
    return len(runs)


def pull():
    runs.append(None)
    return large("tensor")[: 4 * MIB]


def start_calls(to, function, count):
    futures.extend(rpc.rpc_async(to, function, timeout=0) for _ in range(count))


def collect_pulls():
    while futures:
        assert len(futures.pop(0).wait()) == 4 * MIB


def test_replies_to_a_stopped_caller_take_bounded_memory_and_hold_up_nobody_else(cluster, transport, monkeypatch):
    pulls, limit = 48, 16 * MIB
    monkeypatch.setenv("FARCALL_QUEUE_LIMIT", str(limit))
    server, stopped, other = cluster.group(3, transport=transport, num_worker_threads=1)
    other.start(rpc.rpc_sync, "w0", stall)
    wait_for("stalled")
    stopped.do(start_calls, "w0", pull, pulls)
    until(lambda: len(server.do(status)["queued"]) == pulls, "every request to arrive")
    stopped.stop()
    before = server.rss()
    post("resume")
    other.result()
    # On the server's one thread, these come after every pull that it is willing to start.
    other.do(ping, "w0", pulls)
    assert server.rss() - before < 4 * limit
    stopped.resume()
    stopped.do(collect_pulls)
    assert server.do(count_runs) == pulls
    shut_down(server, stopped, other)


def note_a_run():
    runs.append(None)


@pytest.mark.slow
def test_no_cancelled_call_runs_however_many_there_are(cluster):
    caller, callee = cluster.group(2, num_worker_threads=1, rpc_timeout=0)

    def cancel_many():
        witness = rpc.remote("w1", int)
        witness.to_here()
        blocker = rpc.rpc_async("w1", stall)
        queued = [rpc.rpc_async("w1", note_a_run) for _ in range(70_000)]
        assert sum(future.cancel() for future in queued) == len(queued)
        # From another thread this needs no place, and is answered after the cancellations have been read.
        asyncio.run(asyncio.to_thread(witness.to_here))
        post("resume")
        blocker.wait()
        return rpc.rpc_sync("w1", count_runs)

    caller.start(cancel_many)
    assert caller.result(timeout=200) == 0
    shut_down(caller, callee)


def use_up_descriptors():
    # Those that are open keep working, and closing one of the higher numbers frees nothing.
    set_limit(resource.RLIMIT_NOFILE, 16)
    with contextlib.suppress(OSError):
        while True:
            descriptors.append(os.open(os.devnull, os.O_RDONLY))


def first_calls_error():
    try:
        futures[0].wait(0.01)
    except (RuntimeError, TimeoutError) as error:
        return str(error)
    return ""


@pytest.mark.parametrize("rank", [1, 2], ids=["caller", "callee"])
def test_a_worker_with_no_descriptor_for_a_first_link_says_so_and_recovers(cluster, transport, rank):
    workers = cluster.group(3, transport=transport)
    caller, starved = workers[1], workers[rank]
    assert [link["peer"] for link in caller.do(status)["links"]] == ["w0"]
    starved.do(use_up_descriptors)
    caller.do(start_calls, "w2", os.getpid, 1)
    until(lambda: "open files" in caller.do(first_calls_error) + starved.output(), "the shortage to be named")
    starved.do(set_limit, resource.RLIMIT_NOFILE)
    caller.do(ping, "w2")
    workers[2].do(ping, "w1")
    shut_down(*workers)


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


def work_and_ask_back(number):
    time.sleep(0.01)  # long enough that the next call would get a thread of its own
    return rpc.rpc_sync("w0", abs, (-number,))


def test_a_worker_that_can_start_no_thread_serves_with_those_it_has(cluster, transport):
    caller, callee = cluster.group(2, transport=transport)
    caller.do(ping, "w1")
    callee.do(forbid_threads)

    @caller.do
    def _():
        for _ in range(2):
            calls = [rpc.rpc_async("w1", work_and_ask_back, (number,)) for number in range(20)]
            assert rpc.wait_all(calls) == list(range(20))

    until(lambda: "w1 cannot start another thread" in callee.output(), "the shortage to be logged")
    shut_down(caller, callee)
