"""`farcall run COMMAND...`: run a program with the switch on."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import sysconfig
from functools import partial

from farcall.compat.switch import SWITCH_VARIABLE

__all__ = ["add_parser"]

# The statuses that a shell gives.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127


def add_parser(subcommands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subcommands.add_parser(
        "run",
        help="run a command with torch's RPC names resolving to farcall",
        description="Run COMMAND so that torch.distributed.rpc is farcall, in it and in every Python that it starts.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="a program and its arguments")
    parser.set_defaults(execute=partial(_execute, parser))


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Become the command, so that signals and the exit status need no one to pass them on."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        parser.error("name a command, as in: farcall run python train.py")
    os.environ[SWITCH_VARIABLE] = "1"
    # A `python` or `torchrun` from another environment has no switch, and would silently run torch's RPC.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"farcall run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
