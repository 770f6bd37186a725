"""What the parent of `farcall worker` does: it keeps one child running, and ends it on a signal.

It never loads torch. So it stays small, and each child starts with torch as a new program would.
"""

import ctypes
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable

from farcall.cli.serving import CANNOT_JOIN, GRACE_SECONDS, STOP_SIGNALS, say

__all__ = ["supervise"]

# Takes a function to call once it has joined, and returns an exit status.
_Serve = Callable[[Callable[[], None]], int]

_AWAITED_SIGNALS = {*STOP_SIGNALS, signal.SIGCHLD}
# For the interpreter's exit, which waits for any thread that a call has left running.
_EXIT_SECONDS = 5
# The pause before a restart doubles from the first to the longest, and starts over after a child that has lasted.
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5
_LASTING_SECONDS = 60
# Children in a row that end before they have joined. One that has joined never counts, since a call may have killed it.
_MOST_FAILED_STARTS = 5
_PR_SET_PDEATHSIG = 1


class _Child:
    def __init__(self, serve: _Serve, signal_mask: Iterable[int]) -> None:
        self.started = time.monotonic()
        # Negative if a signal ended it.
        self.status: int | None = None
        # One byte that both processes see.
        self._joined = mmap.mmap(-1, 1)
        parent = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            _set_up_signals(parent, signal_mask)
            status = serve(lambda: self._joined.write_byte(1))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_EXIT_SECONDS)
            sys.exit(status)

    def has_joined(self) -> bool:
        return bool(self._joined[0])

    def has_ended(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is not None

    def describe_end(self) -> str:
        assert self.status is not None
        if self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"

    def stop(self) -> None:
        """Ask it to leave, and kill it if it takes too long or Ctrl-C comes meanwhile."""
        os.kill(self._pid, signal.SIGTERM)
        end = time.monotonic() + GRACE_SECONDS + _EXIT_SECONDS
        while not self.has_ended():
            received = signal.sigtimedwait(_AWAITED_SIGNALS, max(0, end - time.monotonic()))
            if received is None or received.si_signo == signal.SIGINT:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
                return


def _set_up_signals(parent: int, signal_mask: Iterable[int]) -> None:
    """Gives a new child its own signals, one of which ends it with its parent even if its Python is stuck."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)


def supervise(name: str, serve: _Serve) -> int:
    """Run `serve` in one child after another, until a signal comes or none can join. Returns the exit status."""
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    # If it were ignored, the kernel would take the children's statuses.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pause, failed_starts, is_first = _FIRST_PAUSE_SECONDS, 0, True
    while True:
        child = _Child(serve, signal_mask)
        while not child.has_ended():
            if signal.sigwaitinfo(_AWAITED_SIGNALS).si_signo in STOP_SIGNALS:
                child.stop()
                return 0
        if is_first and not child.has_joined() and child.status == CANNOT_JOIN:
            # It has said why, and the cause is most likely a setting.
            return CANNOT_JOIN
        is_first = False
        failed_starts = 0 if child.has_joined() else failed_starts + 1
        if failed_starts == _MOST_FAILED_STARTS:
            say(f"{name} {child.describe_end()}. It has failed to join {failed_starts} times in a row, and is given up")
            return CANNOT_JOIN
        if time.monotonic() - child.started > _LASTING_SECONDS:
            pause = _FIRST_PAUSE_SECONDS
        say(f"{name} {child.describe_end()}, and starts again in {pause:g} s")
        if signal.sigtimedwait(STOP_SIGNALS, pause) is not None:
            return 0
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
