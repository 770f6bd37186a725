"""A server whose main thread has ended before the function that shuts it down answers."""

import threading

from farcall import rpc

has_shut_down = threading.Event()


@rpc.expose("quit")
def shut_down():
    rpc.shutdown()
    has_shut_down.set()
    threading.main_thread().join()
    return "goodbye"


rpc.init_rpc("server", rank=1)
has_shut_down.wait()
