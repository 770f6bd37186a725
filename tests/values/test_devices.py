"""Device maps, their errors, and the registration of channels. The suite in channels/ moves the tensors."""

import pytest
import torch

from farcall import channels, rpc
from farcall.channels._staged import _CHUNK, StagedChannel
from farcall.nn import RemoteModule
from harness import device, echo, init, ping, shut_down

CPU, TOY0, TOY1 = "cpu", "toy:0", "toy:1"


def start(cluster, *options, set_up=device.set_up):
    """Workers whose `init_rpc`, each with its own options, has begun."""
    workers = [cluster.worker(f"w{rank}") for rank in range(len(options))]
    for worker in workers:
        worker.do(set_up)
    for rank, worker in enumerate(workers):
        worker.start(init, rank, len(workers), **options[rank])
    return workers


def group(cluster, *options, **rest):
    workers = start(cluster, *options, **rest)
    for worker in workers:
        worker.result()
    return workers


def maps(to, pairs, **rest):
    return {"device_maps": {to: pairs}, **rest}


def device_of(tensor):
    return str(tensor.device)


def send_from(place, to="w1"):
    return rpc.rpc_sync(to, device_of, (torch.ones(2).to(place),))


@pytest.mark.parametrize(
    ("caller", "callee", "message"),
    [
        (maps("w9", {0: 0}), {}, "has invalid target node names in its device maps.*'w9'.*one of w0, w1, w2"),
        (maps("w1", {0: 1, 1: 1}), {}, "has duplicated target devices.*for w1: both toy:0 and toy:1 go to toy:1"),
        (maps("w1", {2: 0}), {}, "has source devices with invalid indices.*for w1: toy:2. w0 has toy:0, toy:1"),
        (maps("w1", {"cuda:0": 0}), {}, "has source devices with invalid indices.*for w1: cuda:0"),
        (maps("w1", {0: 2}), maps("w0", {0: 0}), "has target devices with invalid indices.*for w1: toy:2"),
        (maps("w1", {0: 0}, devices=[1]), {}, "has unexpected source devices.*for w1: toy:0.*only toy:1.*set_devices"),
        (maps("w1", {0: 1}), {"devices": [0]}, "has unexpected target devices.*for w1: toy:1.*only toy:0"),
    ],
)
def test_a_bad_map_stops_every_worker_of_a_fixed_group(cluster, caller, callee, message):
    for worker in start(cluster, caller, callee, {}):
        with pytest.raises(ValueError, match=f"Node w0 {message}"):
            worker.result()
        assert not worker.do(torch.distributed.rpc._is_current_rpc_agent_set)


def test_a_callee_that_names_no_device_is_asked_what_it_has(cluster):
    caller, callee = start(cluster, maps("w1", {"cpu": 2}), {})
    with pytest.raises(ValueError, match=r"target devices with invalid indices.*toy:2. w1 has toy:0, toy:1"):
        caller.result()
    callee.result()
    shut_down(callee)


@pytest.mark.parametrize(("devices", "message"), [([0, TOY0], "duplicated devices"), ([5], "invalid indices: toy:5")])
def test_bad_devices_are_refused_before_joining(cluster, devices, message):
    worker = cluster.worker()
    worker.do(device.set_up)
    with pytest.raises(ValueError, match=f"Node w0 has .*{message}"):
        worker.do(init, 0, 2, devices=devices)


def test_a_source_takes_only_one_target():
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"w1": {"cuda:0": "cuda:1"}})
    with pytest.raises(ValueError, match=r"only supports 1-to-1 mapping.*cuda:0 to both cuda:1 and cpu"):
        options.set_device_map("w1", {"cuda:1": "cuda:0", "cuda": "cpu"})
    assert options.device_maps == {"w1": {torch.device("cuda:0"): torch.device("cuda:1")}}


@pytest.mark.parametrize("mapper", [0, 1], ids=["by-the-member", "by-the-newcomer"])
def test_a_map_is_checked_when_a_worker_joins(cluster, mapper):
    workers = member, newcomer = [cluster.worker(f"w{rank}") for rank in range(2)]
    for worker in workers:
        worker.do(device.set_up)
    member.do(init, 0, None, device_maps={"w1": {0: 7}, "w2": {0: 1}} if mapper == 0 else {})
    with pytest.raises(ValueError, match=f"Node w{mapper} has target devices with invalid indices.*toy:7"):
        newcomer.do(init, 1, None, device_maps={"w0": {0: 7}} if mapper == 1 else {})
    newcomer.do(init, 2, None, device_maps={"w0": {0: 1}} if mapper == 1 else {})
    assert workers[mapper].do(send_from, TOY0, ["w2", "w0"][mapper]) == TOY1
    shut_down(newcomer)
    shut_down(member)


