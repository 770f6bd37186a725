"""Forming a group: the ways to meet, bad input, and what a worker says while it waits."""

import os
import signal
import socket
import struct

import pytest
import torch.distributed as dist

from farcall import rpc
from farcall._joining.store import _QuietTcpStore
from harness import init, ping, post, shut_down, until, wait_for


def failure(worker, *args, **options):
    worker.start(init, *args, **options)
    error = worker.error()
    assert isinstance(error, RuntimeError | ValueError), error
    return str(error)


def listening(worker):
    return [c.laddr for c in worker.process.net_connections("tcp") if c.status == "LISTEN"]


@pytest.fixture(params=["env", "tcp", "file"])
def init_method(request, cluster, tmp_path):
    urls = {"env": "env://", "tcp": f"tcp://localhost:{cluster.new_address()}", "file": f"file://{tmp_path}/store"}
    return urls[request.param]


def join_call_and_leave(rank, size, init_method):
    for _ in range(10):
        init(rank, size, init_method=init_method)
        assert rpc.rpc_sync((rank + 1) % size, rpc.get_worker_info).id == (rank + 1) % size
        rpc.shutdown()


def test_groups_follow_each_other_at_one_address_with_no_pause(cluster, init_method):
    workers = [cluster.worker() for _ in range(3)]
    for rank, worker in enumerate(workers):
        worker.start(join_call_and_leave, rank, 3, init_method)
    for worker in workers:
        worker.result()


def keep_the_store_until_told():
    """Leave the group, but serve its store a little longer, as a rank 0 does that is slow to leave."""
    port = int(os.environ["MASTER_PORT"])
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True)
    rpc.shutdown()
    wait_for("the store may go")
    del store


def test_a_second_group_prints_no_trace_when_the_store_of_the_first_goes_under_it(cluster):
    slow, early = cluster.group(2)
    slow.start(keep_the_store_until_told)
    shut_down(early)
    early.start(init, 1, 2)
    until(lambda: connections_to_the_store(early))
    post("the store may go")
    slow.result()
    slow.do(init, 0, 2)
    early.result()
    early.do(ping, "w0")
    assert "c10d" not in early.output() + slow.output()


def connections_to_the_store(worker):
    port = int(os.environ["MASTER_PORT"])
    return [each for each in worker.process.net_connections("tcp") if each.raddr and each.raddr.port == port]


def test_a_store_with_tls_of_its_own_is_reached(cluster, monkeypatch):
    monkeypatch.setenv("TORCH_TCPSTORE_TLS_PSK", "0123456789abcdef" * 4)
    workers = cluster.group(2)
    workers[1].do(ping, "w0")
    shut_down(*workers)


def test_the_cards_of_a_killed_group_do_not_mislead_the_next(cluster, tmp_path):
    url = f"file://{tmp_path}/store"
    for transport in ("shm", "shm", "tcp"):
        workers = [cluster.worker(), cluster.worker()]
        workers[1].start(init, 1, 2, init_method=url, transport=transport)
        until(lambda early=workers[1]: early.process.num_threads() > 1)
        workers[0].start(init, 0, 2, init_method=url, transport=transport)
        for worker in workers:
            worker.result()
        workers[1].do(ping, "w0")
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("size", [2, None], ids=["fixed", "dynamic"])
def test_a_worker_that_meets_rank_0_of_another_version_names_both(cluster, tmp_path, size):
    path = str(tmp_path / "store")
    store = dist.FileStore(path, -1)
    store.set("farcall/rank/0", b"farcall\0" + struct.pack("<HI", 1, 0))
    with pytest.raises(
        RuntimeError, match="w1 cannot join rank 0: the peer speaks wire protocol 1 and this worker speaks 2"
    ):
        cluster.worker().do(init, 1, size, init_method=f"file://{path}")


def test_every_rank_hears_of_a_name_that_two_use(cluster):
    workers = [cluster.worker() for _ in range(3)]
    for rank, name in enumerate(["a", "b", "b"]):
        workers[rank].start(init, rank, 3, name=name)
    for worker in workers:
        assert '"b" is not unique: ranks 1 and 2' in str(worker.error())


@pytest.mark.parametrize("size", [2, None], ids=["fixed", "dynamic"])
def test_a_live_member_keeps_its_rank_and_its_name(cluster, size):
    first, second = cluster.group(2, dynamic=size is None)
    assert "rank 1 is not unique: w1" in failure(cluster.worker(), 1, size, name="other")
    assert '"w1" is not unique' in failure(cluster.worker(), 1 if size else 2, size, name="w1")
    assert first.do(rpc.rpc_sync, "w1", os.getpid) == second.pid


