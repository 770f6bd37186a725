"""What `rpc.share` takes, and what each way to read it gives."""

import asyncio
import os
import resource
import signal
import threading

import numpy as np
import pytest
import torch
from copies import check, hand_out, mapped_files, open_files, pattern, publish, read
from torch import nn

from farcall import autograd, rpc
from harness import MIB, echo, shut_down
from harness.limits import set_limit

# One that travels by copy, and one that is mapped.
sizes = pytest.mark.parametrize("size", [1 << 10, 4 * MIB])


async def awaited(version):
    return await version


WAYS = {
    "to_here": lambda version: version.to_here(),
    "await": lambda version: asyncio.run(awaited(version)),
    "proxy": lambda version: version.rpc_sync().copy(),
    "local_value": lambda version: version.local_value() if version.is_owner() else version.result(),
}


def share_and_change(size):
    value = {"step": 3, "w": torch.ones(size // 4), "odd": torch.arange(12).view(3, 4).t()}
    version = rpc.share(value)
    value["w"].zero_()
    value["step"] = 4
    return version


def scribble(version, way):
    value = WAYS[way](version)
    assert value["step"] == 3 and torch.equal(value["odd"], torch.arange(12).view(3, 4).t())
    return value["w"].add_(5).unique().tolist()


@sizes
@pytest.mark.parametrize("way", WAYS)
def test_every_reader_gets_what_was_shared_and_may_change_its_own(caller, size, way):
    @caller.do
    def _():
        version = rpc.rpc_sync("w1", share_and_change, (size,))
        assert version.owner_name() == "w1"
        assert [rpc.rpc_sync(worker, scribble, (version, way)) for worker in ("w0", "w1", "w0", "w1")] == [[6]] * 4


@sizes
def test_what_a_reader_has_got_outlives_the_owner(cluster, size):
    owner, reader = cluster.group(2)
    owner.do(hand_out, ["w1"], size)
    reader.do(read, size)
    owner.kill()
    with pytest.raises(rpc.WorkerLostError, match="w0"):
        reader.do(read, size)
    reader.do(check, size)


class Tagged(torch.Tensor):
    pass


def all_kinds():
    base = pattern(MIB).float()
    return {
        "base": base,
        "view": base[8:16],
        "column": base.clone().view(-1, 64)[:, 3],
        "expanded": torch.arange(3.0).expand(1000, 3),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "float8": torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn),
        "sparse": torch.eye(3).to_sparse(),
        "subclass": torch.ones(2).as_subclass(Tagged),
    }


def test_any_value_can_be_shared(caller):
    @caller.do
    def _():
        others = {"array": np.arange(1 << 17), "bytes": bytes(range(256)) * 2000, "function": lambda: 7}
        version = rpc.rpc_sync("w1", lambda: rpc.share((all_kinds(), others, rpc.RRef("far"), rpc.share([1]))))
        tensors, arrived, far, inner = version.to_here()
        torch.testing.assert_close(tensors, all_kinds(), rtol=0, atol=0)
        assert type(tensors["subclass"]) is Tagged and tensors["expanded"].stride() == (0, 1)
        tensors["view"].zero_()
        assert not tensors["base"][8:16].any()
        arrived["array"] += 1
        assert np.array_equal(version.to_here()[1]["array"], others["array"])
        assert (arrived["bytes"], arrived["function"]()) == (others["bytes"], 7)
        assert (far.to_here(), inner.to_here()) == ("far", [1])
        assert [rpc.share(value).to_here() for value in (None, {}, "text")] == [None, {}, "text"]


def share_trainable():
    layer = nn.Linear(400, 400)
    leaves = [torch.ones(2, requires_grad=True), torch.ones(2).as_subclass(Tagged).requires_grad_()]
    return rpc.share((layer, layer(torch.ones(400)), *leaves))


def test_nothing_in_a_snapshot_takes_part_in_autograd(caller):
    @caller.do
    def _():
        with autograd.context():
            version = rpc.rpc_sync("w1", share_trainable)
            layer, *tensors = version.to_here()
        assert type(layer.weight) is nn.Parameter and torch.equal(layer(torch.ones(400)), tensors[0])
        assert not any(tensor.requires_grad for tensor in [*layer.parameters(), *tensors])
        with torch.inference_mode():
            assert not version.to_here()[1].is_inference()


def test_a_value_that_cannot_be_pickled_is_an_error(caller):
    with pytest.raises(TypeError, match="lock"):
        caller.do(lambda: rpc.share([pattern(), threading.Lock()]))
    assert not open_files(caller)


def test_the_workers_of_a_host_map_one_file(cluster, transport):
    owner, *readers = cluster.group(3, transport=transport)
    owner.do(hand_out, ["w1", "w2"])
    for reader in readers:
        reader.do(read)
    assert mapped_files(readers[0]) == mapped_files(readers[1]) == open_files(owner, *readers)
    assert len(open_files(owner)) == 1
    shut_down(owner, *readers)


def test_a_worker_that_cannot_map_its_hosts_copy_still_gets_the_value(cluster):
    if os.geteuid() != 0:
        pytest.skip("becoming another user needs root")
    owner, reader = cluster.group(2, transport="tcp")
    owner.do(hand_out, ["w1"])
    reader.do(os.setuid, 65534)
    reader.do(read)
    assert mapped_files(reader) and mapped_files(reader).isdisjoint(mapped_files(owner))
    shut_down(owner, reader)


@pytest.mark.parametrize("short", [[0], [1], [0, 1]])
def test_a_snapshot_needs_no_descriptor(cluster, short):
    workers = cluster.group(2, transport="shm")
    workers[0].do(rpc.rpc_sync, "w1", echo, (1,))
    for rank in short:
        workers[rank].do(set_limit, resource.RLIMIT_NOFILE, 0)
    workers[0].do(hand_out, ["w0", "w1"])
    for worker in workers:
        worker.do(read)


def test_a_limit_on_the_size_of_files_does_not_kill_the_worker(caller):
    caller.do(signal.signal, signal.SIGXFSZ, signal.SIG_DFL)
    caller.do(set_limit, resource.RLIMIT_FSIZE, MIB)
    caller.do(hand_out, ["w1"])
    caller.do(rpc.rpc_sync, "w1", read)


def test_snapshots_leave_most_descriptors_to_others(caller):
    caller.do(set_limit, resource.RLIMIT_NOFILE, 64)
    assert caller.do(lambda: len([publish(300 << 10) for _ in range(100)])) == 100
    assert 0 < len(open_files(caller)) <= 16


def test_a_snapshot_of_a_group_that_has_ended_cannot_be_read(cluster):
    (worker,) = cluster.group(1)
    worker.do(hand_out, ["w0"])
    worker.do(read)
    worker.do(rpc.shutdown)
    assert not open_files(worker)
    with pytest.raises(RuntimeError, match="has shut down"):
        worker.do(read)
    with pytest.raises(RuntimeError, match="init_rpc"):
        worker.do(publish)
