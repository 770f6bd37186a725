"""What is particular to `cuda_ipc`: when it is chosen, and what becomes of its memory and handles."""

import os
import sys

import pytest
import torch

from farcall import channels, rpc
from farcall.channels._staged import StagedChannel
from harness import MIB, echo, gpu, init, post, shut_down, stall, until, wait_for
from harness.gpu import filled, simulated_only, simulator

pytestmark = pytest.mark.gpu

MAPS = {f"w{rank}": {0: 0} for rank in range(3)}
# Elements in 16 MiB.
SIZE = 4 * MIB
FUTURES = []


def start(cluster, size=2, **options):
    return cluster.group(size, device_maps={name: MAPS[name] for name in list(MAPS)[:size]}, rpc_timeout=25, **options)


def exchange(value=3, size=SIZE, to="w1"):
    assert rpc.rpc_sync(to, echo, (filled(value, size),)).eq(value).all()


def route(to="w1"):
    return rpc.get_link_info(to).routes["cuda:0", "cuda:0"]


def counter(name):
    return simulator.counters()[name]


def buffered():
    """The device memory that is not torch's."""
    return counter("allocated") - sum(map(torch.cuda.memory_reserved, range(gpu.COUNT)))


def open_handles():
    return counter("opened") - counter("closed")


def holds_nothing():
    return (buffered(), open_handles()) == (0, 0)


def test_it_is_chosen_by_default_passes_its_self_test_and_makes_no_file(cluster):
    workers = start(cluster)
    workers[0].do(exchange)
    assert [workers[0].do(route), workers[1].do(route, "w0")] == ["cuda_ipc", "cuda_ipc"]
    assert not [name for name in os.listdir("/dev/shm") for worker in workers if f"torch_{worker.pid}_" in name]
    shut_down(*workers)


@simulated_only
@pytest.mark.parametrize("to", ["w1", "w0"])
def test_a_tensor_never_passes_through_host_memory(cluster, to):
    workers = start(cluster)

    @workers[0].do
    def _():
        sent = filled(3, SIZE)
        back = [rpc.rpc_sync(to, echo, (sent,)) for _ in range(4)]
        sent.zero_()
        assert all(tensor.eq(3).all() for tensor in back)

    assert sum(worker.do(counter, "bytes_to_host") for worker in workers) < MIB
    assert (workers[0].do(counter, "opened") == 0) == (to == "w0")
    shut_down(*workers)


@simulated_only
def test_buffers_are_used_again_and_each_is_opened_once(cluster):
    workers = start(cluster)
    workers[0].do(exchange)
    before = [worker.do(lambda: (buffered(), counter("opened"))) for worker in workers]
    for value in range(20):
        workers[0].do(exchange, value)
    assert [worker.do(lambda: (buffered(), counter("opened"))) for worker in workers] == before
    shut_down(*workers)
    assert all(worker.do(holds_nothing) for worker in workers)


def queue_behind_a_busy_callee(count, size=SIZE, to="w1"):
    FUTURES.append(rpc.rpc_async(to, stall))
    wait_for("stalled")
    FUTURES.extend(rpc.rpc_async(to, echo, (filled(value, size),)) for value in range(count))


def check_queued():
    for value, future in enumerate(FUTURES[1:]):
        assert future.wait().eq(value).all()