def test_a_second_rank_0_is_refused_where_the_store_has_no_port_to_stop_it(cluster, tmp_path):
    url = f"file://{tmp_path}/store"
    cluster.group(2, init_method=url)
    assert "rank 0 is not unique: w0" in failure(cluster.worker(), 0, 2, name="other", init_method=url)


@pytest.mark.parametrize(("rank", "size"), [(2, 2), (-2, 2), (1 << 16, None), (0, 1 << 17)])
def test_a_bad_rank_or_size_is_refused_and_leaves_the_process_able_to_join(cluster, rank, size):
    worker = cluster.worker()
    assert f"rank {rank} is not valid" in failure(worker, rank, size, name="w")
    worker.do(init, 0, 1)


def test_a_taken_port_is_named(cluster):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        place = f"127.0.0.1:{holder.getsockname()[1]}"
        for options in ({"init_method": f"tcp://{place}"}, {"listen": place}):
            message = failure(cluster.worker(), 0, 1, **options)
            assert place in message and "Address already in use" in message


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [((2, 3), "w1 has world_size 3, but w0 has 2"), ((2, None), "mixes statically"), ((None, 2), "mixes statically")],
)
def test_a_worker_that_expects_another_size_is_told(cluster, sizes, expected):
    first = cluster.worker()
    first.start(init, 0, sizes[0])
    assert expected in failure(cluster.worker(), 1, sizes[1])


@pytest.mark.parametrize("size", [2, None], ids=["fixed", "dynamic"])
def test_workers_with_no_transport_in_common_are_told(cluster, size):
    cluster.worker().start(init, 0, size, transport="shm")
    assert "w1 and w0 have no transport in common" in failure(cluster.worker(), 1, size, transport="tcp")


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_the_wait_for_the_others(cluster, rank):
    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            init(rank, 2)

    worker = cluster.worker()
    worker.start(interrupted)
    until(lambda: len(listening(worker)) == 2 - rank)
    worker.process.send_signal(signal.SIGINT)
    worker.result()
    assert listening(worker) == []
    worker.do(init, 0, 1)


def test_ctrl_c_is_heard_while_the_stores_error_is_put_into_words(cluster):
    # `str` runs the handlers of signals that have come, as this does.
    class Refused(OSError):
        def __str__(self):
            signal.raise_signal(signal.SIGINT)

    def refuse(self):
        raise Refused

    @cluster.worker().do
    def _():
        _QuietTcpStore._open_client = refuse
        with pytest.raises(KeyboardInterrupt):
            init(1, 2)


def test_each_waiting_worker_says_which_ranks_are_missing(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_START_TIMEOUT", "2")
    workers = {rank: cluster.worker() for rank in (0, 2)}
    for rank, worker in workers.items():
        worker.start(init, rank, 4)
    for worker in workers.values():
        assert isinstance(worker.error(), RuntimeError)
        assert "waiting for rank 1, rank 3" in worker.output()


def test_a_worker_says_when_it_is_rank_0_that_is_missing(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_START_TIMEOUT", "0.5")
    message = failure(cluster.worker(), 1, 2)
    assert "rank 0" in message and f"127.0.0.1:{os.environ['MASTER_PORT']}" in message


@pytest.mark.parametrize("address", ["localhost", "127.0.0.1"])
def test_with_a_loopback_store_nothing_listens_beyond_loopback(cluster, monkeypatch, address):
    monkeypatch.delenv("TP_SOCKET_IFNAME")
    cluster.new_address(address)
    workers = [cluster.worker(), cluster.worker()]
    for rank, worker in enumerate(workers):
        worker.start(init, rank, 2)
    for rank, worker in enumerate(workers):
        worker.result()
        assert [place.ip for place in listening(worker)] == ["127.0.0.1"] * (2 - rank)
        assert "no secret" not in worker.output()


def test_sharing_the_store_of_a_process_group_leaves_no_listener_behind(cluster):
    worker = cluster.worker()
    worker.do(dist.init_process_group, "gloo", rank=0, world_size=1)
    before = listening(worker)
    worker.do(init, 0, 1)
    shut_down(worker)
    assert listening(worker) == before


def fork_a_sleeper():
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.write(writer, b".")
        while True:
            signal.pause()
    os.read(reader, 1)


def test_a_forked_child_does_not_keep_the_port_from_the_next_rank_0(cluster):
    first, second = cluster.group(2)
    first.do(fork_a_sleeper)
    first.process.kill()  # and not its child
    until(lambda: first.process.status() == "zombie" and first.process.num_threads() == 1)
    successor = cluster.worker()
    successor.do(init, 0, 2)
    assert second.do(rpc.rpc_sync, "w0", os.getpid) == successor.pid
