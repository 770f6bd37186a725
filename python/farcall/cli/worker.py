"""`farcall worker`: join a group, and serve it from a child that is started again when it dies."""

from __future__ import annotations

import argparse
import os
from functools import partial

from farcall.cli.serving import CANNOT_JOIN, serve
from farcall.cli.supervising import supervise

__all__ = ["add_parser"]


def add_parser(subcommands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subcommands.add_parser(
        "worker",
        help="join a group and serve calls until stopped",
        description="Join the group at MASTER_ADDR and MASTER_PORT as worker$RANK, and serve calls until SIGINT or "
        "SIGTERM. Without WORLD_SIZE the group is dynamic. A worker that dies is started again.",
        epilog=f"The exit status is 0 after one of those signals, and {CANNOT_JOIN} if the worker cannot join.",
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="listen beyond loopback with no FARCALL_SECRET, so that whoever can reach the store can run code here",
    )
    parser.set_defaults(execute=partial(_execute, parser))


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from farcall import _native  # `farcall run` does without it.

    try:
        rank, _ = _native.rank_and_world_size_from_env()
        store_host, _ = _native.store_address_from_env()
    except ValueError as error:
        parser.error(f"{error}. Start this under torchrun, or set RANK, MASTER_ADDR and MASTER_PORT")
    try:
        is_exposed = not _native.is_loopback_only(store_host, None, None)
    except ValueError as error:
        parser.error(str(error))
    has_secret = os.environ.get("FARCALL_SECRET") or os.environ.get("FARCALL_SECRET_FILE")
    if is_exposed and not has_secret and not arguments.insecure:
        parser.error(
            f"with MASTER_ADDR={store_host} and these settings, the worker would listen beyond loopback and run code "
            "for whoever can reach the store. Set FARCALL_SECRET or FARCALL_SECRET_FILE, or pass --insecure"
        )
    name = f"worker{rank}"
    return supervise(name, partial(serve, name))
