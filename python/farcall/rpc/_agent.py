"""The object that a backend starts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from farcall import _hooks, _native
from farcall._base.defaults import DEFAULT_THREADS
from farcall._base.worker_info import Target, WorkerInfo
from farcall.channels._adapters import Adapter
from farcall.channels._registry import registered
from farcall.rpc._options import RpcBackendOptions
from farcall.serialization._main import note_definitions

__all__ = ["Config", "RpcAgent"]


@dataclass
class Config:
    """What the native agent starts with."""

    name: str
    rank: int | None
    world_size: int | None
    timeout: float
    threads: int = DEFAULT_THREADS
    drops_abandoned_calls: bool = False
    store_host: str | None = None
    listen: str | None = None
    advertise: str | None = None
    peer_timeout: float | None = None
    transports: list[str] | None = None
    channels: list[str] | None = None
    extra_channels: list[Adapter] = field(default_factory=registered)
    devices: list[str] = field(default_factory=list)
    device_maps: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    definitions: list[str] = field(default_factory=note_definitions)

    def __post_init__(self) -> None:
        _hooks.connect()


class RpcAgent:
    """One worker of one group.

    A backend of your own subclasses this and supplies only delivery: `send` takes bytes to another worker, where the
    backend passes them to `deliver`, reliably and in order. Calls, references, autograd and shutdown then work as on
    the built-in backend.
    """

    _config: Config
    _core: _native.Agent

    def __init__(self, name: str, workers: Sequence[str], options: RpcBackendOptions) -> None:
        """Start the worker `name` of the group whose names, by rank, are `workers`."""
        if name not in workers:
            raise ValueError(f"{name!r} is not one of the workers {list(workers)}")
        threads = getattr(options, "num_worker_threads", DEFAULT_THREADS)
        drops = bool(getattr(options, "drop_abandoned_calls", False))
        self._config = Config(name, workers.index(name), len(workers), options.rpc_timeout, threads, drops)
        self._core, self._inlet = _native.carry(self._config, list(workers), self.send)

    def send(self, rank: int, data: bytes) -> None:
        """Take `data` to the worker of `rank`. It is called on one thread for each peer, and may block.

        If it raises, that peer is lost.
        """
        raise NotImplementedError(f"{type(self).__name__} must override send to have peers")

    def deliver(self, rank: int, data: bytes) -> None:
        """Hand in bytes that the worker of `rank` sent. They may be split or joined in any way."""
        self._inlet.deliver(rank, data)

    def lose(self, rank: int) -> None:
        """Say that nothing more will come from the worker of `rank`."""
        self._inlet.lose(rank)

    def close(self) -> None:
        """Override this to free the backend's resources. It is called once, when the worker has shut down."""

    def get_worker_info(self, worker: Target | None = None) -> WorkerInfo:
        """A worker by name or rank, or this one."""
        return WorkerInfo(*self._core.worker(worker))

    def get_worker_infos(self) -> list[WorkerInfo]:
        """The members that are not known to be gone, by rank."""
        return [WorkerInfo(*member) for member in self._core.members(False)]

    def get_debug_info(self) -> dict[str, str]:
        """Some counts, under torch's names for them."""
        status = self._status()
        counts = {
            "agent.thread_pool_size": self._config.threads,
            "agent.num_idle_threads": max(0, self._config.threads - len(status["running"])),
            "agent.client_active_calls": len(status["outgoing"]),
            "agent.server_active_calls": len(status["running"]),
        }
        return {name: str(count) for name, count in counts.items()}

    def _status(self) -> Any:
        return json.loads(self._core.status())

    def _get_device_map(self, worker: WorkerInfo) -> dict[torch.device, torch.device]:
        pairs = self._config.device_maps.get(worker.name, [])
        return {torch.device(source): torch.device(target) for source, target in pairs}
