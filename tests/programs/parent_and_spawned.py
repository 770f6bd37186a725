"""Rank 0 is the script itself. Rank 1 is spawned from it, and so knows the script by another name."""

import multiprocessing

from farcall import rpc

place = "child"


def where():
    return place


def child():
    global only_in_child

    def only_in_child():
        return "made in the child"

    rpc.init_rpc("child", rank=1, world_size=2)
    assert rpc.rpc_sync("parent", where) == "parent"
    assert rpc.rpc_sync("parent", only_in_child) == "made in the child"
    rpc.shutdown()


if __name__ == "__main__":
    place = "parent"

    def only_in_parent():
        return place, where()

    spawned = multiprocessing.get_context("spawn").Process(target=child)
    spawned.start()
    rpc.init_rpc("parent", rank=0, world_size=2)
    assert rpc.rpc_sync("child", only_in_parent) == ("parent", "child")
    rpc.shutdown()
    spawned.join()
    assert spawned.exitcode == 0
