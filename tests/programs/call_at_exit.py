"""Ends without `shutdown`, with an exit function older than farcall's, and a child that waits for it to leave."""

import atexit
import multiprocessing
import sys

if "join" in sys.argv:
    atexit.register(lambda: child.join())
atexit.register(lambda: print("the last call gave", rpc.rpc_sync("child", abs, (-1,))))

from farcall import rpc  # noqa: E402


def serve():
    rpc.init_rpc("child", rank=1, world_size=2)
    rpc.shutdown()


child = multiprocessing.get_context("fork").Process(target=serve)
child.start()
rpc.init_rpc("parent", rank=0, world_size=2)
