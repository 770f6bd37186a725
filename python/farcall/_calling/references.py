"""Remote references."""

import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

import torch

from farcall import _native, autograd
from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._base.errors import CallTimeoutError, RpcError
from farcall._base.worker_info import WorkerInfo
from farcall._calling.futures import Future, completed
from farcall._calling.streams import Stream
from farcall._calling.waiting import collect_all
from farcall.autograd._context import entered
from farcall.serialization._pickling import REDUCERS

__all__ = ["PyRRef", "RRef", "RRefProxy", "wrap"]

T = TypeVar("T")
# The name of one of the value's methods, or a function that takes the value first.
Method = str | Callable[..., Any]


def _reduce(reference: "PyRRef[Any]") -> Any:
    reference._handle.check_sendable()
    return wrap, (reference._handle,)


class PyRRef(Generic[T]):
    """A reference to a value that stays on one worker, its owner.

    The value lives for as long as any live worker holds a reference to it. References can be sent in arguments and
    results, and in no other way. `await reference` gives what `to_here` does. Once the owner is lost, using one
    raises WorkerLostError.
    """

    __slots__ = ("__dict__", "__weakref__", "_handle")

    _handle: _native.Reference
    _creation: Future[None] | None = None
    _existence: Future[Any] | None = None
    # Once the owner has answered a proxy's call, asking it about the value cannot wait for that to be made.
    _answered = False
    _first_call: _native.Promise | None = None
    _attributes: frozenset[str] = frozenset()

    def __init__(self, value: T, type_hint: object = None) -> None:
        """A reference to `value`, which this worker then owns. `type_hint` served TorchScript, and is ignored."""
        self._handle = this_worker.native().own(value)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        REDUCERS[cls] = _reduce

    def owner(self) -> WorkerInfo:
        """The worker that keeps the value."""
        return WorkerInfo(*self._handle.owner)

    def owner_name(self) -> str:
        """The name of the worker that keeps the value."""
        return self._handle.owner[0]

    def is_owner(self) -> bool:
        """Whether this worker keeps the value."""
        return self._handle.is_owner

    def confirmed_by_owner(self) -> bool:
        """False only on the worker that called `remote`, until it hears that the function has ended."""
        return self._handle.is_confirmed

    def to_here(self, timeout: float = UNSET_TIMEOUT) -> T:
        """Wait for the value, and return a copy of it, or on the owner the value itself, unless it is shared."""
        return self._handle.to_here(timeout)  # type: ignore[no-any-return]

    def local_value(self) -> T:
        """On the owner: wait for the value, and return it."""
        return self._handle.local_value()  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, T]:
        """What `to_here()` gives, without holding a thread. Cancelling the task leaves the value to be made."""
        here = self.is_owner()
        fetch = self._inspect(_await_value, (), UNSET_TIMEOUT) if here else self._fetch()
        try:
            # The timeout of the `remote` call counts too.
            yield from cast(Future[Any], collect_all([self._get_future(), fetch])).__await__()
        finally:
            fetch.cancel()
        return self.local_value() if here else cast(T, fetch.value())

    def done(self) -> bool:
        """Whether the value is known to have been made, or to have failed. The first call asks the owner."""
        return self._watch_existence().done()

    def result(self) -> T:
        """`to_here()`, under the name that futures have. On an event loop, `await` the reference instead."""
        return self.to_here()

    def exception(self) -> Exception | None:
        """Why a reference that is done has no value, or None if it has one."""
        return self._watch_existence().exception()

    def cancelled(self) -> bool:
        """Always false. `asyncio.wait` asks."""
        return False

    def add_done_callback(self, callback: Callable[["PyRRef[T]"], object]) -> None:
        """Call `callback(self)` once this reference is done, as `Future.add_done_callback` would."""
        self._watch_existence().add_done_callback(_Callback(callback, self))

    def remove_done_callback(self, callback: Callable[["PyRRef[T]"], object]) -> int:
        """Take back what `add_done_callback` was given, unless it has started. Returns how many were taken back."""
        return self._watch_existence().remove_done_callback(_Callback(callback, self))

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods run the value's on the owner, and return their results."""
        return RRefProxy(self._call, timeout)

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods start the value's on the owner, and return futures. It never waits for the value."""
        return RRefProxy(self._start, timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods start the value's on the owner, and return references to their results.

        It waits for the value only if given a timeout. Then, and once any proxy's call has ended, it raises at once
        for a method that the value lacks.
        """
        return RRefProxy(self._remote, timeout)

    def rpc_stream(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods start the value's generators on the owner, and return streams of their items."""
        return RRefProxy(self._stream, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, in a distributed context, or on the owner without one a local pass."""
        if self.is_owner():
            _backward(self.local_value(), dist_autograd_ctx_id, retain_graph)
        elif dist_autograd_ctx_id == -1:
            raise RpcError("User RRefs require 'dist_autograd_ctx_id' to be specified, since the value is elsewhere")
        else:
            with entered(dist_autograd_ctx_id):
                self._handle.call(_backward, (dist_autograd_ctx_id, retain_graph), None, UNSET_TIMEOUT)

    def __repr__(self) -> str:
        creator, serial = self._handle.id
        return f"{'Owner' if self.is_owner() else 'User'}RRef(owner={self.owner_name()}, id={creator}:{serial})"

    def __reduce__(self) -> NoReturn:
        raise RpcError("Can not pickle rref in python pickler: a reference can only travel in a call")

    def _call(self, timeout: float, name: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._handle.call(name, args, kwargs, timeout)
        except Exception as error:
            # An error that was made here says nothing about the value.
            self._answered |= type(error) not in (RuntimeError, RpcError, CallTimeoutError)
            raise
        self._answered = True
        return result

    def _start(self, timeout: float, name: Method, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future._promise = self._handle.start(future, name, args, kwargs, timeout)
        self._first_call = self._first_call or future._promise
        return future

    def _remote(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> "PyRRef[Any]":
        answered = self._answered or (self._first_call is not None and self._first_call.is_answered)
        if name not in self._attributes and (timeout != UNSET_TIMEOUT or answered):
            if complaint := self._inspect(_find_attribute, (name,), timeout).wait():
                raise AttributeError(complaint)
            self._attributes |= {name}
        return wrap(self._handle.remote(name, args, kwargs, timeout))

    def _stream(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        return Stream(self._handle.stream(name, args, kwargs, timeout))

    def _fetch(self) -> Future[Any]:
        future: Future[Any] = Future()
        future._promise = self._handle.fetch(future)
        return future

    def _inspect(self, function: Callable[..., Any], args: tuple[Any, ...], timeout: float) -> Future[Any]:
        future: Future[Any] = Future()
        future._promise = self._handle.inspect(future, function, args, timeout)
        return future

    def _watch_existence(self) -> Future[Any]:
        """A future of the value's having been made. It has no timeout but that of the `remote` call."""
        with vars(self).setdefault("_watching", threading.RLock()):
            if self._existence is None:
                try:
                    made = collect_all([self._get_future(), self._inspect(_await_value, (), 0)])
                except RpcError as error:
                    made = Future()
                    made._promise = self._handle.promise()
                    made.set_exception(error)
                self._existence = cast(Future[Any], made)
            return self._existence

    def _get_type(self, timeout: float = UNSET_TIMEOUT, blocking: bool = True) -> Any:
        """The value's type, or a future of it."""
        future = self._inspect(type, (), timeout)
        return future.wait() if blocking else future

    def _get_future(self) -> Future[None]:
        """A future of the end of the `remote` call that this reference came from."""
        # A handle keeps only its latest watcher, so two threads must not both ask.
        with vars(self).setdefault("_watching", threading.RLock()):
            if self._creation is None:
                future: Future[None] = Future()
                if promise := self._handle.watch_creation(future):
                    future._promise = promise
                self._creation = future if promise else completed(self._handle.promise(), None)
            return self._creation


if TYPE_CHECKING:
    # Programs annotate any reference with this name, also what `remote` returns.
    RRef = PyRRef
else:

    class RRef(PyRRef[T]):
        """The name under which programs make references: `RRef(value)`."""

        __slots__ = ()


@dataclass
class _Callback:
    """Gives a callback its reference in place of a future."""

    callback: Callable[[Any], object]
    reference: PyRRef[Any]

    def __post_init__(self) -> None:
        # A future tells asyncio's own callbacks by this.
        self.__module__ = getattr(self.callback, "__module__", "")

    def __call__(self, future: object) -> None:
        self.callback(self.reference)


class RRefProxy:
    """Turns each attribute into a function that calls the method of that name on a reference's value."""

    __slots__ = ("__invoke", "__timeout")

    def __init__(self, invoke: Callable[..., Any], timeout: float) -> None:
        self.__invoke, self.__timeout = invoke, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self.__invoke, self.__timeout, name)


def wrap(handle: _native.Reference) -> PyRRef[Any]:
    reference: PyRRef[Any] = object.__new__(PyRRef)
    reference._handle = handle
    return reference


def _await_value(value: object) -> None:
    """The owner runs this once the value exists."""


def _find_attribute(value: object, name: str) -> str | None:
    """Why the value has no such attribute, if it has none."""
    return None if hasattr(value, name) else f"{type(value).__name__!r} object has no attribute {name!r}"


def _backward(value: object, context_id: int, retain_graph: bool) -> None:
    if not isinstance(value, torch.Tensor):
        raise RpcError(f"RRef should contain a tensor for .backward(), not a {type(value).__name__}")
    if context_id == -1:
        value.backward(retain_graph=retain_graph)
    else:
        autograd.backward(context_id, [value], retain_graph)


REDUCERS[PyRRef] = _reduce
