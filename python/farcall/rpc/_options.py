"""The options of backends."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, SupportsFloat, SupportsIndex

import torch

from farcall._base.defaults import DEFAULT_INIT_METHOD, DEFAULT_THREADS, DEFAULT_TIMEOUT

__all__ = ["RpcBackendOptions", "TensorPipeRpcBackendOptions", "as_device", "check_option_types"]

DeviceLike = int | str | torch.device


class RpcBackendOptions:
    """What every backend is told. Each has a subclass of its own, by which `init_rpc` can tell the backend.

    Attributes:
        rpc_timeout: Seconds that a call may take unless it says otherwise, or 0 for no limit.
        init_method: The URL of the store where the workers meet: `env://`, `tcp://HOST:PORT` or `file://PATH`.
    """

    rpc_timeout: float
    init_method: str

    def __init__(self, rpc_timeout: float = DEFAULT_TIMEOUT, init_method: str = DEFAULT_INIT_METHOD) -> None:
        if not isinstance(rpc_timeout, Real) or not isinstance(init_method, str):
            raise TypeError(
                "incompatible constructor arguments: rpc_timeout must be a number of seconds and init_method a string, "
                f"not {rpc_timeout!r} and {init_method!r}"
            )
        if not float(rpc_timeout) >= 0:
            raise ValueError(f"rpc_timeout must be non-negative, not {rpc_timeout}")
        self.rpc_timeout = float(rpc_timeout)
        self.init_method = init_method


def check_option_types(options: RpcBackendOptions) -> None:
    """For the built-in backends. It is left to `init_rpc`, since a program may set an attribute at any time before."""

    def check(name: str, kind: Any, expected: str) -> None:
        value = getattr(options, name, None)
        # A string is iterable too.
        if value is not None and (not isinstance(value, kind) or (kind is Iterable and isinstance(value, str))):
            raise TypeError(f"{name} must be {expected}, not {value!r}")

    check("num_worker_threads", SupportsIndex, "an int")
    check("rpc_timeout", SupportsFloat, "a number of seconds")
    check("peer_timeout", SupportsFloat, "a number of seconds")
    check("drop_abandoned_calls", bool, "True or False")
    check("listen", str, "a string such as ':7000'")
    check("advertise", str, "a string such as 'HOST:7000'")
    check("_transports", Iterable, "a list of names")
    check("_channels", Iterable, "a list of names")
    _check_thread_count(getattr(options, "num_worker_threads", DEFAULT_THREADS))


def _check_thread_count(count: Any) -> None:
    if not isinstance(count, SupportsFloat):
        raise TypeError(f"num_worker_threads must be an int, not {count!r}")
    if float(count) < 1:
        raise ValueError(f"num_worker_threads must be positive, not {count}")


def _device_of(option: str, device: DeviceLike) -> torch.device:
    try:
        return as_device(device)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise type(error)(f"{option} holds {device!r}, which is no device: {cause}") from None


def as_device(device: DeviceLike) -> torch.device:
    if isinstance(device, int):
        # torch.device(0) is an error where there is no accelerator, but options are also built on such hosts.
        accelerator = torch.accelerator.current_accelerator()
        return torch.device(accelerator.type if accelerator else "cuda", device)
    device = torch.device(device)
    return torch.device("cpu") if device.type == "cpu" else torch.device(device.type, device.index or 0)


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """The options of the built-in backend, under the name that torch's has.

    Attributes:
        num_worker_threads: How many calls may run at once. One that waits inside farcall does not count.
        device_maps: For each callee's name, the device there for tensors from each device here. See `set_device_map`.
        devices: The accelerators that this worker may use. By default, all that it has.
        listen: `HOST`, `HOST:PORT` or `HOST:FIRST-LAST` to listen on. By default, FARCALL_LISTEN.
        advertise: `HOST` or `HOST:PORT` at which other hosts reach this worker. By default, FARCALL_ADVERTISE.
        peer_timeout: Seconds of silence after which a worker on another host is lost. By default,
            FARCALL_PEER_TIMEOUT, or 30.
        drop_abandoned_calls: Whether a queued call is dropped once it has timed out or its caller is gone.

    `_transports` and `_channels` keep only the transports or channels named, and prefer them in that order.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = DEFAULT_THREADS,
        rpc_timeout: float = DEFAULT_TIMEOUT,
        init_method: str = DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[DeviceLike, DeviceLike]] | None = None,
        devices: Iterable[DeviceLike] | None = None,
        listen: str | None = None,
        advertise: str | None = None,
        peer_timeout: float | None = None,
        drop_abandoned_calls: bool = False,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        _check_thread_count(num_worker_threads)
        self.num_worker_threads = num_worker_threads
        self.listen, self.advertise, self.peer_timeout = listen, advertise, peer_timeout
        self.drop_abandoned_calls = drop_abandoned_calls
        self._transports, self._channels = _transports, _channels
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or [])

    def set_device_map(self, to: str, device_map: Mapping[DeviceLike, DeviceLike]) -> None:
        """Add to the map that says where the tensors of calls to `to` arrive. Results come back by its inverse."""
        if not isinstance(to, str) or not isinstance(device_map, Mapping):
            raise TypeError(f"device_maps takes a worker's name and a dict of devices, not {to!r} and {device_map!r}")
        merged = dict(self.device_maps.get(to, {}))
        for pair in device_map.items():
            source, target = (_device_of("device_maps", device) for device in pair)
            # Two sources with one target are for `init_rpc` to refuse, where programs written for torch expect it.
            if merged.setdefault(source, target) != target:
                raise ValueError(
                    f"`set_device_map` only supports 1-to-1 mapping, but the map for {to} would take {source} to both "
                    f"{merged[source]} and {target}. Give each source one target"
                )
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[DeviceLike]) -> None:
        """Name the accelerators that this worker may use."""
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise TypeError(f"devices must be a list of devices, not {devices!r}")
        self.devices = [_device_of("devices", device) for device in devices]
