"""Every dtype, layout and kind of tensor arrives as what it was."""

import copyreg
import random
import threading

import numpy as np
import pytest
import torch
from torch.distributed import rpc
from torch.testing._internal.two_tensor import TwoTensor

import farcall
from harness import MIB, echo

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED, key=str)
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def round_trip(value):
    return rpc.rpc_sync("w1", echo, (value,))


def bits(tensor):
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(SIGNED[tensor.element_size()])


def random_view(draw, base):
    shape = [draw.choice([0, 1, 1, 2, 2, 3, 3, 5, 7, 9]) for _ in range(draw.randint(0, 4))]
    strides = [draw.choice([0, 1, 2, 3, 7, 50, 900]) for _ in shape]
    if draw.random() < 0.6:
        step = draw.choice([1, 1, 2, 3])
        for dimension in draw.sample(range(len(shape)), len(shape)):
            strides[dimension], step = step, step * max(1, shape[dimension]) + draw.choice([0, 0, 1])
    return base.as_strided(shape, strides, draw.choice([0, 1, 5, 1000]))


def span(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def test_random_views_of_every_dtype_keep_their_bits_and_strides(caller):
    @caller.do
    def _():
        draw = random.Random(0)
        noise = torch.randint(256, (MIB,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        for dtype in DTYPES * 25:
            sent = random_view(draw, (noise % 2 if dtype == torch.bool else noise).view(dtype))
            received, case = round_trip(sent), (dtype, sent.shape, sent.stride())
            assert (received.dtype, received.shape) == (dtype, sent.shape), case
            assert torch.equal(bits(received), bits(sent)), case
            if sent.numel() and span(sent) <= 1.1 * sent.nbytes + 4096:
                assert received.stride() == sent.stride(), case
            assert received.untyped_storage().nbytes() <= 1.1 * sent.nbytes + 4096, case


def written(views):
    for index, view in enumerate(views):
        for position in np.ndindex(view.shape):
            view[position] = -1 - index
    return views


def test_random_views_of_one_buffer_overlap_on_arrival_as_they_did(caller):
    @caller.do
    def _():
        for seed in range(100):
            draw, base = random.Random(seed), torch.arange(60_000.0)
            views = [random_view(draw, base) for _ in range(draw.randint(2, 4))]
            torch.testing.assert_close(round_trip(views), views, msg=str(seed))
            torch.testing.assert_close(rpc.rpc_sync("w1", written, (views,)), written(views), msg=str(seed))


class Tagged(torch.Tensor):
    pass


class TaggedParameter(torch.nn.Parameter):
    pass


def with_attribute(tensor):
    tensor.unit = "metres"
    return tensor


def grid():
    return torch.arange(16.0).reshape(4, 4)


def per_channel(zero_points):
    return torch.quantize_per_channel(grid(), torch.tensor([0.1, 0.2, 0.3, 0.4]), zero_points, 1, torch.quint8)


KINDS = {
    "expanded": lambda: torch.arange(3.0).expand(1000, 3),
    "windows": lambda: torch.arange(9.0).unfold(0, 3, 1),
    "channels last": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "conjugate": lambda: torch.complex(grid(), grid()).conj(),
    "negative": lambda: torch.complex(grid(), grid()).conj().imag,
    "not a leaf": lambda: grid().requires_grad_() * 2,
    "inference": torch.inference_mode()(grid),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
    "hybrid sparse": lambda: grid().to_sparse(1),
    "empty sparse": lambda: torch.zeros(3, 3).to_sparse(),
    "sparse with grad": lambda: grid().to_sparse().requires_grad_(),
    "batched csr": lambda: torch.ones(2, 3, 3).to_sparse_csr(),
    "csr with grad": lambda: grid().to_sparse_csr().requires_grad_(),
    "bsc": lambda: grid().to_sparse_bsc((2, 2)),
    "mkldnn": lambda: grid().to_mkldnn(),
    "quantized": lambda: torch.quantize_per_tensor(grid(), 0.1, 3, torch.qint8).t(),
    "quantized to 4 bits": lambda: torch.quantize_per_tensor(grid(), 1, 0, torch.quint4x2),
    "per channel": lambda: per_channel(torch.arange(4)),
    "per channel with float offsets": lambda: per_channel(torch.arange(4.0)),
    "meta": lambda: torch.empty(3, 5, device="meta").t(),
    "meta with grad": lambda: torch.empty(3, device="meta", requires_grad=True),
    "sparse meta": lambda: grid().to_sparse().to("meta"),
    "nested": lambda: torch.nested.nested_tensor([grid(), grid()[:2]]),
    "nested with grad": lambda: torch.nested.nested_tensor([grid(), grid()[:2]], requires_grad=True),
    "jagged": lambda: torch.nested.nested_tensor([grid(), grid()[:2]], layout=torch.jagged),
    "jagged with grad": lambda: torch.nested.nested_tensor([grid()], layout=torch.jagged, requires_grad=True) * 2,
    "attribute": lambda: with_attribute(grid()),
    "subclass": lambda: with_attribute(grid().as_subclass(Tagged)),
    "wrapper subclass": lambda: TwoTensor(grid(), grid()),
    "Parameter": lambda: with_attribute(torch.nn.Parameter(grid())),
    "frozen Parameter": lambda: torch.nn.Parameter(torch.arange(3), requires_grad=False),
    "sparse Parameter": lambda: torch.nn.Parameter(grid().to_sparse()),
    "Parameter subclass": lambda: TaggedParameter(grid()),
    "Parameter of a subclass": lambda: torch.nn.Parameter(TwoTensor(grid(), grid())),
    "Buffer": lambda: torch.nn.Buffer(grid(), persistent=False),
}


def traits(tensor):
    names = ["dtype", "layout", "device", "requires_grad", "is_nested", "unit", "persistent"]
    kinds = type(tensor), isinstance(tensor, torch.nn.Parameter), tensor.is_conj(), tensor.is_neg()
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg())
    details = tensor.is_sparse and tensor.is_coalesced(), dense and tensor.stride()
    return kinds, details, {name: getattr(tensor, name, None) for name in names}


def contents(tensor):
    tensor = tensor.detach()
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    if tensor.is_meta:
        return tensor.shape
    tensor = getattr(tensor, "a", tensor)
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).resolve_conj().resolve_neg().tolist()


@pytest.mark.parametrize("in_context", [False, True], ids=["plain", "in a context"])
def test_each_kind_of_tensor_arrives_as_what_it_was(caller, in_context):
    @caller.do
    def _():
        def differs(make):
            sent = make()
            try:
                received = round_trip(sent)
                return (traits(received), contents(received)) != (traits(sent), contents(sent)) and traits(received)
            except Exception as error:
                return repr(error)[:300]

        if in_context:
            farcall.autograd.context().__enter__()
        assert {name: how for name, make in KINDS.items() if (how := differs(make))} == {}


def test_a_sent_tensor_can_still_be_resized(caller):
    @caller.do
    def _():
        sent = torch.ones(4)
        round_trip(sent)
        assert sent.resize_(100_000)[:4].tolist() == [1] * 4


def arrays():
    big = np.arange(120_000.0).reshape(20, 60, 100)
    records = np.ones(2000, dtype=[("a", "i4"), ("b", "f8")])
    views = [big, big.T, big[::2, ::-3], big.transpose(1, 0, 2), big[0, 0, :3], big[:0], big.astype(">f4")]
    return [*views, records, np.arange(2000).astype("datetime64[s]"), np.array([{}, None]), np.ma.masked_less(big, 5)]


def test_numpy_arrays_arrive_equal_and_writable(caller):
    @caller.do
    def _():
        for sent in arrays():
            received = round_trip(sent)
            assert (type(received), received.dtype) == (type(sent), sent.dtype)
            assert received.flags.writeable
            assert received.flags.aligned
            assert received.tolist() == sent.tolist()


class Guarded:
    def __init__(self, tensor):
        self.tensor, self.lock = tensor, threading.Lock()


def test_a_copyreg_reducer_applies_even_if_it_comes_after_the_first_call(caller):
    @caller.do
    def _():
        round_trip(None)
        copyreg.pickle(Guarded, lambda guarded: (Guarded, (guarded.tensor + 1,)))
        copyreg.pickle(Tagged, lambda tagged: (str, (tagged.tolist(),)))
        assert rpc.rpc_sync("w1", lambda guarded: guarded.tensor.item(), (Guarded(torch.ones(1)),)) == 2
        assert round_trip(torch.ones(1).as_subclass(Tagged)) == "[1.0]"


@pytest.mark.slow
def test_a_tensor_beyond_4_gib_arrives_whole(caller):
    def marks(tensor):
        return len(tensor), tensor[:: 64 * MIB].tolist(), tensor[-1].item()

    def send():
        sent = torch.zeros(4200 * MIB, dtype=torch.uint8)
        sent[:: 64 * MIB], sent[-1] = torch.arange(66), 255
        assert rpc.rpc_sync("w1", marks, (sent,), timeout=0) == marks(sent)

    caller.start(send)
    caller.result(timeout=200)
