"""A channel on NIXL, whose receiver reads each block straight from the sender's memory, by RDMA where there is any.

    pip install nixl-cu13
    python examples/nixl_channel.py

It shows what such a channel needs of `PeerChannel`, and is no part of farcall's API. It has run on host memory over
TCP only. NIXL's UCX probes every network interface that it finds: set UCX_NET_DEVICES to keep it to some.
"""

import json
import threading
import uuid
from collections.abc import Iterable

import torch
from nixl_cu13 import nixl_agent, nixl_agent_config

from farcall import channels, rpc

# Registering memory with a network card is slow, so each sender does it once, for this many pages.
PAGE = 1 << 20
PAGES = 64


def new_agent() -> nixl_agent:
    return nixl_agent(uuid.uuid4().hex, nixl_agent_config(backends=["UCX"]))


class NixlSender(channels.Sender):
    """Copies each block into pages that the peer can read, and keeps those until the block is settled."""

    def __init__(self) -> None:
        self._agent = new_agent()
        with torch.inference_mode(False):
            self._pages = torch.empty(PAGES, PAGE, dtype=torch.uint8)
        self._registration = self._agent.register_memory([self._pages])
        self._free = list(range(PAGES))
        self._lock = threading.Lock()
        self.greeting = self._agent.get_agent_metadata()

    def send(self, block: torch.Tensor) -> channels.Parcel | None:
        pieces = [piece for piece in block.split(PAGE) if len(piece)]
        with self._lock:
            if len(pieces) > len(self._free):
                return None  # The next channel takes this block.
            taken = [self._free.pop() for _ in pieces]
        places = [self._pages[page, : len(piece)].copy_(piece) for page, piece in zip(taken, pieces, strict=True)]
        extents = [(place.data_ptr(), len(place)) for place in places]
        # The pages serve this peer alone, so they can come back whatever the outcome.
        return channels.Parcel(json.dumps(extents).encode(), lambda _: self._give_back(taken))

    def _give_back(self, pages: Iterable[int]) -> None:
        with self._lock:
            self._free.extend(pages)

    def close(self) -> None:
        self._agent.deregister_memory(self._registration)


class NixlReceiver(channels.Receiver):
    def __init__(self, greeting: bytes) -> None:
        self._agent = new_agent()
        self._peer = self._agent.add_remote_agent(greeting)
        # An agent serves one thread at a time.
        self._lock = threading.Lock()

    def receive(self, data: bytes, size: int) -> torch.Tensor:
        block = torch.empty(size, dtype=torch.uint8)
        if extents := [(address, length, 0) for address, length in json.loads(data)]:
            with self._lock:
                registration = self._agent.register_memory([block])
                try:
                    self._read(list(block.split(PAGE)), extents)
                finally:
                    self._agent.deregister_memory(registration)
        return block

    def _read(self, places: list[torch.Tensor], extents: list[tuple[int, int, int]]) -> None:
        agent = self._agent
        read = agent.initialize_xfer(
            "READ", agent.get_xfer_descs(places), agent.get_xfer_descs(extents, "DRAM"), self._peer
        )
        try:
            agent.transfer(read)
            # This ends with the call: on its timeout, on Ctrl-C, or when the peer is lost.
            channels.wait_until(lambda: agent.check_xfer_state(read) != "PROC")
            if agent.check_xfer_state(read) != "DONE":
                raise OSError("NIXL could not read the block")
        finally:
            agent.release_xfer_handle(read)

    def close(self) -> None:
        self._agent.remove_remote_agent(self._peer)


class NixlChannel(channels.PeerChannel):
    name = "nixl"

    def open_sender(self, pair: channels.Pair) -> NixlSender:
        return NixlSender()

    def open_receiver(self, pair: channels.Pair, greeting: bytes) -> NixlReceiver:
        return NixlReceiver(greeting)


def main(rank: int) -> None:
    if rank == 0:
        sent = torch.arange(2e6)
        assert torch.equal(rpc.rpc_sync("worker1", torch.neg, (sent,)), -sent)
        print(f"{sent.nbytes} bytes went there and back by", rpc.get_link_info("worker1").routes["cpu", "cpu"])


# Each worker imports this file before it joins.
if __name__ in ("__main__", "__mp_main__"):
    channels.register_channel(NixlChannel())
if __name__ == "__main__":
    rpc.launch(main, 2)
