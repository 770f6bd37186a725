"""What can be called, what its errors look like, and how to replace the pickler."""

import collections
import errno
import json
import operator
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.distributed import rpc
from torch.distributed.rpc.api import _use_rpc_pickler
from torch.distributed.rpc.internal import _InternalRPCPickler


def triple(x):
    return 3 * x


def adder(offset):
    def shifted(x):
        return x + offset

    return shifted


CALLS_THAT_GIVE_15 = {
    "top-level function": (triple, 5),
    "lambda": (lambda x: 3 * x, 5),
    "closure": (adder(10), 5),
    "argument holding a lambda": (operator.getitem, collections.defaultdict(lambda: 15), "key"),
}


def test_built_in_functions_that_look_at_their_callers_frame_can_be_called(caller):
    assert caller.do(rpc.rpc_sync, "w1", eval, ("3 * 5",)) == 15
    assert caller.do(rpc.rpc_sync, "w1", exec, ("import os; os.environ['MARK'] = 'set'",)) is None
    assert caller.do(rpc.rpc_sync, "w1", eval, ("__import__('os').environ['MARK']",)) == "set"


@pytest.mark.parametrize("call", CALLS_THAT_GIVE_15.values(), ids=CALLS_THAT_GIVE_15)
def test_any_function_can_be_called_or_sent(caller, call):
    assert caller.do(rpc.rpc_sync, "w1", call[0], call[1:]) == 15


TORCH_CALLS = {
    "add": lambda grid: (torch.add, (grid, 1), {}),
    "requires_grad": lambda grid: (torch.zeros, ((2,),), {"requires_grad": True}),
    "sizes as arguments": lambda grid: (torch.ones, (2, 3), {}),
    "named result": lambda grid: (torch.max, (grid,), {"dim": 1}),
    "split": lambda grid: (torch.split, (grid, 1), {}),
}


@pytest.mark.parametrize("make_call", TORCH_CALLS.values(), ids=TORCH_CALLS)
def test_a_torch_function_gives_what_it_gives_locally(caller, make_call):
    @caller.do
    def _():
        function, args, kwargs = make_call(torch.arange(6.0).reshape(2, 3))
        remote, local = rpc.rpc_sync("w1", function, args, kwargs), function(*args, **kwargs)
        assert type(remote) is type(local)
        torch.testing.assert_close(remote, local)
        assert getattr(remote, "requires_grad", None) == getattr(local, "requires_grad", None)


def read_only_arrays(rows):
    grid = np.arange(rows * 6.0).reshape(rows, 2, 3)
    padded = np.dtype([("a", "i1"), ("b", "f8")], align=True)
    views = [grid[:], grid.T, grid.transpose(1, 0, 2), grid[::2], grid.astype("M8[s]"), np.ones(rows, padded)]
    for view in views:
        view.flags.writeable = False
    unaligned = np.frombuffer(bytes(rows * 8 + 1), offset=1)
    return [*views, unaligned, np.broadcast_to(grid, (2, *grid.shape)), np.broadcast_arrays(grid, grid[None])[0]]


@pytest.mark.parametrize("rows", [0, 2, 1000])
def test_a_read_only_array_arrives_writable(caller, rows):
    @caller.do
    def _():
        for sent, received in zip(read_only_arrays(rows), rpc.rpc_sync("w1", read_only_arrays, (rows,)), strict=True):
            assert received.flags.writeable
            assert (received.dtype, received.shape, received.tolist()) == (sent.dtype, sent.shape, sent.tolist())


def test_a_large_read_only_array_is_not_copied_to_be_sent(caller):
    @caller.do
    def _():
        sent = np.frombuffer(bytes(4_000_000))
        tracemalloc.start()
        assert rpc.rpc_sync("w1", operator.attrgetter("flags.writeable"), (sent,))
        assert tracemalloc.get_traced_memory()[1] < sent.nbytes / 2
        assert not sent.flags.writeable


class OverQuota(Exception):
    def __init__(self, used, allowed):
        super().__init__(used, allowed)
        self.used, self.allowed = used, allowed


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (ValueError("bad"), {}),
        (KeyError("key"), {}),
        (OverQuota(12, 10), {"used": 12}),
        (json.JSONDecodeError("bad token", "[1,,]", 3), {"pos": 3}),
        (FileNotFoundError(errno.ENOENT, "gone", "a.pt"), {"errno": errno.ENOENT}),
    ],
    ids=["ValueError", "KeyError", "two arguments", "JSONDecodeError", "FileNotFoundError"],
)
def test_a_remote_exception_keeps_its_type_and_fields_and_suits_handlers_written_for_torch(caller, error, fields):
    @caller.do
    def _():
        with pytest.raises(type(error)) as caught:
            rpc.rpc_sync("w1", throw, (error,))
        assert isinstance(caught.value, ValueError | TypeError | RuntimeError)
        assert {name: getattr(caught.value, name) for name in fields} == fields


class ByHandle(_InternalRPCPickler):
    def __init__(self):
        super().__init__()
        self._dispatch_table.update(ForkingPickler._extra_reducers)


def increment(tensor):
    tensor += 1


def test_a_swapped_pickler_shares_tensors_until_its_block_ends(caller):
    @caller.do
    def _():
        torch.multiprocessing.set_sharing_strategy("file_system")
        counter = torch.zeros(4).share_memory_()
        with _use_rpc_pickler(ByHandle()):
            rpc.rpc_sync("w1", increment, (counter,))
        assert counter.tolist() == [1] * 4
        rpc.rpc_sync("w1", increment, (counter,))
        assert counter.tolist() == [1] * 4
