"""Test hosts: network namespaces on one bridge. They have no route to anything else, and end with the test."""

import ctypes
import os
import subprocess

import pytest

from harness.waiting import until

__all__ = ["Host", "make_hosts"]

_CLONE_NEWNET = 0x40000000


class Host:
    """A network namespace whose interface `wire` has the address `address`."""

    def __init__(self, keeper, address):
        self.address = address
        self._keeper = keeper
        self._keeper.start(_call_libc, "unshare", _CLONE_NEWNET)
        if isinstance(error := self._keeper.error(), PermissionError):
            pytest.skip("making a network namespace needs root")
        assert error is None

    def run(self, *command):
        """Run a program such as `ip` or `nft` on this host, and give its output."""
        return self._keeper.do(subprocess.check_output, command, text=True)

    def adopt(self, worker):
        """Move a fresh worker here. It is told nothing about which interface to use."""
        worker.do(_enter, self._keeper.pid)

    def cut(self):
        """Take the host off the network, closing no socket."""
        self.run("ip", "link", "set", "wire", "down")

    def connect(self):
        """Put the host on the network."""
        self.run("ip", "link", "set", "wire", "up")
        until(lambda: "state UP" in self.run("ip", "link", "show", "wire"), "the link to come up")


def make_hosts(count, new_process):
    """`count` connected hosts. Each namespace lives as long as a process from `new_process(name)`."""
    bridge = Host(new_process("bridge"), None)
    bridge.run("ip", "link", "add", "name", "hub", "up", "type", "bridge")
    hosts = [Host(new_process(f"host{n}"), f"10.213.0.{n + 1}") for n in range(count)]
    for n, host in enumerate(hosts):
        port, namespace = f"port{n}", str(host._keeper.pid)
        bridge.run("ip", "link", "add", port, "type", "veth", "peer", "name", "wire", "netns", namespace)
        bridge.run("ip", "link", "set", port, "master", "hub", "up")
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "wire")
        host.run("ip", "link", "set", "lo", "up")
        host.connect()
    until(lambda: bridge.run("bridge", "link").count("state forwarding") == count, "the bridge to forward")
    return hosts


def _call_libc(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _enter(pid):
    with open(f"/proc/{pid}/ns/net") as namespace:
        _call_libc("setns", namespace.fileno(), _CLONE_NEWNET)
    for name in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.pop(name, None)
