"""Clients: processes that use a group without being members."""

import gc
import operator
import os
import weakref

import psutil
import pytest
import torch

from farcall import autograd, rpc
from harness import MIB, echo, heap_in_use, init, peek, post, shut_down, stall, status, until, wait_for

KEPT = {}
LIVE = weakref.WeakSet()


class Counter:
    def __init__(self):
        self.count = 0
        LIVE.add(self)

    def add(self):
        self.count += 1
        return self.count


def connect(transport=None, **options):
    transports = {None: None, "shm": ["shm"], "tcp": ["uv"]}[transport]
    rpc.connect(rpc_backend_options=rpc.TensorPipeRpcBackendOptions(_transports=transports, **options))


def client_of(cluster, transport=None, host=None, **options):
    client = cluster.worker("client", host=host)
    client.do(connect, transport, **options)
    return client


def keep(**values):
    KEPT.update(values)


def kept(key):
    return KEPT[key]


def members():
    return [worker.name for worker in rpc.get_worker_infos()]


def live():
    gc.collect()
    return len(LIVE)


def clients_of(member):
    return [client["name"] for client in member.do(status)["clients"]]


def endless():
    try:
        while True:
            yield 1
    finally:
        post("closed")


def relay(to, x):
    return rpc.rpc_sync(to, torch.mul, (x * 2, 3))


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_a_client_calls_streams_holds_references_uses_actors_and_trains(cluster, transport, dynamic):
    workers = cluster.group(2, dynamic=dynamic, transport=transport)

    @cluster.worker("client").do
    def _():
        options = rpc.TensorPipeRpcBackendOptions(_transports={"shm": ["shm"], "tcp": ["uv"]}[transport])
        with rpc.connect(f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}", rpc_backend_options=options):
            assert members() == ["w0", "w1"]
            assert rpc.get_link_info("w1").transport == transport
            assert not [socket for socket in psutil.Process().net_connections("all") if socket.status == "LISTEN"]
            assert rpc.rpc_sync(1, echo, (torch.ones(MIB),)).sum() == MIB
            assert list(rpc.rpc_stream("w0", range, (500,))) == list(range(500))

            reference = rpc.remote("w0", torch.ones, (2,))
            assert rpc.rpc_sync("w1", lambda held: held.to_here().tolist(), (reference,)) == [1, 1]
            assert rpc.rpc_sync("w1", lambda: rpc.share(torch.ones(MIB))).to_here().sum() == MIB

            counter = rpc.actor("w1", Counter, name="counter", restarts=1)
            assert rpc.rpc_sync("w0", lambda: rpc.lookup("counter").rpc_sync().add()) == 1
            assert (rpc.lookup("counter"), counter.rpc_sync().add()) == (counter, 2)

            x = torch.ones(2, requires_grad=True)
            with autograd.context() as context:
                assert torch.tensor(context) == context
                autograd.backward(context, [rpc.rpc_sync("w0", relay, ("w1", x)).sum()])
                assert autograd.get_gradients(context)[x].tolist() == [6, 6]

            rpc.wait_for_workers(2)
            with rpc.Executor() as pool:
                assert list(pool.map(abs, [-1, -2, -3])) == [1, 2, 3]
        with pytest.raises(RuntimeError, match="not been initialized"):
            rpc.rpc_sync("w0", abs, (1,))

    assert workers[0].do(lambda: rpc.lookup("counter").rpc_sync().add()) == 3
    shut_down(*workers)


def test_a_client_owns_nothing_and_serves_nothing_and_trying_says_so(cluster):
    workers = cluster.group(2)

    @client_of(cluster).do
    def _():
        me = rpc.get_worker_info()
        assert me.id == -1
        for attempt, complaint in [
            (lambda: rpc.RRef(1), "owns no values"),
            (lambda: rpc.share(1), "owns no values"),
            (lambda: rpc.rpc_sync(me, abs, (1,)), "serves no calls"),
            (lambda: rpc.remote(me, list), "serves no calls"),
            (lambda: rpc.actor(me, Counter), "serves no calls"),
            (lambda: rpc.rpc_sync("w1", rpc.rpc_sync, (me, abs, (1,))), "serves no calls"),
            (rpc.barrier, "takes no part in a barrier"),
        ]:
            with pytest.raises(RuntimeError, match=f"{me.name} is a client.* {complaint}"):
                attempt()
        with pytest.raises(RuntimeError, match="already initialized"):
            rpc.connect()
        assert rpc.rpc_sync("w1", abs, (-1,)) == 1

    shut_down(*workers)


