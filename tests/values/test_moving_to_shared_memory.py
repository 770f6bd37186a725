"""`share_memory_()` frees a tensor's old memory, so it must take turns with the messages that read that."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from farcall import rpc
from harness import DEADLINE, MIB, echo, status, until

# Elements in 48 MiB. The C library unmaps so large a block when it is freed, so a late read crashes.
SIZE = 12 * MIB
KEPT = []


def large():
    return torch.arange(SIZE, dtype=torch.int32)


def is_whole(tensor):
    return torch.equal(tensor, large())


def keep(tensor):
    KEPT.append(tensor)
    return tensor


def kept():
    return KEPT[-1]


def move_kept(_):
    return kept().share_memory_().is_shared()


def by_file(tensor):
    torch.multiprocessing.set_sharing_strategy("file_system")
    tensor.share_memory_()


MOVES = {"descriptor": torch.Tensor.share_memory_, "file": by_file, "multiprocessing": ForkingPickler.dumps}
SENDS = {
    "argument": lambda tensor: rpc.rpc_sync("w1", is_whole, (tensor,)),
    "result": lambda _: rpc.rpc_sync("w1", lambda: is_whole(rpc.rpc_sync("w0", kept))),
    "snapshot": lambda tensor: is_whole(rpc.share(tensor).to_here()),
}


@pytest.mark.parametrize(
    ("send", "move"), [*((send, "descriptor") for send in SENDS), ("argument", "file"), ("argument", "multiprocessing")]
)
def test_a_tensor_that_threads_keep_sending_can_be_moved_and_arrives_whole(caller, send, move):
    @caller.do
    def _():
        tensor = keep(large())
        under_way = threading.Semaphore(0)

        def keep_sending():
            while not tensor.is_shared():
                assert SENDS[send](tensor)
                under_way.release()

        with ThreadPoolExecutor(3) as pool:
            senders = [pool.submit(keep_sending) for _ in range(3)]
            assert under_way.acquire(timeout=DEADLINE)
            MOVES[move](tensor)
        assert [sender.result() for sender in senders] == [None] * 3 and is_whole(tensor)


class Mover:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        self.tensor.share_memory_()
        return int, ()


def test_a_tensor_that_is_moved_while_its_message_is_pickled_arrives_whole(caller):
    @caller.do
    def _():
        tensor = large()
        tail, _ = rpc.rpc_sync("w1", echo, ([tensor[5:], Mover(tensor)],))
        assert torch.equal(tail, large()[5:])


@pytest.mark.parametrize("callee", ["w0", "w1"])
def test_a_calls_function_may_have_its_argument_moved_on_the_caller(caller, callee):
    @caller.do
    def _():
        assert rpc.rpc_sync(callee, lambda _: rpc.rpc_sync("w0", move_kept, (0,)), (keep(large()),))


def test_a_send_that_is_stuck_holds_up_only_its_own_tensor_and_ctrl_c_ends_that_wait(cluster):
    sender, stopped = cluster.group(2, rpc_timeout=0, peer_timeout=DEADLINE)
    sender.do(rpc.rpc_sync, "w1", abs, (1,))
    stopped.stop()
    pid = stopped.pid

    @sender.do
    def _():
        tensor = large()
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(SENDS["argument"], tensor)
            until(lambda: status()["links"][0]["backlog"] > MIB)
            assert large().share_memory_().is_shared()

            child = multiprocessing.get_context("fork").Process(target=tensor.share_memory_)
            child.start()
            child.join(DEADLINE)
            assert child.exitcode == 0

            threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                tensor.share_memory_()
            assert not tensor.is_shared()

            os.kill(pid, signal.SIGCONT)
            assert tensor.share_memory_().is_shared() and sent.result()
