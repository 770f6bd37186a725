"""Picklers in the default's place."""

import functools
import gc
import pickle
from unittest import mock

import cloudpickle
import pytest
import torch
from torch.distributed import autograd, rpc

from farcall.rpc import SharedMemoryPickler, use_pickler
from farcall.serialization import Pickler
from harness import MIB, echo, ping


class Renaming(Pickler):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def reduce(self, value):
        return (str, (self.name,)) if isinstance(value, range) else super().reduce(value)


def test_the_innermost_pickler_counts_and_an_error_restores_the_one_before(caller):
    @caller.do
    def _():
        def sent():
            return rpc.rpc_sync("w1", echo, (range(1),))

        with use_pickler(Renaming("outer")):
            with pytest.raises(KeyError), use_pickler(Renaming("inner")):
                raise KeyError(sent())
            assert sent() == "outer"
            assert rpc.rpc_sync("w1", lambda r: r.to_here() + 1, (rpc.RRef(torch.ones(1)),)) == 2
        assert sent() == range(1)


def increment(*tensors):
    for tensor in tensors:
        tensor.detach().add_(1)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_callee_writes_into_shared_tensors_and_no_others(caller, strategy):
    @caller.do
    def _():
        torch.multiprocessing.set_sharing_strategy(strategy)
        grid, private = torch.zeros(2, 2).share_memory_(), torch.zeros(1)
        weight, empty = torch.nn.Parameter(torch.zeros(1)).share_memory_(), torch.zeros(0).share_memory_()
        with use_pickler(SharedMemoryPickler()):
            rpc.rpc_sync("w1", increment, (grid[:, 1], weight, private, empty))
            dropped = rpc.rpc_async("w1", torch.sum, (torch.ones(5).share_memory_(),))
        assert (grid.tolist(), weight.item(), private.item(), dropped.wait()) == ([[0, 1], [0, 1]], 1, 0, 5)


def test_sharing_with_another_host_raises_and_both_keep_serving(cluster):
    @cluster.group(2, hosts=cluster.hosts(2))[0].do
    def _():
        with use_pickler(SharedMemoryPickler()), pytest.raises(RuntimeError, match="another host"):
            rpc.rpc_sync("w1", increment, (torch.zeros(1).share_memory_(),))
        ping("w1")


class CollectsGarbageWhenFreed(bytes):
    """So large that its memory goes back to the system, and whoever reads it afterwards crashes."""

    def __reduce__(self):
        return int, ()

    def __del__(self):
        gc.collect()


class MakesTemporaries:
    def __reduce__(self):
        return list, ([CollectsGarbageWhenFreed(64 * MIB) for _ in range(3)],)


def test_garbage_can_be_collected_while_a_pickler_lets_go_of_a_message(caller):
    assert caller.do(lambda: rpc.rpc_sync("w1", echo, (MakesTemporaries(),))) == [0, 0, 0]


class RenamingRanges(cloudpickle.Pickler):
    def reducer_override(self, value):
        return (str, ("a range",)) if isinstance(value, range) else super().reducer_override(value)


class InPython(pickle._Pickler):
    def reducer_override(self, value):
        return (str, ("a range",)) if isinstance(value, range) else NotImplemented


@pytest.mark.parametrize("kind", [RenamingRanges, InPython, functools.partial(RenamingRanges, protocol=2)])
def test_an_assigned_pickler_class_serves_calls_and_results(caller, kind):
    @caller.do
    def _():
        weight = torch.ones(1, requires_grad=True)
        with mock.patch.object(rpc.internal, "_pickler", kind):
            assert rpc.internal._pickler is kind
            text, tensor, reference = rpc.rpc_sync("w1", echo, ([range(1), torch.ones(1), rpc.RRef({5})],))
            assert (text, tensor, reference.to_here()) == ("a range", 1, {5})
            assert rpc.rpc_sync("w0", range, (1,)) == "a range"
            with autograd.context() as context:
                autograd.backward(context, [rpc.rpc_sync("w0", torch.mul, (weight, 3))])
                assert autograd.get_gradients(context)[weight] == 3
        assert rpc.internal._pickler is pickle.Pickler
        assert rpc.rpc_sync("w0", echo, (range(1),)) == range(1)


class Unchanged(pickle.Pickler):
    pass


def test_an_assigned_pickler_that_sends_only_names_leaves_other_code_to_the_default(caller):
    @caller.do
    def _():
        with mock.patch.object(rpc.internal, "_pickler", Unchanged):
            assert rpc.rpc_sync("w1", lambda: 7) == 7


def test_an_assigned_default_pickler_stands_below_those_of_blocks(caller):
    @caller.do
    def _():
        usual, rpc.api._default_pickler = rpc.api._default_pickler, Renaming("assigned")
        with use_pickler(Renaming("block")):
            assert rpc.rpc_sync("w1", echo, (range(1),)) == "block"
        assert rpc.rpc_sync("w1", echo, (range(1),)) == "assigned"
        rpc.api._default_pickler = usual
        assert rpc.rpc_sync("w1", echo, (range(1),)) == range(1)
