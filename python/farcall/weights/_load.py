"""Fetches what a target needs of its sources, and only then writes it."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch.nn import Module

from farcall import _native
from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._calling.references import PyRRef
from farcall.weights._plan import Plan
from farcall.weights._targets import entries_of
from farcall.weights._writing import write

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
    if lacking := _lacking(plan, [start for _, start in fetched]):
        left = timeout and max(timeout - (time.monotonic() - began), _LEAST_TIMEOUT)
        filled = _native.fetch_spans([(handles[index], spans) for index, spans in lacking.items()], left)
        for index, (value, _) in zip(lacking, filled, strict=True):
            values[index] = value
        plan = Plan(entries, values, strict)

    write(plan)
    return Unmatched(plan.missing, plan.unexpected)


def _handles_of(sources: Any) -> list[_native.Reference]:
    references = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, Mapping) else [sources]
    if not references:
        raise ValueError("sources is empty. Give it what rpc.share has returned")
    for reference in references:
        if not isinstance(reference, PyRRef):
            raise TypeError(f"sources must be references from rpc.share, but one is a {type(reference).__name__}")
    return [reference._handle for reference in references]


def _lacking(plan: Plan, starts: list[int | None]) -> dict[int, list[tuple[int, int]]]:
    """For each source that is not all here, the bytes that are needed. `starts` has the address of each one's first."""
    lacking: dict[int, list[tuple[int, int]]] = {}
    for origin, tensor in plan.reads():
        if (start := starts[origin]) is not None and tensor.numel() and not tensor.is_meta:
            steps = [stride * tensor.element_size() for stride in tensor.stride()]
            dimensions = sorted(zip(steps, tensor.shape, strict=True), reverse=True)
            lacking.setdefault(origin, []).extend(_spans(tensor.data_ptr() - start, dimensions, tensor.element_size()))
    return lacking


def _spans(first: int, dimensions: list[tuple[int, int]], item_size: int) -> list[tuple[int, int]]:
    """Where some elements lie. `dimensions` has the step in bytes and the count of each, longest step first."""
    reaches = [step * (count - 1) for step, count in dimensions]
    # A snapshot travels in pieces, so no shorter gap can be left out.
    if not dimensions or dimensions[0][0] - sum(reaches[1:]) < _native.PIECE:
        return [(first, first + sum(reaches) + item_size)]
    (step, count), *inner = dimensions
    return [span for index in range(count) for span in _spans(first + index * step, inner, item_size)]
