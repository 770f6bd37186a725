"""The backend registry, the LOCAL backend, and a backend from outside the package."""

import contextlib
import socket
import threading

import pytest
import torch

from farcall import autograd, rpc
from harness import MIB, echo, shut_down, stall, wait_for


class SocketOptions(rpc.RpcBackendOptions):
    pass


class SocketAgent(rpc.RpcAgent):
    """One loopback connection for each direction of each pair, whose first byte is the sender's rank."""

    def __init__(self, store, name, rank, world_size, rpc_backend_options):
        self.bytes_sent = 0
        with socket.create_server(("127.0.0.1", 0)) as server:
            store.set(str(rank), f"{name} {server.getsockname()[1]}")
            names, ports = zip(*(store.get(str(peer)).decode().split() for peer in range(world_size)), strict=True)
            peers = set(range(world_size)) - {rank}
            self._outgoing = {peer: socket.create_connection(("127.0.0.1", int(ports[peer]))) for peer in peers}
            for connection in self._outgoing.values():
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(bytes([rank]))
            incoming = [server.accept()[0] for _ in peers]
        super().__init__(name, names, rpc_backend_options)
        for connection in incoming:
            threading.Thread(target=self._read, args=(connection,), daemon=True).start()

    def _read(self, connection):
        (peer,) = connection.recv(1)
        with connection, contextlib.suppress(OSError):
            while data := connection.recv(50_000):
                self.deliver(peer, data)
        self.lose(peer)

    def send(self, rank, data):
        self._outgoing[rank].sendall(data)
        self.bytes_sent += len(data)

    def close(self):
        for connection in self._outgoing.values():
            connection.close()


agents = []


def start_agent(**arguments):
    agents.append(SocketAgent(**arguments))
    return agents[-1]


def join_over_sockets(rank):
    rpc.register_backend("SOCKETS", SocketOptions, start_agent)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=3, rpc_backend_options=SocketOptions())


@pytest.fixture
def socket_group(cluster):
    workers = [cluster.worker(f"w{rank}") for rank in range(3)]
    for rank, worker in enumerate(workers):
        worker.start(join_over_sockets, rank)
    for worker in workers:
        worker.result()
    return workers


def use_everything(owner, other):
    big = torch.arange(float(MIB))
    assert torch.equal(rpc.rpc_async(owner, echo, (big,)).wait(), big)
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync(owner, divmod, (1, 0))
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        reference = rpc.remote(owner, torch.mul, (x, 3))
        autograd.backward(context, [rpc.rpc_sync(other, rpc.PyRRef.to_here, (reference,)).sum()])
        assert autograd.get_gradients(context)[x].tolist() == [3, 3]


def bytes_sent():
    return agents[0].bytes_sent


def test_a_backend_from_outside_carries_calls_references_and_gradients(socket_group):
    socket_group[0].do(use_everything, "w1", "w2")
    assert socket_group[0].do(bytes_sent) > 4 * MIB
    shut_down(*socket_group)


def test_a_backend_from_outside_reports_a_death(socket_group):
    caller, callee, bystander = socket_group
    caller.start(rpc.rpc_sync, "w1", stall)
    wait_for("stalled")
    callee.kill()
    assert isinstance(caller.error(timeout=10), rpc.WorkerLostError)
    shut_down(caller, bystander)


@pytest.mark.parametrize(
    "choice",
    [{"backend": rpc.BackendType.LOCAL}, {"rpc_backend_options": rpc.LocalRpcBackendOptions()}],
    ids=["named", "inferred"],
)
def test_the_local_backend_serves_a_group_of_one_with_no_socket(cluster, choice):
    worker = cluster.worker()
    before = set(worker.process.net_connections("all"))
    for _ in range(2):
        worker.do(rpc.init_rpc, "only", **choice)
        worker.do(use_everything, "only", 0)
        assert worker.do(rpc.all_gather, 5) == {"only": 5}
        assert set(worker.process.net_connections("all")) <= before
        shut_down(worker)


def torchs_agent():
    return torch.distributed.rpc.api._get_current_rpc_agent()


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_the_agent_has_what_programs_read_from_torchs(cluster, dynamic):
    first, second = cluster.group(2, dynamic=dynamic, num_worker_threads=3)
    second.start(lambda: torchs_agent().store.get("key"))

    @first.do
    def _():
        agent = torchs_agent()
        agent.store.set("key", "value")
        assert agent.is_static_group is not dynamic
        assert agent._get_backend_options().num_worker_threads == 3
        assert agent.get_metrics()["agent.thread_pool_size"] == "3"

    assert second.result() == b"value"
    shut_down(second, first)


def test_the_registry_names_each_mistake(cluster):
    @cluster.worker().do
    def _():
        local = rpc.BackendType.LOCAL
        assert not rpc.backend_registered("PICKY")
        picky = rpc.register_backend("PICKY", lambda *common, flavour: SocketOptions(*common), dict)
        assert rpc.backend_registered("PICKY")
        assert picky is rpc.BackendType.PICKY is rpc.BackendType["PICKY"]
        assert rpc.construct_rpc_backend_options(picky, 5, flavour="mild").rpc_timeout == 5
        assert rpc.init_backend(picky, name="a") == {"name": "a"}
        for kind, complaint, mistake in [
            (RuntimeError, "already registered", lambda: rpc.register_backend("LOCAL", dict, dict)),
            (AttributeError, "FARCALL.*LOCAL", lambda: rpc.BackendType.MISSING),
            (TypeError, "member of BackendType", lambda: rpc.init_rpc("a", "LOCAL")),
            (TypeError, "Could not infer", lambda: rpc.init_rpc("a", rpc_backend_options=SocketOptions())),
            (TypeError, "LocalRpcBackendOptions", lambda: rpc.init_rpc("a", local, 0, 1, SocketOptions())),
            (ValueError, "group of one", lambda: rpc.init_rpc("a", local, 0, 2)),
        ]:
            with pytest.raises(kind, match=complaint):
                mistake()
        rpc.init_rpc("a", rpc_backend_options=rpc.LocalRpcBackendOptions())
        with pytest.raises(RuntimeError, match="already initialized"):
            rpc.init_rpc("b", local)
