"""`farcall status`: ask each worker of a running group what it is doing."""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import queue
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import farcall
from farcall.cli.tables import CALL_STATES, render

if TYPE_CHECKING:
    from farcall._joining.store import GroupStore

__all__ = ["add_parser"]

_SOME_SILENT = 1
_NO_GROUP = 3
_LONGEST_TIMEOUT = 86_400


def add_parser(subcommands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subcommands.add_parser(
        "status",
        help="show what each worker of a running group is doing",
        description="Show each worker's links, calls in flight, streams, actors, references, snapshots and clients. "
        "Give this command the workers' FARCALL_SECRET and FARCALL_TLS_* variables, if they have any.",
        epilog=f"The exit status is 0 if every worker answers, {_SOME_SILENT} if some do not, "
        f"and {_NO_GROUP} if no group is found.",
    )
    parser.add_argument(
        "store",
        nargs="?",
        default="env://",
        help="the group's init_method: tcp://HOST:PORT, file://PATH, or by default MASTER_ADDR and MASTER_PORT",
    )
    parser.add_argument("--stacks", action="store_true", help="also print the Python stacks of each worker's threads")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument(
        "--timeout", type=float, default=5, metavar="SECONDS", help="how long to wait for each answer (default: 5)"
    )
    parser.set_defaults(execute=partial(_execute, parser))


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout <= _LONGEST_TIMEOUT:
        parser.error(f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT}, not {arguments.timeout}")
    try:
        place = _locate(arguments.store)
    except ValueError as error:
        parser.error(str(error))
    try:
        workers = [_flatten(answer) for answer in _survey(place, arguments.timeout, arguments.stacks)]
    except (ImportError, OSError, RuntimeError) as error:
        print(f"farcall status: {error}", file=sys.stderr)
        return _NO_GROUP
    if not workers:
        print("farcall status: the store lists no worker of farcall's", file=sys.stderr)
        return _NO_GROUP
    print(json.dumps(workers, indent=2) if arguments.json else render(workers))
    return _SOME_SILENT if any(worker["error"] for worker in workers) else 0


def _locate(store: str) -> tuple[str, int] | str:
    """The address of a TCP store, or the path of a file store."""
    from farcall._joining.init_method import (
        store_location,  # It loads the native module, which `farcall run` does without.
    )

    try:
        location = store_location(store)
    except ValueError as error:
        raise ValueError(
            f"{error}. Name the store, as in tcp://HOST:PORT, or set MASTER_ADDR and MASTER_PORT"
        ) from None
    if location is None:
        raise ValueError(f"the store must be tcp://HOST:PORT, file://PATH or env://, not {store!r}")
    return location


@contextmanager
def _open_store(place: tuple[str, int] | str) -> Iterator[GroupStore]:
    from torch.distributed import FileStore

    from farcall._joining.store import GroupStore

    if isinstance(place, tuple):
        yield GroupStore.over_tcp(*place)
        return
    # A FileStore counts its users in its file, which it also creates and deletes. So only a copy is opened.
    with tempfile.TemporaryDirectory() as folder:
        with open(place, "rb") as original:
            fcntl.flock(original, fcntl.LOCK_SH)
            copy = shutil.copyfile(place, os.path.join(folder, "store"))
        store = GroupStore.wrapping(FileStore(copy, -1))
        try:
            yield store
        finally:
            store.close()


def _survey(place: tuple[str, int] | str, timeout: float, with_stacks: bool) -> Any:
    """Runs on a thread of its own, since torch's client waits for a frozen store without limit and deaf to Ctrl-C."""
    farcall.rpc  # noqa: B018 - Loads torch before the clock starts, or says how to get it.
    from farcall import _native

    reached = threading.Event()
    outcome: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            with _open_store(place) as store:
                store.get("farcall/ranks")
                reached.set()
                answers = _native.survey(store, store.host, timeout, with_stacks)
            outcome.put(answers)
        except Exception as error:
            outcome.put(error)
        reached.set()

    threading.Thread(target=ask, daemon=True).start()
    if not reached.wait(timeout):
        raise OSError(f"the store has not answered in {timeout:g} s. Its host, rank 0 or the launcher, may be stopped")
    if isinstance(answers := outcome.get(), Exception):
        raise answers
    return json.loads(answers)


def _flatten(answer: dict[str, Any]) -> dict[str, Any]:
    """One worker as `--json` shows it."""
    status = answer.pop("status") or {}
    for stream in status.get("streams", []):
        stream.update(stream.pop("call"))
    for call in (call for state in (*CALL_STATES, "streams") for call in status.get(state, [])):
        call["age"] = call["age"]["secs"] + call["age"]["nanos"] / 1e9
    if stacks := answer.pop("stacks"):
        status["stacks"] = [{"thread": thread, "frames": frames} for thread, frames in stacks.get("Ok", [])]
        status["stacks_error"] = stacks.get("Err")
    return answer | status
