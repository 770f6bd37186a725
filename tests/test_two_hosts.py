"""Workers on two hosts, told only MASTER_ADDR and MASTER_PORT. The hostname resolves to neither's address."""

import time

import torch
from torch.distributed import rpc

from harness import post, shut_down, wait_for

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


def count_runs_and_answer_during_the_cut():
    runs.append(None)
    post("running")
    wait_for("cut")
    return len(runs)


def run_count():
    return len(runs)


def cut_during_a_call(cluster):
    hosts = cluster.hosts(2)
    caller, callee = cluster.group(2, hosts=hosts)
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


def test_a_lasting_cut_fails_a_call_that_has_no_timeout(cluster):
    _, caller, _ = cut_during_a_call(cluster)
    error = caller.error(timeout=45)
    assert isinstance(error, RuntimeError)
    assert "w1" in str(error)
