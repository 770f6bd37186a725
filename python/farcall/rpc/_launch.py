"""Starts a group of local workers, and sees to it that none outlives the others' failure or the launcher."""

import asyncio
import io
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Literal, TypeVar

from farcall._base import this_worker
from farcall._base.errors import RpcError
from farcall.rpc._lifecycle import init_rpc, shutdown
from farcall.rpc._options import RpcBackendOptions, whole_number
from farcall.serialization._by_value import ByValuePickler, dumps
from farcall.serialization._exceptions import describe, rebuild
from farcall.serialization._main import is_named_in_main

__all__ = ["launch"]

T = TypeVar("T")
_Job = tuple[Callable[..., Any], tuple[Any, ...], RpcBackendOptions | None]

_HOST = "127.0.0.1"
# Seconds between SIGTERM and SIGKILL.
_KILL_AFTER_SECONDS = 5
# A worker's children inherit its pipe, so its death may close nothing, and has to be looked for.
_POLL_SECONDS = 0.1


def launch(
    main: Callable[..., Coroutine[Any, Any, T]] | Callable[..., T],
    n: int,
    args: Iterable[Any] = (),
    *,
    options: RpcBackendOptions | None = None,
    start_method: Literal["spawn", "fork"] = "spawn",
) -> list[T]:
    """Run `main(rank, *args)` in `n` new processes, the workers `worker0`, `worker1`, ..., and return results by rank.

    Each calls `init_rpc` before `main` and `shutdown` after it, so a worker whose `main` returns early goes on serving.
    `main` may be an `async def`, and may call `shutdown` itself. If one raises or dies, or on Ctrl-C, all are stopped
    and this raises.

    Workers import a script again, so call this under `if __name__ == "__main__":`. From a notebook they get copies of
    `main` and of what it names.

    Args:
        options: For every `init_rpc`. With the default `init_method` the workers meet at a free port on loopback, which
            they find in MASTER_ADDR and MASTER_PORT, as `init_process_group` does.
        start_method: `fork` saves each worker the import of torch. It is unsafe once this process has used an
            accelerator, autograd or torch's thread pool.
    """
    if not callable(main):
        raise TypeError(f"main must be a function that takes a rank, not {main!r}")
    if whole_number("n", n) < 1:
        raise ValueError(f"a group needs at least one worker, not {n}")
    if start_method not in ("spawn", "fork"):
        raise ValueError(f"start_method must be 'spawn' or 'fork', not {start_method!r}")
    job: _Job = (main, tuple(args), options)
    context: Any = multiprocessing.get_context(start_method)
    workers: dict[Connection, BaseProcess] = {}
    with ExitStack() as cleanup:
        script = vars(sys.modules["__main__"])
        if script.get("__file__") == "<stdin>":
            # multiprocessing would have the workers open a file of that name.
            cleanup.callback(script.update, __file__=script.pop("__file__"))
        inherited, pickled = (job, None) if start_method == "fork" else (None, _pack(job))
        # While it is bound the kernel gives the port to no one else, yet rank 0 can listen there.
        reservation = cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((_HOST, 0))
        port = reservation.getsockname()[1]
        cleanup.callback(_stop, workers)
        for rank in range(n):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(theirs, rank, n, port, inherited), name=f"worker{rank}")
            with theirs:
                worker.start()
            workers[ours] = worker
        if pickled is not None:
            # Not as an argument of the process: `start` would wait for ever to hand a large one to a dead worker.
            for pipe in workers:
                with suppress(ConnectionError):
                    pipe.send_bytes(pickled)
        results = _collect(workers)
        for worker in workers.values():
            worker.join()
            if worker.exitcode:
                raise _exit_error(worker)
        return results


class _NotebookPickler(ByValuePickler):
    """Sends what `__main__` defines by value, and notes it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: dict[str, object] = {}

    def _reduce_in_main(self, definition: Any) -> Any:
        if is_named_in_main(definition):
            self.definitions[definition.__qualname__] = definition
        return self.by_value(definition)


def _pack(job: _Job) -> bytes:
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


def _unpack(pickled: bytes) -> _Job:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    job: _Job = unpickler.load()
    # Once they have names here, calls send them by name, and they share the callee's globals as a script's would.
    vars(sys.modules["__main__"]).update(unpickler.load())
    return job


def _collect(workers: dict[Connection, BaseProcess]) -> list[Any]:
    results: dict[Connection, Any] = {}
    while awaited := [pipe for pipe in workers if pipe not in results]:
        wait(awaited, _POLL_SECONDS)
        failure = None
        for pipe in awaited:
            ended = not workers[pipe].is_alive()
            if not pipe.poll():
                if ended:
                    raise _exit_error(workers[pipe])
                continue
            try:
                succeeded, outcome = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                raise _exit_error(workers[pipe]) from None
            if succeeded:
                results[pipe] = outcome
            else:
                # Raised only if no one has died, since it may be no more than the news of that.
                failure = failure or rebuild(*outcome)
        if failure is not None:
            raise failure
    return [results[pipe] for pipe in workers]


def _exit_error(worker: BaseProcess) -> RuntimeError:
    worker.join(_KILL_AFTER_SECONDS)
    status = worker.exitcode or 0
    how = (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )
    return RpcError(f"{worker.name} {how}, so the other workers were stopped")


def _stop(workers: dict[Connection, BaseProcess]) -> None:
    end = time.monotonic() + _KILL_AFTER_SECONDS
    try:
        for worker in workers.values():
            worker.terminate()
        for worker in workers.values():
            worker.join(max(0, end - time.monotonic()))
    finally:
        for pipe, worker in workers.items():
            worker.kill()
            worker.join()
            pipe.close()


def _work(pipe: Connection, rank: int, n: int, port: int, inherited: _Job | None) -> None:
    # A terminal sends Ctrl-C to every process, and the launcher answers for all. SIG_IGN would outlast an exec.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_die_with_launcher, name="farcall-launcher", daemon=True).start()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A worker that is stopped flushes nothing.
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    os.environ.update(MASTER_ADDR=_HOST, MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n))
    name = f"worker{rank}"
    try:
        main, args, options = inherited or _unpack(pipe.recv_bytes())
        init_rpc(name, rank=rank, world_size=n, rpc_backend_options=options)
        result = main(rank, *args)
        if isinstance(result, Coroutine):
            result = asyncio.run(result)
        if this_worker.is_active():
            shutdown()
        pipe.send_bytes(dumps((True, result)))
    except BaseException as error:
        logging.disable()  # The launcher raises it, so it need not be logged too.
        pipe.send_bytes(dumps((False, describe(error, name, "launch"))))
        # Leaving would make the others fail too, and one of them might be heard first.
        threading.Event().wait()


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os.kill(os.getpid(), signal.SIGKILL)
