"""Stands in for `torch.distributed.rpc.internal`."""

import pickle
from enum import Enum

from farcall.compat.assignable import give_properties, pickler_setting
from farcall.serialization import Pickler
from farcall.serialization._override import Call as PythonUDF
from farcall.serialization._pickling import REDUCERS, Reducer

__all__ = ["PythonUDF", "RPCExecMode", "deserialize", "serialize"]


class RPCExecMode(Enum):
    """The ways to make a call."""

    SYNC = "sync"
    ASYNC = "async"
    ASYNC_JIT = "async_jit"
    REMOTE = "remote"


class _InternalRPCPickler(Pickler):
    """Subclasses edit `_dispatch_table`, which maps exact types to their reducers."""

    def _register_reducer(self, obj_class: type, reducer: Reducer) -> None:
        self._reducers.setdefault(obj_class, reducer)


# What is registered with this one applies to every message, as it does in torch.
_internal_rpc_pickler = _InternalRPCPickler()
_internal_rpc_pickler._reducers = _internal_rpc_pickler._dispatch_table.maps[0] = REDUCERS
serialize = _internal_rpc_pickler.serialize
deserialize = _internal_rpc_pickler.deserialize
give_properties(
    __name__,
    _pickler=pickler_setting("new_pickler", pickle.Pickler),
    _unpickler=pickler_setting("new_unpickler", pickle.Unpickler),
)


def _build_rpc_profiling_key(exec_type: RPCExecMode, func_name: str, caller: str, callee: str) -> str:
    return f"rpc_{exec_type.value}#{func_name}({caller} -> {callee})"
