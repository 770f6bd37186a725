"""Calls in torch.profiler, the timeline of `farcall run --trace`, and the agent's log."""

import io
import itertools
import json
import logging
import signal
import sys
from collections import Counter

import pytest
import torch
from torch.distributed import rpc
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

import farcall
from farcall.cli.timeline import TRACE_VARIABLE, write_timeline
from harness import post, shut_down, stall, until, wait_for
from harness.paths import PROGRAMS

FARCALL_RUN = [sys.executable, "-m", "farcall", "run"]
PROGRAM = PROGRAMS / "traced_calls.py"


def double(tensor):
    return tensor * 2


def profile_all_threads():
    return profile(activities=[ProfilerActivity.CPU], experimental_config=_ExperimentalConfig(profile_all_threads=True))


def test_a_callers_profile_has_each_kind_of_call_and_its_waits(caller):
    @caller.do
    def names():
        rpc.rpc_sync("w1", abs, (1,))
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            rpc.rpc_sync("w1", double, (1,))
            future = rpc.rpc_async("w1", stall)
            with pytest.raises(TimeoutError):
                future.wait(0)
            reference = rpc.remote("w1", list)
            reference.rpc_sync().append(1)
            reference.to_here()
        post("resume")
        return [event.name for event in profiler.events() if event.name.startswith("rpc_")]

    assert names == [
        "rpc_sync#double(w0 -> w1)",
        "rpc_async#stall(w0 -> w1)",
        "rpc_wait",
        "rpc_remote#list(w0 -> w1)",
        "rpc_sync#append(w0 -> w1)",
        "rpc_sync#to_here(w0 -> w1)",
    ]


def test_a_callees_profile_has_the_call_around_its_operators(cluster):
    caller, callee = cluster.group(2, num_worker_threads=1)

    def watch():
        with profile_all_threads() as profiler:
            stall()
        return [event.cpu_parent.name for event in profiler.events() if event.name == "aten::mul"]

    callee.start(watch)
    wait_for("stalled")
    caller.do(rpc.rpc_sync, "w1", double, (torch.ones(1),))
    # A range ends just after its answer is sent, and so before the next call starts.
    caller.do(rpc.rpc_sync, "w1", post, ("resume",))
    assert callee.result() == ["rpc_serve#double(w0 -> w1)"]


def test_a_call_may_outlast_one_profile_and_end_in_the_next(cluster):
    caller, callee = cluster.group(2)

    def watch():
        with profile_all_threads():
            post("profiling")
            wait_for("stalled")
        with profile_all_threads() as profiler:
            post("resume")
            wait_for("answered")
            torch.ones(1)
        return [event.name for event in profiler.events()]

    callee.start(watch)
    wait_for("profiling")
    assert caller.do(rpc.rpc_sync, "w1", stall, (7,)) == 7
    post("answered")
    assert "aten::ones" in callee.result()


def test_any_name_leaves_an_exported_profile_valid(caller, tmp_path):
    @caller.do
    def _():
        function = lambda: None  # noqa: E731
        function.__qualname__ = 'a"b\\\n'
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            rpc.rpc_sync("w1", function)
        profiler.export_chrome_trace(str(tmp_path / "profile.json"))

    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert "rpc_sync#a_b__(w0 -> w1)" in [event.get("name") for event in events]


def test_the_legacy_profilers_entry_points_name_what_replaces_them():
    for entry in (rpc._server_process_global_profile, rpc.RemoteProfilerManager.set_current_profiling_key):
        with pytest.raises(NotImplementedError, match=r"torch\.profiler.*--trace"):
            entry()


