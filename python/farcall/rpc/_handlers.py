"""What a call needs of Python on the callee: answers that come after the function has returned."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future as Scheduled
from contextlib import suppress
from functools import partial
from types import CoroutineType
from typing import Any

import torch

from farcall import _native
from farcall.rpc._thread_state import set_aside

__all__ = ["answer_later", "cancel_handler", "stop_event_loop"]

_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()
_running: dict[tuple[int, int, int] | None, Scheduled[None]] = {}


def answer_later(promised: object, responder: _native.Responder) -> None:
    """Answer a call with the outcome of the future or coroutine that its function returned."""
    if isinstance(promised, CoroutineType):
        _schedule(promised, responder)
    elif isinstance(promised, torch._C.Future):
        promised.add_done_callback(lambda future: _forward(future, responder))
    else:
        expected = "Functions decorated with @rpc.async_function must return a torch.futures.Future object"
        responder.fail(RuntimeError(f"{expected}, but this one returned a {type(promised).__name__}"))


def _forward(future: "torch._C.Future[Any]", responder: _native.Responder) -> None:
    try:
        result = future.wait()
    except BaseException as error:
        responder.fail(error)
    else:
        responder.succeed(result)


class _Isolated(Coroutine[Any, Any, Any]):
    """Runs a coroutine with an autograd context and thread state of its own, although it shares its thread.

    It starts with the context and the grad mode of the code that made it.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine, self._context = coroutine, _native.current_context()
        self._restore: Callable[[], object] = partial(torch.set_grad_enabled, torch.is_grad_enabled())

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        _native.set_current_context(self._context)
        self._restore()
        try:
            return resume(*arguments)
        finally:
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


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
    """The tasks that a handler starts, as `gather` does, must carry its autograd context too."""
    return asyncio.Task(coroutine if isinstance(coroutine, _Isolated) else _Isolated(coroutine), loop=loop, **options)


def _schedule(coroutine: Coroutine[Any, Any, Any], responder: _native.Responder) -> None:
    key = responder.key

    async def answer() -> None:
        try:
            result = await coroutine
        except asyncio.CancelledError:
            responder.drop()
        except BaseException as error:
            responder.fail(error)
        else:
            responder.succeed(result)

    scheduled = _running[key] = asyncio.run_coroutine_threadsafe(_Isolated(answer()), _event_loop())
    scheduled.add_done_callback(lambda _: _running.pop(key, None))
    # The cancellation may have come between the start of the call and now.
    if responder.is_cancelled:
        scheduled.cancel()


def cancel_handler(key: tuple[int, int, int]) -> None:
    if scheduled := _running.get(key):
        scheduled.cancel()


def _event_loop() -> asyncio.AbstractEventLoop:
    """The loop of every `async def` handler, started for the first."""
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            _loop.set_task_factory(_make_task)
            threading.Thread(target=_run_loop, args=(_loop,), name="farcall-asyncio", daemon=True).start()
        return _loop


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        while True:
            # asyncio lets these two out of any task. They also stay in that task, for the handler that awaits it.
            with suppress(SystemExit, KeyboardInterrupt):
                return runner.get_loop().run_forever()


def stop_event_loop() -> None:
    """End the loop, which cancels the handlers that still run."""
    global _loop
    with _loop_lock:
        loop, _loop = _loop, None
    if loop is not None:
        loop.call_soon_threadsafe(loop.stop)


def _forget_in_child() -> None:
    global _loop, _loop_lock
    _loop, _loop_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
