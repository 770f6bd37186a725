"""A module that lives on another worker."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import nn

from farcall import rpc
from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._base.errors import RpcError
from farcall._torch.tensors import map_only
from farcall.serialization._pickling import REDUCERS

__all__ = ["GATHERING", "RemoteModule"]

# Within `farcall.nn.state_dict`: what a RemoteModule does when its parent asks for its state.
GATHERING: ContextVar[Callable[..., Any] | None] = ContextVar("GATHERING", default=None)

# What these would change or list is not here, so the base class's would silently do nothing.
_REFUSED = """
    add_module apply bfloat16 buffers children cpu cuda double extra_repr float half ipu load_state_dict modules
    named_children register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_parameter requires_grad_ share_memory to type xpu zero_grad
""".split()  # noqa: SIM905


def _refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    instead = {
        "parameters": "remote_parameters",
        "state_dict": "farcall.nn.state_dict",
        "load_state_dict": "farcall.nn.load_state_dict",
    }
    advice = f" Please use ``{instead[name]}`` instead." if name in instead else ""
    raise ValueError(f"Method ``{name}`` not supported for RemoteModule.{advice}")


def _create(make: Callable[..., nn.Module], args: Any, kwargs: Any, device: str) -> nn.Module:
    module = make(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(
            f"Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, not of {type(module)}"
        )
    return module.to(device)


def _forward(module: nn.Module, device: str, mapped: bool, /, *args: Any, **kwargs: Any) -> Any:
    if device == "cpu":
        return module(*args, **kwargs)
    args, kwargs = map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    output = module(*args, **kwargs)
    return output if mapped else map_only(torch.Tensor, torch.Tensor.cpu, output)


def _parameters(module: nn.Module, recurse: bool) -> list[rpc.RRef[nn.Parameter]]:
    return [rpc.RRef(parameter) for parameter in module.parameters(recurse)]


def _train(module: nn.Module, mode: bool) -> None:
    module.train(mode)


def _call(reference: rpc.PyRRef[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return reference._call(UNSET_TIMEOUT, function, *args, **kwargs)


def _start(reference: rpc.PyRRef[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return reference._start(UNSET_TIMEOUT, function, *args, **kwargs)


class RemoteModule(nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker, and stands for it here. It can be sent to other workers.

    As a layer of a local model it runs `forward`, `train` and `eval` on its owner. The parent's `parameters`, `to` and
    the like pass it by. On the module itself those raise: use `remote_parameters` and `get_module_rref`.

    Args:
        remote_device: `"WORKER/DEVICE"`, `"rank:N/DEVICE"`, or the worker alone for its CPU. Inputs are moved to that
            device, and outputs come back on the CPU unless there is a device map for the worker.

    Attributes:
        forward: Runs the module and returns its output.
        forward_async: Starts it and returns a future.
    """

    on: str | int
    device: str
    module_rref: rpc.PyRRef[nn.Module]
    forward_async: Callable[..., rpc.Future[Any]]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        on, device = _parse(remote_device)
        self._stand_for(on, device, rpc.remote(on, _create, (module_cls, args or (), kwargs or {}, device)))

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: rpc.PyRRef[nn.Module]) -> "RemoteModule":
        """A RemoteModule for a module that exists already."""
        return _restore(RemoteModule, *_parse(remote_device), module_rref, True)

    def _stand_for(self, on: str | int, device: str, module_rref: rpc.PyRRef[nn.Module]) -> None:
        super().__init__()
        self.on, self.device, self.module_rref = on, device, module_rref
        self.is_device_map_set = bool(this_worker.agent()._get_device_map(module_rref.owner()))
        self.is_scriptable = False
        # Programs written for torch find these two on the instance. They do not refer to it, so it makes no cycle.
        self.forward_async = partial(_start, module_rref, _forward, device, self.is_device_map_set)
        self.forward = partial(_call, module_rref, _forward, device, self.is_device_map_set)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        REDUCERS[cls] = _reduce

    def remote_parameters(self, recurse: bool = True) -> list[rpc.PyRRef[nn.Parameter]]:
        """References to the module's parameters, for a DistributedOptimizer."""
        return _call(self.module_rref, _parameters, recurse)  # type: ignore[no-any-return]

    def get_module_rref(self) -> rpc.PyRRef[nn.Module]:
        """A reference to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the module on its owner, wait for that, and return this stand-in."""
        _call(self.module_rref, _train, mode)
        self.training = mode
        return self

    def state_dict(*args: Any, **kwargs: Any) -> Any:
        gather = GATHERING.get()
        return _refuse("state_dict") if gather is None else gather(*args, **kwargs)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[Any]:
        # Only a parent passes a memo.
        if memo is None:
            _refuse("named_modules")
        return super().named_modules(memo, prefix, remove_duplicate)  # type: ignore[no-any-return]

    # DistributedDataParallel asks each layer of a model for its own, without recursion.
    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        return _refuse("named_parameters") if recurse else iter(())

    def named_buffers(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        return _refuse("named_buffers") if recurse else iter(())

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        return self

    def __repr__(self) -> str:
        return f"RemoteModule({self.module_rref.owner_name()}/{self.device})"

    def __getstate__(self) -> NoReturn:
        raise RpcError("Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when using RPC")


def _parse(remote_device: str) -> tuple[str | int, str]:
    worker, slash, device = remote_device.partition("/")
    if not worker or "/" in device:
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. The valid format is '<workername>/<device>', "
            "where the worker may be given as rank:N, and /cpu may be left out"
        )
    rank = worker.removeprefix("rank:")
    return int(rank) if rank != worker and rank.isdigit() else worker, str(torch.device(device if slash else "cpu"))


def _restore(kind: type[RemoteModule], on: str | int, device: str, module_rref: Any, training: bool) -> RemoteModule:
    module = kind.__new__(kind)
    module._stand_for(on, device, module_rref)
    module.training = training
    return module


def _reduce(module: RemoteModule) -> Any:
    return _restore, (type(module), module.on, module.device, module.module_rref, module.training)


REDUCERS[RemoteModule] = _reduce
for _name in [*_REFUSED, "parameters"]:
    setattr(RemoteModule, _name, staticmethod(partial(_refuse, _name)))