def test_what_does_not_fit_is_staged_without_waiting_for_room(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_CUDA_IPC_LIMIT", "40 MiB")
    workers = start(cluster, num_worker_threads=1)
    workers[0].do(queue_behind_a_busy_callee, 4)
    if gpu.SIMULATED:
        assert 32 * MIB < workers[0].do(buffered) <= 40 * MIB
        assert workers[0].do(counter, "bytes_to_host") // MIB == 32
    post("resume")
    workers[0].do(check_queued)
    workers[0].do(exchange, 5, 3 * SIZE)
    assert workers[0].do(route) == "cuda_ipc"
    shut_down(*workers)


@simulated_only
def test_a_device_with_no_room_for_a_buffer_has_its_tensors_staged(cluster):
    workers = start(cluster)

    @workers[0].do
    def _():
        exchange(1, 1)
        tensor = filled(2, SIZE)
        simulator.limit_memory(counter("allocated"))
        assert rpc.rpc_sync("w1", lambda got: got.eq(2).all().item(), (tensor,))
        assert counter("bytes_to_host") >= 4 * SIZE

    shut_down(*workers)


def test_a_limit_of_zero_turns_it_off_quietly(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_CUDA_IPC_LIMIT", "0")
    workers = start(cluster)
    workers[0].do(exchange)
    assert workers[0].do(route) == "cuda_basic"
    shut_down(*workers)
    assert "cuda_ipc" not in workers[0].output()


def test_a_limit_that_makes_no_sense_is_named(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_CUDA_IPC_LIMIT", "plenty")
    with pytest.raises(RuntimeError, match=r'FARCALL_CUDA_IPC_LIMIT must be.*"plenty"'):
        cluster.worker().do(init, 0, 1)


@simulated_only
@pytest.mark.parametrize("named", [None, "cuda_ipc", "cuda_xth", "cuda_gdr"])
@pytest.mark.parametrize(("how", "cause"), [("fail", "cannot open"), ("wrong", "a known pattern arrived damaged")])
def test_a_pair_that_fails_its_self_test_is_staged(cluster, how, cause, named):
    workers = start(cluster, _channels=named and [named])
    workers[1].do(lambda: simulator.break_handles(how))
    workers[0].do(exchange)
    assert [workers[0].do(route), workers[1].do(route, "w0")] == ["cuda_basic", "cuda_basic"]
    for worker in workers:
        worker.do(until, holds_nothing)
    shut_down(*workers)
    assert "w1 does without channel cuda_ipc for w0" in workers[1].output() and cause in workers[1].output()


@simulated_only
def test_a_later_buffer_that_opens_wrongly_fails_its_call_and_the_rest_are_staged(cluster):
    workers = start(cluster)
    workers[0].do(exchange, 1, 1)
    workers[1].do(lambda: simulator.break_handles("wrong"))
    with pytest.raises(RuntimeError, match="a known pattern arrived damaged"):
        workers[0].do(exchange)

    @workers[0].do
    def _():
        until(lambda: exchange(2, 1 << 16) or counter("bytes_to_host") > 4 << 16)
        exchange()

    shut_down(*workers)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
@pytest.mark.skipif(gpu.SIMULATED, reason="the simulator has only torch's usual allocator")
def test_it_serves_whichever_allocator_torch_uses(cluster, allocator):
    program = """
import torch
from farcall import rpc
rpc.init_rpc("w1", rank=1, world_size=2)
rpc.shutdown()
"""
    caller = cluster.worker("w0")
    callee = cluster.launch(sys.executable, "-c", program, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator})
    caller.do(init, 0, 2, device_maps={"w1": {0: 0}})
    assert caller.do(lambda: rpc.rpc_sync("w1", torch.neg, (filled(1, SIZE),)).eq(-1).all().item())
    assert caller.do(route) == "cuda_ipc"
    shut_down(caller)
    assert callee.wait() == 0


class Mine(StagedChannel):
    priority = channels.Channel.priority

    def __init__(self, name):
        super().__init__()
        self.name = name


@pytest.mark.parametrize("name", ["zigzag", "cuda_ipc"])
def test_a_users_channel_of_the_default_priority_wins_even_under_the_same_name(cluster, name):
    workers = [cluster.worker(f"w{rank}") for rank in range(2)]
    for rank, worker in enumerate(workers):
        worker.do(lambda: channels.register_channel(Mine(name)))
        worker.start(init, rank, 2, device_maps={"w1": {0: 0}})
    for worker in workers:
        worker.result()
    workers[0].do(exchange)
    assert workers[0].do(route) == name
    assert not gpu.SIMULATED or workers[0].do(buffered) == 0
    shut_down(*workers)


@simulated_only
def test_between_hosts_tensors_are_staged(cluster):
    workers = start(cluster, hosts=cluster.hosts(2))
    workers[0].do(exchange)
    assert workers[0].do(route) == "cuda_basic"
    shut_down(*workers)


@simulated_only
def test_a_peer_that_dies_midway_fails_its_calls_and_leaves_no_memory_or_handle(cluster):
    workers = start(cluster, num_worker_threads=1)
    workers[0].do(exchange)
    workers[0].do(queue_behind_a_busy_callee, 2)
    workers[1].kill()
    with pytest.raises(rpc.WorkerLostError):
        workers[0].do(check_queued)
    workers[0].do(until, holds_nothing)
    shut_down(workers[0])


@simulated_only
def test_a_buffer_that_a_dead_peer_shared_is_freed_once_the_others_are_done_with_it(cluster):
    sender, dying, slow = start(cluster, 3, num_worker_threads=1)
    sender.do(exchange)
    sender.do(queue_behind_a_busy_callee, 1, to="w2")
    slow.do(until, lambda: open_handles() == 2)
    dying.kill()
    sender.do(until, lambda: open_handles() == 0)
    assert sender.do(buffered) > 4 * SIZE
    post("resume")
    sender.do(check_queued)
    sender.do(until, lambda: buffered() == 0)
    assert slow.do(open_handles) == 0
    sender.do(exchange, to="w2")
    assert sender.do(counter, "bytes_to_host") < MIB
    shut_down(sender, slow)


def note_value(tensor):
    post("value", str(tensor.cpu().unique().tolist()))


def send_to_a_busy_callee():
    FUTURES.append(rpc.rpc_async("w1", stall))
    wait_for("stalled")
    FUTURES.append(rpc.rpc_async("w1", note_value, (filled(6, SIZE),)))


@simulated_only
def test_a_queued_calls_tensor_outlives_its_sender(cluster):
    sender, callee = start(cluster, num_worker_threads=1)
    sender.do(send_to_a_busy_callee)
    callee.do(until, lambda: open_handles() == 2)
    sender.kill()
    with pytest.raises(rpc.WorkerLostError):
        callee.do(rpc.rpc_sync, "w0", abs, (1,))
    post("resume")
    assert wait_for("value") == "[6.0]"
    callee.do(until, holds_nothing)
    shut_down(callee)


def answer_when_told():
    return stall(filled(8, SIZE))


def test_a_worker_that_leaves_lets_its_last_reply_be_taken(cluster):
    caller, callee = start(cluster, dynamic=True)
    caller.do(lambda: rpc.rpc_sync("w1", filled, (1, 1)).item())
    caller.start(lambda: rpc.rpc_sync("w1", answer_when_told).eq(8).all().item())
    wait_for("stalled")
    callee.start(rpc.shutdown)
    post("resume")
    assert caller.result()
    callee.result()
    shut_down(caller)


def test_a_program_that_uses_only_the_cpu_does_not_start_cuda(cluster):
    workers = cluster.group(2)

    @workers[0].do
    def _():
        reference = rpc.remote("w1", torch.ones, (3,))
        assert rpc.rpc_async("w1", echo, (reference.to_here(),)).then(lambda done: done.value().sum()).wait() == 3
        assert rpc.RRef(1).local_value() == 1

    shut_down(*workers)
    assert not any(worker.do(torch.cuda.is_initialized) for worker in workers)
