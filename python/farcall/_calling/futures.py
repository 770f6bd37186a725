"""Futures whose waits happen inside farcall, where they read their own replies and hear Ctrl-C."""

import asyncio
import contextvars
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch

from farcall import _native
from farcall._base import this_worker, thread_state
from farcall._base.cuda_streams import Arrived, Made
from farcall._base.errors import CallCancelledError, RpcError
from farcall._base.unrecorded import Unrecorded
from farcall.autograd._carrying import autocast_to_carry
from farcall.serialization._exceptions import as_runtime_error, duplicate

__all__ = ["Future", "StockFuture", "after_callbacks", "completed", "unwatch", "watch"]

T = TypeVar("T")
S = TypeVar("S")
StockFuture = torch.futures.Future

_log = logging.getLogger("farcall")
_init_stock = torch.Future.__init__
_set_stock_result = torch.Future.set_result
_is_stock_done = torch.Future.done
_NO_DEVICES: list[torch.device] = []
_NOT_DONE = "the future is not done; call wait() to wait for it"
_PENDING: Any = object()
# In place of the thread that runs a future's callbacks, until it has begun.
_STARTING = -1
# Guards the callbacks of every future. It is held for a few bytecodes at a time.
_lock = threading.RLock()


class _Thread(threading.local):
    is_in_callback = False


_thread = _Thread()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _OwnPromise:
    """Gives a future that a program made its promise, on first use. Those that farcall makes are given theirs."""

    def __get__(self, future: object, kind: type) -> Any:
        return self if future is None else vars(future).setdefault("_promise", this_worker.native().promise())


