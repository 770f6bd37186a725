"""The suite that every channel passes, between real processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ways import ALL, LARGE, Inverting, check, exchange, noise, start_pair

from farcall import autograd, rpc
from farcall.nn import RemoteModule
from harness import MIB, echo, peek, post, shut_down, stall, wait_for

pytestmark = pytest.mark.parametrize("way", ALL)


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


def test_what_has_arrived_outlives_its_sender(cluster, way):
    caller, callee = start_pair(cluster, way)

    def outlive():
        back = rpc.rpc_sync("w1", echo, (noise(LARGE).to(way.here),))
        post("arrived")
        with pytest.raises(rpc.WorkerLostError):
            rpc.rpc_sync("w1", stall)
        check(back, noise(LARGE), way.here)

    caller.start(outlive)
    wait_for("arrived")
    callee.kill()
    caller.result()
    shut_down(caller)


def test_calls_that_are_cancelled_or_time_out_leave_the_channel_working(cluster, way):
    workers = start_pair(cluster, way, num_worker_threads=1)

    @workers[0].do
    def _():
        exchange(way)
        busy = rpc.rpc_async("w1", stall)
        wait_for("stalled")
        late = rpc.rpc_async("w1", echo, (noise(LARGE, 1).to(way.here),), timeout=0.2)
        assert rpc.rpc_async("w1", echo, (noise(LARGE, 2).to(way.here),)).cancel()
        queued = rpc.rpc_async("w1", echo, (noise(LARGE, 3).to(way.here),))
        with pytest.raises(RuntimeError, match="RPC ran for more than"):
            late.wait()
        post("resume")
        busy.wait()
        exchange(way)
        check(queued.wait(), noise(LARGE, 3), way.here)

    shut_down(*workers)


def test_a_call_to_a_dead_worker_fails_whether_or_not_the_pair_was_in_use(cluster, way):
    for used in (True, False):
        cluster.new_address()
        caller, callee = start_pair(cluster, way)
        if used:
            caller.do(exchange, way)
        callee.kill()
        with pytest.raises(rpc.WorkerLostError, match="w1"):
            caller.do(exchange, way)
        shut_down(caller)
