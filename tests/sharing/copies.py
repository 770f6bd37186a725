"""Looks at the copies of snapshots that processes have."""

import contextlib
import os
from pathlib import Path

import torch

from farcall import rpc
from harness import MIB, status

NAME = "memfd:farcall-snapshot"
# By a worker, between commands.
KEPT = {}


def mapped_files(*workers):
    """The inodes of the snapshots' files that the workers map."""
    lines = (line for worker in workers for line in Path(f"/proc/{worker.pid}/maps").read_text().splitlines())
    return {int(line.split()[4]) for line in lines if NAME in line}


def open_files(*workers):
    files = set()
    for link in (link for worker in workers for link in Path(f"/proc/{worker.pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if NAME in os.readlink(link):
                files.add(link.stat().st_ino)
    return files


def bytes_kept(worker):
    """Of all snapshots, in the copies that the worker keeps."""
    return sum(copy["kept"] for copy in worker.do(status)["snapshots"])


def pattern(size=4 * MIB, turn=0):
    return torch.arange(size // 4, dtype=torch.int32) + turn


def publish(size=4 * MIB, turn=0):
    return rpc.share(pattern(size, turn))


def hold(version):
    KEPT["version"] = version


def hand_out(readers, size=4 * MIB):
    """On the owner: leave the only references to a new snapshot with `readers`."""
    version = publish(size)
    for reader in readers:
        rpc.rpc_sync(reader, hold, (version,))


def read(size=4 * MIB, **options):
    """Read and keep the snapshot that `hand_out` has given this worker."""
    KEPT["value"] = KEPT["version"].to_here(**options)
    check(size)


def check(size=4 * MIB):
    assert torch.equal(KEPT["value"], pattern(size))


def drop(*keys):
    for key in keys:
        del KEPT[key]
