"""Runs a function as the interpreter exits, after those that the program has registered with `atexit` at any time.

`atexit` calls all of its functions, and only then lets go of them, while the interpreter is still whole.
"""

import atexit
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

__all__ = ["after_exit_functions"]

# Seconds for which an exit function may wait for a child, before that is taken to be waiting for this process.
_PATIENCE = 2


def _run_before_long_waits(function: Callable[[], None], frame: FrameType, event: str, argument: object) -> None:
    """A profile function, which sees an exit function begin to wait for a child that it has not just started."""
    if event != "call" or frame.f_code not in (BaseProcess.join.__code__, subprocess.Popen.wait.__code__):
        return
    is_by_run = frame.f_back is not None and frame.f_back.f_globals is vars(subprocess)
    if is_by_run or frame.f_locals["timeout"] is not None:
        return
    child = frame.f_locals["self"]
    if isinstance(child, BaseProcess):
        child.join(_PATIENCE)
        has_ended = child.exitcode is not None
    else:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_PATIENCE)
        has_ended = child.returncode is not None
    if not has_ended:
        function()


class _Last:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._watch = partial(_run_before_long_waits, function)
        self._is_exiting = False
        self._multiprocessing: Any = None

    def __call__(self) -> None:
        self._is_exiting = True
        # multiprocessing joins its children at exit, and they may be waiting for `function`. So it is put off.
        util: Any = sys.modules.get("multiprocessing.util")
        if util is not None and not util._exiting:
            self._multiprocessing, util._exiting = util, True
        if sys.getprofile() is None:
            sys.setprofile(self._watch)

    def __del__(self) -> None:
        if not self._is_exiting:
            return
        try:
            if sys.getprofile() is self._watch:
                sys.setprofile(None)
            self._function()
        finally:
            if self._multiprocessing is not None:
                self._multiprocessing._exiting = False
                self._multiprocessing._exit_function()


def after_exit_functions(function: Callable[[], None]) -> None:
    """`function` runs earlier too, if an exit function waits long for a child, which may be waiting for it."""
    atexit.register(_Last(function))
