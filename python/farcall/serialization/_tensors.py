"""Takes every other kind of tensor apart into plain ones: dense, of a usual dtype, and with nothing attached.

Each reducer peels off one layer, and the pickler comes back for the next.
"""

import copyreg
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from farcall._base.cuda_streams import completed
from farcall._base.errors import RpcError
from farcall._base.unrecorded import Unrecorded, is_computed
from farcall._torch import tensors as private
from farcall.serialization._shards import is_distributed, reduce_distributed

__all__ = [
    "INTEGER_OF_SIZE",
    "PLAIN_DTYPES",
    "Origin",
    "bytes_needed",
    "reduce_shared",
    "reduce_tensor",
    "refuse_tangents",
    "refuse_transformed",
    "with_origin",
]

PLAIN_DTYPES = frozenset(
    {
        *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128, torch.bool),
    }
)
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STOCK_REDUCERS = (Tensor.__reduce_ex__, Parameter.__reduce_ex__)


class Origin(Protocol):
    """Ties a tensor that has arrived to the one that was sent, for the backward pass."""

    def attach(self, data: Tensor) -> Tensor: ...

    def adopt(self, parameter: Tensor) -> None: ...


def reduce_shared(tensor: Tensor) -> Any:
    """For a snapshot."""
    if is_distributed(tensor):
        return reduce_distributed(tensor)
    # A subclass that wraps other tensors would go on naming their device.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not (tensor.is_cpu or tensor.is_meta):
        return Tensor.requires_grad_, (tensor.detach().cpu(), False)
    return reduce_tensor(tensor, None, frozen=True)


def reduce_tensor(
    tensor: Tensor, record: Callable[[Tensor], Origin] | None, in_reply: bool = False, frozen: bool = False
) -> Any:
    """`record` is given if the tensor's gradient must come back. One that is `frozen` arrives needing none."""
    kind = type(tensor)
    if is_lazy(tensor):
        return NotImplemented
    refuse_transformed(tensor)
    scope, flag = private.IS_WITHOUT_TANGENTS
    if not scope[flag]:
        refuse_tangents([tensor])
    if record is not None and tensor.layout == torch.jagged:
        # Its gradient must have the sender's own offsets, so it goes through the values.
        return _rebuild_jagged, (tensor.values(), tensor.offsets(), tensor.lengths(), private.jagged_options(tensor))  # type: ignore[attr-defined]
    reduces_itself = (
        kind.__reduce_ex__ not in _STOCK_REDUCERS
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        or kind in copyreg.dispatch_table
    )
    if reduces_itself and in_reply and record is None and tensor.requires_grad and is_computed(tensor):
        return _unrecorded, (_AlreadyReduced(_own_recipe(tensor)),)
    if reduces_itself and frozen and tensor.requires_grad:
        return Tensor.requires_grad_, (_AlreadyReduced(_own_recipe(tensor)), False)
    if reduces_itself:
        return NotImplemented if record is None else _reduce_self_pickling(tensor, record(tensor))
    if kind is Tensor and not tensor.requires_grad and not tensor.__dict__:
        return _reduce_data(tensor)
    if record is not None and tensor.is_nested:
        # An autograd Function cannot take a strided nested tensor, so the gradient goes through its parts.
        return _rebuild_nested, (list(tensor.unbind()),)
    with private.without_subclass_functions():
        origin = None if record is None else record(tensor)
        arguments = (Tensor.detach(tensor), kind, tensor.requires_grad and not frozen, origin)
        rebuild = _rebuild_unrecorded if in_reply and origin is None and is_computed(tensor) else _rebuild_tensor
    return rebuild, arguments, tensor.__getstate__(), None, None, _set_state


def _own_recipe(tensor: Tensor) -> Any:
    reducer = copyreg.dispatch_table.get(type(tensor))
    return reducer(tensor) if reducer else tensor.__reduce_ex__(5)


def refuse_tangents(tensors: list[Tensor]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors if tensor.layout == torch.strided):
        raise RpcError(
            "cannot send a tensor with a forward-mode tangent, which would be lost. Send both parts of "
            "`forward_ad.unpack_dual(tensor)`, and have the callee make a dual tensor of them"
        )


def refuse_transformed(tensor: Tensor) -> None:
    if private.is_transformed(tensor):
        raise RpcError(
            "cannot send a tensor from inside a torch.func transform, which cannot follow a call. Apply the transform "
            "on the callee, or use farcall.autograd.backward"
        )


def _rebuild_unrecorded(*arguments: Any) -> Tensor:
    return _unrecorded(_rebuild_tensor(*arguments))


def _unrecorded(tensor: Tensor) -> Tensor:
    Unrecorded([tensor] if tensor.requires_grad else [])
    return tensor


def _rebuild_jagged(values: Tensor, offsets: Tensor, lengths: Tensor | None, options: dict[str, Any]) -> Tensor:
    with torch.inference_mode(False):
        return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, **options)


