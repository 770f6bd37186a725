"""Test hosts: network namespaces on one bridge. They have no route to anything else, and end with the test."""

import ctypes
import os
import re
import shutil
import subprocess

import pytest

from harness.waiting import until

__all__ = ["Host", "make_hosts", "make_lone_host"]

_CLONE_NEWNET = 0x40000000


class Host:
    """A network namespace whose interface `wire` has the addresses `address` and `address6`."""

    def __init__(self, keeper, number):
        self.address, self.address6 = f"10.213.0.{number}", f"fd00:213::{number}"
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

    def command(self, *command):
        """A command line that runs a program on this host, for `Cluster.launch`."""
        unset = ["env", "-u", "TP_SOCKET_IFNAME", "-u", "GLOO_SOCKET_IFNAME"]
        return ["nsenter", f"--net=/proc/{self._keeper.pid}/ns/net", *unset, *command]

    def nft(self, rules):
        """Load nftables rules. Skips the test where nftables is not installed."""
        if shutil.which("nft") is None:
            pytest.skip("filtering packets needs nftables")
        self.run("nft", rules)

    def drop(self, *matches):
        """Discard each packet from the network that one of these nftables expressions matches, until `heal`."""
        self._filter("input", "iifname", matches)

    def lose_packets(self, percent):
        """Discard a share of what arrives, until `heal`."""
        self.drop(f"numgen random mod 100 < {percent}")

    def isolate(self):
        """Discard all that comes or goes, until `heal`. Unlike `cut`, this leaves the host's routes in place."""
        self.drop("")
        self._filter("output", "oifname", [""])

    def reject(self, match):
        """Answer each TCP packet from the network that matches with a reset, until `heal`."""
        self._filter("input", "iifname", [match], "reject with tcp reset")

    def links(self):
        """The local and remote port of each TCP connection here, except the store's."""
        return self._list_links()

    def reset_links(self):
        """Abort those connections, so that their other ends get a reset, and give them."""
        return self._list_links("--kill")

    def _list_links(self, *options):
        store = os.environ["MASTER_PORT"]
        lines = self.run("ss", "-Htn", *options, "state", "established", f"sport != :{store} and dport != :{store}")
        return {tuple(int(end.rpartition(":")[2]) for end in line.split()[-2:]) for line in lines.splitlines()}

    def dropped(self):
        """How many packets have been discarded since the last `heal`."""
        return sum(map(int, re.findall(r"counter packets (\d+)", self.run("nft", "list", "ruleset"))))

    def heal(self):
        self.nft("flush ruleset")

    def _filter(self, hook, side, matches, verdict="drop"):
        rules = "".join(f"{side} wire {match} counter {verdict}; " for match in matches)
        self.nft(f"table inet faults {{ chain {hook} {{ type filter hook {hook} priority 0; {rules}}}; }}")

    def cut(self):
        """Take the host off the network, closing no socket."""
        self.run("ip", "link", "set", "wire", "down")

    def connect(self):
        """Put the host on the network."""
        self.run("ip", "link", "set", "wire", "up")
        self.run("ip", "address", "replace", f"{self.address6}/64", "dev", "wire", "nodad")
        until(lambda: "state UP" in self.run("ip", "link", "show", "wire"), "the link to come up")


def make_hosts(count, new_process):
    """`count` connected hosts. Each namespace lives as long as a process from `new_process(name)`."""
    bridge = Host(new_process("bridge"), 0)
    bridge.run("ip", "link", "add", "name", "hub", "up", "type", "bridge")
    hosts = [Host(new_process(f"host{n}"), n + 1) for n in range(count)]
    for n, host in enumerate(hosts):
        port, namespace = f"port{n}", str(host._keeper.pid)
        bridge.run("ip", "link", "add", port, "type", "veth", "peer", "name", "wire", "netns", namespace)
        bridge.run("ip", "link", "set", port, "master", "hub", "up")
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "wire")
        host.run("ip", "link", "set", "lo", "up")
        host.connect()
    until(lambda: bridge.run("bridge", "link").count("state forwarding") == count, "the bridge to forward")
    return hosts


def make_lone_host(new_process):
    """A host that has nothing but loopback, for other people's runtimes, which probe every network that they find."""
    host = Host(new_process("lone-host"), 0)
    host.address = "127.0.0.1"
    host.run("ip", "link", "set", "lo", "up")
    return host


def _call_libc(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _enter(pid):
    with open(f"/proc/{pid}/ns/net") as namespace:
        _call_libc("setns", namespace.fileno(), _CLONE_NEWNET)
    for name in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.pop(name, None)
