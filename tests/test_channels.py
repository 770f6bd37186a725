"""The suite that every channel passes, between real processes. To add a channel, add its `Way`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from farcall import autograd, channels, rpc
from farcall.channels._staged import StagedChannel, _new_buffer
from farcall.nn import RemoteModule
from harness import MIB, device, echo, init, peek, post, shut_down, stall, wait_for

GPUS = torch.cuda.device_count()
# Several of the staged channel's buffers, and part of another.
LARGE = 7 * MIB + 13


class Inverting(channels.Channel):
    """Its chunks are useless to any other channel, and come in both forms."""

    name = "inverting"

    def send(self, block, target):
        yield b""
        yield bytes((~block[:5]).tolist())
        for piece in block[5:].split(MIB):
            yield ~piece

    def receive(self, chunks, size, source, target):
        post("inverted")
        return ~torch.cat([torch.empty(0, dtype=torch.uint8), *chunks])


class Way(NamedTuple):
    """w0 maps its device `here` to `there` on w1, and `channel` must be what serves the pair."""

    channel: str
    here: str
    there: str
    kind: type | None = None


def prepare(way, rank):
    if way.kind is Inverting:
        channels.register_channel(Inverting())
    # A callee that has only the CPU need not know the caller's device type.
    if device.TYPE in (way.there if rank else way.here + way.there):
        device.set_up()


def on_gpu(here, there, name):
    way = Way("cuda_basic", here, there, StagedChannel)
    return pytest.param(way, id=name, marks=pytest.mark.skipif(not GPUS, reason="needs a GPU"))


GPU_TO_GPU = on_gpu("cuda:0", f"cuda:{GPUS - 1}", "gpu-gpu")
IN_PYTHON = [
    pytest.param(Way("inverting", "cpu", "cpu", Inverting), id="inverting"),
    pytest.param(Way("cuda_basic", "toy:0", "toy:1", StagedChannel), id="toy-toy"),
    pytest.param(Way("cuda_basic", "cpu", "toy:1", StagedChannel), id="cpu-toy"),
    pytest.param(Way("cuda_basic", "toy:1", "cpu", StagedChannel), id="toy-cpu"),
    GPU_TO_GPU,
    on_gpu("cpu", "cuda:0", "cpu-gpu"),
    on_gpu("cuda:0", "cpu", "gpu-cpu"),
]
in_python = pytest.mark.parametrize("way", IN_PYTHON, indirect=True)


@pytest.fixture(params=[pytest.param(Way("basic", "cpu", "cpu"), id="basic"), *IN_PYTHON])
def way(request):
    return request.param


def start_pair(cluster, way, transport=None):
    workers = [cluster.worker(f"w{rank}") for rank in range(2)]
    for rank, worker in enumerate(workers):
        worker.start(prepare, way, rank)
        maps = {name: {way.here: way.there} for name in ("w0", "w1") if rank == 0}
        worker.start(init, rank, 2, transport=transport, device_maps=maps, rpc_timeout=25)
    for worker in workers * 2:
        worker.result()
    return workers


@pytest.fixture
def pair(cluster, way):
    workers = start_pair(cluster, way)
    yield workers
    shut_down(*workers)


def noise(size, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def check(tensor, expected, where):
    assert (str(tensor.device), tensor.dtype) == (where, expected.dtype)
    assert torch.equal(tensor.cpu(), expected)
    return tensor


def test_both_workers_report_the_channel(pair, way):
    assert pair[0].do(rpc.get_link_info, "w1").routes[way.here, way.there] == way.channel
    assert pair[1].do(rpc.get_link_info, "w0").routes[way.there, way.here] == way.channel


def test_bytes_of_any_size_go_there_and_back(cluster, way, transport):
    workers = start_pair(cluster, way, transport)

    @workers[0].do
    def _():
        for size in (0, 1, 4097, 2 * MIB, 4 * MIB, LARGE):
            sent = noise(size).to(way.here)
            back = rpc.rpc_sync("w1", lambda got, size: check(got, noise(size), way.there), (sent, size))
            check(back, noise(size), way.here)
        assert rpc.get_link_info("w1").transport == transport

    assert (peek("inverted") is not None) == (way.kind is Inverting)
    shut_down(*workers)


def test_a_worker_can_call_itself(pair, way):
    @pair[0].do
    def _():
        sent = noise(LARGE).to(way.here)
        check(rpc.rpc_sync("w0", lambda got: check(got, noise(LARGE), way.there), (sent,)), noise(LARGE), way.here)


def test_each_dtype_and_kind_of_tensor_survives(pair, way):
    @pair[0].do
    def _():
        dtypes = (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex128)
        values = [torch.arange(6).view(2, 3).to(dtype) for dtype in dtypes] + [torch.tensor(2.5), torch.ones(0, 3)]
        for got, value in zip(rpc.rpc_sync("w1", echo, ([v.to(way.here) for v in values],)), values, strict=True):
            check(got, value, way.here)
        parameter = rpc.rpc_sync("w1", echo, (torch.nn.Parameter(torch.ones(2).to(way.here)),))
        assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
        check(parameter.detach(), torch.ones(2), way.here)


def test_one_message_mixes_devices(pair, way):
    @pair[0].do
    def _():
        places = [way.here, "cpu"] * 3
        sent = [noise(size, size).to(place) for size, place in zip((LARGE, 3, 5, LARGE, 0, 9), places, strict=True)]
        arrived, back = rpc.rpc_sync("w1", lambda got: ([str(one.device) for one in got], got), (sent,))
        assert arrived == [way.there if place == way.here else "cpu" for place in places]
        for got, place, tensor in zip(back, arrived, sent, strict=True):
            check(got, tensor.cpu(), way.here if place == way.there else "cpu")


VIEWS = [
    lambda base: base.t(),
    lambda base: base[7:, 3],
    lambda base: base[5::9, 1::7],
    lambda base: base[40:42],
    lambda base: base[3].expand(4, -1),
    lambda base: base.view(10, 30, 200).permute(2, 0, 1)[::3, :, 5:9],
]


def test_strided_views_keep_their_values_and_leave_the_rest_behind(pair, way):
    @pair[0].do
    def _():
        base = torch.arange(60_000.0).view(300, 200)
        for view in VIEWS:
            back = check(rpc.rpc_sync("w1", echo, (view(base.to(way.here)),)), view(base), way.here)
            assert back.untyped_storage().nbytes() <= back.numel() * back.element_size()
        assert rpc.rpc_sync("w1", torch.Tensor.stride, (base.to(way.here).t(),)) == (1, 200)


def test_views_that_overlap_still_do_on_arrival(pair, way):
    def write_through(left, right, raw):
        left.fill_(0)
        return right, raw

    @pair[0].do
    def _():
        base = torch.ones(10, dtype=torch.int32).to(way.here)
        right, raw = rpc.rpc_sync("w1", write_through, (base[2:6], base[4:9], base.view(torch.uint8)[7:10]))
        check(right, torch.tensor([0, 0, 1, 1, 1], dtype=torch.int32), way.here)
        check(raw, torch.zeros(3, dtype=torch.uint8), way.here)
        check(base, torch.ones(10, dtype=torch.int32), way.here)


def test_arguments_are_captured_when_sent(pair, way):
    @pair[0].do
    def _():
        tensor, futures = torch.zeros(MIB).to(way.here), []
        for _ in range(5):
            futures.append(rpc.rpc_async("w1", echo, (tensor,)))
            tensor.add_(1)
        for number, future in enumerate(futures):
            check(future.wait(), torch.full((MIB,), float(number)), way.here)


def test_threads_do_not_mix_their_tensors_up(pair, way):
    @pair[0].do
    def _():
        def exchange(seed):
            return rpc.rpc_sync("w1", echo, (noise(LARGE, seed).to(way.here),))

        # Each result is read on a thread, and so a stream, other than the one that received it.
        with ThreadPoolExecutor(4) as pool:
            for seed, back in enumerate(pool.map(exchange, range(8))):
                check(back, noise(LARGE, seed), way.here)


def test_a_first_call_in_inference_mode_does_not_spoil_the_next(pair, way):
    @pair[0].do
    def _():
        for mode in (True, False):
            with torch.inference_mode(mode):
                check(rpc.rpc_sync("w1", echo, (noise(9).to(way.here),)), noise(9), way.here)


def test_references_follow_the_map(pair, way):
    @pair[0].do
    def _():
        reference = rpc.remote("w1", echo, (noise(LARGE).to(way.here),))
        assert rpc.rpc_sync("w1", lambda kept: str(kept.local_value().device), (reference,)) == way.there
        check(reference.to_here(), noise(LARGE), way.here)
        check(reference.rpc_async().clone().then(lambda done: done.value()).wait(), noise(LARGE), way.here)


def test_gradients_return_to_the_device_of_their_tensor(pair, way):
    @pair[0].do
    def _():
        mapped, plain = (torch.arange(4.0).to(place).requires_grad_() for place in (way.here, "cpu"))
        with autograd.context() as context:
            results = rpc.rpc_sync("w1", lambda a, b: (a * a, 3 * b.cpu()), (mapped, plain))
            autograd.backward(context, [sum(result.cpu().sum() for result in results)])
            gradients = autograd.get_gradients(context)
        check(gradients[mapped], 2 * torch.arange(4.0), way.here)
        check(gradients[plain], torch.full((4,), 3.0), "cpu")


def test_a_remote_module_runs_on_its_device(pair, way):
    @pair[0].do
    def _():
        module = RemoteModule(f"w1/{way.there}", torch.nn.Linear, (3, 2), {"bias": False})
        (weight,) = module.remote_parameters()
        assert rpc.rpc_sync("w1", lambda kept: str(kept.local_value().device), (weight,)) == way.there
        with autograd.context() as context:
            output = module(torch.eye(3).to(way.here))
            autograd.backward(context, [output.sum()])
            gradient = rpc.rpc_sync("w1", lambda w: autograd.get_gradients(context)[w.local_value()], (weight,))
        check(output.detach(), weight.to_here().detach().cpu().t(), way.here)
        check(gradient, torch.ones(2, 3), way.here)


def interrupt_next(kind, method, action):
    """In a worker: have a channel's next `send` or `receive` run `action` after its second chunk."""
    original = getattr(kind, method)

    def interrupted(chunks):
        setattr(kind, method, original)
        for number, chunk in enumerate(chunks):
            yield chunk
            if number == 1:
                action()

    if method == "send":
        kind.send = lambda *args: interrupted(original(*args))
    else:
        kind.receive = lambda self, chunks, *rest: original(self, interrupted(chunks), *rest)


