"""The backends that `init_rpc` can start."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from farcall._base.defaults import DEFAULT_INIT_METHOD, DEFAULT_TIMEOUT
from farcall._base.errors import RpcError

__all__ = [
    "BackendType",
    "BackendValue",
    "backend_registered",
    "construct_rpc_backend_options",
    "init_backend",
    "register_backend",
]

_backends: dict[str, "BackendType"] = {}


class BackendValue(NamedTuple):
    """A backend's two functions. See `register_backend`."""

    construct_rpc_backend_options_handler: Callable[..., Any]
    init_backend_handler: Callable[..., Any]


class _Members(type):
    @property
    def __members__(cls) -> Mapping[str, "BackendType"]:
        return MappingProxyType(_backends)

    def __getitem__(cls, name: str) -> "BackendType":
        return _backends[name]

    def __getattr__(cls, name: str) -> "BackendType":
        if name not in _backends:
            raise AttributeError(f"no backend is named {name!r}; the registered ones are {', '.join(_backends)}")
        return _backends[name]

    def __iter__(cls) -> Iterator["BackendType"]:
        return iter(dict.fromkeys(_backends.values()))

    def __len__(cls) -> int:
        return len(set(_backends.values()))


class BackendType(metaclass=_Members):
    """The registered backends. It reads like an Enum, but grows in place, so members stay valid as others register."""

    FARCALL: ClassVar["BackendType"]
    """The default: workers in any number of processes and hosts."""
    TENSORPIPE: ClassVar["BackendType"]
    """torch's name for the default."""
    LOCAL: ClassVar["BackendType"]
    """A group of one, in this process, with no store and no socket."""

    def __init__(self, name: str, value: BackendValue) -> None:
        self.name = name
        self.value = value

    def __repr__(self) -> str:
        return f"BackendType.{self.name}"

    def __reduce__(self) -> Any:
        return getattr, (BackendType, self.name)


def backend_registered(backend_name: str) -> bool:
    """Whether a backend has this name."""
    return backend_name in _backends


def register_backend(
    backend_name: str,
    construct_rpc_backend_options_handler: Callable[..., Any],
    init_backend_handler: Callable[..., Any],
) -> BackendType:
    """Add a backend, and return its member of `BackendType`.

    Args:
        backend_name: A name that no backend has yet.
        construct_rpc_backend_options_handler: Takes `rpc_timeout`, `init_method` and any keywords, and returns an
            instance of the backend's own subclass of `RpcBackendOptions`.
        init_backend_handler: Takes the keywords `store`, `name`, `rank`, `world_size` and `rpc_backend_options`, and
            returns an `RpcAgent`. `store` is a c10d store that all the workers share.
    """
    if backend_registered(backend_name):
        raise RpcError(f"RPC backend {backend_name}: already registered")
    value = BackendValue(construct_rpc_backend_options_handler, init_backend_handler)
    backend = _backends[backend_name] = BackendType(backend_name, value)
    return backend


def construct_rpc_backend_options(
    backend: BackendType, rpc_timeout: float = DEFAULT_TIMEOUT, init_method: str = DEFAULT_INIT_METHOD, **kwargs: Any
) -> Any:
    """Make the options of a backend."""
    return backend.value.construct_rpc_backend_options_handler(rpc_timeout, init_method, **kwargs)


def init_backend(backend: BackendType, *args: Any, **kwargs: Any) -> Any:
    """Start a backend's agent, and return it. `init_rpc` does this and makes it the process's agent."""
    return backend.value.init_backend_handler(*args, **kwargs)
