"""A group whose calls end in every way. Its last one never does: both workers are killed."""

import os
import signal

from farcall import rpc


def inner():
    pass


inner.__qualname__ = 'inner "\\\n'


def outer():
    rpc.rpc_sync("worker0", inner)


def failing():
    raise ValueError


def fatal(caller):
    os.kill(caller, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def main(rank):
    if rank == 0:
        rpc.rpc_sync("worker1", outer)
        rpc.wait_all([rpc.rpc_async("worker1", abs, (number,)) for number in range(50)])
        try:
            rpc.rpc_sync("worker1", failing)
        except ValueError:
            rpc.rpc_sync("worker1", fatal, (os.getpid(),))


if __name__ == "__main__":
    rpc.launch(main, 2, start_method="fork")
