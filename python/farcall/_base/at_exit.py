"""Runs a function as the interpreter exits, after those that the program has registered with `atexit` at any time.

`atexit` calls all of its functions, and only then lets go of them, while the interpreter is still whole.
"""

import atexit
import sys
from collections.abc import Callable
from typing import Any

__all__ = ["after_exit_functions"]


class _Last:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._is_exiting = False
        self._multiprocessing: Any = None

    def __call__(self) -> None:
        self._is_exiting = True
        # multiprocessing joins its children at exit, and they may be waiting for `function`. So it is put off.
        util: Any = sys.modules.get("multiprocessing.util")
        if util is not None and not util._exiting:
            self._multiprocessing, util._exiting = util, True

    def __del__(self) -> None:
        if not self._is_exiting:
            return
        try:
            self._function()
        finally:
            if self._multiprocessing is not None:
                self._multiprocessing._exiting = False
                self._multiprocessing._exit_function()


def after_exit_functions(function: Callable[[], None]) -> None:
    atexit.register(_Last(function))
