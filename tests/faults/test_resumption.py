"""A TCP link that ends or falls silent between two live workers is replaced, and nothing is lost or repeated."""

import collections
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from farcall import autograd, rpc
from harness import echo, init, peek, ping, post, shut_down, stall, status, until, wait_for
from harness.tls import credentials

# A peer timeout so long that whatever a test sees cannot have come from it.
PATIENT = 600
# Of int32: empty, copied as it is sent, one frame, a few frames, and more than a socket's buffers.
ELEMENTS = [0, 1, 1000, 10_000, 300_000, 2_000_000]
# The numbers of the calls that have run here, by caller.
runs = collections.defaultdict(list)
kept = {}


@pytest.fixture(params=["plain", "tls"])
def security(request, monkeypatch, tmp_path):
    """Runs the test once without protection, and once with TLS and a secret."""
    if request.param == "tls":
        for name, value in (credentials(tmp_path / "tls") | {"secret": "known to all workers"}).items():
            monkeypatch.setenv(f"FARCALL_{name.upper()}", str(value))


def linked_group(cluster, hosts, **options):
    workers = cluster.group(len(hosts), hosts=hosts, **options)
    for worker, rank in itertools.product(workers, range(len(workers))):
        worker.do(ping, rank)
    return workers


def silence_links(*hosts):
    """Discard the packets of the connections that there are, as a NAT that has forgotten them does."""
    for host in hosts:
        host.drop(*(f"tcp dport {local} tcp sport {remote}" for local, remote in host.links()))


def check_that_nobody_was_lost(workers):
    shut_down(*workers)
    for worker in workers:
        assert " lost w" not in worker.output()


def pattern(number, elements):
    return torch.arange(number, number + elements, dtype=torch.int32)


def negate(caller, number, tensor):
    runs[caller].append(number)
    assert torch.equal(tensor, pattern(number, len(tensor))), f"call {number} of {caller} arrived changed"
    return -tensor


def start_call(to, number, elements):
    tensor = pattern(number, elements)
    future = rpc.rpc_async(to, negate, (rpc.get_worker_info().id, number, tensor))
    tensor.fill_(-1)
    return future, number, elements


def check_call(future, number, elements):
    assert torch.equal(future.wait(), -pattern(number, elements)), f"the reply to call {number} arrived changed"


def runs_of(caller):
    return runs[caller]


def keep_a_reference(owner):
    kept["reference"] = rpc.remote(owner, echo, (owner,))
    assert use_the_reference() == owner


def use_the_reference():
    return kept["reference"].to_here()


@pytest.mark.parametrize("side", [0, 1])
def test_references_outlive_a_reset(cluster, security, side):
    hosts = cluster.hosts(2)
    first, second = workers = linked_group(cluster, hosts, peer_timeout=PATIENT)
    first.do(keep_a_reference, "w1")
    second.do(keep_a_reference, "w0")
    assert hosts[side].reset_links()
    assert [worker.do(use_the_reference) for worker in workers] == ["w1", "w0"]
    check_that_nobody_was_lost(workers)


def stall_and_negate(*arguments):
    stall()
    return negate(*arguments)


def start_a_call_that_stalls():
    kept["calls"] = [(rpc.rpc_async("w1", stall_and_negate, (0, 0, pattern(0, 300_000))), 0, 300_000)]
    wait_for("stalled")


def start_a_call_of_each_size():
    kept["calls"] += [start_call("w1", number, elements) for number, elements in enumerate(ELEMENTS, 1)]


def check_the_calls():
    for call in kept["calls"]:
        check_call(*call)


def test_requests_and_replies_that_a_reset_swallows_are_sent_again(cluster, security):
    hosts = cluster.hosts(2)
    caller, callee = workers = linked_group(cluster, hosts, peer_timeout=PATIENT, num_worker_threads=1)
    caller.do(start_a_call_that_stalls)
    silence_links(*hosts)
    post("resume")
    until(lambda: not callee.do(status)["running"], "the reply to be sent")
    caller.do(start_a_call_of_each_size)
    # The callee never sees this reset, so the new link finds it still holding the old one.
    assert hosts[0].reset_links()
    caller.do(check_the_calls)
    assert callee.do(runs_of, 0) == list(range(1 + len(ELEMENTS)))
    check_that_nobody_was_lost(workers)


