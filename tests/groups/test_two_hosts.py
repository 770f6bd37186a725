"""Workers on two hosts, told only MASTER_ADDR and MASTER_PORT. The hostname resolves to neither's address."""

import ctypes
import os
import re
import sys
import time

import psutil
import pytest
import torch
from torch.distributed import rpc

from farcall.rpc import WorkerLostError, barrier, get_link_info, get_worker_infos
from harness import DEADLINE, echo, init, peek, ping, post, shut_down, until, wait_for
from harness.paths import ROOT, TESTS

runs = []


def exchange_with(peer):
    sent = torch.arange(2_000_000.0)
    assert torch.equal(rpc.rpc_sync(peer, torch.neg, (sent,)), -sent)


def test_two_hosts_form_a_group_and_exchange_tensors_both_ways(cluster):
    first, second = cluster.group(2, hosts=cluster.hosts(2))
    first.start(exchange_with, "w1")
    second.do(exchange_with, "w0")
    first.result()
    shut_down(first, second)


def form(cluster, hosts, *options):
    """A group with a worker on each of `hosts`, each with options of its own, at the address chosen last."""
    workers = [cluster.worker(f"w{rank}", host=host) for rank, host in enumerate(hosts)]
    for rank, worker in enumerate(workers):
        worker.start(init, rank, len(hosts), **(options[rank] if options else {}))
    for worker in workers:
        worker.result()
    return workers


def check_every_pair(workers):
    for worker in workers:
        for rank in range(len(workers)):
            worker.do(ping, rank)


def test_hosts_meet_over_ipv6(cluster):
    near, far = cluster.hosts(2)
    for host in (near, far):
        host.run("ip", "-4", "address", "flush", "dev", "wire")
    cluster.new_address(near.address6)
    workers = form(cluster, [near, far, near, far])
    check_every_pair(workers)
    shut_down(*workers)


def test_with_a_store_on_ipv6_loopback_nothing_listens_elsewhere(cluster):
    hosts = cluster.hosts(1)
    cluster.new_address("::1")
    workers = form(cluster, hosts * 2, *[{"transport": "tcp"}] * 2)
    check_every_pair(workers)
    assert {line.split()[3].rpartition(":")[0] for line in hosts[0].run("ss", "-Hltn").splitlines()} == {"[::1]"}


def test_rank_0_may_know_its_own_host_by_a_loopback_address_if_it_names_an_interface(cluster):
    near, far = cluster.hosts(2)
    port = cluster.new_address(near.address)
    check_every_pair(form(cluster, [near, far], {"init_method": f"tcp://localhost:{port}", "listen": near.address}, {}))


def test_workers_use_shared_memory_on_their_host_and_tcp_to_the_others(cluster):
    near, far = cluster.hosts(2)
    workers = cluster.group(4, hosts=[near, near, far, far])
    check_every_pair(workers)
    for worker, other in ((workers[1], far), (workers[3], near)):
        links = [c for c in worker.do(lambda: psutil.Process().net_connections("tcp")) if c.raddr]
        ends = {c.raddr.ip.removeprefix("::ffff:") for c in links if c.raddr.port != int(os.environ["MASTER_PORT"])}
        assert ends == {other.address}
        assert any("memfd:" in mapping.path for mapping in worker.process.memory_maps())


def test_a_range_of_ports_gets_workers_through_a_firewall(cluster, monkeypatch):
    near, far = cluster.hosts(2)
    cluster.new_address(near.address)
    monkeypatch.setenv("FARCALL_LISTEN", ":7000-7001")
    for host in (near, far):
        host.drop(f"tcp flags == syn tcp dport != {{ 7000-7001, {os.environ['MASTER_PORT']} }}")
    check_every_pair(form(cluster, [near, near, far, far]))
    with pytest.raises(RuntimeError, match=":7000-7001: Address already in use"):
        cluster.worker(host=far).do(init, 3, 4)


def test_a_connection_that_fails_names_both_workers_the_address_and_the_remedy(cluster):
    hosts = cluster.hosts(3)
    cluster.new_address(hosts[0].address)
    hosts[2].drop("tcp dport 7000")
    _, caller, _ = form(cluster, hosts, {}, {"peer_timeout": 1}, {"listen": ":7000"})
    with pytest.raises(WorkerLostError, match=f"w1 cannot reach w2 at {hosts[2].address}:7000.*FARCALL_LISTEN"):
        caller.do(ping, "w2")


