"""The actors that these tests make, and ways to look at them from a worker."""

import asyncio
import os
import threading

from farcall import rpc
from farcall._base import this_worker
from harness import peek, post, status, until, wait_for


def here():
    return rpc.get_worker_info().name


def set_default_timeout(seconds):
    this_worker.native().timeout = seconds


async def marked(key):
    """`wait_for`, for the event loop."""
    await asyncio.to_thread(wait_for, key)


class Log:
    """Keeps what it is given, and can be kept busy."""

    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry, ballast=None):
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries

    def where(self):
        return here()

    def hold(self, key):
        """Keeps its turn until the test calls `release(key)`."""
        post(f"{key} began")
        wait_for(f"{key} may end")
        return key

    def count(self, items):
        yield from range(items)

    def run(self, function, *args):
        return function(*args)


class AsyncLog(Log):
    async def add(self, entry, ballast=None):
        return super().add(entry)

    async def hold(self, key):
        post(f"{key} began")
        await marked(f"{key} may end")
        return key

    async def count(self, items):
        for item in range(items):
            yield item


class Mortal(Log):
    """Posts its key when it is freed, with whether that was on the thread that made it."""

    def __init__(self, key):
        super().__init__()
        self.key, self.thread = key, threading.get_ident()

    def __del__(self):
        post(self.key, str(self.thread == threading.get_ident()))


def occupy(handle, key="hold"):
    """Take one of an actor's turns, and give the future of that call."""
    future = handle.rpc_async().hold(key)
    wait_for(f"{key} began")
    return future


def release(key="hold"):
    post(f"{key} may end")


def has_begun(key):
    return peek(f"{key} began") is not None


def queued():
    return sum(actor["queued"] for actor in status()["actors"])


def until_queued(owner, count):
    until(lambda: rpc.rpc_sync(owner, queued) == count, f"{count} calls to wait for a turn")


def thread_names():
    names = []
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/comm") as name:
                names.append(name.read().strip())
        except (FileNotFoundError, ProcessLookupError):  # It has ended.
            pass
    return names


def leftovers():
    now = status()
    return now["actors_owned"] + sum(now["refs"].values()) + thread_names().count("farcall-actor")


def until_nothing_is_left(*workers):
    for worker in workers:
        until(lambda worker=worker: worker.do(leftovers) == 0, f"{worker.name} to keep nothing of its actors")


_HANDLES = {}


def keep(handle, key="actor"):
    """Keep a handle on this worker, between commands."""
    _HANDLES[key] = handle


def kept(key="actor"):
    return _HANDLES[key]


def forget():
    _HANDLES.clear()


def has_lost(name):
    try:
        rpc.rpc_sync(name, abs, (1,))
    except rpc.WorkerLostError:
        return True
    return False


def kill(victim, *witnesses):
    """Kill a worker, and wait until the others know, so that their next calls are not sent to it."""
    victim.kill()
    for witness in witnesses:
        assert witness.do(has_lost, victim.name)
