"""What a tensor is on arrival: its layout, its aliases, its memory and its values."""

import pytest
import torch
from torch.distributed import rpc

from harness import MIB, echo

kept = []


class Tagged(torch.Tensor):
    pass


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(400, 100), torch.nn.Linear(100, 400, bias=False))
    model[1].weight = model[0].weight
    return model


def write_shows(first, second):
    first.detach().fill_(5)
    return bool((second == 5).all())


def span(tensor):
    return tensor.min().item(), tensor.max().item()


ALIASES = {
    "same tensor twice": lambda: (big := torch.zeros(400, 400), big),
    "tied state_dict": lambda: tuple(tied_model().state_dict().values()),
    "small tensor and its row": lambda: (small := torch.zeros(4, 4), small[1]),
    "big tensor and its row": lambda: (big := torch.zeros(400, 400), big[1]),
    "Parameter and its data": lambda: (weight := tied_model()[0].weight, weight.data),
}


@pytest.mark.parametrize("make_pair", ALIASES.values(), ids=ALIASES)
def test_tensors_that_overlap_in_a_message_overlap_on_arrival(caller, make_pair):
    assert caller.do(lambda: rpc.rpc_sync("w1", write_shows, make_pair()))


def weights_are_tied(model):
    return model[0].weight is model[1].weight


def test_tied_weights_stay_one_object(caller):
    assert caller.do(lambda: rpc.rpc_sync("w1", weights_are_tied, (tied_model(),)))


def held_bytes_and_total(tensor):
    return tensor.untyped_storage().nbytes(), tensor.double().sum().item()


VIEWS = {
    "one row": lambda table: table[7],
    "one column": lambda table: table[:, 7],
    "60% of the rows": lambda table: table[:1200],
    "one row as a Parameter": lambda table: torch.nn.Parameter(table[7]),
    "one row of a subclass": lambda table: table.as_subclass(Tagged)[7],
}


@pytest.mark.parametrize("take_view", VIEWS.values(), ids=VIEWS)
def test_a_view_arrives_without_the_buffer_behind_it(caller, take_view):
    @caller.do
    def _():
        view = take_view((torch.arange(4_000_000) % 97).float().reshape(2000, 2000))
        held, total = rpc.rpc_sync("w1", held_bytes_and_total, (view,))
        assert total == view.double().sum().item()
        assert held <= view.numel() * view.element_size() * 1.1 + 4096


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr"])
def test_a_sparse_tensor_keeps_its_layout_and_values(caller, layout):
    @caller.do
    def _():
        dense = torch.diag(torch.arange(1.0, 5.0))
        sent = dense.to_sparse(layout=getattr(torch, layout), blocksize=(2, 2) if layout == "sparse_bsr" else None)
        received = rpc.rpc_sync("w1", echo, (sent,))
        assert received.layout == sent.layout
        assert torch.equal(received.to_dense(), dense)


def device_and_shape(tensor):
    return tensor.device.type, tuple(tensor.shape)


def materialize(module):
    return device_and_shape(module.to_empty(device="cpu").weight)


def test_a_meta_tensor_stays_meta(caller):
    @caller.do
    def _():
        assert rpc.rpc_sync("w1", device_and_shape, (torch.empty(3, 5, device="meta"),)) == ("meta", (3, 5))


@pytest.mark.parametrize(
    ("layer", "sizes", "shape"), [(torch.nn.Linear, (5, 3), (3, 5)), (torch.nn.BatchNorm1d, (5,), (5,))]
)
def test_a_peer_can_give_memory_to_a_meta_module(caller, layer, sizes, shape):
    assert caller.do(lambda: rpc.rpc_sync("w1", materialize, (layer(*sizes, device="meta"),))) == ("cpu", shape)


@pytest.mark.parametrize(("elements", "count"), [(4, 500), (4 * MIB, 50)])
def test_a_write_after_rpc_async_returns_does_not_reach_the_callee(caller, elements, count):
    @caller.do
    def _():
        for _ in range(count):
            sent = torch.zeros(elements)
            future = rpc.rpc_async("w1", span, (sent,))
            sent.fill_(1)
            assert future.wait() == (0, 0)


def fetch_small_and_big():
    kept.extend(rpc.rpc_sync("w1", echo, (torch.ones(elements),)) for elements in (4, 4 * MIB))


def spans_after(operation):
    return [span(operation(tensor)) for tensor in kept]


@pytest.mark.parametrize("operation", [lambda t: t.mul_(1), lambda t: t.share_memory_()], ids=["write", "share"])
def test_a_received_tensor_outlives_its_sender_and_the_agent(cluster, transport, operation):
    receiver, sender = cluster.group(2, transport=transport)
    receiver.do(fetch_small_and_big)
    sender.kill()
    receiver.do(rpc.shutdown, graceful=False)
    assert receiver.do(spans_after, operation) == [(1, 1), (1, 1)]


def test_a_result_that_arrives_in_inference_mode_can_be_trained_on(caller):
    @caller.do
    def _():
        with torch.inference_mode():
            data = rpc.rpc_sync("w1", torch.ones, (2,))
            layer = rpc.rpc_async("w1", torch.nn.Linear, (2, 1)).wait()
            assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
        layer(data).backward()
        assert layer.weight.grad.tolist() == [[1, 1]]


@pytest.mark.parametrize(("start", "bytes_left"), [(0, 0), (512, 0), (0, 16), (512, 2048), (0, 4095)])
def test_a_tensor_whose_storage_has_been_shrunk_is_refused(caller, start, bytes_left):
    @caller.do
    def _():
        tensor = torch.ones(1024)[start:]
        tensor.untyped_storage().resize_(bytes_left)
        with pytest.raises(
            RuntimeError, match=f"needs 4096 bytes of its storage, which has been resized to {bytes_left}"
        ):
            rpc.rpc_sync("w1", len, (tensor,))
