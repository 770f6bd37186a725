"""`farcall.weights.load` into modules and dicts."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from farcall import rpc, weights
from harness import shut_down


@pytest.fixture(params=["one host", "two hosts"])
def reader(request, cluster):
    """w1, which on another host than w0 has only the parts of a snapshot that it has asked for."""
    workers = cluster.group(2, hosts=cluster.hosts(2) if request.param == "two hosts" else None)
    yield workers[1]
    shut_down(*workers)


def shared(value):
    return rpc.rpc_sync("w0", rpc.share, (value,))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.norm, self.head = nn.Embedding(600, 256), nn.BatchNorm1d(256), nn.Linear(256, 600)
        self.head.weight = self.embedding.weight
        self.norm(torch.randn(4, 256))
        self.register_buffer("cache", torch.full((3,), seed), persistent=False)
        self.notes = {"seed": seed, "noise": torch.randn(1 << 17)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_module_gets_its_parameters_buffers_and_extra_state_in_place(reader, dtype):
    @reader.do
    def _():
        model = Model(2).to(dtype)
        places = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        assert weights.load(model, shared(Model(1).state_dict())) == ([], [])
        assert_same(model.state_dict(), Model(1).to(dtype).state_dict())
        assert places == [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        assert model.head.weight is model.embedding.weight and model.head.weight.requires_grad
        assert model.cache.tolist() == [2, 2, 2]


def test_extra_state_reaches_a_wrapped_module_and_a_failure_to_set_it_is_named(reader):
    class Refusing(Model):
        def set_extra_state(self, notes):
            raise ValueError("no notes")

    class Unsettable(Model):
        set_extra_state = nn.Module.set_extra_state

    @reader.do
    def _():
        model, version = checkpoint_wrapper(Model(2)), shared(Model(1).state_dict())
        weights.load(model, version)
        assert_same(model.state_dict(), Model(1).state_dict())
        with pytest.raises(rpc.RpcError, match=r"unchanged: '_extra_state' cannot be set, since Unsettable has no"):
            weights.load(Unsettable(2), version)
        with pytest.raises(rpc.RpcError, match=r"cannot write '_extra_state'.* may have changed: no notes"):
            weights.load(Refusing(2), version)


def test_tensors_in_lists_and_of_unusual_kinds_are_written_in_place(reader):
    def make(seed):
        torch.manual_seed(seed)
        quantized = torch.quantize_per_tensor(torch.randn(3), 0.05 * seed, seed, torch.qint8)
        nibbles = torch.randint(16, (8,), dtype=torch.uint8)[::2].view(torch.uint4)
        return {"list": [torch.rand(1 << 17), (quantized,), seed], "nibbles": nibbles}

    @reader.do
    def _():
        target, expected = make(2), make(1)
        (plain, (quantized,), _), nibbles = target.values()
        weights.load(target, rpc.rpc_sync("w0", lambda: rpc.share(make(1))))
        assert_same([plain, (quantized,), target["list"][2]], expected["list"])
        assert_same(nibbles.view(torch.uint8), expected["nibbles"].view(torch.uint8))


def test_one_name_of_tied_weights_is_enough(reader):
    @reader.do
    def _():
        state = Model(1).state_dict()
        del state["embedding.weight"]
        for target in (Model(2), Model(2).state_dict()):
            assert weights.load(target, shared(state)).missing_keys == []
            assert_same(target.state_dict() if isinstance(target, Model) else target, Model(1).state_dict())


def test_a_dicts_tensors_keep_their_strides_and_dtypes_and_its_other_entries_are_replaced(reader):
    @reader.do
    def _():
        base, source = torch.zeros(500, 600), torch.rand(500, 300)
        with torch.inference_mode():
            frozen = torch.zeros(500, 300, dtype=torch.float16)
        tensors = {"every other": base[:, ::2], "transposed": torch.zeros(300, 500).t(), "frozen": frozen}
        inner = {"empty": torch.zeros(0, 3), "scalar": torch.tensor(0), "sparse": torch.zeros(3, 3).to_sparse()}
        target = {"step": 0, **tensors, "inner": dict(inner)}
        others = {"empty": torch.ones(0, 3), "scalar": torch.tensor(7.0), "sparse": torch.eye(3).to_sparse()}
        weights.load(target, shared({"step": 5, **dict.fromkeys(tensors, source), "inner": others}))
        assert target["step"] == 5 and all(target[name] is tensor for name, tensor in tensors.items())
        assert all(torch.equal(tensor, source.to(tensor.dtype)) for tensor in tensors.values())
        assert not base[:, 1::2].any()
        assert_same(inner, others | {"scalar": torch.tensor(7)})


def test_sources_of_any_strides_are_read_rightly(reader):
    @reader.do
    def _():
        base = torch.rand(400, 400, dtype=torch.complex64)
        state = {"t": base.t(), "column": base[:, 7], "conj": base.conj(), "expanded": base[0].expand(400, 400)}
        state |= {
            "float8": torch.rand(400, 1000).to(torch.float8_e4m3fn),
            "parameter": nn.Parameter(torch.rand(1 << 17)),
        }
        version = rpc.rpc_sync("w0", lambda: rpc.share(state))
        for name, tensor in state.items():
            target = {name: torch.zeros(tensor.shape, dtype=tensor.dtype)}
            weights.load(target, version, strict=False)
            assert_same(target[name], tensor.detach().resolve_conj())


def test_copies_larger_than_the_cache_are_whole_at_any_alignment(reader):
    @reader.do
    def _():
        sizes = [(9 << 20) + 77, 4097, 63, (3 << 20) + 1]
        state = {size: torch.randint(1, 256, (size,), dtype=torch.uint8) for size in sizes}
        rooms = {size: torch.zeros(size + 2, dtype=torch.uint8) for size in sizes}
        weights.load({size: room[1:-1] for size, room in rooms.items()}, shared(state))
        assert_same(rooms, {size: nn.functional.pad(tensor, (1, 1)) for size, tensor in state.items()})


def test_sources_may_each_have_some_names_and_may_be_plain_references(reader):
    @reader.do
    def _():
        target = {"a": torch.zeros(2), "b": torch.zeros(2), "both": torch.zeros(2)}
        first = rpc.remote("w0", dict, kwargs={"a": torch.ones(2), "both": torch.ones(2)})
        weights.load(target, iter([first, rpc.share({"b": torch.full((2,), 2), "both": torch.full((2,), 2)})]))
        assert {name: tensor[0].item() for name, tensor in target.items()} == {"a": 1, "b": 2, "both": 1}


def test_without_strict_the_names_that_one_side_lacks_are_returned(reader):
    @reader.do
    def _():
        target = {"kept": torch.zeros(2), "inner": {"w": torch.zeros(2)}}
        unmatched = weights.load(target, shared({"inner": {"w": torch.ones(2), "extra": 1}}), strict=False)
        assert (unmatched.missing_keys, unmatched.unexpected_keys) == (["kept"], ["inner.extra"])
        assert_same(target, {"kept": torch.zeros(2), "inner": {"w": torch.ones(2)}})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_counts_as_a_change_in_place(reader, dtype):
    @reader.do
    def _():
        layer = nn.Linear(3, 3)
        loss = layer(torch.ones(1, 3, requires_grad=True)).sum()
        weights.load(layer, shared(nn.Linear(3, 3, dtype=dtype).state_dict()))
        assert layer.weight.grad_fn is None
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_it_counts_as_a_change_of_each_tied_tensor(reader):
    @reader.do
    def _():
        target = {name: nn.Parameter(torch.zeros(2)) for name in "abc"}
        target["a"].data = target["b"].data = target["c"].data
        weights.load(target, shared({"a": torch.ones(2), "b": torch.ones(2)}))
        assert all(tensor._version > 0 for tensor in target.values())


def nested():
    return torch.nested.as_nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)


def without_memory():
    tensor = torch.zeros(3)
    tensor.untyped_storage().resize_(0)
    return tensor


# The last entry of the target, that of the source, and what the error says.
FAULTS = {
    "missing": (lambda: torch.zeros(3), None, "missing from the sources: 'last'"),
    "extra": (None, lambda: torch.ones(3), "unexpected names: 'last'"),
    "shape": (lambda: torch.zeros(3), lambda: torch.ones(1), r"'last' has the shape \[3\] in the target, but \[1\]"),
    "no tensor": (lambda: torch.zeros(3), lambda: 3, "'last' is a tensor in the target, but of type int"),
    "no dict": (lambda: {}, lambda: torch.ones(3), "'last' has entries in the target, but is of type Tensor"),
    "complex": (lambda: torch.zeros(3), lambda: torch.ones(3) * 1j, "torch.complex64 does not convert"),
    "bits": (lambda: torch.empty(3, dtype=torch.bits8), lambda: torch.ones(3), "'last' cannot be copied"),
    "layout": (lambda: torch.zeros(3), lambda: torch.ones(3).to_sparse(), "layout torch.strided"),
    "expanded": (lambda: torch.zeros(1).expand(3), lambda: torch.ones(3), "'last' overlaps itself"),
    "unfolded": (lambda: torch.zeros(4).unfold(0, 2, 1), lambda: torch.ones(3, 2), "'last' overlaps itself"),
    "nonzeros": (lambda: torch.eye(2).to_sparse_csr(), lambda: torch.ones(2, 2).to_sparse_csr(), "cannot be copied"),
    "nested": (nested, nested, "'last' is a nested tensor"),
    "array": (lambda: np.zeros(3), lambda: np.ones(3), "'last' is an array"),
    "shorter list": (lambda: [torch.zeros(1)] * 2, lambda: [], "missing from the sources: 'last.0', 'last.1'"),
    "meta target": (lambda: torch.zeros(3, device="meta"), lambda: torch.ones(3), "no memory in the target"),
    "meta source": (lambda: torch.zeros(3), lambda: torch.ones(3, device="meta"), "no data in a source"),
    "freed": (without_memory, lambda: torch.ones(3), "has lost its memory"),
}


def test_a_fault_is_named_and_leaves_the_target_as_it_was(reader):
    @reader.do
    def _():
        for ours, theirs, text in FAULTS.values():
            target = {"step": 0, "first": torch.zeros(1 << 17)} | ({"last": ours()} if ours else {})
            source = {"step": 1, "first": torch.ones(1 << 17)} | ({"last": theirs()} if theirs else {})
            with pytest.raises(rpc.RpcError, match=text):
                weights.load(target, shared(source))
            assert target["step"] == 0 and not target["first"].any()


def test_an_entry_that_is_a_copy_of_the_modules_own_is_an_error(reader):
    @reader.do
    def _():
        layer, version = nn.Linear(3, 3), shared(nn.Linear(3, 3).state_dict())
        viewed = copy.deepcopy(layer)
        viewed.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"].view(3)))
        weights.load(viewed, version)
        assert_same(viewed.bias.detach(), version.to_here()["bias"])
        layer.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"].clone()))
        with pytest.raises(rpc.RpcError, match="'bias' is no parameter or buffer"):
            weights.load(layer, version)


def test_arguments_of_the_wrong_kind_are_named(reader):
    @reader.do
    def _():
        target = {"w": torch.zeros(1)}
        for error, text, arguments in [
            (TypeError, "module or a dict of tensors, not a list", ([target], shared(target))),
            (TypeError, "references from rpc.share, but one is a dict", (target, target)),
            (TypeError, "state dict, but one refers to a Linear", (target, shared(nn.Linear(1, 1)))),
            (ValueError, "sources is empty", (target, [])),
        ]:
            with pytest.raises(error, match=text):
                weights.load(*arguments)
        with pytest.raises(ValueError, match="timeout must be positive"):
            weights.load(target, shared(target), timeout=-2)