def watch_the_group():
    KEPT["events"] = []
    rpc.on_membership_change(KEPT["events"].append)


def events():
    return [(event.worker.name, event.kind) for event in KEPT["events"]]


def hold_one_of_everything():
    KEPT["reference"] = rpc.remote("w1", Counter)
    KEPT["actor"] = rpc.actor("w1", Counter, restarts=1)
    KEPT["stream"] = rpc.rpc_stream("w1", endless)
    KEPT["context"] = autograd.context()
    KEPT["context"].__enter__()
    assert [KEPT["reference"].rpc_sync().add(), KEPT["actor"].rpc_sync().add(), next(KEPT["stream"])] == [1, 1, 1]


@pytest.mark.parametrize("end", ["shutdown", "kill"])
def test_members_do_not_list_a_client_or_warn_of_its_end_and_release_what_it_held(cluster, transport, end):
    workers = cluster.group(2, transport=transport)
    workers[1].do(watch_the_group)
    client = client_of(cluster, transport)
    client.do(hold_one_of_everything)
    assert (workers[1].do(members), workers[1].do(live), workers[1].do(status)["contexts"]) == (["w0", "w1"], 2, 1)
    assert clients_of(workers[1]) == [client.do(rpc.get_worker_info).name]

    client.do(rpc.shutdown) if end == "shutdown" else client.kill()
    wait_for("closed")
    until(lambda: workers[1].do(live) == 0 and not any(map(clients_of, workers)), "the client to be let go", timeout=10)
    assert (workers[1].do(events), workers[1].do(status)["contexts"]) == ([], 0)
    shut_down(*workers)
    assert "client" not in workers[0].output() + workers[1].output()


def call_until_it_fails():
    while True:
        rpc.rpc_sync("w1", abs, (1,))
        post("calling")


def test_members_pass_barriers_and_shut_down_whatever_their_clients_do(cluster, transport):
    workers = cluster.group(2, transport=transport)
    busy, stopped = client_of(cluster, transport), client_of(cluster, transport)
    stopped.do(hold_one_of_everything)
    stopped.stop()
    busy.start(call_until_it_fails)
    wait_for("calling")
    workers[0].start(rpc.barrier)
    workers[1].do(rpc.barrier)
    workers[0].result()
    shut_down(*workers)
    assert isinstance(busy.error(), rpc.WorkerLostError)
    busy.do(rpc.shutdown)


@pytest.mark.slow
def test_connect_waits_for_a_group_of_fixed_size_to_form(cluster, monkeypatch):
    client, first, second = (cluster.worker(name) for name in ("client", "w0", "w1"))
    client.start(connect)
    first.start(init, 0, 2)
    until(lambda: "w0 has not joined the group yet" in client.output() or client.done(), "the client to report")
    assert not client.done()
    second.do(init, 1, 2)
    first.result()
    client.result()
    assert client.do(members) == ["w0", "w1"]
    shut_down(first, second)


