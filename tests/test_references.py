"""Remote references to values that are unfinished, or whose holder dies."""

import weakref

import pytest
from torch.distributed import rpc

from harness import post, shut_down, stall, until

held = []
blobs = weakref.WeakSet()


class Unfinished:
    def __init__(self):
        stall()

    def answer(self):
        return 42


def ask(reference):
    return reference.to_here().answer()


USES = {
    "passed on": lambda reference: rpc.rpc_async("w2", ask, (reference,)).wait,
    "rpc_async proxy": lambda reference: reference.rpc_async().answer().wait,
    "remote proxy": lambda reference: reference.remote().answer().to_here,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_reference_can_be_used_and_dropped_before_its_value_exists(cluster, transport, use):
    workers = cluster.group(3, transport=transport)

    @workers[0].do
    def _():
        finish = use(rpc.remote("w1", Unfinished))
        post("resume")
        assert finish() == 42

    shut_down(*workers)


class Blob:
    def __init__(self):
        self.data = b"x" * 10_000_000
        blobs.add(self)


def hold_blobs(count):
    held.extend(rpc.remote("w0", Blob) for _ in range(count))


def drop_blobs():
    held.clear()


def live_blobs():
    return len(blobs)


@pytest.mark.parametrize("release", [lambda w: w.do(drop_blobs), lambda w: w.kill()], ids=["dropped", "killed"])
def test_values_are_freed_once_their_holder_lets_go(cluster, transport, release):
    owner, holder = cluster.group(2, transport=transport)
    holder.do(hold_blobs, 20)
    until(lambda: owner.do(live_blobs) == 20, "the values to be made")
    release(holder)
    until(lambda: owner.do(live_blobs) == 0, "the values to be freed", timeout=10)
