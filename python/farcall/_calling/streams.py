"""Streams: calls whose function gives an iterator, and whose caller takes the items as they are made."""

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, Generic, NoReturn, Self, TypeVar

from farcall import _native
from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._base.errors import RpcError
from farcall._base.worker_info import Target
from farcall._calling.futures import Future

__all__ = ["Stream", "rpc_stream"]

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Source = Iterable[T] | AsyncIterable[T]

# A task that never has to wait for an item lets the loop's others run after so many, and can then be cancelled.
_LONGEST_RUN = 16


class Stream(Generic[T_co]):
    """The items of an iterator on another worker, for `for` or `async for`.

    What the iterator raises is raised after the items before it, and ends the stream. A wait that takes longer than the
    stream's timeout raises CallTimeoutError, and can be tried again.
    """

    __slots__ = ("__weakref__", "_arrival", "_reader", "_run")

    def __init__(self, reader: _native.StreamReader) -> None:
        """Programs get one from `rpc_stream`."""
        self._reader = reader
        # Shared by all that await the next item, so that waits which are given up leave nothing behind.
        self._arrival: Future[None] | None = None
        self._run = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        return self._reader.next()  # type: ignore[no-any-return]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        """A task that is cancelled here loses no item."""
        self._run += 1
        if self._run % _LONGEST_RUN == 0:
            await asyncio.sleep(0)
        if not self._reader.is_ready():
            await self._until_ready()
        try:
            return self._reader.next()  # type: ignore[no-any-return]
        except StopIteration:
            raise StopAsyncIteration from None

    def close(self) -> None:
        """Drop the items that are left, and have the generator closed at its next yield. It does not wait for that."""
        self._reader.close()

    async def aclose(self) -> None:
        """`close`, for `contextlib.aclosing`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise RpcError("a Stream cannot be sent or pickled. Stream its items on, with a function that returns it")

    async def _until_ready(self) -> None:
        try:
            async with asyncio.timeout(self._reader.timeout):
                while not self._reader.is_ready():
                    await self._watch()
        except TimeoutError:
            raise self._reader.timed_out() from None

    def _watch(self) -> Future[None]:
        if self._arrival is None or self._arrival.done():
            self._arrival = Future()
            self._arrival._promise = self._reader.promise()
            self._reader.when_ready(partial(self._arrival._set_result, None, None))
        return self._arrival


def rpc_stream(
    to: Target,
    func: Callable[..., Source[T] | Coroutine[Any, Any, Source[T]]] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_TIMEOUT,
) -> Stream[T]:
    """Start `func(*args, **kwargs)` on a worker, and return a stream of the items that it gives.

    Args:
        func: A generator function, plain or `async`, or anything else that returns something to iterate over.
        timeout: Seconds for each item, or 0 for no limit. By default, the `rpc_timeout` of the options.
    """
    return Stream(this_worker.native().stream(to, func, args, kwargs, timeout))