class Future(StockFuture[T]):
    """The outcome of a call or a callback. It is a `torch.futures.Future`, and can also be awaited and cancelled.

    A worker can also make one, and complete it with `set_result` or `set_exception`.
    """

    _promise: _native.Promise = _OwnPromise()  # type: ignore[assignment]
    _value: T = _PENDING
    _error: Exception | None = None
    # What a thread must do before its streams use the value. Unset in a program that has not started CUDA.
    _order: Arrived | Made | None = None
    _unrecorded: Unrecorded | None = None
    # Set from the first callback until the last has run, so that they run in the order in which they were added.
    _callbacks: deque[partial[None]] | None = None
    _runner: int | None = None
    _notices: tuple[Callable[[], object], ...] = ()

    def __init__(self) -> None:
        _init_stock(self, _NO_DEVICES)
        # Makes the instance's dict now. Python 3.11 may collect garbage while it makes one, and then drops what another
        # thread has set meanwhile.
        self._value = _PENDING

    def done(self) -> bool:
        """Whether the outcome is known."""
        if self._value is _PENDING:
            self._promise.poll()
        return self._value is not _PENDING

    def wait(self, timeout: float | None = None) -> T:
        """Wait, and return the result or raise the exception.

        Raises:
            TimeoutError: `timeout` seconds passed. The call goes on, and can be waited for again.
        """
        if self._value is _PENDING and _native.wait_all([self._promise], timeout) is None:
            raise TimeoutError(f"the future was not done within {timeout} seconds")
        if self._error is not None:
            raise duplicate(self._error)
        if self._order is not None:
            self._order.take(self._value)
        if self._unrecorded is not None:
            self._unrecorded.locate()
        return self._value

    def value(self) -> T:
        """What `wait` gives, for a future that is done."""
        if not self.done():
            raise RpcError(_NOT_DONE)
        return self.wait()

    def result(self) -> T:
        """`value`, under the name that it has for the rest of what `asyncio.wait` returns."""
        return self.value()

    def exception(self) -> Exception | None:
        """What `value` would raise for a future that is done, or None if it succeeded."""
        if not self.done():
            raise RpcError(_NOT_DONE)
        return None if self._error is None else duplicate(self._error)

    def cancel(self) -> bool:
        """Give up a call, and return whether it was still in flight. The future then raises CallCancelledError.

        The callee drops the call if it has not started, and cancels it if it is an `async def`. Any other function
        runs to its end.
        """
        return self._promise.cancel()

    def cancelled(self) -> bool:
        """Whether `cancel` ended the call."""
        return self.done() and type(self._error) is CallCancelledError

    def then(self, callback: Callable[[StockFuture[T]], S]) -> "Future[S]":
        """A future of what `callback(self)` returns once this one is done. What it raises is a RuntimeError too."""
        _check_callable(callback)
        chained: Future[S] = Future()
        chained._promise = self._promise.sibling()

        def run(_: object) -> None:
            try:
                result = callback(self)
            except BaseException as error:
                chained.set_exception(as_runtime_error(error, "In a callback"))
            else:
                chained.set_result(result)

        self.add_done_callback(run)
        return chained

    def add_done_callback(self, callback: Callable[[StockFuture[T]], object]) -> None:
        """Call `callback(self)` once this future is done, in the autograd context that is current now.

        It runs on one of farcall's threads and may block, or here and now if the future is done already.
        """
        _check_callable(callback)
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            # `asyncio.wait` takes whatever it is given for one of its own futures, and is not safe off its loop.
            watch(self, _OnLoop(callback, self))
            return
        with _lock:
            # Set before the outcome is looked at, since `_succeed` does the opposite without the lock.
            idle = self._callbacks is None
            callbacks = self._callbacks = deque() if self._callbacks is None else self._callbacks
            if self._value is _PENDING or (not idle and self._runner != threading.get_ident()):
                context = _native.current_context()
                modes = torch.is_grad_enabled(), autocast_to_carry(context)
                callbacks.append(partial(_call_back, callback, self, context, *modes))
                return
            if idle:
                self._callbacks = None
        _call_logging(callback, self)

    def remove_done_callback(self, callback: Callable[[StockFuture[T]], object]) -> int:
        """Take back what `add_done_callback` was given, unless it has started. Returns how many were taken back."""
        with _lock:
            on_loop = [notice for notice in self._notices if isinstance(notice, _OnLoop) and notice.withdraw(callback)]
            self._notices = tuple(notice for notice in self._notices if notice not in on_loop)
            queued = [entry for entry in self._callbacks or () if entry.args[0] == callback]
            if self._callbacks:
                for entry in queued:
                    self._callbacks.remove(entry)
                if not self._callbacks and self._runner is None:
                    self._callbacks = None
        return len(on_loop) + len(queued)

    def set_result(self, result: T) -> None:
        """Complete the future with `result`. Completing it a second time raises RuntimeError."""
        if self._error is not None and not _is_stock_done(self):
            # In older versions, torch's `set_exception` ends by calling this.
            _set_stock_result(self, result)
            return
        self._set_result(result, Made() if torch.cuda.is_initialized() else None)

    def set_exception(self, result: Any) -> None:
        """Complete the future with the exception `result`, which each wait then raises."""
        if not isinstance(result, BaseException):
            raise TypeError(f"{result!r} is not an exception")
        promise = self._check_unset()
        self._fail(result)
        promise.complete(False)

    def __await__(self) -> Generator[Any, None, T]:
        if self.done():
            return self.wait()
        # Being woken by another thread takes longer than a small call.
        self._promise.glance()
        if self._value is _PENDING:
            yield from self._until_woken()
        else:
            yield  # The loop's other tasks still get their turn.
        return self.wait()

    def _until_woken(self) -> Generator[Any, None, None]:
        signal = asyncio.get_running_loop().create_future()
        notice = _OnLoop(_resolve, signal)
        watch(self, notice)
        try:
            yield from signal
        except asyncio.CancelledError:
            unwatch(self, notice)
            self.cancel()
            raise

    def _set_result(self, result: T, order: Made | None) -> None:
        promise = self._check_unset()
        self._order = order
        self._succeed(result)
        promise.complete(True)

    def _check_unset(self) -> _native.Promise:
        if self._value is not _PENDING:
            raise RpcError("Future can only be marked completed once")
        return self._promise

    def _succeed(self, value: T) -> None:
        """The native module calls this or `_fail` by name, and again if Ctrl-C interrupts it."""
        if self._value is _PENDING:
            self._value = value
        # torch's C++ learns of it too, for its own `wait_all` and whatever else takes a future.
        if not _is_stock_done(self):
            _set_stock_result(self, value)
        if self._notices or self._callbacks is not None:
            self._announce()

    def _fail(self, error: BaseException) -> None:
        stored = duplicate(error) if isinstance(error, Exception) else as_runtime_error(error, "In a future")
        if self._value is _PENDING:
            self._error, self._value = stored, None  # type: ignore[assignment]
        if not _is_stock_done(self):
            StockFuture.set_exception(self, duplicate(stored))  # type: ignore[misc]
        if self._notices or self._callbacks is not None:
            self._announce()

    def _announce(self) -> None:
        while notices := self._notices:
            for notice in notices:
                notice()
            with _lock:
                if self._notices is notices:
                    self._notices = ()
        with _lock:
            waiting = bool(self._callbacks) and self._runner is None
            if waiting:
                self._runner = _STARTING
        if waiting:
            self._promise.spawn(self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._runner = threading.get_ident()
        while True:
            with _lock:
                if not self._callbacks:
                    self._callbacks = self._runner = None
                    return
                callback = self._callbacks.popleft()
            callback()


class _OnLoop:
    """A notice that has the event loop which is running now call `callback(argument)`, at most once."""

    def __init__(self, callback: Callable[[Any], object], argument: object) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: partial[object] | None = partial(callback, argument)

    def __call__(self) -> None:
        with suppress(RuntimeError):  # The loop may have closed.
            self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        due, self._due = self._due, None
        if due is not None:
            due()

    def withdraw(self, callback: object) -> bool:
        if (due := self._due) is None or due.func != callback:
            return False
        self._due = None
        return True


def _resolve(signal: asyncio.Future[None]) -> None:
    if not signal.done():
        signal.set_result(None)


def _check_callable(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"incompatible function arguments. The callback must be callable, not {callback!r}")


def _call_logging(callback: Callable[[Any], object], future: Future[Any]) -> None:
    try:
        callback(future)
    except Exception:
        _log.exception("a future's callback raised")


def _call_back(
    callback: Callable[[Any], object],
    future: Future[Any],
    context: _native.Context | None,
    grad: bool,
    autocast: thread_state.Autocast | None,
) -> None:
    # Once the agent has stopped this runs on one of the program's threads, whose state must come back.
    outer, restore = _native.current_context(), thread_state.set_aside()
    _native.set_current_context(context)
    torch.set_grad_enabled(grad or context is None)
    thread_state.enable_autocast(autocast or [])
    torch.init_num_threads()
    was_in_callback, _thread.is_in_callback = _thread.is_in_callback, True
    try:
        contextvars.Context().run(callback, future)
    except BaseException:
        _log.exception("a future's callback raised")
    finally:
        _thread.is_in_callback = was_in_callback
        _native.set_current_context(outer)
        thread_state.clean()
        restore()


def watch(future: StockFuture[Any], notice: Callable[[], object]) -> None:
    """Call `notice` on the thread that completes `future`, ahead of callbacks that may block.

    It must not wait, and must bear being called again.
    """
    if not isinstance(future, Future):
        future.add_done_callback(lambda _: notice())  # type: ignore[arg-type]
        return
    with _lock:
        future._notices += (notice,)
    if future._value is not _PENDING:
        future._announce()


def unwatch(future: Future[Any], notice: Callable[[], object]) -> None:
    with _lock:
        future._notices = tuple(other for other in future._notices if other is not notice)


def after_callbacks(future: StockFuture[Any]) -> Future[None] | None:
    """A future of the end of the callbacks that `future` has now, or None if there are none to wait for.

    A callback does not wait for those of a future that is done, since one of them may be waiting for it.
    """
    if not isinstance(future, Future) or future._callbacks is None or (_thread.is_in_callback and future.done()):
        return None
    ended: Future[None] = Future()
    ended._promise = future._promise.sibling()
    future.add_done_callback(lambda _: ended._set_result(None, None))
    return ended


def completed(promise: _native.Promise, value: T) -> Future[T]:
    future: Future[T] = Future()
    future._promise = promise
    future._set_result(value, None)
    return future
