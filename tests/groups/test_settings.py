"""Settings as people type them, through `init_rpc`. The agent's `config` module tests each spelling."""

import os
import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

from farcall import rpc
from harness import init, ping, shut_down, until

Options = rpc.TensorPipeRpcBackendOptions


def join_by_environment(name, variables):
    os.environ.update(variables)
    rpc.init_rpc(name)


def form_group(cluster, *variables):
    """Workers that have each added their own variables to the environment, and have joined as it says."""
    workers = [cluster.worker(f"w{rank}") for rank in range(len(variables))]
    for rank, worker in enumerate(workers):
        place = {"RANK": str(rank), "WORLD_SIZE": str(len(workers))}
        worker.start(join_by_environment, f"w{rank}", place | variables[rank])
    for worker in workers:
        worker.result()
    return workers


def listening_addresses(worker):
    return {each.laddr.ip for each in worker.process.net_connections("tcp") if each.status == "LISTEN"}


@pytest.mark.parametrize("form", [" {} ", "{}\r", '"{}"'], ids=["spaces", "carriage return", "quotes"])
def test_what_a_file_of_variables_leaves_around_a_value_does_not_count(cluster, form):
    clean = {
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": os.environ["MASTER_PORT"],
        "WORLD_SIZE": "2",
        "TP_SOCKET_IFNAME": "lo",
        "FARCALL_LISTEN": ":0",
        "FARCALL_ADVERTISE": "",
        "FARCALL_PEER_TIMEOUT": "30s",
        "FARCALL_START_TIMEOUT": "1min",
        "FARCALL_QUEUE_LIMIT": "1GiB",
    }
    typed = [{name: form.format(value) for name, value in (clean | {"RANK": rank}).items()} for rank in "01"]
    workers = form_group(cluster, *typed)
    workers[0].do(ping, "w1")
    assert listening_addresses(workers[0]) == {"127.0.0.1"}
    shut_down(*workers)


def test_an_ipv6_address_may_have_brackets(cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    workers = form_group(cluster, *[{"MASTER_ADDR": "[::1]", "TP_SOCKET_IFNAME": ""}] * 2)
    workers[1].do(ping, "w0")
    assert [listening_addresses(worker) for worker in workers] == [{"::1"}] * 2
    shut_down(*workers)


def test_a_secret_is_the_same_however_its_file_was_saved(cluster, tmp_path):
    variables = [{"FARCALL_SECRET": "open sesame"}]
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / encoding).write_bytes("open sesame\r\n".encode(encoding))
        variables.append({"FARCALL_SECRET_FILE": f"{tmp_path / encoding}\r"})
    shut_down(*form_group(cluster, *variables))


def test_a_secret_can_come_from_a_pipe(cluster):
    @cluster.worker().do
    def _():
        reader, writer = os.pipe()
        os.write(writer, b"open sesame\n")
        os.close(writer)
        os.environ["FARCALL_SECRET_FILE"] = f"/dev/fd/{reader}"
        init(0, 1)
        ping("w0")


def test_a_variable_that_makes_no_sense_is_named(cluster):
    worker = cluster.worker()
    clean = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "TP_SOCKET_IFNAME")}
    clean |= {"RANK": "0", "WORLD_SIZE": "1"}
    for name, value in [
        ("RANK", "$SLURM_PROCID"),
        ("RANK", "1"),
        ("WORLD_SIZE", "0"),
        ("MASTER_ADDR", "localhost:29500"),
        ("MASTER_PORT", "70000"),
        ("TP_SOCKET_IFNAME", "lo,lo"),
        ("FARCALL_LISTEN", "7000"),
        ("FARCALL_ADVERTISE", "localhost:0"),
        ("FARCALL_PEER_TIMEOUT", "soon"),
        ("FARCALL_START_TIMEOUT", "0"),
        ("FARCALL_QUEUE_LIMIT", "4 gigs"),
        ("FARCALL_SECRET", " "),
        ("FARCALL_SECRET_FILE", "no/such/file"),
        ("FARCALL_TLS_KEY", "worker.key"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=name):
            worker.do(join_by_environment, "w0", clean | {name: value})
        worker.do(unset, name)
    worker.do(join_by_environment, "w0", clean)


def unset(name):
    del os.environ[name]


def join_with(arguments, attributes):
    options = Options()
    vars(options).update(attributes)
    rpc.init_rpc(**{"name": "w0", "rank": 0, "world_size": 1, "rpc_backend_options": options} | arguments)


def test_an_argument_that_makes_no_sense_is_named(cluster):
    worker = cluster.worker()
    for name, value, kind in [
        ("name", 0, TypeError),
        ("rank", "0", TypeError),
        ("rank", 1 << 40, ValueError),
        ("world_size", "1", TypeError),
        ("world_size", 1.0, TypeError),
        ("world_size", -2, ValueError),
        ("backend", "tensorpipe", TypeError),
    ]:
        with pytest.raises(kind, match=name):
            worker.do(join_with, {name: value}, {})
    for name, value, kind in [
        ("init_method", None, TypeError),
        ("init_method", "localhost:29500", RuntimeError),
        ("init_method", "tcp://localhost", ValueError),
        ("init_method", "tcp://localhost:port", ValueError),
        ("init_method", "tcp://::1:29500", ValueError),
        ("init_method", "tcp://[::1:29500", ValueError),
        ("init_method", "file://store", ValueError),
        ("init_method", "file:///", ValueError),
        ("num_worker_threads", "4", TypeError),
        ("num_worker_threads", 0, ValueError),
        ("rpc_timeout", timedelta(seconds=1), TypeError),
        ("peer_timeout", "30", TypeError),
        ("peer_timeout", 0, ValueError),
        ("listen", 7000, TypeError),
        ("listen", "7000", RuntimeError),
        ("advertise", ("localhost", 7000), TypeError),
        ("_transports", "shm", TypeError),
        ("_channels", ["pigeon"], ValueError),
    ]:
        with pytest.raises(kind, match=name):
            worker.do(join_with, {}, {name: value})
    worker.do(join_with, {}, {"init_method": f" TCP://localhost:{os.environ['MASTER_PORT']}/\n"})


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("num_worker_threads", "4", TypeError),
        ("devices", "cuda:0", TypeError),
        ("devices", ["gpu0"], RuntimeError),
        ("device_maps", {0: 1}, TypeError),
        ("device_maps", {"w1": {"cpu": "gpu0"}}, RuntimeError),
    ],
)
def test_an_option_that_makes_no_sense_is_named_at_once(name, value, kind):
    with pytest.raises(kind, match=name):
        Options(**{name: value})


def test_a_file_store_in_a_missing_folder_is_named_and_waited_for(cluster, tmp_path):
    worker = cluster.worker()
    worker.start(init, 0, 1, init_method=f"file://{tmp_path}/later/store")
    until(lambda: "init_method names the file" in worker.output())
    (tmp_path / "later").mkdir()
    worker.result()


@pytest.mark.parametrize(("variables", "warns"), [({"WORLD_SIZE": ""}, True), ({}, False)], ids=["empty", "unset"])
def test_a_rank_with_an_empty_world_size_warns_of_its_dynamic_group(cluster, monkeypatch, variables, warns):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    worker = cluster.worker()
    worker.do(join_by_environment, "w0", {"RANK": "0", **variables})
    assert not worker.do(lambda: dist.rpc._get_current_rpc_agent().is_static_group)
    assert ("WORLD_SIZE is empty" in worker.output()) == warns
