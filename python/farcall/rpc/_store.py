"""Finds the c10d store that an `init_method` names, and gives the agent its view of it."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self
from urllib.parse import parse_qsl, urlparse
from weakref import WeakKeyDictionary

import torch.distributed as dist

from farcall import _native

__all__ = ["Meeting", "locate"]

# How long one operation on a TCP store may take. The agent tries again after a failure.
_OPERATION = timedelta(seconds=30)
_PROBE_SECONDS = 2
# The port of each meeting whose store this process serves.
_hosted: "WeakKeyDictionary[Meeting, int]" = WeakKeyDictionary()


class Meeting:
    """A store as the agent uses it: opened when first needed, and again after a failure, which raises OSError."""

    def __init__(self, opener: Callable[[], dist.Store], host: str | None) -> None:
        self.host = host
        self._opener: Callable[[], dist.Store] | None = opener
        self._store: dist.Store | None = None

    @classmethod
    def at(cls, store: dist.Store) -> Self:
        """A meeting at a store that is open already."""
        inner = store
        while isinstance(inner, dist.PrefixStore):
            inner = inner.underlying_store
        return cls(lambda: store, inner.host if isinstance(inner, dist.TCPStore) else None)

    @classmethod
    def over_tcp(cls, host: str, port: int) -> Self:
        """A meeting at a TCP store that another process hosts."""

        def connect() -> dist.Store:
            # torch's client would wait for the server deaf to Ctrl-C, and fill the log meanwhile.
            try:
                socket.create_connection((host, port), _PROBE_SECONDS).close()
            except OSError as error:
                raise OSError(f"nothing answers at {host}:{port}: {error}") from None
            return dist.TCPStore(host, port, timeout=_OPERATION)

        return cls(connect, host)

    def open(self) -> dist.Store:
        if self._opener is None:
            raise OSError("the store is closed")
        if self._store is None:
            self._store = self._opener()
        return self._store

    def wait_until_open(self, limit: timedelta) -> dist.Store:
        end = time.monotonic() + limit.total_seconds()
        while True:
            try:
                return self.open()
            except OSError as error:
                if time.monotonic() > end:
                    raise RuntimeError(f"no store has opened within {limit}: {error}") from None
            time.sleep(0.05)

    def close(self) -> None:
        """Let go of the store, which frees its port if this process hosts it and nothing else uses it."""
        self._opener = self._store = None
        _hosted.pop(self, None)

    @contextmanager
    def _using(self) -> Iterator[dist.Store]:
        try:
            yield self.open()
        except dist.DistError as error:
            self._store = None
            raise OSError(str(error).partition("\n")[0]) from None

    def get(self, key: str) -> bytes | None:
        with self._using() as store:
            return store.get(key) if store.check([key]) else None

    def set(self, key: str, value: bytes) -> None:
        with self._using() as store:
            store.set(key, value)  # type: ignore[arg-type]

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        with self._using() as store:
            return store.compare_set(key, expected or b"", value) == value  # type: ignore[arg-type]


def _sockets_on(port: int) -> Iterator[socket.socket]:
    """This process's sockets that have `port` at their own end, each borrowed until the next is asked for."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            # With this type Python leaves the descriptor's blocking mode alone, whatever its default timeout.
            borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        except OSError:
            continue
        try:
            if borrowed.family in (socket.AF_INET, socket.AF_INET6) and borrowed.getsockname()[1] == port:
                yield borrowed
        except OSError:
            pass  # another thread has closed it
        finally:
            borrowed.detach()


def _release_ports_in_child() -> None:
    """A child has no thread to serve a store, and would only keep a restarted rank 0 from its port."""
    for port in _hosted.values():
        for inherited in _sockets_on(port):
            with open(os.devnull, "rb") as inert:
                os.dup2(inert.fileno(), inherited.fileno(), inheritable=False)
    _hosted.clear()


os.register_at_fork(after_in_child=_release_ports_in_child)