def test_the_timeline_joins_each_call_to_its_handler_although_the_workers_are_killed(cluster, tmp_path):
    path = tmp_path / "trace.json"
    assert "wrote 54 calls" in cluster.run(*FARCALL_RUN, "--trace", path, "python", PROGRAM, status=1)
    events = json.loads(path.read_text())["traceEvents"]
    workers = {event["pid"]: event["args"]["name"].split()[0] for event in events if event["name"] == "process_name"}
    spans = {(event["tid"], event["ts"]): event for event in events if event["ph"] == "X"}
    tails, heads = ({e["id"]: spans[e["tid"], e["ts"]] for e in events if e["ph"] == phase} for phase in "sf")
    arrows = Counter()
    for number, call in tails.items():
        handler = heads[number]
        assert call["name"] == handler["name"]
        assert call["ts"] <= handler["ts"]
        arrows[call["name"], workers[call["pid"]], workers[handler["pid"]], handler["args"]["outcome"]] += 1
    assert arrows == {
        ("outer", "worker0", "worker1", "done"): 1,
        ('inner "\\ ', "worker1", "worker0", "done"): 1,
        ("abs", "worker0", "worker1", "done"): 50,
        ("failing", "worker0", "worker1", "failed"): 1,
        ("fatal", "worker0", "worker1", "unfinished"): 1,
    }
    for (track, start), (next_track, next_start) in itertools.pairwise(sorted(spans)):
        assert track != next_track or start + spans[track, start]["dur"] <= next_start


def test_the_timeline_has_streams_with_their_items_and_actors_with_their_methods(cluster, tmp_path, monkeypatch):
    record, output = tmp_path / "record", io.StringIO()
    record.touch()
    monkeypatch.setenv(TRACE_VARIABLE, str(record))
    workers = cluster.group(2)

    @workers[0].do
    def _():
        assert list(farcall.rpc.rpc_stream("w1", range, (3,))) == [0, 1, 2]
        farcall.rpc.actor("w1", list).rpc_sync().append(1)

    shut_down(*workers)
    write_timeline(record.read_text().splitlines(), output)
    events = json.loads(output.getvalue())["traceEvents"]
    spans = {(event["cat"], event["name"]): event for event in events if event["ph"] == "X"}
    kinds = {"range": "stream", "list": "constructor", "list.append": "actor"}
    expected = {(side, name): kind for side in ("calls", "handlers") for name, kind in kinds.items()}
    assert {key: span["args"]["kind"] for key, span in spans.items()} == expected
    writer, items = spans["handlers", "range"], [event for event in events if event["name"] == "item"]
    assert [item["tid"] for item in items] == [writer["tid"]] * 3
    assert all(0 <= item["ts"] - writer["ts"] <= writer["dur"] for item in items)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_traced_command_gets_signals_and_still_leaves_a_timeline(cluster, tmp_path, number):
    program = cluster.launch(*FARCALL_RUN, "--trace", tmp_path / "trace", "sh", "-c", "echo ready; exec sleep 60")
    assert program.stdout.readline() == "ready\n"
    program.send_signal(number)
    assert program.wait() == 128 + number
    assert json.loads((tmp_path / "trace").read_text())["traceEvents"] == []


def test_tracing_keeps_the_exit_status_and_explains_what_cannot_start(cluster, tmp_path):
    cluster.run(*FARCALL_RUN, "--trace", tmp_path / "trace", "sh", "-c", "exit 42", status=42)
    assert "cannot run" in cluster.run(*FARCALL_RUN, "--trace", tmp_path / "trace", "no-such-program", status=127)
    assert "cannot write" in cluster.run(*FARCALL_RUN, "--trace", tmp_path / "no" / "trace", "true", status=2)


def test_the_agents_log_reaches_logging(cluster):
    survivor, victim = cluster.group(2)

    def listen():
        records, handler = [], logging.Handler()
        handler.emit = records.append
        logging.getLogger("farcall").addHandler(handler)
        post("listening")
        until(lambda: records)
        return records[0].levelno, records[0].getMessage()

    survivor.start(listen)
    wait_for("listening")
    victim.kill()
    level, message = survivor.result()
    assert level == logging.WARNING
    assert message.startswith("w0 lost w1")