def test_a_worker_that_cannot_reach_rank_0_says_so(cluster, monkeypatch):
    near, far = cluster.hosts(2)
    cluster.new_address(near.address)
    cluster.worker(host=near).start(init, 0, 2, listen="127.0.0.1:7000", advertise=near.address)
    monkeypatch.setenv("FARCALL_START_TIMEOUT", "1.5")
    with pytest.raises(RuntimeError, match=f"w1 cannot reach w0 at {near.address}:7000.*FARCALL_ADVERTISE"):
        cluster.worker(host=far).do(init, 1, 2)


def pose_as_a_clone(folder):
    """Show `folder` in place of this process's namespaces. Test hosts have one boot id already."""
    libc, new_mounts, private_tree, bind = ctypes.CDLL(None), 0x20000, 0x44000, 0x1000
    assert libc.unshare(new_mounts) == 0
    assert libc.mount(None, b"/", None, private_tree, None) == 0
    for place in (b"/proc/self/ns", b"/proc/thread-self/ns"):
        assert libc.mount(bytes(folder), place, None, bind, None) == 0
    return os.stat("/proc/thread-self/ns/net").st_ino


def test_hosts_restored_from_one_snapshot_form_a_group(cluster, tmp_path):
    hosts, folder = cluster.hosts(2), tmp_path / "namespaces"
    folder.mkdir()
    (folder / "net").touch()
    cluster.new_address(hosts[0].address)
    workers = [cluster.worker(f"w{rank}", host=hosts[rank % 2]) for rank in range(3)]
    for rank, worker in enumerate(workers):
        assert worker.do(pose_as_a_clone, folder) == (folder / "net").stat().st_ino
        worker.start(init, rank, len(workers))
    for worker in workers:
        worker.result()
    check_every_pair(workers)
    assert [workers[0].do(get_link_info, peer).transport for peer in ("w1", "w2")] == ["tcp", "shm"]
    shut_down(*workers)


def names_listed():
    return [info.name for info in get_worker_infos()]


def test_a_member_that_left_is_neither_listed_nor_dialled_by_a_later_one(cluster):
    near, far = cluster.hosts(2)
    first, leaver = cluster.group(2, dynamic=True, hosts=[near, far])
    leaver.do(ping, "w0")
    leaver.do(rpc.shutdown)
    until(lambda: first.do(names_listed) == ["w0"], "w0 to learn that w1 has left")
    far.drop("tcp flags == syn")
    later = cluster.worker("w2", host=near)
    later.do(init, 2, None)
    assert later.do(names_listed) == ["w0", "w2"]
    first.start(barrier)
    later.do(barrier)
    first.result()
    assert far.dropped() == 0


def count_runs_and_answer_during_the_cut():
    runs.append(None)
    post("running")
    wait_for("cut")
    return len(runs)


def run_count():
    return len(runs)


def cut_during_a_call(cluster, **options):
    hosts = cluster.hosts(2)
    caller, callee = cluster.group(2, hosts=hosts, **options)
    caller.start(lambda: rpc.rpc_async("w1", count_runs_and_answer_during_the_cut, timeout=0).wait())
    wait_for("running")
    hosts[0].cut()
    post("cut")
    return hosts[0], caller, callee


def test_a_call_outlives_a_short_cut_and_runs_once(cluster):
    host, caller, callee = cut_during_a_call(cluster)
    time.sleep(3)  # the length of the cut
    host.connect()
    assert caller.result() == 1
    assert callee.do(run_count) == 1


