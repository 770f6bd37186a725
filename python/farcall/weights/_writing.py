"""Carries out a plan."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from farcall import _native
from farcall._base.cuda_streams import wait_for
from farcall._base.errors import RpcError
from farcall.serialization._tensors import INTEGER_OF_SIZE, PLAIN_DTYPES
from farcall.weights._checks import is_dense
from farcall.weights._plan import Plan

__all__ = ["write"]


def write(plan: Plan) -> None:
    for tensor in plan.changed:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    stretches = []
    for name, copies in plan.writes.values():
        for target, source, _ in copies:
            if _is_bare(target) and _is_bare(source) and target.dtype == source.dtype:
                stretches.append((target.data_ptr(), source.data_ptr(), target.nbytes))
            else:
                with _writing(name):
                    _copy(target, source)
    _native.copy_bytes(stretches)
    for name, assign, _, value in plan.assignments:
        with _writing(name):
            assign(value)
    for device in {tensor.device for tensor in plan.changed if not tensor.is_cpu}:
        wait_for(device)


@contextmanager
def _writing(name: str) -> Iterator[None]:
    """What no check can foresee: a device that has no memory for a conversion, or a user's code."""
    try:
        yield
    except Exception as error:
        raise RpcError(f"cannot write {name!r}, and other entries of the target may have changed: {error}") from error


def _is_bare(tensor: Tensor) -> bool:
    """Whether it is just a stretch of host memory, which farcall copies several times faster than torch."""
    is_stretch = type(tensor) is Tensor and tensor.is_cpu and is_dense(tensor) and tensor.is_contiguous()
    return is_stretch and not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr() != 0


def _copy(target: Tensor, source: Tensor) -> None:
    # A tensor that was made in inference mode can be changed only there.
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        if target.dtype == source.dtype and target.dtype not in PLAIN_DTYPES and is_dense(target):
            # torch cannot copy every such dtype.
            bits = INTEGER_OF_SIZE[target.element_size()]
            target, source = target.view(bits), source.view(bits)
        target.copy_(source)
