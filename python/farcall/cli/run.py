"""`farcall run COMMAND...`: run a program with the switch on."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import sysconfig
import tempfile
from functools import partial

from farcall.cli.timeline import TRACE_VARIABLE, write_timeline
from farcall.compat.switch import SWITCH_VARIABLE

__all__ = ["add_parser"]

# The statuses that a shell gives.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
# Python ignores these two, and an ignored signal stays ignored across exec.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# Linux's si_code for a signal from the terminal.
_SI_KERNEL = 0x80


def add_parser(subcommands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subcommands.add_parser(
        "run",
        help="run a command with torch's RPC names resolving to farcall",
        description="Run COMMAND so that torch.distributed.rpc is farcall, in it and in every Python that it starts.",
    )
    parser.add_argument("--trace", metavar="FILE", help="write a timeline of all local workers' calls, for Perfetto")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="a program and its arguments")
    parser.set_defaults(execute=partial(_execute, parser))


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        parser.error("name a command, as in: farcall run python train.py")
    os.environ[SWITCH_VARIABLE] = "1"
    # A `python` or `torchrun` from another environment has no switch, and would silently run torch's RPC.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if arguments.trace is None:
        return _become(command)
    try:
        # Opened first, so that a bad path costs no run.
        output = open(arguments.trace, "w")  # noqa: SIM115
    except OSError as error:
        parser.error(f"cannot write the trace to {arguments.trace!r}: {error.strerror}")
    with (
        output,
        tempfile.NamedTemporaryFile("r", prefix="farcall-", encoding="utf-8", errors="replace", newline="\n") as record,
    ):
        os.environ[TRACE_VARIABLE] = record.name
        status = _supervise(command)
        calls = write_timeline(record, output)
    print(f"farcall run: wrote {calls} calls to {arguments.trace}", file=sys.stderr)
    return 128 - status if status < 0 else status


def _become(command: list[str]) -> int:
    """Replace this process, so that signals and the exit status need no one to pass them on. Returns if it cannot."""
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        return _cannot_run(command, error)


def _supervise(command: list[str]) -> int:
    """Run the command as a child, which gets the signals meant for this process. Negative if one of them ended it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    # They stay blocked, so that a second Ctrl-C does not cost the timeline.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        child = os.posix_spawnp(command[0], command, os.environ, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON)
    except OSError as error:
        return _cannot_run(command, error)
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif received.si_code != _SI_KERNEL:  # The terminal has told the child itself.
            os.kill(child, received.si_signo)


def _cannot_run(command: list[str], error: OSError) -> int:
    print(f"farcall run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