def test_each_direction_has_its_own_map(cluster):
    workers = group(cluster, maps("w1", {0: 1, 1: 0}), maps("w0", {0: 0, 1: "cpu"}))
    assert [workers[0].do(send_from, place) for place in (TOY0, TOY1, "cpu")] == [TOY1, TOY0, "cpu"]
    assert [workers[1].do(send_from, place, "w0") for place in (TOY0, TOY1, "cpu")] == [TOY0, "cpu", "cpu"]
    assert workers[0].do(lambda: device_of(rpc.rpc_sync("w1", lambda: torch.ones(1).to(TOY0)))) == TOY1
    shut_down(*workers)


def test_an_unmapped_device_is_named_with_the_remedy(cluster):
    workers = group(cluster, maps("w1", {0: 0}), {})

    @workers[0].do
    def _():
        remedy = "only supports CPU tensors by default.*w0 call `set_device_map` on `TensorPipeRpcBackendOptions`"
        with pytest.raises(RuntimeError, match=f"Request device mapping is not available.*w1.*toy:1.*{remedy}"):
            send_from(TOY1)
        with pytest.raises(RuntimeError, match=f"Response device mapping is not available.*w0.*toy:1.*{remedy}"):
            rpc.rpc_sync("w1", lambda: torch.ones(1).to(TOY1))
        with pytest.raises(RuntimeError, match="Response device mapping is not available"):
            rpc.remote("w1", lambda: torch.ones(1).to(TOY1)).to_here()
        assert send_from(TOY0) == TOY0

    shut_down(*workers)


def test_a_pair_that_no_common_channel_serves_is_named(cluster):
    workers = group(cluster, maps("w1", {0: 1}), {"_channels": ["basic"]})

    @workers[0].do
    def _():
        with pytest.raises(RuntimeError, match=r"no channel in common from toy:0 to toy:1. Leave _channels unset"):
            send_from(TOY0)
        routes = {(CPU, CPU): "basic", (TOY0, TOY1): None}
        assert rpc.get_link_info(1) == rpc.LinkInfo("shm", ("basic",), routes)

    shut_down(*workers)


def test_a_remote_module_needs_no_map_for_cpu_inputs(cluster):
    workers = group(cluster, {}, {})
    assert workers[0].do(lambda: device_of(RemoteModule("w1/toy:1", torch.nn.Linear, (2, 2))(torch.ones(2)))) == "cpu"
    shut_down(*workers)


def test_a_cpu_program_never_touches_an_accelerator(cluster):
    def forbid():
        def touched(*_):
            raise SystemExit("an accelerator was probed")

        torch.cuda._lazy_init = torch.cuda.device_count = torch.cuda.is_available = touched
        torch.accelerator.device_count = torch.accelerator.current_stream = touched

    workers = group(cluster, maps("w1", {"cpu": "cpu"}), {}, set_up=forbid)
    workers[0].do(ping, "w1", elements=1 << 20)
    assert workers[0].do(rpc.get_link_info, "w1").channels == ("basic", "cuda_ipc", "cuda_basic")
    shut_down(*workers)
    assert not any(worker.do(torch.cuda.is_initialized) for worker in workers)


def test_staging_overlaps_the_copy_with_the_link_and_reuses_its_buffers(cluster):
    @cluster.worker().do
    def _():
        device.set_up()
        channel, place, stream = StagedChannel(), torch.device(TOY0), device.current_stream(TOY0)
        block = torch.ones(3 * _CHUNK, dtype=torch.uint8).to(place)
        sent = [(chunk.data_ptr(), len(stream.queued)) for chunk in channel.send(block, CPU)]
        assert [in_flight for _, in_flight in sent] == [1, 1, 0]

        def arriving():
            for in_flight in (0, 1, 1):
                assert len(stream.queued) == in_flight
                yield torch.ones(_CHUNK, dtype=torch.uint8)

        channel.receive(arriving(), len(block), CPU, place)
        assert not stream.queued
        abandoned = channel.send(block, CPU)
        assert next(abandoned).data_ptr() == sent[0][0]
        abandoned.close()
        assert not stream.queued


