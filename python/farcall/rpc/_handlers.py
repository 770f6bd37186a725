"""What a call needs of Python on the callee: clean threads, and answers that come after the function has returned."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Generator
from concurrent.futures import Future as Scheduled
from types import CoroutineType
from typing import Any

import torch

from farcall import _native

__all__ = ["THREAD_STATE_PROBES", "answer_later", "cancel_handler", "clean_thread", "stop_event_loop"]

# Each is true if a function has left something behind in its thread. The native module asks after every call.
THREAD_STATE_PROBES = (
    torch._C._is_any_autocast_enabled,
    torch._C._len_torch_function_stack,
    torch._C._len_torch_dispatch_stack,
)

_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()
_running: dict[tuple[int, int, int] | None, Scheduled[None]] = {}


def clean_thread() -> None:
    torch.set_grad_enabled(True)
    if torch._C._is_any_autocast_enabled():
        accelerator = torch.accelerator.current_accelerator()
        for kind in {"cpu", "cuda", accelerator.type if accelerator else "cpu"}:
            torch.set_autocast_enabled(kind, False)
    if torch._C._len_torch_function_stack():
        torch.set_default_device(None)
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)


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


class _Isolated:
    """Runs a coroutine with an autograd context and a grad mode of its own, although it shares its thread."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._context, self._grad = _native.current_context(), torch.is_grad_enabled()

    def __await__(self) -> Generator[Any, Any, Any]:
        resume: Any = self._coroutine.send
        value = None
        while True:
            _native.set_current_context(self._context)
            torch.set_grad_enabled(self._grad)
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                self._context, self._grad = _native.current_context(), torch.is_grad_enabled()
                _native.set_current_context(None)
                torch.set_grad_enabled(True)
            try:
                resume, value = self._coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = self._coroutine.throw, error


def _schedule(coroutine: Coroutine[Any, Any, Any], responder: _native.Responder) -> None:
    isolated, key = _Isolated(coroutine), responder.key

    async def answer() -> None:
        try:
            result = await isolated
        except asyncio.CancelledError:
            responder.drop()
        except BaseException as error:
            responder.fail(error)
        else:
            responder.succeed(result)

    scheduled = _running[key] = asyncio.run_coroutine_threadsafe(answer(), _event_loop())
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
            threading.Thread(target=_run_loop, args=(_loop,), name="farcall-asyncio", daemon=True).start()
        return _loop


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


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