def test_a_client_with_the_wrong_secret_is_told_so_and_the_group_goes_on(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_SECRET", "the right one")
    workers = cluster.group(2)
    monkeypatch.setenv("FARCALL_SECRET", "another")
    client = cluster.worker("client")
    with pytest.raises(RuntimeError, match="do not have the same secret"):
        client.do(connect)
    client.do(lambda: os.environ.update(FARCALL_SECRET="the right one"))
    client.do(connect)
    assert client.do(rpc.rpc_sync, "w1", abs, (-1,)) == 1
    shut_down(*workers)


def test_bad_arguments_are_named_and_leave_the_process_free_to_connect(cluster):
    workers = cluster.group(1)

    @cluster.worker("client").do
    def _():
        for init_method, complaint in [("127.0.0.1", "tcp://HOST:PORT"), ("tcp://127.0.0.1", "port number missing")]:
            with pytest.raises(ValueError, match=complaint):
                rpc.connect(init_method)
        with pytest.raises(TypeError, match="rpc_backend_options"):
            rpc.connect(rpc_backend_options={})
        with pytest.raises(KeyError), rpc.connect():
            rpc.rpc_async("w0", stall)
            wait_for("stalled")
            raise KeyError("a block that raises does not wait for its calls")
        post("resume")

    shut_down(*workers)


@pytest.mark.parametrize("size", [None, 2], ids=["dynamic", "fixed"])
def test_a_client_sees_members_go_and_come_and_restarts_its_actor(cluster, size):
    first, second = cluster.group(2, dynamic=size is None)
    client = client_of(cluster)
    client.do(watch_the_group)
    client.do(lambda: keep(actor=rpc.actor("w1", Counter, name="counter", restarts=1)))
    second.kill()
    until(lambda: client.do(events) == [("w1", "lost")], "the client to see the death")
    successor = cluster.worker("w1")
    successor.do(init, 1, size)
    assert client.do(lambda: kept("actor").rpc_sync().add()) == 1
    assert client_of(cluster).do(lambda: rpc.lookup("counter").rpc_sync().add()) == 2
    until(lambda: client.do(events) == [("w1", "lost"), ("w1", "joined")], "the client to see the successor")
    shut_down(first, successor)


def test_a_client_knows_a_member_that_was_down_when_it_connected(cluster):
    first, second = cluster.group(2)
    second.kill()
    until(lambda: first.do(members) == ["w0"])

    @client_of(cluster).do
    def _():
        with pytest.raises(rpc.WorkerLostError, match="w1"):
            rpc.rpc_sync(1, abs, (1,))
        assert rpc.actor(["w1", "w0"], Counter).owner().name == "w0"


def test_a_client_finds_the_successor_of_the_only_member(cluster):
    [only] = cluster.group(1, dynamic=True)
    client = client_of(cluster)
    only.kill()
    until(lambda: client.do(members) == [], "the client to see the death")
    successor = cluster.worker("w0")
    successor.do(init, 0, None)
    client.do(rpc.wait_for_workers, ["w0"])
    assert client.do(rpc.rpc_sync, "w0", os.getpid) == successor.pid


def test_a_reference_that_a_client_was_forwarded_outlives_its_forwarder(cluster):
    owner, forwarder = cluster.group(2, dynamic=True)
    client = client_of(cluster)
    client.do(lambda: keep(held=rpc.rpc_sync("w1", rpc.remote, ("w0", Counter))))
    forwarder.kill()
    until(lambda: owner.do(status)["refs"]["holders"] == 1, "the forwarder to be written off")
    assert client.do(lambda: kept("held").rpc_sync().add()) == 1
    client.do(keep, held=None)
    until(lambda: owner.do(live) == 0, "the value to be freed")


def forward_when_resumed():
    return stall(rpc.remote("w0", Counter))


def test_a_member_leaves_although_a_stopped_client_has_yet_to_take_in_a_reference(cluster):
    _, forwarder = cluster.group(2, dynamic=True)
    client = client_of(cluster)
    client.start(lambda: keep(held=rpc.rpc_sync("w1", forward_when_resumed)))
    wait_for("stalled")
    client.stop()
    post("resume")
    forwarder.do(rpc.shutdown)
    client.resume()
    client.result()
    assert client.do(lambda: kept("held").rpc_sync().add()) == 1


def test_a_member_that_leaves_lets_a_long_reply_reach_its_client(cluster):
    hosts = cluster.hosts(2)
    [member] = cluster.group(1, dynamic=True, hosts=hosts[:1])
    client = client_of(cluster, host=hosts[1])
    hosts[0].run(
        "tc", "qdisc", "add", "dev", "wire", "root", "tbf", "rate", "100mbit", "burst", "64kb", "latency", "20ms"
    )
    client.start(lambda: len(rpc.rpc_sync("w0", lambda: post("started") or bytes(24 * MIB))))
    wait_for("started")
    member.do(rpc.shutdown)
    assert client.result() == 24 * MIB


def wait_for_a_client_after_a_restart(rank):
    if rank == 0:
        if peek("died") is None:
            wait_for("connected")
            post("died")
            os._exit(1)
        post("restarted")
        wait_for("served")


def test_members_in_shutdown_serve_clients_while_their_group_waits_for_a_successor(cluster):
    launcher = cluster.worker("launcher")
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}")
    launcher.start(
        rpc.launch, wait_for_a_client_after_a_restart, 2, options=options, start_method="fork", on_death="restart"
    )
    client = client_of(cluster)
    post("connected")
    until(lambda: client.do(rpc.rpc_sync, "worker1", abs, (-1,)) == 1 and peek("restarted") is not None)
    assert client.do(rpc.rpc_sync, "worker1", abs, (-1,)) == 1
    post("served")
    assert launcher.result() == [None, None]


