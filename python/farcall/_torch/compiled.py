"""What compiled code needs. Nothing here imports torch's compiler, which takes seconds."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch

from farcall._torch.lookup import field, find

__all__ = [
    "ScriptFunction",
    "ScriptMethod",
    "ScriptModule",
    "is_operator",
    "load_script",
    "may_compile_autograd",
    "reduce_compiled",
    "without_compiled_autograd",
    "wrap_script_module",
]

_COMPILED = "sending what torch.compile returns"
_SCRIPTS = "sending TorchScript"

ScriptFunction = find("torch._C.ScriptFunction", _SCRIPTS)
ScriptMethod = find("torch._C.ScriptMethod", _SCRIPTS)
ScriptModule = find("torch.jit._script.ScriptModule", _SCRIPTS)
load_script = find("torch.jit._serialization.load", _SCRIPTS)
wrap_script_module = find("torch.jit._recursive.wrap_cpp_module", _SCRIPTS)
_OPERATORS = [find(f"torch._ops.{name}", "sending torch.ops") for name in ("OpOverload", "OpOverloadPacket")]
_is_dynamic = field("torch._dynamo.eval_frame.OptimizeContext._dynamic", _COMPILED)


def is_operator(value: object) -> bool:
    """Whether `value` is one of `torch.ops`, where its text is its path."""
    return any(kind in _OPERATORS for kind in type(value).__mro__)


def reduce_compiled(function: FunctionType) -> Any:
    """How to make again what `torch.compile` or `torch.compiler.disable` returned, or NotImplemented for any other."""
    marks = vars(function)
    # A decorator above those copies their marks to a function of its own. torch 2.8 does not mark whose they are.
    is_dynamos = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    marked = marks.get("_torchdynamo_wrapper_id", id(function) if is_dynamos else None)
    if marked != id(function) or "_torchdynamo_orig_callable" not in marks:
        return NotImplemented
    original = marks["_torchdynamo_orig_callable"]
    if marks.get("_torchdynamo_disable"):
        return torch.compiler.disable, (original, marks.get("_torchdynamo_disable_recursive", True))
    context = inspect.getclosurevars(function).nonlocals["self"]
    # The context's own pickle forgets these options.
    options = {"dynamic": _is_dynamic(context), "compiler_config": context.compiler_config}
    if hasattr(context, "fullgraph"):
        options["fullgraph"] = context.fullgraph
    kind, arguments, _ = context.__reduce__()
    return _compile, (kind, arguments, options, original)


def _compile(kind: Any, arguments: tuple[Any, ...], options: dict[str, Any], original: object) -> Any:
    return kind(*arguments, **options)(original)


_AUTOGRAD = "torch._dynamo.compiled_autograd"
_disabling = threading.Lock()
_disabled = ExitStack()
_disablers = 0


def may_compile_autograd() -> bool:
    return _disablers > 0 or getattr(sys.modules.get(_AUTOGRAD), "compiled_autograd_enabled", False)


@contextmanager
def without_compiled_autograd() -> Iterator[None]:
    """The setting is the whole process's, so it comes back when the last thread leaves such a block."""
    global _disablers
    with _disabling:
        if not _disablers:
            _disabled.enter_context(find(f"{_AUTOGRAD}._disable", "backward passes under compiled autograd")())
        _disablers += 1
    try:
        yield
    finally:
        with _disabling:
            _disablers -= 1
            if not _disablers:
                _disabled.close()
