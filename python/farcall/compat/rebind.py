"""Which of torch's names the switch rebinds, and to what. Nothing here runs until torch has loaded."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, get_origin

from farcall._torch import switched

__all__ = ["PATCHES", "rebind_loaded_modules", "stand_in_for"]

_RPC = "torch.distributed.rpc"
_OUR_RPC = "farcall.compat.rpc"
_RPC_SUBMODULES = ("api", "constants", "internal", "options", "rref_proxy", "server_process_global_profiler")

# Programs reach these as attributes after a bare `import torch`, so they are bound at once.
_EAGER = {
    switched.NATIVE_RPC: f"{_OUR_RPC}.native",
    switched.NATIVE_AUTOGRAD: "farcall.compat.autograd",
    "torch.distributed.autograd": "farcall.compat.autograd",
    _RPC: _OUR_RPC,
    f"{_RPC}.backend_registry": "farcall.rpc.backend_registry",
    f"{_RPC}.functions": "farcall.rpc.functions",
    **{f"{_RPC}.{name}": f"{_OUR_RPC}.{name}" for name in _RPC_SUBMODULES},
}
# Their packages are slow to import and most programs never do, so these wait to be asked for.
_ON_DEMAND = {
    "torch.distributed.optim.optimizer": "farcall.compat.optimizer",
    "torch.distributed.nn.api.remote_module": "farcall.compat.remote_module",
}


def stand_in_for(name: str) -> str | None:
    """The farcall module that an import of `name` must give, if any."""
    if name.startswith(f"{_RPC}.") and name not in _EAGER:
        # Found through its parent's path, such a module would run a second time under torch's name.
        ours = _OUR_RPC + name.removeprefix(_RPC)
        return ours if find_spec(ours) else None
    return _EAGER.get(name) or _ON_DEMAND.get(name)


def _rpc() -> Any:
    return import_module(_OUR_RPC)


def _is_rref_annotation(annotation: object) -> bool:
    if annotation is _rpc().RRef:
        raise RuntimeError("TorchScript needs the type that an RRef holds, as in RRef[Tensor]")
    return get_origin(annotation) is _rpc().RRef


def _is_rref(value: object) -> bool:
    return isinstance(value, _rpc().PyRRef)


def _patch_futures(module: Any) -> None:
    futures = import_module("farcall.compat.futures")
    module.wait_all, module.collect_all = futures.wait_all, futures.collect_all


def _patch_jit_internals(module: Any) -> None:
    module.RRef, module.PyRRef = _rpc().RRef, _rpc().PyRRef
    module.is_rref, module.is_rref_instance = _is_rref_annotation, _is_rref


def _patch_jit_annotations(module: Any) -> None:
    # A torch without RPC never defines these, yet uses them on every script once `rpc.is_available()` says yes.
    module.RRef, module.is_rref = _rpc().RRef, _is_rref_annotation
    module.RRefType = import_module("torch").RRefType


def _patch_data_parallel(module: Any) -> None:
    module.RRef, module.RPC_AVAILABLE = _rpc().RRef, True


def _patch_sharded_tensor(module: Any) -> None:
    module.rpc = _rpc()


def _patch_optim(module: Any) -> None:
    module.DistributedOptimizer = import_module("torch.distributed.optim.optimizer").DistributedOptimizer


def _patch_nn(module: Any) -> None:
    module.RemoteModule = import_module("torch.distributed.nn.api.remote_module").RemoteModule


# torch's modules that keep a copy of an RPC name, or leave it out when torch has no RPC. Each is patched when
# the switch is thrown, or as soon as it loads.
PATCHES: dict[str, Callable[[Any], None]] = {
    "torch.futures": _patch_futures,
    switched.JIT_INTERNALS: _patch_jit_internals,
    "torch.jit.annotations": _patch_jit_annotations,
    "torch.nn.parallel.distributed": _patch_data_parallel,
    **dict.fromkeys(switched.SHARDED_TENSOR, _patch_sharded_tensor),
    "torch.distributed.optim": _patch_optim,
    "torch.distributed.nn": _patch_nn,
}


def rebind_loaded_modules() -> None:
    """Point every RPC name in the part of torch that has loaded at farcall."""
    import_module("torch.distributed")
    wanted = _EAGER | {name: ours for name, ours in _ON_DEMAND.items() if name in sys.modules}
    # Everything is imported before anything is rebound, so that a failure leaves torch as it was.
    stand_ins = {name: import_module(ours) for name, ours in wanted.items()}
    for name in [name for name in sys.modules if name.startswith(f"{_RPC}.")]:
        del sys.modules[name]
    for name, module in stand_ins.items():
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
    for name, patch in PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])