def come_and_go(count, transport=None):
    for _ in range(count):
        connect(transport)
        assert rpc.rpc_sync("w0", abs, (-1,)) == 1
        rpc.shutdown()


def calls():
    KEPT["calls"] = KEPT.get("calls", 0) + 1
    return KEPT["calls"]


def test_a_client_on_another_host_resumes_after_a_reset_but_not_once_it_has_been_given_up(cluster):
    hosts = cluster.hosts(2)
    [member] = cluster.group(1, hosts=hosts[:1], peer_timeout=1)
    client = client_of(cluster, host=hosts[1], peer_timeout=30)
    assert client.do(rpc.rpc_sync, "w0", calls) == 1
    assert hosts[1].reset_links()
    assert client.do(rpc.rpc_sync, "w0", calls) == 2

    hosts[1].isolate()
    client.start(rpc.rpc_sync, "w0", calls)
    until(lambda: not clients_of(member), "the member to give the client up")
    # So many others come and go that the member forgets this one.
    cluster.worker("others", host=hosts[0]).do(come_and_go, 70)
    hosts[1].heal()
    error = client.error()
    assert isinstance(error, rpc.WorkerLostError)
    assert "connect again" in str(error)

    client.do(rpc.shutdown, graceful=False)
    client.do(connect)
    assert client.do(rpc.rpc_sync, "w0", calls) == 3


def visit(transport, dies):
    connect(transport)
    hold_one_of_everything()
    rpc.rpc_sync("w0", echo, (KEPT["reference"],))
    if dies:
        os.kill(os.getpid(), 9)
    KEPT.pop("context").__exit__()
    rpc.shutdown()


def visit_in_children(count):
    # So that each child does not import anew what a first context needs.
    visit("shm", dies=False)
    for turn in range(count):
        if (child := os.fork()) == 0:
            try:
                visit(["shm", "tcp"][turn // 2 % 2], dies=turn % 2)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (-9 if turn % 2 else 0)


@pytest.mark.slow
def test_a_thousand_clients_leave_the_members_memory_and_descriptors_level(cluster):
    workers = cluster.group(2, num_worker_threads=2)
    visitors = cluster.worker("visitors")

    def after(count):
        visitors.start(visit_in_children, count)
        visitors.result(timeout=600)
        until(lambda: workers[1].do(live) == 0 and not any(map(clients_of, workers)), "every client to be let go")
        return [(worker.do(heap_in_use), worker.rss(), worker.process.num_fds()) for worker in workers]

    before, later = after(200), after(1000)
    print(f"heap, resident memory and descriptors of each member: {before}, and then {later}")
    for earlier, now in zip(before, later, strict=True):
        heap, resident, descriptors = map(operator.sub, now, earlier)
        assert heap < MIB // 2 and resident < 8 * MIB and descriptors == 0
    shut_down(*workers)