def _names_another_interface(options: object) -> bool:
    """Whether the worker is told to be reachable from other hosts, which must then reach the store too."""
    listen, advertise = (
        getattr(options, name, None) or os.environ.get(f"FARCALL_{name.upper()}", "")
        for name in ("listen", "advertise")
    )
    hosts = [re.sub(r"^\[(.*)\].*|^([^:]*):[^:]*$", r"\1\2", address.strip()) for address in (listen, advertise)]
    by_name = not hosts[0] and os.environ.get("TP_SOCKET_IFNAME", "") not in ("", "lo")
    return by_name or any(host and not _native.is_loopback_name(host) for host in hosts)


def _loopback_listener(host: str, port: int) -> int | None:
    """A descriptor for the store to listen on, unless this process serves one there already, which torch shares."""
    if any(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) for found in _sockets_on(port)):
        return None
    address, family = (host, socket.AF_INET6) if ":" in host else (socket.gethostbyname(host), socket.AF_INET)
    return socket.create_server((address, port), family=family, backlog=4096).detach()


def _host_store(host: str, port: int, loopback_only: bool) -> dist.Store:
    """Serve a store, or share the one that a process group in this process serves on that port."""
    try:
        return dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=_OPERATION,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=_loopback_listener(host, port) if loopback_only else None,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )
    except (dist.DistError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(
            f"rank 0 cannot host the store at {host}:{port}: {cause}. "
            "If that says Address already in use, another program or another rank 0 has the port: choose a free one"
        ) from None


def _variable(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise ValueError(f"init_method env://: environment variable {name} expected, but not set")


def _number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {text!r}") from None


def _launcher_hosts(port: int) -> bool:
    """torchrun's store is on rank 0's host and on every address there, so the port alone tells."""
    return os.environ.get("MASTER_PORT") == str(port) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def locate(
    init_method: str, rank: int, world_size: int | None, options: object = None
) -> tuple[Meeting, int, int | None]:
    """The meeting, and the rank and world size once the URL and the launcher have had their say.

    A launcher's WORLD_SIZE counts only if the rank comes from it too: with a rank and no size, the group is dynamic.
    """
    url = urlparse(init_method)
    query = dict(parse_qsl(url.query))
    if world_size is None and "world_size" in query:
        world_size = _number("world_size", query["world_size"])
    if rank == -1 and "rank" in query:
        rank = _number("rank", query["rank"])
    elif rank == -1 and url.scheme == "env":
        rank = _number("RANK", _variable("RANK"))
        if world_size is None and os.environ.get("WORLD_SIZE"):
            world_size = _number("WORLD_SIZE", os.environ["WORLD_SIZE"])
    elif rank == -1:
        raise ValueError(f"init_method {init_method}: rank parameter missing; pass a rank to init_rpc")
    if not 0 <= rank < (world_size or 1 << 16):
        raise ValueError(f"rank {rank} is not valid: it must be at least 0 and below {world_size or 1 << 16}")

    if url.scheme == "env":
        host, port = _variable("MASTER_ADDR"), _number("MASTER_PORT", _variable("MASTER_PORT"))
    elif url.scheme == "tcp" and url.hostname and url.port is not None:
        host, port = url.hostname, url.port
    elif url.scheme == "tcp":
        raise ValueError(f"init_method {init_method}: host or port number missing; write tcp://HOST:PORT")
    elif url.scheme == "file":
        # Told the size, the store would delete its file when that many have left, even under the next group.
        return Meeting.at(dist.FileStore(url.path, -1)), rank, world_size
    else:
        bare = url._replace(query="&".join(f"{k}={v}" for k, v in query.items() if k not in ("rank", "world_size")))
        return Meeting.at(next(dist.rendezvous(bare.geturl(), rank, world_size or -1))[0]), rank, world_size
    if not 0 < port < 1 << 16:
        raise ValueError(f"the store's port must be from 1 to 65535, not {port}")
    if rank != 0 or _launcher_hosts(port):
        return Meeting.over_tcp(host, port), rank, world_size
    loopback_only = _native.is_loopback_name(host) and not _names_another_interface(options)
    meeting = Meeting.at(_host_store(host, port, loopback_only))
    _hosted[meeting] = port
    return meeting, rank, world_size
