"""What farcall takes from torch's private names, and what it changes in torch."""

import sys

import torch
from torch.distributed import autograd, rpc
from torch.nn.parallel import DistributedDataParallel

from farcall._torch.lookup import MISSING
from harness import echo, ping
from harness.paths import PROGRAMS


def test_this_torch_has_every_name():
    assert MISSING == {}


def test_a_name_that_torch_lacks_is_named_and_fails_only_its_feature(cluster, monkeypatch):
    monkeypatch.delenv("FARCALL_SWITCH")
    output = cluster.run(sys.executable, PROGRAMS / "changed_torch.py")
    assert "has no torch.autograd.profiler._is_profiler_enabled" in output


def patched():
    """The functions of the manual's list that are farcall's."""
    places = {
        torch.autograd: ["_engine_run_backward"],
        torch.Future: ["then", "add_done_callback"],
        DistributedDataParallel: ["__call__", "forward", "_pre_forward", "_post_forward"],
    }
    codes = {name: getattr(getattr(place, name), "__code__", None) for place in places for name in places[place]}
    return [name for name, code in codes.items() if code and "/farcall/" in code.co_filename]


def test_torch_is_patched_only_on_the_workers_that_a_context_reaches(cluster):
    workers = cluster.group(3)
    workers[0].do(ping, "w1")
    workers[0].do(lambda: rpc.rpc_async("w2", abs, (1,)).then(lambda done: rpc.remote("w1", list).to_here()).wait())
    assert [worker.do(patched) for worker in workers] == [[], [], []]

    @workers[0].do
    def _():
        with autograd.context():
            rpc.rpc_sync("w1", echo, (1,))

    assert [len(worker.do(patched)) for worker in workers] == [7, 7, 0]
