import socket
import tempfile
import threading
from contextlib import suppress

import torch

from farcall import rpc


class UnixOptions(rpc.RpcBackendOptions):
    pass


class UnixAgent(rpc.RpcAgent):
    def __init__(self, store, name, rank, world_size, rpc_backend_options):
        self.sockets = {}
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen(world_size)
            store.set(f"unix/{rank}", f"{name} {folder}/socket")
            cards = [store.get(f"unix/{peer}").decode().split(" ", 1) for peer in range(world_size)]
            for peer in range(rank):
                self.sockets[peer] = socket.socket(socket.AF_UNIX)
                self.sockets[peer].connect(cards[peer][1])
                self.sockets[peer].sendall(rank.to_bytes(4))
            for _ in range(rank + 1, world_size):
                accepted, _ = listener.accept()
                self.sockets[int.from_bytes(accepted.recv(4, socket.MSG_WAITALL))] = accepted
        super().__init__(name, [card[0] for card in cards], rpc_backend_options)
        for peer in self.sockets:
            threading.Thread(target=self.read, args=(peer,), daemon=True).start()

    def send(self, rank, data):
        self.sockets[rank].sendall(data)

    def read(self, rank):
        with suppress(ConnectionError):
            while data := self.sockets[rank].recv(1 << 16):
                self.deliver(rank, data)
        self.lose(rank)

    def close(self):
        for connection in self.sockets.values():
            connection.shutdown(socket.SHUT_RD)


rpc.register_backend("UNIX", UnixOptions, UnixAgent)


def main(rank):
    peer = f"worker{(rank + 1) % 3}"
    assert rpc.remote(peer, torch.add, (torch.ones(2), rank)).to_here().tolist() == [rank + 1] * 2
    return rpc.get_link_info(peer).transport


if __name__ == "__main__":
    assert rpc.launch(main, 3, options=UnixOptions()) == ["backend"] * 3
