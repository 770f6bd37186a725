"""Fetches what a target needs of its sources, and only then writes it."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from farcall import _native
from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._calling.references import PyRRef
from farcall.weights._plan import Plan
from farcall.weights._targets import entries_of

__all__ = ["load"]

# In seconds. A timeout of 0 would mean none.
_LEAST_TIMEOUT = 1e-6


class Unmatched(NamedTuple):
    """The names that only the target has, and those that only the sources have."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load(
    target: Module | Mapping[Any, Any],
    sources: PyRRef[Any] | Iterable[PyRRef[Any]],
    *,
    strict: bool = True,
    timeout: float = UNSET_TIMEOUT,
) -> Unmatched:
    """Write a state dict that `rpc.share` has shared into the tensors that `target` already has.

    `sources` is one reference, or one from each rank of a sharded trainer. The target's tensors keep their device,
    dtype and strides, and either side may have DTensors. With `strict`, a name that only one side has is an error, and
    otherwise it is returned. Nothing is written before all is checked and on this host. `timeout` bounds the wait for
    that: 0 is no limit, and the default is the worker's.
    """
    began, handles, entries = time.monotonic(), _handles_of(sources), entries_of(target)
    if timeout == UNSET_TIMEOUT or timeout is None:
        timeout = this_worker.native().timeout

    # On other hosts than its owner's, this gives only the names and shapes of a large snapshot.
    fetched = _native.fetch_spans([(handle, []) for handle in handles], timeout)
    values = [value for value, _ in fetched]
    plan = Plan(entries, values, strict)
    lacking = {index: plan.spans_of(index, start) for index, (_, start) in enumerate(fetched) if start is not None}
    if lacking := {index: spans for index, spans in lacking.items() if spans}:
        left = timeout and max(timeout - (time.monotonic() - began), _LEAST_TIMEOUT)
        filled = _native.fetch_spans([(handles[index], spans) for index, spans in lacking.items()], left)
        for index, (value, _) in zip(lacking, filled, strict=True):
            values[index] = value
        plan = Plan(entries, values, strict)

    _write(plan)
    return Unmatched(plan.missing, plan.unexpected)


def _handles_of(sources: Any) -> list[_native.Reference]:
    references = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, Mapping) else [sources]
    if not references:
        raise ValueError("sources is empty. Give it what rpc.share has returned")
    for reference in references:
        if not isinstance(reference, PyRRef):
            raise TypeError(f"sources must be references from rpc.share, but one is a {type(reference).__name__}")
    return [reference._handle for reference in references]


def _write(plan: Plan) -> None:
    stretches = []
    for tensor, copies in plan.writes.values():
        for target, source, _ in copies:
            if _is_bare(target) and _is_bare(source) and target.dtype == source.dtype:
                stretches.append((target.data_ptr(), source.data_ptr(), target.nbytes))
                continue
            # A tensor that was made in inference mode can be changed only there.
            with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
                target.copy_(source)
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    _native.copy_bytes(stretches)
    for assign, _, value in plan.assignments:
        assign(value)


def _is_bare(tensor: Tensor) -> bool:
    """Whether it is just a stretch of host memory, which farcall copies several times faster than torch."""
    is_dense = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr() != 0
