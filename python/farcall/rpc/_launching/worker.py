"""What runs in each process that `launch` starts, and what it tells the launcher."""

import asyncio
import io
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from enum import Enum, auto
from functools import partial
from multiprocessing.connection import Connection

from farcall import _native
from farcall._base import this_worker
from farcall.rpc._entering import init_rpc
from farcall.rpc._launching.job import Job, unpack
from farcall.rpc._leaving import shutdown
from farcall.serialization._by_value import dumps
from farcall.serialization._exceptions import describe

__all__ = ["HOST", "MAY_LEAVE", "ROLL_CALL", "Stage", "work"]

HOST = "127.0.0.1"
# What the launcher says to a worker that holds its group open.
ROLL_CALL, MAY_LEAVE = b"roll call", b"may leave"
# `main` may call `shutdown` itself, and only the agent's status tells of that.
_POLL_SECONDS = 0.1


class Stage(Enum):
    """How far a worker has come. It reports each stage but the first, with a value for the last two."""

    STARTING = auto()
    JOINED = auto()
    # Reported only by one that holds its group open, and again at each roll call.
    IN_SHUTDOWN = auto()
    FINISHED = auto()
    FAILED = auto()


class _Launcher:
    """The worker's end of its pipe, to which two threads write."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def tell(self, stage: Stage, value: object = None) -> None:
        message = dumps((stage, value))
        with self._lock:
            self._pipe.send_bytes(message)

    def hear(self) -> bytes:
        return self._pipe.recv_bytes()


def work(pipe: Connection, rank: int, n: int, port: int, inherited: Job | None, holds_group_open: bool) -> None:
    # A terminal sends Ctrl-C to every process, and the launcher answers for all. SIG_IGN would outlast an exec.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_die_with_launcher, name="farcall-launcher", daemon=True).start()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A worker that is stopped flushes nothing.
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    os.environ.update(MASTER_ADDR=HOST, MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n))
    name, launcher = f"worker{rank}", _Launcher(pipe)
    try:
        main, args, options = inherited or unpack(launcher.hear())
        init_rpc(name, rank=rank, world_size=n, rpc_backend_options=options)
        launcher.tell(Stage.JOINED)
        if holds_group_open:
            agent = this_worker.native()
            agent.promise().spawn(partial(_hold_group_open, agent, launcher))
        result = main(rank, *args)
        if isinstance(result, Coroutine):
            result = asyncio.run(result)
        if this_worker.is_active():
            shutdown()
        launcher.tell(Stage.FINISHED, result)
    except BaseException as error:
        logging.disable()  # The launcher raises it, so it need not be logged too.
        launcher.tell(Stage.FAILED, describe(error, name, "launch"))
        # Leaving would make the others fail too, and one of them might be heard first.
        threading.Event().wait()


def _hold_group_open(agent: _native.Agent, launcher: _Launcher) -> None:
    """`shutdown` does not wait for the dead, so a successor could find its group gone. It does wait for this job."""
    while not json.loads(agent.status())["in_shutdown"]:
        if agent.is_stopped:
            return
        time.sleep(_POLL_SECONDS)
    launcher.tell(Stage.IN_SHUTDOWN)
    while launcher.hear() == ROLL_CALL:
        launcher.tell(Stage.IN_SHUTDOWN)


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os.kill(os.getpid(), signal.SIGKILL)
