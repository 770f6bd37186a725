"""Actors: objects on a worker whose methods take turns, and which can have a name and be made again."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, Self, TypeVar, cast

from farcall import _native
from farcall._base import this_worker
from farcall._base.arguments import whole_number
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._base.errors import RpcError
from farcall._base.worker_info import Target, WorkerInfo
from farcall._calling.futures import Future
from farcall._calling.references import PyRRef, RRefProxy, wrap
from farcall._calling.streams import Stream
from farcall.serialization._pickling import REDUCERS

__all__ = ["ActorRef", "actor", "lookup"]

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_MOST = (1 << 32) - 1
# In characters, so that it fits the agent's limit in any script.
_LONGEST_CLASS_NAME = 60


class ActorRef(Generic[T_co]):
    """A handle to an actor. It can be sent in arguments and results, and follows the actor when that is made again.

    Each proxy's `timeout` is in seconds, or 0 for no limit, and by default the `rpc_timeout` of the options. It
    includes the wait for a turn, and for a restart. Handles to one actor are equal.
    """

    __slots__ = ("__weakref__", "_handle")

    def __init__(self, handle: _native.Actor) -> None:
        """Programs get one from `actor` or `lookup`."""
        self._handle = handle

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> T_co:
        """A proxy whose methods run the actor's, and return their results."""
        return cast(T_co, RRefProxy(self._call, timeout))

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods start the actor's, and return futures."""
        return RRefProxy(self._start, timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods start the actor's, and return references to their results.

        A reference names its owner, so while the actor is being made again, these wait for that.
        """
        return RRefProxy(self._remote, timeout)

    def rpc_stream(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """A proxy whose methods start the actor's generators, and return streams. `timeout` is for each item."""
        return RRefProxy(self._stream, timeout)

    def owner(self) -> WorkerInfo:
        """The worker on which the actor lives, or last lived, as far as this one knows."""
        return WorkerInfo(*self._handle.owner)

    def stop(self, timeout: float = UNSET_TIMEOUT) -> None:
        """End the actor for good, and wait until its name is free. Methods that run finish, and all others fail."""
        self._handle.stop(timeout)

    # A type checker would take it for a promise that every attribute exists.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"an ActorRef has no attribute {name!r}. To call that method, write handle.rpc_sync().{name}(...)"
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorRef) and self._handle.id == other._handle.id

    def __hash__(self) -> int:
        return hash(self._handle.id)

    def __repr__(self) -> str:
        name = "" if self._handle.name is None else f", name={self._handle.name!r}"
        return f"ActorRef({self._handle.class_name}{name}, owner={self._handle.owner[0]})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise RpcError("an ActorRef can only travel in a call. To find the actor again later, give it a name")

    def _call(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._handle.call(name, args, kwargs, timeout)

    def _start(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future._promise = self._handle.start(future, name, args, kwargs, timeout)
        return future

    def _remote(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> PyRRef[Any]:
        return wrap(self._handle.remote(name, args, kwargs, timeout))

    def _stream(self, timeout: float, name: str, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        return Stream(self._handle.stream(name, args, kwargs, timeout))


def _adopt(charter: bytes, instance: _native.Reference, anchor: _native.Reference | None) -> ActorRef[Any]:
    return ActorRef(_native.adopt_actor(charter, instance, anchor))


REDUCERS[ActorRef] = lambda handle: (_adopt, handle._handle.parts())


class _Settings(NamedTuple):
    name: str | None
    class_name: str
    concurrency: int
    restarts: int
    own_thread: bool


def actor(
    to: Target | Iterable[Target],
    cls: Callable[..., T],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    concurrency: int = 1,
    restarts: int = 0,
    own_thread: bool = False,
) -> ActorRef[T]:
    """Start to make `cls(*args, **kwargs)` on a worker, and return a handle to it, which can be used at once.

    If the constructor raises, so does each use.

    Args:
        to: A worker, or a list of which the first that is live gets the actor.
        name: Lets any worker `lookup` the actor, which then lives until `stop()` rather than while it has handles.
            The call waits until the name is granted, and raises RpcError if a live actor has it.
        concurrency: How many of its methods may run at once.
        restarts: How often this worker makes the actor again, from the same arguments, when its owner is lost.
        own_thread: Run the constructor and the plain methods on one thread, which lives as long as the actor.
    """
    if isinstance(cls, str) or not callable(cls):
        raise TypeError(f"cls must be a class, not {cls!r}")
    if name is not None:
        _check_name(name)
    class_name = str(getattr(cls, "__name__", type(cls).__name__))[:_LONGEST_CLASS_NAME]
    concurrency = min(whole_number("concurrency", concurrency, least=1), _MOST)
    restarts = min(whole_number("restarts", restarts, least=0), _MOST)
    candidates = list(to) if isinstance(to, Iterable) and not isinstance(to, str | WorkerInfo) else [to]
    # They are read a second time for the restarts.
    args = None if args is None else tuple(args)
    settings = _Settings(name, class_name, concurrency, restarts, bool(own_thread))
    return ActorRef(this_worker.native().actor(candidates, cls, args, kwargs, settings))


def lookup(name: str, timeout: float = UNSET_TIMEOUT) -> ActorRef[Any]:
    """Wait until an actor has this name, and return a handle to it.

    Raises:
        CallTimeoutError: None had it within `timeout` seconds: by default `rpc_timeout`, and with 0 there is no limit.
    """
    _check_name(name)
    return ActorRef(this_worker.native().lookup(name, timeout))


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an actor's name must be a string, not {name!r}")
    _native.check_actor_name(name)