def break_down():
    raise OSError("the wire is on fire")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def note_and_echo(tensor):
    post("ran")
    return tensor


def exchange(way, function=echo, **options):
    check(rpc.rpc_sync("w1", function, (noise(LARGE).to(way.here),), **options), noise(LARGE), way.here)


@in_python
@pytest.mark.parametrize("method", ["send", "receive"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_channel_that_raises_midway_fails_only_that_call(pair, way, rank, method):
    pair[rank].do(interrupt_next, way.kind, method, break_down)
    with pytest.raises(RuntimeError, match=f"{way.channel} raised OSError: the wire is on fire"):
        pair[0].do(exchange, way, note_and_echo)
    pair[0].do(exchange, way)
    in_reply = (rank, method) in [(1, "send"), (0, "receive")]
    assert (peek("ran") is not None) == in_reply


@in_python
def test_a_callee_that_dies_midway_fails_the_call(cluster, way, transport):
    caller, callee = start_pair(cluster, way, transport)
    callee.do(interrupt_next, way.kind, "send", die)
    with pytest.raises(rpc.WorkerLostError, match="w1"):
        caller.do(exchange, way, timeout=0)
    shut_down(caller)


@in_python
def test_a_caller_that_dies_midway_runs_nothing(cluster, way, transport):
    caller, callee = start_pair(cluster, way, transport)
    caller.do(interrupt_next, way.kind, "send", stall)
    caller.start(exchange, way, note_and_echo)
    wait_for("stalled")
    caller.kill()
    shut_down(callee)
    assert peek("ran") is None


@in_python
def test_a_reply_that_stalls_midway_keeps_to_the_timeout(pair, way):
    pair[0].do(exchange, way)
    pair[0].do(torch.distributed.rpc._set_rpc_timeout, 0)
    pair[1].do(interrupt_next, way.kind, "send", stall)
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        pair[0].do(exchange, way, timeout=1)
    post("resume")
    pair[0].do(exchange, way)


@in_python
def test_ctrl_c_inside_a_channel_reaches_the_caller(pair, way):
    @pair[0].do
    def _():
        for method in ("send", "receive"):
            interrupt_next(way.kind, method, lambda: signal.raise_signal(signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                exchange(way)
            exchange(way)


@pytest.mark.parametrize("way", [GPU_TO_GPU], indirect=True)
def test_a_send_follows_the_current_stream_through_pinned_buffers(pair, way):
    @pair[0].do
    def _():
        assert _new_buffer().is_pinned()
        with torch.cuda.stream(torch.cuda.Stream(way.here)):
            tensor = torch.zeros(LARGE, device=way.here)
            torch.cuda._sleep(10**9)
            future = rpc.rpc_async("w1", echo, (tensor.add_(1),))
        with torch.cuda.stream(torch.cuda.Stream(way.here)):
            check(future.wait(), torch.ones(LARGE), way.here)
