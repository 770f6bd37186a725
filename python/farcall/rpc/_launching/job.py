"""What `launch` hands each worker, and its form for one that is not forked."""

import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from farcall.rpc._options import RpcBackendOptions
from farcall.serialization._by_value import ByValuePickler, dumps
from farcall.serialization._main import is_named_in_main

__all__ = ["Job", "pack", "unpack"]

# `main`, its arguments after the rank, and the options of `init_rpc`.
Job = tuple[Callable[..., Any], tuple[Any, ...], RpcBackendOptions | None]


class _NotebookPickler(ByValuePickler):
    """Sends what `__main__` defines by value, and notes it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: dict[str, object] = {}

    def _reduce_in_main(self, definition: Any) -> Any:
        if is_named_in_main(definition):
            self.definitions[definition.__qualname__] = definition
        return self.by_value(definition)


def pack(job: Job) -> bytes:
    """Two pickles: the job, and the definitions that a worker's `__main__` lacks."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    # multiprocessing imports the main module again unless it is a package's.
    if script and os.path.basename(script) != "__main__.py":
        return dumps(job) + dumps({})
    file = io.BytesIO()
    pickler = _NotebookPickler(file)
    pickler.dump(job)
    pickler.dump(dict(pickler.definitions))
    return file.getvalue()


def unpack(pickled: bytes) -> Job:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    job: Job = unpickler.load()
    # Once they have names here, calls send them by name, and they share the callee's globals as a script's would.
    vars(sys.modules["__main__"]).update(unpickler.load())
    return job
