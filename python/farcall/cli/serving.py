"""What the child of `farcall worker` does: it joins, serves until a signal, finishes its calls and leaves."""

import io
import os
import queue
import signal
import sys
import types
from collections.abc import Callable
from contextlib import suppress

import farcall

__all__ = ["CANNOT_JOIN", "GRACE_SECONDS", "STOP_SIGNALS", "say", "serve"]

CANNOT_JOIN = 1
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
# For the calls in flight. torchrun and Kubernetes kill a process 30 s after they have asked it to stop.
GRACE_SECONDS = 20
# How soon it is noticed that a call has shut this worker down or evicted it.
_POLL_SECONDS = 0.5


def say(text: str) -> None:
    # A closed terminal or pipe must not end the worker. One write keeps the lines of several workers apart.
    with suppress(OSError):
        sys.stderr.write(f"farcall worker: {text}\n")
        sys.stderr.flush()


def serve(name: str, note_joined: Callable[[], None]) -> int:
    """Returns the exit status. Until it has joined there is nothing to finish, and a signal simply ends the process."""
    _prepare_interpreter()
    try:
        farcall.rpc.init_rpc(name)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        say(f"{name} cannot join: {error}")
        return CANNOT_JOIN
    from farcall._base import this_worker  # It needs torch.

    agent = this_worker.native()
    signals = _catch_stop_signals()
    note_joined()
    say(f"{name} is serving in process {os.getpid()}")
    while not agent.is_stopped:
        if agent.is_evicted:
            say(f"{name} has been evicted, and makes way for a new process")
            # An orderly exit could wait for whatever hangs.
            os.kill(os.getpid(), signal.SIGKILL)
        with suppress(queue.Empty):
            signals.get(timeout=_POLL_SECONDS)
            _leave(name)
    return 0


def _prepare_interpreter() -> None:
    # A caller's function goes by name if `__main__` has that name here, and the command's own has `main`.
    sys.modules["__main__"] = types.ModuleType("__main__")
    # As under `python -m farcall`, so that the modules beside a caller's script can be found.
    if not sys.flags.safe_path and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A worker that is killed flushes nothing.
        sys.stdout.reconfigure(line_buffering=True)


def _catch_stop_signals() -> queue.SimpleQueue[int]:
    # Unlike an Event, this queue may be used by a handler that has interrupted a wait for it.
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.put(received))
    os.register_at_fork(after_in_child=_restore_stop_signals)
    return signals


def _restore_stop_signals() -> None:
    """A process that a call forks, as a DataLoader does, must stay one that can be terminated."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _leave(name: str) -> None:
    say(f"{name} is leaving")
    try:
        farcall.rpc.leave(GRACE_SECONDS)
    except farcall.rpc.CallTimeoutError:
        say(f"{name} gives up the calls that have not ended in {GRACE_SECONDS} s")
