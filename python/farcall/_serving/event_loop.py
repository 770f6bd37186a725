"""The event loop that a worker's `async def` handlers share."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from concurrent.futures import Future as Scheduled
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, cast

import torch

from farcall import _native
from farcall._base import this_worker
from farcall._base.thread_state import Autocast, enable_autocast, set_aside
from farcall._serving.tasks import ACTORS_TASKS, CURRENT_ACTOR, Turn
from farcall._serving.watchdog import Watchdog
from farcall.autograd._carrying import autocast_to_carry, carry

__all__ = ["event_loop", "stop_event_loop"]

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_loop: "_Loop | None" = None
_loop_lock = threading.Lock()


def _begin(grad: bool, autocast: Autocast | None) -> None:
    torch.set_grad_enabled(grad)
    enable_autocast(autocast or [])


class _Isolated(Coroutine[Any, Any, Any]):
    """Runs a coroutine with an autograd context and thread state of its own, although it shares its thread.

    It starts with the context and the grad mode of the code that made it.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], name: str, watchdog: Watchdog) -> None:
        self._coroutine, self._context = coroutine, _native.current_context()
        self._name, self._watchdog = name, watchdog
        self._restore: Callable[[], object] = partial(_begin, torch.is_grad_enabled(), autocast_to_carry(self._context))

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        _native.set_current_context(self._context)
        self._restore()
        torch.init_num_threads()
        self._watchdog.begin(self._name)
        try:
            return resume(*arguments)
        finally:
            self._watchdog.step = None
            self._context, self._restore = _native.current_context(), set_aside()
            _native.set_current_context(None)

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("only a task can drive this coroutine")


class _Borrower(threading.local):
    # While a constructor on this thread takes the loop for its own: what its tasks wait for before they begin.
    returned: asyncio.Event | None = None


_borrower = _Borrower()


async def _after(event: asyncio.Event, coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        await event.wait()
    except BaseException:
        coroutine.close()
        raise
    return await coroutine


async def _with_turn(turn: Turn, method: Coroutine[Any, Any, None]) -> None:
    CURRENT_ACTOR.set(turn)
    try:
        await method
    finally:
        turn.end()


class _Loop:
    """Whatever a handler starts here, as `gather` and `to_thread` do, carries its autograd context."""

    def __init__(self) -> None:
        self.is_ending = False
        # Of the program's own kind: under uvloop's policy, no other can start a subprocess.
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._make_task)
        self._run_in_executor = self._loop.run_in_executor
        self._loop.run_in_executor = self._carry_to_executor  # type: ignore[method-assign]
        thread = threading.Thread(target=self._serve, name="farcall-asyncio", daemon=True)
        self._watchdog = Watchdog(thread)
        thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, None], name: str) -> Scheduled[None]:
        """Start a task from any thread. `name` is what the log calls it."""
        if (turn := CURRENT_ACTOR.get(None)) is not None:
            coroutine = _with_turn(Turn(turn.actor), coroutine)
        return asyncio.run_coroutine_threadsafe(_Isolated(coroutine, name, self._watchdog), self._loop)

    def call_soon(self, callback: Callable[[*Ts], object], *args: *Ts) -> None:
        """From any thread. Nothing happens once the loop has closed."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *args)

    def lend(self, constructor: Callable[[], T]) -> T:
        """Call `constructor` on this thread, with this as its running loop. Its tasks begin once it has returned.

        On the loop itself, one that loads a model would hold up every task, and one that calls an `async def` function
        of this worker would deadlock.
        """
        returned = _borrower.returned = asyncio.Event()
        asyncio._set_running_loop(self._loop)
        try:
            made = constructor()
        finally:
            asyncio._set_running_loop(None)
            _borrower.returned = None
        self.call_soon(returned.set)
        return made

    def end(self) -> None:
        self.is_ending = True
        self._watchdog.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _make_task(self, loop: Any, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        name = getattr(coroutine, "__qualname__", "a task")
        if _borrower.returned is not None:
            isolated = _Isolated(_after(_borrower.returned, coroutine), name, self._watchdog)
            return self._on_loop(partial(self._make_task, loop, isolated, **options))
        if not isinstance(coroutine, _Isolated):
            coroutine = _Isolated(coroutine, name, self._watchdog)
        task = asyncio.Task(coroutine, loop=loop, **options)
        if tasks := ACTORS_TASKS.get(None):
            tasks.add(task)
        return task

    def _on_loop(self, function: Callable[[], T]) -> T:
        """Call `function` on the loop's thread, with this one's context variables, and wait for its outcome."""
        outcome: Scheduled[T] = Scheduled()

        def call() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

        self._loop.call_soon_threadsafe(call, context=contextvars.copy_context())
        return outcome.result(this_worker.native().timeout or None)

    def _carry_to_executor(self, executor: Executor | None, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        # Any other kind of executor may have to pickle the function, and a context cannot go along.
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func = cast(Any, partial(_with_thread_pools, carry(func)))
        return self._run_in_executor(executor, func, *args)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while True:
                # asyncio lets these two out of any task. They also stay in that task, for the handler that awaits it.
                with suppress(SystemExit, KeyboardInterrupt):
                    return self._loop.run_forever()


def _with_thread_pools(function: Callable[..., T], *args: object) -> T:
    torch.init_num_threads()
    return function(*args)


def event_loop() -> _Loop:
    """The loop, started for the first handler."""
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = _Loop()
        return _loop


def stop_event_loop() -> None:
    """End the loop, which cancels the handlers that still run."""
    global _loop
    with _loop_lock:
        loop, _loop = _loop, None
    if loop is not None:
        loop.end()


def _forget_in_child() -> None:
    global _loop, _loop_lock
    _loop, _loop_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
