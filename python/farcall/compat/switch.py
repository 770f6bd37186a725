"""The switch, which makes torch's RPC names resolve to farcall.

1. `import torch` runs to its end on torch's own modules. Only then are the names rebound (see `rebind`).
2. farcall's modules import torch, and the stand-ins import farcall's modules. So the rebinding waits for the
   outermost import of either to end, and never meets a module that is half loaded.
3. A forked child inherits the switch. Any other Python child finds `SWITCH_VARIABLE` set, on which the
   `farcall_switch.pth` file in site-packages calls `follow_variable` before the program starts.
"""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType

from farcall._torch.switched import is_torchs_rpc_running
from farcall.compat.loaders import alias_spec, wrap_loading
from farcall.compat.rebind import PATCHES, rebind_loaded_modules, stand_in_for

__all__ = ["SWITCH_VARIABLE", "follow_variable", "install"]

SWITCH_VARIABLE = "FARCALL_SWITCH"
_ON = ("1", "true", "yes", "on", "y", "t")
_OFF = ("0", "false", "no", "off", "n", "f", "")


class _Nesting(threading.local):
    depth = 0


class _Switch:
    """An import finder. It watches for torch to load, and afterwards serves the parts of torch that load late."""

    def __init__(self) -> None:
        self._is_applied = False
        self._torch_loaded = False
        self._nesting = _Nesting()

    def apply(self) -> None:
        if self._is_applied:
            return
        self._is_applied = True
        try:
            rebind_loaded_modules()
        except BaseException:
            self._is_applied = False
            raise

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._is_applied:
            if name != "torch" and not name.startswith("farcall."):
                return None
            around = partial(self._apply_afterwards, name)
        elif ours := stand_in_for(name):
            return alias_spec(name, ours)
        elif name in PATCHES:
            around = partial(self._patch_afterwards, name)
        else:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader is not None:
                    wrap_loading(spec, around)
                return spec
        return None

    @contextmanager
    def _apply_afterwards(self, name: str) -> Iterator[None]:
        self._nesting.depth += 1
        try:
            yield
            self._torch_loaded |= name == "torch"
        finally:
            self._nesting.depth -= 1
            # Also after a failed import of a farcall module: torch has loaded, and must not stay unswitched.
            if self._nesting.depth == 0 and self._torch_loaded:
                self.apply()

    @contextmanager
    def _patch_afterwards(self, name: str) -> Iterator[None]:
        yield
        PATCHES[name](sys.modules[name])


_switch = _Switch()


def install() -> None:
    """Make torch's RPC, distributed autograd, `DistributedOptimizer` and `RemoteModule` resolve to farcall's.

    It holds for this process and for every Python process that it starts, and does not import torch. Call it
    before or after `import torch`, as often as you like, but before the program's own `from torch.distributed
    import rpc` and the like: a name that is already bound keeps its value.

    Raises:
        RuntimeError: torch's own RPC is running in this process.
    """
    if _switch not in sys.meta_path:
        if is_torchs_rpc_running():
            raise RuntimeError("torch's own RPC is already running: call farcall.install() before init_rpc")
        sys.meta_path.insert(0, _switch)
    if sys.modules.get("torch"):
        _switch.apply()
    os.environ[SWITCH_VARIABLE] = "1"


def follow_variable() -> None:
    """`install` if `SWITCH_VARIABLE` says so. It runs as Python starts, so it does without the native module."""
    value = os.environ.get(SWITCH_VARIABLE, "")
    word = value.strip().strip("\"'").strip().lower()
    if word in _ON:
        install()
    elif word not in _OFF:
        # Python would print an exception and go on, so the program would run on torch's RPC after all.
        advice = "1, true, yes or on, or else 0, false, no or off"
        print(f"farcall: {SWITCH_VARIABLE} must be {advice}, not {value!r}", file=sys.stderr, flush=True)
        os._exit(2)
