"""What each worker of the soak does all the while: calls, references and backward passes, each of them checked."""

import collections
import ctypes
import itertools
import os
import random
import threading
import time
import traceback
import weakref
import zlib

import torch

from farcall import autograd, rpc

__all__ = ["SIZE", "begin", "end", "heap_in_use", "join", "leave", "reaches_all", "report", "set_calm", "values_owned"]

SIZE = 6
THREADS = 2
# Seconds between one thread's operations, which keeps six workers within half a core.
PAUSE = 0.08
# No operation has a timeout, so that one which hangs stays hung, and is seen.
NEVER = 0

serials = itertools.count()
values = weakref.WeakSet()
# Each with its seed and the spell of calm in which it was made.
kept = collections.deque(maxlen=16)
counts = collections.Counter()
rounds = [0] * THREADS
faults = []
threads = []
ending = threading.Event()
# The number of the present spell in which nothing may fail, or None outside one.
calm = None
journal = None


def pattern(seed, elements):
    return torch.arange(elements, dtype=torch.int32) * (seed % 1009) + seed


def checksum(tensor):
    return zlib.crc32(tensor.numpy())


def ticket():
    return f"{os.getpid()}-{next(serials)}"


def ran(call):
    # One unbuffered write, which a kill cannot lose or tear.
    os.write(journal, f"{call}\n".encode())


def invert(call, tensor, expected):
    ran(call)
    return checksum(tensor) == expected, ~tensor


def relay(call, to, *args):
    ran(call)
    return rpc.rpc_sync(to, invert, (ticket(), *args), timeout=NEVER)


class Value:
    def __init__(self, call, seed):
        ran(call)
        self.tensor = pattern(seed, 5000)
        values.add(self)


def fetch(call, reference):
    ran(call)
    return checksum(reference.to_here(NEVER).tensor)


def scale(call, tensor, factors, route):
    ran(call)
    tensor = tensor * factors[0]
    return rpc.rpc_sync(route[0], scale, (ticket(), tensor, factors[1:], route[1:]), timeout=NEVER) if route else tensor


def anyone():
    return f"w{random.randrange(SIZE)}"


def payload():
    return pattern(random.randrange(1 << 20), random.choices([1, 1000, 50_000, 600_000], [10, 10, 4, 1])[0])


def check_inverted(sent, reply):
    intact, inverted = reply
    assert intact and torch.equal(inverted, ~sent), "a call gave a wrong value"


def call():
    sent = payload()
    check_inverted(sent, rpc.rpc_sync(anyone(), invert, (ticket(), sent, checksum(sent)), timeout=NEVER))


def nested_calls():
    sent = [payload() for _ in range(3)]
    futures = [rpc.rpc_async(anyone(), relay, (ticket(), anyone(), t, checksum(t)), timeout=NEVER) for t in sent]
    for tensor, future in zip(sent, futures, strict=True):
        check_inverted(tensor, future.wait())


def check_reference(reference, seed):
    found = rpc.rpc_sync(anyone(), fetch, (ticket(), reference), timeout=NEVER)
    assert found == checksum(pattern(seed, 5000)), "a reference gave a wrong value"


def new_reference():
    seed, spell = random.randrange(1 << 20), calm
    reference = rpc.remote(anyone(), Value, (ticket(), seed), timeout=NEVER)
    check_reference(reference, seed)
    kept.append((reference, seed, spell))


def old_reference():
    for reference, seed, spell in list(kept)[:1]:
        try:
            check_reference(reference, seed)
        except RuntimeError:
            if spell is not None and spell == calm:
                raise
            counts["stale references refused"] += 1


def backward_pass():
    leaf, factors = torch.ones(64, requires_grad=True), [random.randint(2, 9) for _ in range(2)]
    route = [anyone(), anyone()]
    with autograd.context() as context:
        output = rpc.rpc_sync(route[0], scale, (ticket(), leaf, factors, route[1:]), timeout=NEVER)
        autograd.backward(context, [output.sum()])
        gradient = autograd.get_gradients(context).get(leaf)
    assert gradient is not None, f"a pass through {route} gave no gradient"
    assert gradient.eq(factors[0] * factors[1]).all(), f"a pass through {route} gave {gradient} for {factors}"


def work(index):
    while not ending.is_set():
        operation, spell = random.choice([call, nested_calls, new_reference, old_reference, backward_pass]), calm
        try:
            operation()
            counts[operation.__name__] += 1
        except Exception as error:
            counts["failed"] += 1
            if not isinstance(error, RuntimeError) or (spell is not None and spell == calm):
                faults.append(traceback.format_exc())
        rounds[index] += 1
        time.sleep(PAUSE)


def join(rank, size, peer_timeout, journals):
    global journal
    if journal is None:
        journal = os.open(journals / str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    options = rpc.TensorPipeRpcBackendOptions(peer_timeout=peer_timeout)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)


def leave():
    rpc.shutdown(graceful=False)


def begin():
    """Start the load. It goes on while the worker leaves and rejoins."""
    if not threads:
        threads.extend(threading.Thread(target=work, args=(index,), daemon=True) for index in range(THREADS))
        for thread in threads:
            thread.start()


def end():
    ending.set()
    for thread in threads:
        thread.join()
    kept.clear()


def set_calm(spell):
    global calm
    calm = spell


def reaches_all(pids):
    try:
        return [rpc.rpc_sync(rank, os.getpid, timeout=NEVER) for rank in range(SIZE)] == pids
    except RuntimeError:
        time.sleep(PAUSE)
        return False


def report():
    """The rounds that each thread has finished, and what has been counted and gone wrong since the last report."""
    counted, found = collections.Counter(dict(counts)), faults[:]
    counts.subtract(counted)
    del faults[: len(found)]
    return list(rounds), counted, found


class Mallinfo(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def heap_in_use():
    """Bytes that malloc has handed out. Unlike resident memory, this does not swing with what is kept for reuse."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    words = mallinfo().words
    return words[4] + words[7]  # hblkhd and uordblks


def values_owned():
    return len(values)
