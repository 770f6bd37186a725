"""The public names of the installed farcall, and their parameters."""

import importlib
import inspect
from inspect import Parameter

MODULES = ["rpc", "rpc.functions", "rpc.backend_registry", "autograd", "optim", "nn", "channels", "serialization"]
MODULES += ["weights"]
POSITIONAL = {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL"}
VARIADIC = {"VAR_POSITIONAL", "VAR_KEYWORD"}


def public_names():
    """Each name in an `__all__` and each public member of such a class, with its `parameters`."""
    found = {}
    for module in map(importlib.import_module, ["farcall", *(f"farcall.{name}" for name in MODULES)]):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(value)
            members = dir(value) if inspect.isclass(value) else []
            for member in members:
                if not member.startswith("_"):
                    found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(value, member, None))
    return found


def parameters(value):
    """Each as [name, kind, whether it has a default]. None if Python cannot tell, or if it is Python's own method."""
    # What Python says of those changes from one version to the next.
    if inspect.ismethoddescriptor(value) and getattr(value, "__objclass__", None) is BaseException:
        return None
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, each.default is not Parameter.empty] for each in signature.parameters.values()]


def accepts(new, old):
    """Whether every call that fits the parameters `old` fits `new`."""
    if old is None or new is None:
        return True
    names_stay = {name for name, _, _ in old} <= {name for name, _, _ in new}
    order_stays = _positional(new)[: len(_positional(old))] == _positional(old)
    return names_stay and order_stays and _required(new) <= _required(old)


def _positional(parameters):
    return [(name, kind) for name, kind, _ in parameters if kind in POSITIONAL]


def _required(parameters):
    return {name for name, kind, has_default in parameters if not has_default and kind not in VARIADIC}
