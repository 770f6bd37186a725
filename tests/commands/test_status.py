"""`farcall status` against running groups."""

import contextlib
import ctypes
import io
import itertools
import json
import os
import re
import socket
import sys

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

import farcall
from farcall import cli
from harness import init, post, stall, until, wait_for

kept = []


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        try:
            return cli.main(["status", *arguments]), output.getvalue()
        except SystemExit as end:
            return end.code, output.getvalue()


@pytest.fixture
def status(cluster):
    """The command's exit status and output, from a process that has the environment of the moment."""
    return lambda *arguments: cluster.worker("status").do(command, *arguments)


def by_name(status, *arguments):
    return {worker["name"]: worker for worker in json.loads(status("--json", *arguments)[1])}


def hold_the_gil():
    post("stalled")
    ctypes.PyDLL(None).pause()


def keep_a_reference_and_a_context():
    kept.extend([rpc.remote("w1", list), dist_autograd.context()])
    kept[0].to_here()
    kept[1].__enter__()


def test_it_shows_links_calls_references_and_contexts(cluster, status, transport):
    caller, callee = cluster.group(2, transport=transport, num_worker_threads=1)
    caller.do(keep_a_reference_and_a_context)
    caller.do(lambda: kept.extend([rpc.rpc_async("w1", stall), rpc.rpc_async("w1", abs, (1,))]))
    wait_for("stalled")
    until(lambda: by_name(status)["w1"]["queued"])
    w0, w1 = by_name(status).values()
    assert (w1["host"], w1["pid"], w1["rank"], w1["error"]) == (socket.gethostname(), callee.pid, 1, None)
    assert [(link["peer"], link["transport"]) for link in w0["links"]] == [("w1", transport)]
    assert [(call["function"], call["peer"]) for call in w1["running"] + w1["queued"]] == [
        ("stall", "w0"),
        ("abs", "w0"),
    ]
    assert [call["function"] for call in w0["outgoing"]] == ["stall", "abs"]
    assert w1["running"][0]["age"] > 0
    assert (w1["unanswered"], w1["refs"]["owned"], w0["refs"]["held"], w0["contexts"]) == (2, 1, 1, 1)

    table = cluster.run(sys.executable, "-m", "farcall", "status", f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}")
    assert ["w1", "running", "stall", "from", "w0"] in [line.split()[:5] for line in table.splitlines()]


class Queue:
    def wait(self):
        stall()


def keep_a_busy_actor_and_a_stream():
    actor = farcall.rpc.actor("w1", Queue, name="line\n\x1b[2J", restarts=2)
    kept.extend([actor.rpc_async().wait() for _ in range(3)])
    kept.append(farcall.rpc.rpc_stream("w1", itertools.count))
    next(kept[-1])


def test_it_shows_actors_streams_and_clients(cluster, status):
    caller, _ = cluster.group(2)
    client = cluster.worker("client")
    name = client.do(lambda: farcall.rpc.connect() and rpc.get_worker_info().name)
    caller.do(keep_a_busy_actor_and_a_stream)
    wait_for("stalled")

    def streams():
        found = by_name(status).values()
        return [(s["state"], s["function"], s["items"] + s["unread"]) for worker in found for s in worker["streams"]]

    until(lambda: streams() == [("reading", "count", 64), ("held_back", "count", 64)])
    rows = [line.split() for line in status()[1].splitlines()]
    assert ["w1", "Queue", "line\\n\\x1b[2J", "w0", "up", "1", "of", "1", "2", "0", "of", "2"] in rows
    assert ["w0", "reading", "count", "from", "w1", "1", "and", "63", "unread"] in [row[:9] for row in rows]
    assert ["w1", "held", "back", "count", "to", "w0", "64"] in [row[:7] for row in rows]
    assert [name, socket.gethostname(), "w0", "(shm),", "w1", "(shm)"] in rows


def test_it_prints_each_workers_stacks_or_why_it_cannot(cluster, status):
    caller, _, stuck = cluster.group(3)
    caller.start(rpc.rpc_sync, "w1", Queue().wait)
    wait_for("stalled")
    assert "stacks" not in by_name(status)["w1"]
    stuck.start(lambda: post("stuck") or ctypes.PyDLL(None).pause())
    wait_for("stuck")
    until(lambda: by_name(status, "--stacks")["w2"]["stacks_error"], "w2 to hold the GIL")

    code, output = status("--stacks")
    assert code == 0
    assert re.search(r"w0, MainThread:\n(  .*\n)*  .* in rpc_sync: ", output)
    assert re.search(rf"w1, a thread of farcall's:\n  {re.escape(__file__)}:\d+ in wait: stall\(\)\n", output)
    assert re.search("w2 cannot give its stacks: .*hold the GIL", output)


