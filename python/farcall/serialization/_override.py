"""Another pickler in the default's place."""

import copyreg
import io
import pickle
import threading
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from farcall import _native
from farcall.serialization._pickling import REDUCERS, ByValuePickler, Reducer
from farcall.serialization._tensors import with_origin

__all__ = ["Call", "Pickler", "overriding_pickler", "use_pickler"]


class Serializer(Protocol):
    def serialize(self, value: Any, /) -> tuple[bytes, list[Any]]: ...


class Call(NamedTuple):
    """What a pickler is given for each call."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Loading(threading.local):
    table: list[Any]


class _Sending(threading.local):
    # The autograd context that records the call which is being pickled.
    context: _native.Context | None = None


_loading = _Loading()
_sending = _Sending()
_in_force: list[Serializer] = []


def _from_table(index: int) -> Any:
    return _loading.table[index]


def _load(data: bytes, table: list[Any]) -> Any:
    outer, _loading.table = getattr(_loading, "table", []), table
    try:
        return pickle.loads(data)
    finally:
        _loading.table = outer


class _TablePickler(ByValuePickler):
    def __init__(self, file: io.BytesIO, owner: "Pickler") -> None:
        super().__init__(file)
        self.owner = owner
        self.table: list[Any] = []

    def reducer_override(self, value: object) -> Any:
        reduced = self.owner.reduce(value)
        if reduced is NotImplemented and (reducer := REDUCERS.get(type(value))):
            reduced = reducer(value)
        context = _sending.context
        if context and reduced is not NotImplemented and isinstance(value, torch.Tensor) and value.requires_grad:
            return with_origin(value, reduced, context.state.record_alone(context, value))
        if reduced is NotImplemented and isinstance(value, torch.Tensor | _native.Reference):
            self.table.append(value)
            reduced = _from_table, (len(self.table) - 1,)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class Pickler:
    """The base of picklers for `use_pickler`. By itself it sends every value as the default does."""

    def __init__(self) -> None:
        self._reducers: dict[type, Reducer] = {}
        self._dispatch_table = ChainMap(self._reducers, copyreg.dispatch_table)

    def reduce(self, value: object) -> Any:
        """Override this to return what `__reduce__` would for `value`, or NotImplemented for the default.

        It is asked about every object but those of Python's basic types.
        """
        reducer = self._dispatch_table.get(type(value))
        return NotImplemented if reducer is None else reducer(value)

    def serialize(self, value: Any, /) -> tuple[bytes, list[Any]]:
        """A pickle, and the tensors and references that it refers to by index. Those travel as usual."""
        file = io.BytesIO()
        pickler = _TablePickler(file, self)
        pickler.dump(value)
        return file.getvalue(), pickler.table

    def deserialize(self, data: bytes, table: list[Any], /) -> Any:
        """The inverse of `serialize`. A callee always uses this one, so it need not know the caller's pickler."""
        return _load(data, table)


class _PickledCall:
    def __init__(self, pickler: Serializer, call: tuple[Any, tuple[Any, ...], dict[str, Any] | None]) -> None:
        function, args, kwargs = call
        outer, _sending.context = _sending.context, _native.current_context() if torch.is_grad_enabled() else None
        try:
            self.data, self.table = pickler.serialize(Call(function, args, kwargs or {}))
        finally:
            _sending.context = outer

    def __reduce__(self) -> Any:
        return _load, (self.data, self.table)


def overriding_pickler() -> Serializer | None:
    return _in_force[-1] if _in_force else None


def _install_innermost() -> None:
    _native.set_pickler(partial(_PickledCall, _in_force[-1]) if _in_force else None)


@contextmanager
def use_pickler(pickler: Serializer) -> Iterator[None]:
    """Have `pickler` serialize the function and arguments of every call that this process makes within the block.

    Results still travel by the default. Blocks may nest, and the innermost one counts.
    """
    _in_force.append(pickler)
    _install_innermost()
    try:
        yield
    finally:
        # Blocks on different threads need not end in order.
        del _in_force[max(index for index, other in enumerate(_in_force) if other is pickler)]
        _install_innermost()
