import zlib

import torch

from farcall import channels, rpc


class Checksummed(channels.Channel):
    name = "checksummed"
    priority = 10
    device_pairs = (("cpu", "cpu"),)

    def send(self, block, target):
        yield zlib.crc32(block.numpy()).to_bytes(4)
        yield from block.split(1 << 20)

    def receive(self, chunks, size, source, target):
        expected = int.from_bytes(next(chunks).tolist())
        block = torch.cat([torch.empty(0, dtype=torch.uint8), *chunks])
        if zlib.crc32(block.numpy()) != expected:
            raise OSError("the block was damaged on its way")
        return block


channels.register_channel(Checksummed())  # on every worker, before init_rpc


def main(rank):
    if rank == 0:
        assert rpc.rpc_sync("worker1", torch.sum, (torch.ones(1_000_000),)) == 1_000_000
        link = rpc.get_link_info("worker1")
        assert link.routes["cpu", "cpu"] == "checksummed"
        print(link)


if __name__ == "__main__":
    rpc.launch(main, 2)