@pytest.mark.parametrize("timeout", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_a_lasting_cut_fails_a_call_that_has_no_timeout(cluster, timeout):
    _, caller, _ = cut_during_a_call(cluster, peer_timeout=timeout)
    error = caller.error(timeout=45)
    assert isinstance(error, WorkerLostError)
    assert error.worker == "w1" and "FARCALL_PEER_TIMEOUT" in error.cause


def keep_a_reference(owner, value):
    global reference
    reference = rpc.remote(owner, echo, (value,))
    assert reference.to_here() == value


def use_the_reference():
    return reference.to_here()


@pytest.mark.parametrize("size", [2, None], ids=["fixed", "dynamic"])
def test_a_worker_that_was_given_up_learns_so_when_the_network_heals_and_can_rejoin(cluster, size):
    near, far = cluster.hosts(2)
    cluster.new_address(near.address)
    strict, patient = cluster.worker("w0", host=near), cluster.worker("w1", host=far)
    strict.start(init, 0, size, peer_timeout=1)
    patient.do(init, 1, size)
    strict.result()
    strict.do(keep_a_reference, "w1", "old")
    far.isolate()
    until(lambda: "w0 lost w1" in strict.output())
    far.heal()
    with pytest.raises(WorkerLostError, match=r"w0 has declared w1 lost.*rejoin"):
        patient.do(ping, "w0")
    with pytest.raises(WorkerLostError):
        strict.do(ping, "w1")

    patient.do(rpc.shutdown, graceful=False)
    patient.do(init, 1, size)
    assert strict.do(lambda: rpc.remote("w1", echo, ("new",)).to_here()) == "new"
    with pytest.raises(WorkerLostError):
        strict.do(use_the_reference)


def hold_the_gil(seconds):
    post("holding")
    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.parametrize("in_a_call", [False, True], ids=["on its main thread", "in a call"])
@pytest.mark.slow
def test_a_worker_that_holds_the_gil_neither_is_lost_nor_loses_others(cluster, in_a_call):
    caller, busy = cluster.group(2, hosts=cluster.hosts(2), peer_timeout=1)
    if in_a_call:
        caller.do(lambda: rpc.rpc_async("w1", hold_the_gil, (3,)) and None)
    else:
        busy.start(hold_the_gil, 3)
    wait_for("holding")

    @caller.do
    def _():
        # More calls than there are threads, and more bytes than the callee will queue.
        futures = [rpc.rpc_async("w1", len, (torch.ones(1 << 18),)) for _ in range(64)]
        assert torch.futures.wait_all(futures) == [1 << 18] * 64


def test_a_worker_keeps_a_peer_whose_timeout_is_longer_than_its_own(cluster):
    hosts = cluster.hosts(2)
    cluster.new_address(hosts[0].address)
    workers = form(cluster, hosts, {"peer_timeout": 1}, {"peer_timeout": 600})
    time.sleep(2)  # the length of the idleness
    check_every_pair(workers)


def static_rendezvous(hosts, n):
    return [f"--master-addr={hosts[0].address}", "--master-port=29500", f"--node-rank={n}"]


def elastic_rendezvous(hosts, n):
    place = [f"--rdzv-endpoint={hosts[0].address}:29400", f"--local-addr={hosts[n].address}"]
    return ["--rdzv-backend=c10d", "--rdzv-id=job", f"--rdzv-conf=is_host={int(n == 0)}", *place]


def torchrun(cluster, hosts, *arguments, rendezvous=static_rendezvous, timeout=6 * DEADLINE):
    """Run one torchrun on each host, and give what each printed."""
    python = [sys.executable, "-m"]
    command = [*python, "farcall", "run", *python, "torch.distributed.run", f"--nnodes={len(hosts)}"]
    nodes = [cluster.launch(*host.command(*command, *rendezvous(hosts, n), *arguments)) for n, host in enumerate(hosts)]
    outputs = [node.communicate(timeout=timeout)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0] * len(hosts), "\n".join(outputs)
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rendezvous", "crashing", "restart_counts"),
    [(static_rendezvous, "01", "11"), pytest.param(elastic_rendezvous, "1", "01", marks=pytest.mark.slow)],
    ids=["all crash", "one crashes"],
)
def test_torchrun_restarts_workers_that_are_told_only_their_names(
    cluster, monkeypatch, rendezvous, crashing, restart_counts
):
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    program = [TESTS / "programs/join_by_launcher.py", *crashing]
    torchrun(cluster, cluster.hosts(2), "--max-restarts=1", *program, rendezvous=rendezvous)
    assert [peek(f"w{rank} called in attempt 1") for rank in "01"] == list(restart_counts)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_learns_across_three_hosts_that_lose_packets(cluster):
    hosts = cluster.hosts(3)
    for host in hosts:
        host.lose_packets(2)
    output = torchrun(cluster, hosts, ROOT / "examples/parameter_server.py", timeout=500)[0]
    assert float(re.search(r"([\d.]+)% of 357 held-out digits", output)[1]) > 95
    assert all(host.dropped() > 0 for host in hosts)
    print(output.splitlines()[-1], [host.dropped() for host in hosts])
