"""A backend of farcall's that holds every byte back, as a distant network would."""

import threading
import time
from multiprocessing.queues import SimpleQueue

from farcall import rpc

__all__ = ["join_at_a_distance"]


class DistantAgent(rpc.RpcAgent):
    def __init__(self, rank: int, inboxes: list[SimpleQueue], seconds: float, store: object) -> None:
        # Rank 0 serves the store for as long as something holds it, and the others must find it there.
        self._store = store
        self._rank, self._inboxes, self._seconds = rank, inboxes, seconds
        super().__init__(f"w{rank}", [f"w{other}" for other in range(len(inboxes))], rpc.RpcBackendOptions())
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, rank: int, data: bytes) -> None:
        self._inboxes[rank].put((time.monotonic() + self._seconds, self._rank, data))

    def _receive(self) -> None:
        while True:
            due, sender, data = self._inboxes[self._rank].get()
            time.sleep(max(0, due - time.monotonic()))
            self.deliver(sender, data)


def join_at_a_distance(rank: int, inboxes: list[SimpleQueue], seconds: float) -> None:
    """`inboxes` has one queue for each rank, and each message takes `seconds`."""
    backend = rpc.register_backend(
        "DISTANT", rpc.RpcBackendOptions, lambda store, **_: DistantAgent(rank, inboxes, seconds, store)
    )
    rpc.init_rpc(f"w{rank}", backend, rank, len(inboxes))