@pytest.mark.parametrize("size", [3, 5])
def test_staging_refuses_a_block_of_the_wrong_size(size):
    with pytest.raises(ValueError, match=f"{size} bytes came for a block of 4"):
        StagedChannel().receive(iter([torch.ones(size, dtype=torch.uint8)]), 4, CPU, torch.device(CPU))


class Plain(channels.Channel):
    name = "plain"

    def __init__(self, **changes):
        vars(self).update(changes)

    def send(self, block, target):
        return [block]

    def receive(self, chunks, size, source, target):
        return torch.cat(list(chunks))


@pytest.mark.parametrize(
    ("channel", "message"),
    [
        (Plain, "takes an instance"),
        (Plain(name=""), "name must be"),
        (Plain(name="basic"), "already registered"),
        (Plain(name="cuda_basic"), "already registered"),
        (Plain(priority=2**31), "priority must be"),
        (Plain(device_pairs=("cpu", "cpu")), "device_pairs must"),
        (Plain(device_pairs=[("cuda:0", "cpu")]), "device_pairs must"),
    ],
)
def test_a_malformed_channel_is_refused(channel, message):
    with pytest.raises((TypeError, ValueError), match=message):
        channels.register_channel(channel)


@pytest.mark.parametrize(
    ("priorities", "options", "chosen"),
    [
        ((1, 1), {}, "plain"),
        ((5, -3), {}, "plain"),
        ((3, -5), {}, "basic"),
        ((1, None), {}, "basic"),
        ((9, 9), {"_channels": ["basic", "plain"]}, "basic"),
    ],
)
def test_the_best_common_channel_wins(cluster, priorities, options, chosen):
    workers = [cluster.worker(f"w{rank}") for rank in range(2)]
    for rank, (worker, priority) in enumerate(zip(workers, priorities, strict=True)):
        if priority is not None:
            worker.do(channels.register_channel, Plain(priority=priority))
        worker.start(init, rank, 2, **(options if rank else {}))
    for rank, worker in enumerate(workers):
        worker.result()
        assert worker.do(rpc.get_link_info, 1 - rank).routes == {(CPU, CPU): chosen}
    workers[0].do(ping, "w1")
    shut_down(*workers)


def swallow(chunks, size, source, target):
    with pytest.raises(RuntimeError, match="gave up"):
        list(chunks)
    return torch.zeros(size, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"send": lambda block, _: ["text"]}, "send must give bytes or contiguous CPU tensors, not a str"),
        ({"send": lambda block, _: [block[::2]]}, "not a non-contiguous tensor"),
        ({"send": lambda block, _: [block.to("meta")]}, "on meta"),
        ({"send": lambda block, _: None}, "not iterable"),
        ({"send": lambda block, _: [block, bytes(1 << 17)]}, "exceed the block's 16 bytes"),
        ({"send": lambda block, _: [block[:8]]}, "receive must give 16 contiguous uint8 on cpu, not a tensor of 8"),
        ({"receive": lambda *_: None}, "not a NoneType"),
        ({"send": lambda block, _: [block[:8], None], "receive": swallow}, "w1 gave up sending a tensor"),
    ],
)
def test_a_channel_that_breaks_its_contract_fails_only_the_call(cluster, changes, message):
    workers = group(cluster, {}, {}, set_up=lambda: channels.register_channel(Plain(**changes)))
    with pytest.raises(RuntimeError, match=message):
        workers[0].do(rpc.rpc_sync, "w1", torch.ones, (4,))
    assert workers[0].do(rpc.rpc_sync, "w1", echo, (1,)) == 1
    shut_down(*workers)


def test_a_block_at_an_odd_offset_is_realigned(cluster):
    def receive(chunks, *_):
        return torch.cat([torch.zeros(1, dtype=torch.uint8), *chunks])[1:]

    workers = group(cluster, {}, {}, set_up=lambda: channels.register_channel(Plain(receive=receive)))
    workers[0].do(ping, "w1", elements=5)
    shut_down(*workers)
