"""The `farcall` command.

Each subcommand is a module with `add_parser(subcommands)`, which sets `execute` to a function from the parsed
arguments to an exit status. None of them imports torch until it runs.
"""

import argparse
from collections.abc import Sequence

import farcall
from farcall.cli import run, status, worker

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand named in `argv`, by default this process's arguments, and give its exit status."""
    parser = argparse.ArgumentParser(prog="farcall", description="Fast, fault-tolerant RPC for PyTorch.")
    parser.add_argument("--version", action="version", version=f"farcall {farcall.__version__}")
    subcommands = parser.add_subparsers(title="commands", required=True)
    run.add_parser(subcommands)
    status.add_parser(subcommands)
    worker.add_parser(subcommands)
    arguments = parser.parse_args(argv)
    exit_status: int = arguments.execute(arguments)
    return exit_status