def gather_ranks():
    rank = rpc.get_worker_info().id
    post(f"w{rank} gathers")
    return rpc.all_gather(rank)


def test_all_gather_gives_everyone_the_same_answer_across_a_reset(cluster, security):
    hosts = cluster.hosts(3)
    workers = linked_group(cluster, hosts, peer_timeout=PATIENT)
    for rank in (0, 1):
        workers[rank].start(gather_ranks)
        wait_for(f"w{rank} gathers")
    assert hosts[1].reset_links()
    workers[2].start(gather_ranks)
    assert [worker.result() for worker in workers] == [{"w0": 0, "w1": 1, "w2": 2}] * 3
    check_that_nobody_was_lost(workers)


def test_a_call_over_a_silent_link_ends_within_the_peer_timeout(cluster):
    hosts = cluster.hosts(2)
    caller, callee = workers = linked_group(cluster, hosts, peer_timeout=4)
    silence_links(*hosts)
    caller.do(lambda: check_call(*start_call("w1", 0, 300_000)))
    assert callee.do(runs_of, 0) == [0]
    assert hosts[1].dropped() > 0
    check_that_nobody_was_lost(workers)


def test_an_idle_link_that_falls_silent_is_closed_and_replaced(cluster):
    hosts = cluster.hosts(2)
    workers = linked_group(cluster, hosts, peer_timeout=4)
    workers[0].do(keep_a_reference, "w1")
    silenced = [host.links() for host in hosts]
    silence_links(*hosts)
    for host, old in zip(hosts, silenced, strict=True):
        until(lambda host=host, old=old: (new := host.links()) and new.isdisjoint(old), "only new links to be open")
    assert workers[0].do(use_the_reference) == "w1"
    check_that_nobody_was_lost(workers)


@pytest.mark.parametrize("side", [0, 1], ids=["reset at w0", "reset at w1"])
@pytest.mark.parametrize("closed", [0, 1], ids=["only w0 can dial", "only w1 can dial"])
def test_a_link_is_resumed_by_whichever_worker_can_dial(cluster, closed, side):
    hosts = cluster.hosts(2)
    workers = linked_group(cluster, hosts, peer_timeout=PATIENT)
    workers[closed].do(keep_a_reference, f"w{1 - closed}")
    hosts[closed].drop("tcp flags == syn")
    assert hosts[side].reset_links()
    workers[1 - closed].do(ping, closed)
    assert workers[closed].do(use_the_reference) == f"w{1 - closed}"
    check_that_nobody_was_lost(workers)


def test_a_firewall_that_has_always_refused_is_not_taken_for_a_death(cluster):
    hosts = cluster.hosts(2)
    hosts[1].reject("tcp flags == syn")
    workers = linked_group(cluster, hosts, peer_timeout=PATIENT)
    workers[0].do(keep_a_reference, "w1")
    # While w1 is stopped it cannot dial, so w0 is sure to meet the refusal first.
    workers[1].stop()
    refused = hosts[1].dropped()
    assert hosts[0].reset_links()
    workers[0].start(use_the_reference)
    until(lambda: hosts[1].dropped() > refused or workers[0].done(), "w0 to be refused")
    workers[1].resume()
    assert workers[0].result() == "w1"
    check_that_nobody_was_lost(workers)


