"""What a call needs of Python on the callee: answers that come after the function has returned."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future as Scheduled
from types import CoroutineType
from typing import Any

import torch

from farcall import _native
from farcall._base.errors import RpcError
from farcall._serving.current_call import LOOPS_CALL
from farcall._serving.event_loop import event_loop

__all__ = ["CANCELLERS", "answer_later", "cancel_handler", "is_async"]

# For each call that runs on the event loop, by its responder's key, what cancels it.
CANCELLERS: dict[tuple[int, int, int] | None, Callable[[], object]] = {}


def is_async(function: object) -> bool:
    """Whether calling an object that is no function only makes a coroutine."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return code is not None and bool(code.co_flags & inspect.CO_COROUTINE)


def answer_later(promised: object, responder: _native.Responder) -> None:
    """Answer a call with the outcome of the future or coroutine that its function returned."""
    if isinstance(promised, CoroutineType):
        _schedule(promised, responder)
    elif isinstance(promised, torch.Future):
        promised.add_done_callback(lambda future: _forward(future, responder))
    else:
        expected = "Functions decorated with @rpc.async_function must return a torch.futures.Future object"
        responder.fail(RpcError(f"{expected}, but this one returned a {type(promised).__name__}"))


def _forward(future: "torch.Future[Any]", responder: _native.Responder) -> None:
    try:
        result = future.wait()
    except BaseException as error:
        responder.fail(error)
    else:
        responder.succeed(result)


def _schedule(coroutine: "CoroutineType[Any, Any, Any]", responder: _native.Responder) -> None:
    key, loop = responder.key, event_loop()
    scheduled: Scheduled[None] | None = None

    async def answer() -> None:
        try:
            result = await coroutine
        except asyncio.CancelledError as error:
            # Only the caller and shutdown expect no answer. Any other cancellation is the function's own failure.
            if loop.is_ending or (scheduled is not None and scheduled.cancelled()):
                responder.drop()
            else:
                responder.fail(error)
        except BaseException as error:
            responder.fail(error)
        else:
            responder.succeed(result)

    LOOPS_CALL.set(responder.call)
    scheduled = loop.submit(answer(), coroutine.__qualname__)
    CANCELLERS[key] = scheduled.cancel
    scheduled.add_done_callback(lambda _: CANCELLERS.pop(key, None))
    # The cancellation may have come between the start of the call and now.
    if responder.is_cancelled:
        scheduled.cancel()


def cancel_handler(key: tuple[int, int, int]) -> None:
    if cancel := CANCELLERS.get(key):
        cancel()
