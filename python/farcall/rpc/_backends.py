"""The two built-in backends. They register like any other."""

from datetime import timedelta
from functools import cached_property
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore
from torch.distributed.constants import default_pg_timeout

from farcall import _native
from farcall._base.defaults import DEFAULT_INIT_METHOD, DEFAULT_THREADS, DEFAULT_TIMEOUT
from farcall._joining.devices import check_device_maps, present_devices
from farcall._joining.store import GroupStore
from farcall.rpc._agent import Config, RpcAgent
from farcall.rpc._options import RpcBackendOptions, TensorPipeRpcBackendOptions, as_device
from farcall.rpc.backend_registry import _backends, register_backend

__all__ = ["FarcallAgent", "LocalRpcBackendOptions"]


def _check_options(options: object, expected: type[RpcBackendOptions]) -> None:
    if not isinstance(options, expected):
        raise TypeError(
            f"`rpc_backend_options` must be a `{expected.__name__}` for this backend, not a `{type(options).__name__}`"
        )


class FarcallAgent(RpcAgent):
    """A worker that meets its peers at a store, and reaches them by farcall's transports. A client has no rank."""

    def __init__(
        self,
        store: GroupStore | Store,
        name: str,
        rank: int | None,
        world_size: int | None,
        rpc_backend_options: TensorPipeRpcBackendOptions,
    ) -> None:
        options = self._options = rpc_backend_options
        _check_options(options, TensorPipeRpcBackendOptions)
        self._group_store = store if isinstance(store, GroupStore) else GroupStore.wrapping(store)
        devices = [str(as_device(device)) for device in options.devices]
        device_maps = {
            callee: [(str(as_device(source)), str(as_device(target))) for source, target in device_map.items()]
            for callee, device_map in options.device_maps.items()
        }
        self._config = Config(
            name,
            rank,
            world_size,
            options.rpc_timeout,
            options.num_worker_threads,
            drops_abandoned_calls=bool(getattr(options, "drop_abandoned_calls", False)),
            store_host=self._group_store.host,
            listen=options.listen,
            advertise=options.advertise,
            peer_timeout=options.peer_timeout,
            transports=options._transports,
            channels=options._channels,
            devices=_native.declare_devices(name, devices, device_maps, present_devices),
            device_maps=device_maps,
        )
        self._core = _native.join(self._config, self._group_store)
        try:
            check_device_maps(self._core, self._core.worker(None)[0])
        except BaseException:
            self._core.exit("stop", 0, None).finish()
            raise

    def close(self) -> None:
        vars(self).pop("store", None)
        self._group_store.close()

    # The rest is for programs written for torch, which reach this class as `TensorPipeAgent`.

    @cached_property
    def store(self) -> Store:
        """A part of the group's store for the program's own keys."""
        store = self._group_store.open()
        if isinstance(store, TCPStore):
            # A connection serves one operation at a time, and the program's may wait for long.
            store = TCPStore(
                store.host, store.port, timeout=timedelta(seconds=self._core.timeout) or default_pg_timeout
            )
        return PrefixStore("farcall_program", store)

    @property
    def is_static_group(self) -> bool:
        return self._config.world_size is not None

    def get_metrics(self) -> dict[str, str]:
        return self.get_debug_info()

    def _get_backend_options(self) -> TensorPipeRpcBackendOptions:
        return self._options


class LocalRpcBackendOptions(RpcBackendOptions):
    """The options of `BackendType.LOCAL`, which has no use for `init_method`."""

    def __init__(
        self,
        *,
        num_worker_threads: int = DEFAULT_THREADS,
        rpc_timeout: float = DEFAULT_TIMEOUT,
        init_method: str = DEFAULT_INIT_METHOD,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads


def _start_local(store: object, name: str, rank: int, world_size: int | None, rpc_backend_options: Any) -> RpcAgent:
    _check_options(rpc_backend_options, LocalRpcBackendOptions)
    if rank > 0 or (world_size or 1) != 1:
        raise ValueError(f"the LOCAL backend serves a group of one, not rank {rank} of {world_size}")
    return RpcAgent(name, [name], rpc_backend_options)


def _options_handler(kind: type[RpcBackendOptions]) -> Any:
    return lambda rpc_timeout, init_method, **rest: kind(rpc_timeout=rpc_timeout, init_method=init_method, **rest)


_default = register_backend("FARCALL", _options_handler(TensorPipeRpcBackendOptions), FarcallAgent)
_backends["TENSORPIPE"] = _default
register_backend("LOCAL", _options_handler(LocalRpcBackendOptions), _start_local)
