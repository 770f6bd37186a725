"""Orders of events that the simple path never meets."""

import threading

import pytest
import torch
from torch.distributed import rpc

from harness import MIB, post, stall, until, wait_for


def test_a_callback_that_waits_for_another_call_does_not_hang_an_abrupt_shutdown(cluster, transport):
    caller, _ = cluster.group(2, transport=transport)

    @caller.do
    def _():
        first, second = rpc.rpc_async("w1", stall), rpc.rpc_async("w1", stall)
        chained = first.then(lambda _: second.wait())
        rpc.shutdown(graceful=False)
        with pytest.raises(RuntimeError, match="shut down"):
            chained.wait()


def extremes(tensor):
    return tensor.min().item(), tensor.max().item()


def backlog():
    return sum(link["backlog"] for link in rpc._get_current_rpc_agent()._status()["links"])


def test_a_tensor_that_is_given_new_data_while_it_streams_arrives_as_it_was_sent(cluster):
    caller, callee = cluster.group(2)
    caller.do(rpc.rpc_sync, "w1", abs, (1,))
    callee.stop()

    @caller.start
    def _():
        tensor, seen = torch.ones(16 * MIB), []
        sender = threading.Thread(target=lambda: seen.append(rpc.rpc_sync("w1", extremes, (tensor,))))
        sender.start()
        until(lambda: backlog() > MIB)
        tensor.data = torch.zeros(1)
        post("replaced")
        sender.join()
        return seen

    wait_for("replaced")
    callee.resume()
    assert caller.result() == [(1, 1)]


def test_a_large_call_on_a_value_does_not_starve_the_large_call_that_makes_it(cluster):
    caller, callee = cluster.group(2)
    caller.do(rpc.rpc_sync, "w1", abs, (1,))
    callee.stop()

    @caller.start
    def _():
        large, futures = torch.ones(5 * MIB), []
        rpc.rpc_async("w1", len, (large,))
        reference = rpc.remote("w1", torch.neg, (large,))
        other = threading.Thread(target=lambda: futures.append(reference.rpc_async().equal(-large)))
        other.start()
        other.join()
        post("queued")
        return futures[0].wait()

    wait_for("queued")
    callee.resume()
    assert caller.result() is True


KEPT = []


def keep_a_reference():
    KEPT.append(rpc.remote("w2", abs, (-1,)))
    return KEPT[0].to_here()


def kept():
    return KEPT[0]


def test_a_timeout_bounds_the_wait_for_the_owner_of_a_returned_reference(cluster):
    caller, holder, owner = cluster.group(3, rpc_timeout=0)
    assert holder.do(keep_a_reference) == 1
    caller.do(rpc.rpc_sync, "w1", abs, (1,))
    owner.stop()
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        caller.do(rpc.rpc_sync, "w1", kept, timeout=0.5)