def test_it_answers_while_python_is_stuck_on_the_stores_host(cluster, status):
    _, caller = cluster.group(2)
    caller.start(rpc.rpc_sync, "w0", hold_the_gil)
    wait_for("stalled")
    assert by_name(status)["w0"]["running"][0]["function"] == "hold_the_gil"


@pytest.mark.parametrize("fault", ["stop", "kill"])
def test_it_names_a_worker_that_does_not_answer(cluster, status, fault):
    getattr(cluster.group(3)[2], fault)()
    code, output = status("--timeout=2")
    assert code == 1
    assert [line.split()[0] for line in output.splitlines() if "does not answer" in line] == ["w2"]


def test_it_gives_up_on_a_frozen_store(cluster, status):
    cluster.group(2)[0].stop()
    code, output = status("--timeout=0.5")
    assert code == 3
    assert "the store has not answered" in output


def test_it_names_the_ranks_that_a_start_waits_for(cluster, status):
    cluster.worker().start(init, 0, 3)
    until(lambda: "Not joined: rank 1, rank 2" in status()[1])


def test_it_shows_who_waits_in_shutdown(cluster, status):
    cluster.group(2)[1].start(rpc.shutdown)
    until(lambda: by_name(status)["w1"]["in_shutdown"])
    assert not by_name(status)["w0"]["in_shutdown"]


def test_it_finds_the_members_of_a_dynamic_group(cluster, status):
    cluster.group(3, dynamic=True)
    assert list(by_name(status)) == ["w0", "w1", "w2"]


def test_it_needs_the_groups_secret(cluster, status, monkeypatch):
    monkeypatch.setenv("FARCALL_SECRET", "one")
    cluster.group(2)
    assert status()[0] == 0
    monkeypatch.setenv("FARCALL_SECRET", "two")
    for worker in by_name(status).values():
        assert "FARCALL_SECRET" in worker["error"]
        assert "running" not in worker


def test_it_leaves_a_file_store_as_it_was(cluster, status, tmp_path):
    path = tmp_path / "store"
    assert status(path.as_uri())[0] == 3
    assert not path.exists()
    cluster.group(2, init_method=path.as_uri(), listen="127.0.0.1")
    before = path.read_bytes()
    assert list(by_name(status, path.as_uri())) == ["w0", "w1"]
    assert path.read_bytes() == before


def test_it_hosts_no_store_even_in_the_environment_of_rank_0(status, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    code, output = status()
    assert code == 3
    assert "nothing answers at 127.0.0.1" in output


def test_a_functions_name_stays_text(cluster, status):
    name = '\x1b[2J\nw9 "up"'

    def call():
        function = lambda: stall()  # noqa: E731
        function.__qualname__ = name
        rpc.rpc_sync("w1", function)

    cluster.group(2)[0].start(call)
    wait_for("stalled")
    assert by_name(status)["w1"]["running"][0]["function"] == name
    assert r'\x1b[2J\nw9 "up"' in status()[1]


@pytest.mark.parametrize("argument", ["localhost:1", "tcp://localhost", "tcp://localhost:x", "--timeout=0"])
def test_a_bad_argument_is_a_usage_error(status, argument):
    assert status(argument)[0] == 2


def keep_and_read(version):
    kept.append(version)
    farcall.weights.load({"a": torch.zeros(1 << 18)}, version, strict=False)


def test_it_shows_each_hosts_snapshots_and_who_holds_them(cluster):
    near, far = cluster.hosts(2)
    workers = cluster.group(3, hosts=[near, far, far])

    @workers[0].do
    def _():
        version = farcall.rpc.share({"a": torch.ones(1 << 18), "b": torch.ones(1 << 20)})
        for reader in ("w1", "w2"):
            rpc.rpc_sync(reader, keep_and_read, (version,))

    asker = cluster.worker("status", host=near)
    w0, w1, w2 = json.loads(asker.do(command, "--json")[1])
    (whole,), (part,) = w0["snapshots"], w1["snapshots"]
    assert (whole["owner"], whole["holders"], whole["kept"], w2["snapshots"]) == ("w0", ["w1", "w2"], whole["size"], [])
    assert 5 << 20 < whole["size"] == part["size"] and 1 << 20 < part["kept"] < 2 << 20

    rows = [line.split()[1:] for line in asker.do(command)[1].splitlines()]
    start = [f"w0:{whole['id']}", f"{whole['size']:,}"]
    assert [*start, f"{whole['size']:,}", "w0", "w1,", "w2"] in rows
    assert [*start, f"{part['kept']:,}", "w1", "w1,", "w2"] in rows
