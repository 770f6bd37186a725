"""Real worker processes for tests, driven over pipes so that control never depends on the RPC under test.

    def test_a_dead_callee_fails_its_calls(cluster, transport):
        caller, callee = cluster.group(2, transport=transport)  # w0 and w1, after init_rpc
        assert caller.do(rpc.rpc_sync, "w1", abs, (-1,)) == 1    # runs on w0's main thread
        caller.start(rpc.rpc_sync, "w1", stall)                  # the same, without waiting
        wait_for("stalled")                                      # a mark that `stall` posts
        callee.kill()
        with pytest.raises(RuntimeError):
            caller.result()

    def test_a_tensor_comes_back(caller):                        # w0 of two, shut down after the test
        @caller.do                                               # the block runs on w0, now
        def _():
            assert rpc.rpc_sync("w1", echo, (torch.ones(1),)) == 1

- Workers are forked from pytest, which has torch and every test module loaded, so a group costs milliseconds.
- Commands and results travel by cloudpickle. A top-level function goes by name and sees the worker's globals.
  A lambda or closure goes by value with copies of the globals that it names, so keep state behind top-level functions.
- What a command raises, a failed `assert` too, is raised in the test. A hang raises `Hung`, and a death `Died`.
- Deadlines only tell a hang from a return. Wait with `until` or `wait_for`, never with a sleep.
- `pytest --on torch` runs a test on torch's own RPC, for comparison.
"""

from harness.calls import echo, heap_in_use, ping, status
from harness.cluster import Cluster, init, shut_down
from harness.hosts import Host
from harness.waiting import DEADLINE, Hung, peek, post, stall, until, wait_for
from harness.worker import MIB, Died, Worker

__all__ = [
    "DEADLINE",
    "MIB",
    "Cluster",
    "Died",
    "Host",
    "Hung",
    "Worker",
    "echo",
    "heap_in_use",
    "init",
    "peek",
    "ping",
    "post",
    "shut_down",
    "stall",
    "status",
    "until",
    "wait_for",
]