@pytest.mark.parametrize("resumed", [False, True], ids=["first link", "resumed link"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_peer_is_lost_without_waiting_for_the_peer_timeout(cluster, victim, resumed):
    hosts = cluster.hosts(2)
    workers = linked_group(cluster, hosts, peer_timeout=PATIENT)
    if resumed:
        assert hosts[0].reset_links()
        workers[0].do(ping, "w1")
    survivor = workers[1 - victim]
    survivor.start(rpc.rpc_sync, victim, stall, timeout=0)
    wait_for("stalled")
    workers[victim].kill()
    with pytest.raises(rpc.WorkerLostError, match=f"w{victim}"):
        survivor.result()


def test_a_peer_that_restarts_unseen_at_the_same_address_is_a_death(cluster):
    hosts = cluster.hosts(2)
    caller, victim = linked_group(cluster, hosts, peer_timeout=PATIENT, listen=":7000")
    caller.do(keep_a_reference, "w1")
    silence_links(*hosts)
    caller.start(lambda: check_call(*start_call("w1", 0, 1)))
    until(hosts[1].dropped, "the old link to lose a packet")
    victim.kill()
    successor = cluster.worker("w1", host=hosts[1])
    successor.start(init, 1, 2, peer_timeout=PATIENT, listen=":7000")
    until(lambda: hosts[1].run("ss", "-Hltn", "sport = :7000"), "the successor to listen")
    # Only now does the old link end, so whoever dials its address is not refused, but meets the successor.
    for host in hosts:
        host.heal()
    successor.result()
    with pytest.raises(rpc.WorkerLostError):
        caller.result()
    with pytest.raises(rpc.WorkerLostError):
        caller.do(use_the_reference)
    assert caller.do(rpc.rpc_sync, "w1", os.getpid) == successor.pid
    assert successor.do(runs_of, 0) == []


def numbers_until_enough():
    for number in itertools.count():
        yield number
        if peek("enough") is not None:
            return


def keep_calling(to):
    """Gives how many calls it made. Several are in flight at any time."""
    sizes, window = random.Random(to), collections.deque()
    for number in numbers_until_enough():
        window.append(start_call(to, number, sizes.choice(ELEMENTS)))
        if len(window) > 8:
            check_call(*window.popleft())
    for call in window:
        check_call(*call)
    return number + 1


def fetch(reference):
    return reference.to_here()


def keep_passing_references(owner, holder):
    for number in numbers_until_enough():
        reference = rpc.remote(owner, pattern, (number, 1000))
        assert torch.equal(rpc.rpc_sync(holder, fetch, (reference,)), pattern(number, 1000))


def triple_by_way_of(other, tensor):
    return rpc.rpc_sync(other, torch.mul, (tensor, 3))


def keep_running_backward(first, second):
    for number in numbers_until_enough():
        leaf = torch.ones(10_000, requires_grad=True)
        with autograd.context() as context:
            output = rpc.rpc_sync(first, triple_by_way_of, (second, leaf * number))
            autograd.backward(context, [output.sum()])
            assert autograd.get_gradients(context)[leaf].eq(3 * number).all()


def load(following, preceding):
    """Calls, references and backward passes, until the test has had enough. Gives the number of calls."""
    with ThreadPoolExecutor() as threads:
        calls = threads.submit(keep_calling, following)
        references = threads.submit(keep_passing_references, following, preceding)
        passes = threads.submit(keep_running_backward, following, preceding)
        references.result()
        passes.result()
        return calls.result()


def leftovers():
    now = status()
    return sum(now["refs"].values()) + now["contexts"] + now["passes"] + now["unanswered"] + len(now["outgoing"])


@pytest.mark.parametrize("seconds", [3, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_under_constant_resets_every_call_runs_once_and_in_order_and_nothing_leaks(cluster, security, seconds):
    hosts = cluster.hosts(3)
    # With one thread, the order in which calls note themselves is that in which they started.
    workers = linked_group(cluster, hosts, num_worker_threads=1)
    descriptors = [worker.process.num_fds() for worker in workers]
    for rank, worker in enumerate(workers):
        worker.start(load, (rank + 1) % 3, (rank - 1) % 3)
    victims, aborted = random.Random(0), 0
    for _ in range(10 * seconds):
        time.sleep(0.1)
        aborted += len(victims.choice(hosts).reset_links())
    post("enough")

    counts = [worker.result() for worker in workers]
    for rank, count in enumerate(counts):
        assert workers[(rank + 1) % 3].do(runs_of, rank) == list(range(count))
    assert aborted > 3 * seconds, "too few links came back to be reset again"
    for worker, before in zip(workers, descriptors, strict=True):
        until(lambda worker=worker: worker.do(leftovers) == 0, f"{worker.name} to release references and contexts")
        until(lambda worker=worker, before=before: worker.process.num_fds() <= before, "old links to be closed")
    check_that_nobody_was_lost(workers)