def _rebuild_tensor(data: Tensor, kind: type[Tensor], requires_grad: bool, origin: Origin | None) -> Tensor:
    if origin is not None and not issubclass(kind, Parameter):
        with torch.inference_mode(False):
            attached = origin.attach(data)
            return attached if kind is Tensor else attached.as_subclass(kind)
    tensor: Tensor = private.make_subclass(kind, data, requires_grad)
    if origin is not None:
        origin.adopt(tensor)
    return tensor


def _rebuild_nested(parts: list[Tensor]) -> Tensor:
    with torch.inference_mode(False):
        return completed(torch.nested.as_nested_tensor(parts))


def _set_state(tensor: Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    for attributes in state if isinstance(state, tuple) else [state]:
        for name, value in (attributes or {}).items():
            setattr(tensor, name, value)


def _reduce_self_pickling(tensor: Tensor, origin: Origin) -> Any:
    """A subclass with a pickle of its own is detached, and tied to its origin once that pickle has loaded."""
    data = tensor.detach()
    if type(data) is not type(tensor):
        # Parameter's subclasses detach to plain tensors, so the class's own recipe is followed instead.
        return with_origin(tensor, _own_recipe(tensor), origin)
    return _attach_to_origin, (data, isinstance(tensor, Parameter), origin)


def with_origin(tensor: Tensor, reduced: Any, origin: Origin) -> Any:
    """Extend what some other reducer gave for `tensor`, so that its gradient comes back."""
    return _attach_to_origin, (_AlreadyReduced(reduced), isinstance(tensor, Parameter), origin)


class _AlreadyReduced:
    def __init__(self, reduced: Any) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Any:
        return self.reduced


def _attach_to_origin(tensor: Tensor, is_parameter: bool, origin: Origin) -> Tensor:
    if not is_parameter:
        return origin.attach(tensor)
    parameter = tensor.requires_grad_() if isinstance(tensor, Parameter) else Parameter(tensor)
    origin.adopt(parameter)
    return parameter


def _reduce_data(tensor: Tensor) -> Any:
    if tensor.is_nested:
        return NotImplemented
    if tensor.layout == torch.sparse_coo:
        indices, values = private.sparse_indices(tensor), private.sparse_values(tensor)
        return _rebuild_coo, (indices, values, tensor.shape, tensor.is_coalesced())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return _rebuild_compressed, (
            tensor.crow_indices(),
            tensor.col_indices(),
            tensor.values(),
            tensor.shape,
            tensor.layout,
        )
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return _rebuild_compressed, (
            tensor.ccol_indices(),
            tensor.row_indices(),
            tensor.values(),
            tensor.shape,
            tensor.layout,
        )
    if tensor.is_mkldnn:
        return Tensor.to_mkldnn, (tensor.to_dense(),)
    if tensor.is_quantized:
        return _reduce_quantized(tensor)
    if tensor.is_conj():
        return torch.conj, (tensor.conj(),)
    if tensor.is_neg():
        return private.negative_view, (private.negative_view(tensor),)
    if tensor.is_meta:
        return _rebuild_meta, (tensor.shape, tensor.stride(), tensor.dtype)
    if private.is_zero_tensor(tensor):
        return Tensor.detach, (torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device),)
    _check_storage(tensor)
    if tensor.dtype not in PLAIN_DTYPES:
        return Tensor.view, (tensor.view(INTEGER_OF_SIZE[tensor.element_size()]), tensor.dtype)
    return NotImplemented


def bytes_needed(tensor: Tensor) -> int:
    """How far into its storage a dense tensor reaches."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + span + 1) * tensor.element_size() if tensor.numel() else 0


def _check_storage(tensor: Tensor) -> None:
    needed, held = bytes_needed(tensor), tensor.untyped_storage().nbytes()
    if needed > held:
        raise RpcError(
            f"cannot send a tensor of shape {list(tensor.shape)}: it needs {needed} bytes of its storage, which has "
            f"been resized to {held}"
        )


def _reduce_quantized(tensor: Tensor) -> Any:
    # Types of less than a byte have no integer form of the same shape, and are left to torch's own pickle.
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        return NotImplemented
    if tensor.qscheme() == torch.per_tensor_affine:
        return _rebuild_per_tensor, (tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point())
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return _rebuild_per_channel, (tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis())


def _rebuild_per_tensor(integers: Tensor, scale: float, zero_point: int) -> Tensor:
    return completed(private.quantized_per_tensor(integers, scale, zero_point))


def _rebuild_per_channel(integers: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    return completed(private.quantized_per_channel(integers, scales, zero_points, axis))


def _rebuild_coo(indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    device = values.device
    return torch.sparse_coo_tensor(
        indices, values, shape, device=device, is_coalesced=coalesced, check_invariants=False
    )


def _rebuild_compressed(
    compressed: Tensor, plain: Tensor, values: Tensor, shape: torch.Size, layout: torch.layout
) -> Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def _rebuild_meta(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
