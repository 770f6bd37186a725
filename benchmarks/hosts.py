"""Gives each worker a host of its own: a network namespace that reaches only the others. It needs root and iproute2."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess

__all__ = ["Hosts", "can_make_hosts"]

_CLONE_NEWNET = 0x40000000


def can_make_hosts() -> bool:
    return os.geteuid() == 0 and shutil.which("tc") is not None


def _run(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


class Hosts:
    """Made before the workers are forked. `uplink` is each host's rate, as `tc` writes it."""

    def __init__(self, count: int, uplink: str) -> None:
        fork = multiprocessing.get_context("fork")
        self._pids, self._barrier, self._uplink = fork.Array("i", count), fork.Barrier(count), uplink

    def enter(self, rank: int) -> None:
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        self._pids[rank] = os.getpid()
        self._barrier.wait()
        # The first host has the bridge too.
        if rank == 0:
            _run("ip link add hub up type bridge")
            for pid in self._pids:
                _run(f"ip link add v{pid} type veth peer name wire netns {pid}; ip link set v{pid} master hub up")
        self._barrier.wait()
        _run(f"ip link set lo up; ip address add 10.213.0.{rank + 1}/24 dev wire; ip link set wire up")
        _run(f"tc qdisc add dev wire root tbf rate {self._uplink} burst 256kb latency 20ms")
        os.environ.update(MASTER_ADDR="10.213.0.1", FARCALL_SECRET="a benchmark")
        os.environ.update(GLOO_SOCKET_IFNAME="wire", TP_SOCKET_IFNAME="wire")
