"""The channels that the suite runs on, each with the devices that it serves. To add a channel, add its `Way`."""

import os
import runpy
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from farcall import channels, rpc
from farcall.channels._staged import StagedChannel
from harness import MIB, device, echo, gpu, init, post
from harness.waiting import MARKS_VARIABLE

# Several of the staged channel's buffers, and part of another.
LARGE = 7 * MIB + 13


class Inverting(channels.Channel):
    """Its chunks are useless to any other channel, and come in both forms."""

    name = "inverting"

    def send(self, block, target):
        yield b""
        yield bytes((~block[:5]).tolist())
        for piece in block[5:].split(MIB):
            yield ~piece

    def receive(self, chunks, size, source, target):
        post("inverted")
        return ~torch.cat([torch.empty(0, dtype=torch.uint8), *chunks])


class FileSender(channels.Sender):
    def send(self, block):
        with tempfile.NamedTemporaryFile(dir=os.environ[MARKS_VARIABLE], delete=False) as file:
            file.truncate(len(block))
        torch.from_file(file.name, shared=True, size=len(block), dtype=torch.uint8).copy_(block)
        return channels.Parcel(os.fsencode(file.name), lambda _: os.remove(file.name))


class FileReceiver(channels.Receiver):
    def receive(self, data, size):
        return torch.from_file(os.fsdecode(data), size=size, dtype=torch.uint8).clone()


class ThroughFiles(channels.PeerChannel):
    """Each block waits in a file until it is settled, so one that is settled too early cannot be read."""

    name = "files"

    def open_sender(self, pair):
        return FileSender()

    def open_receiver(self, pair, greeting):
        return FileReceiver()


def make_nixl():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "nixl_channel.py"))["NixlChannel"]()


class Way(NamedTuple):
    """w0 maps its device `here` to `there` on w1, and `channel` must be what serves the pair."""

    channel: str
    here: str
    there: str
    # Makes the channel, unless it is built in.
    make: object = None
    # The class whose chunks a test can tamper with.
    kind: type | None = None


def _way(name, *fields, marks=(), **named):
    return pytest.param(Way(*fields, **named), id=name, marks=marks)


def _staged(name, here, there, marks=()):
    return _way(name, "cuda_basic", here, there, kind=StagedChannel, marks=marks)


_LAST_GPU = f"cuda:{max(gpu.COUNT - 1, 0)}"
CHUNKED = [
    _way("inverting", "inverting", "cpu", "cpu", make=Inverting, kind=Inverting),
    _staged("toy-toy", "toy:0", "toy:1"),
    _staged("toy-cpu", "toy:1", "cpu"),
    _staged("gpu-gpu", "cuda:0", _LAST_GPU, pytest.mark.gpu),
    _staged("cpu-gpu", "cpu", "cuda:0", pytest.mark.gpu),
    _staged("gpu-cpu", "cuda:0", "cpu", pytest.mark.gpu),
]
WITH_PEERS = [
    _way("files", "files", "cpu", "cpu", make=ThroughFiles),
    _way("nixl", "nixl", "cpu", "cpu", make=make_nixl, marks=pytest.mark.slow),
]
NATIVE = [_way("basic", "basic", "cpu", "cpu"), _way("ipc", "cuda_ipc", "cuda:0", _LAST_GPU, marks=pytest.mark.gpu)]
ALL = [*NATIVE, *CHUNKED, *WITH_PEERS]


def prepare(way, rank, wrap):
    if way.make is not None:
        channels.register_channel(wrap(way.make()))
    # A callee that has only the CPU need not know the caller's device type.
    if device.TYPE in (way.there if rank else way.here + way.there):
        device.set_up()


def start_pair(cluster, way, transport=None, *, wrap=echo, **options):
    """`wrap` stands between a channel that is not built in and farcall."""
    host = cluster.lone_host() if way.channel == "nixl" else None
    workers = [cluster.worker(f"w{rank}", host=host) for rank in range(2)]
    if way.channel == "cuda_basic":
        options["_channels"] = ["cuda_basic", "basic"]
    for rank, worker in enumerate(workers):
        worker.start(prepare, way, rank, wrap)
        maps = {name: {way.here: way.there} for name in ("w0", "w1") if rank == 0}
        worker.start(init, rank, 2, transport=transport, device_maps=maps, rpc_timeout=25, **options)
    for worker in workers * 2:
        worker.result()
    return workers


def noise(size, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def check(tensor, expected, where):
    assert (str(tensor.device), tensor.dtype) == (where, expected.dtype)
    assert torch.equal(tensor.cpu(), expected)
    return tensor


def note_and_echo(tensor):
    post("ran")
    return tensor


def exchange(way, function=echo, **options):
    check(rpc.rpc_sync("w1", function, (noise(LARGE).to(way.here),), **options), noise(LARGE), way.here)
