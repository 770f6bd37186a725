"""Starts a group of local workers, and sees to it that none outlives the launcher."""

import socket
import sys
from collections.abc import Callable, Coroutine, Iterable
from contextlib import ExitStack
from typing import Any, Literal, TypeVar, overload

from farcall._base.arguments import whole_number
from farcall._base.errors import WorkerLostError
from farcall.rpc._launching.launcher import Launcher
from farcall.rpc._launching.worker import HOST
from farcall.rpc._options import RpcBackendOptions

__all__ = ["launch"]

T = TypeVar("T")


@overload
def launch(
    main: Callable[..., Coroutine[Any, Any, T]] | Callable[..., T],
    n: int,
    args: Iterable[Any] = ...,
    *,
    options: RpcBackendOptions | None = ...,
    start_method: Literal["spawn", "fork"] = ...,
    on_death: Literal["stop", "restart"] = ...,
    max_restarts: int = ...,
) -> list[T]: ...
@overload
def launch(
    main: Callable[..., Coroutine[Any, Any, T]] | Callable[..., T],
    n: int,
    args: Iterable[Any] = ...,
    *,
    options: RpcBackendOptions | None = ...,
    start_method: Literal["spawn", "fork"] = ...,
    on_death: Literal["stop", "continue", "restart"],
    max_restarts: int = ...,
) -> list[T | WorkerLostError]: ...
def launch(
    main: Callable[..., Any],
    n: int,
    args: Iterable[Any] = (),
    *,
    options: RpcBackendOptions | None = None,
    start_method: Literal["spawn", "fork"] = "spawn",
    on_death: Literal["stop", "continue", "restart"] = "stop",
    max_restarts: int = 3,
) -> list[Any]:
    """Run `main(rank, *args)` in `n` new processes, the workers `worker0`, `worker1`, ..., and return results by rank.

    Each calls `init_rpc` before `main` and `shutdown` after it, so a worker whose `main` returns early goes on serving.
    `main` may be an `async def`, and may call `shutdown` itself. If one raises, or on Ctrl-C, all are stopped and this
    raises.

    Workers import a script again, so call this under `if __name__ == "__main__":`. From a notebook they get copies of
    `main` and of what it names.

    Args:
        options: For every `init_rpc`. With the default `init_method` the workers meet at a free port on loopback, which
            they find in MASTER_ADDR and MASTER_PORT, as `init_process_group` does.
        start_method: `fork` saves each worker the import of torch. It is unsafe once this process has used an
            accelerator, autograd or torch's thread pool.
        on_death: What follows when a process dies. Under `stop` all are stopped and this raises. Under `continue` the
            others go on, and that rank's result is a `WorkerLostError`. Under `restart` a new process takes its name
            and rank, and runs `main` again.
        max_restarts: How often each rank may be restarted. Its next death stops all.
    """
    if not callable(main):
        raise TypeError(f"main must be a function that takes a rank, not {main!r}")
    if whole_number("n", n) < 1:
        raise ValueError(f"a group needs at least one worker, not {n}")
    if start_method not in ("spawn", "fork"):
        raise ValueError(f"start_method must be 'spawn' or 'fork', not {start_method!r}")
    if on_death not in ("stop", "continue", "restart"):
        raise ValueError(f"on_death must be 'stop', 'continue' or 'restart', not {on_death!r}")
    max_restarts = whole_number("max_restarts", max_restarts, least=0)
    with ExitStack() as cleanup:
        script = vars(sys.modules["__main__"])
        if script.get("__file__") == "<stdin>":
            # multiprocessing would have the workers open a file of that name.
            cleanup.callback(script.update, __file__=script.pop("__file__"))
        # While it is bound the kernel gives the port to no one else, yet rank 0 can listen there.
        reservation = cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        port = reservation.getsockname()[1]
        launcher = Launcher((main, tuple(args), options), n, port, start_method, on_death, max_restarts)
        cleanup.callback(launcher.stop)
        return launcher.run()
