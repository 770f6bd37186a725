"""Large `bytes`, `bytearray` and `str` travel outside the pickle."""

import random
from pathlib import Path

import numpy
import pytest
import torch
from torch.distributed import rpc

from harness import MIB, echo

EDGE = 128 << 10


def test_they_arrive_whole_and_in_place_among_other_values(caller):
    @caller.do
    def _():
        sizes = [EDGE // 2 - 1, EDGE // 2, EDGE - 1, EDGE, EDGE + 1, 3 * MIB]
        blobs = [random.Random(size).randbytes(size) for size in sizes]
        sent = [blobs, [*map(bytearray, blobs)], blobs[-1].hex(), list(range(50_000)), blobs[-1]]
        for to in ("w0", "w1"):
            assert rpc.rpc_sync(to, echo, (blobs[-1],)) == blobs[-1]
            got, array, tensor = rpc.rpc_sync(to, echo, ((sent, numpy.ones(EDGE), torch.ones(2)),))
            assert got == sent
            assert [type(blob) for blob in got[0] + got[1]] == [bytes] * 6 + [bytearray] * 6
            assert got[-1] is got[0][-1]
            assert (array.sum(), tensor.sum()) == (EDGE, 2)


def test_a_bytearray_may_be_changed_once_its_call_has_been_made(caller):
    @caller.do
    def _():
        blob = bytearray(16 * MIB)
        future = rpc.rpc_async("w1", bytearray.count, (blob, 0))
        blob[-1] = 1
        blob.clear()
        assert future.wait() == 16 * MIB


def peak_memory():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) << 10


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_the_sender_makes_no_copy_and_the_receiver_one(cluster, kind):
    sender, receiver = cluster.group(2, transport="shm")
    size = 128 * MIB
    before = [worker.do(peak_memory) for worker in (sender, receiver)]
    assert sender.do(lambda: rpc.rpc_sync("w1", len, (kind(b"x") * size,))) == size
    grown = [worker.do(peak_memory) - peak for worker, peak in zip((sender, receiver), before, strict=True)]
    assert grown[0] < 1.5 * size
    assert grown[1] < 2.5 * size
