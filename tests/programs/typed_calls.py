"""For a type checker only."""

from typing import Any, assert_type

import torch

from farcall import rpc


def plain(number: int) -> str:
    return str(number)


async def awaited() -> bytes:
    return b""


@rpc.functions.async_execution
def promised() -> torch.futures.Future[float]:
    return torch.futures.Future()


class Counter:
    def add(self, amount: int) -> int:
        return amount


async def calls() -> None:
    assert_type(rpc.rpc_sync("w", plain, (1,)), str)
    assert_type(rpc.rpc_sync("w", awaited), bytes)
    assert_type(rpc.rpc_sync("w", promised), float)
    assert_type(rpc.rpc_sync("w", "exposed"), Any)

    future = rpc.rpc_async("w", plain, args=(1,), timeout=1)
    assert_type(future, rpc.Future[str])
    assert_type(future.wait(), str)
    assert_type(await future, str)
    assert_type(future.then(lambda done: len(done.wait())), rpc.Future[int])
    assert_type(rpc.rpc_async("w", awaited).value(), bytes)
    assert_type(rpc.wait_all([future]), list[str])
    assert_type(next(rpc.as_completed([future])).wait(), str)

    reference = rpc.remote("w", Counter)
    assert_type(reference, rpc.PyRRef[Counter])
    assert_type(reference, rpc.RRef[Counter])
    assert_type(reference.to_here(), Counter)
    assert_type(await rpc.remote("w", awaited), bytes)
    assert_type(rpc.RRef(1).local_value(), int)


def actors() -> None:
    handle = rpc.actor(["w", "v"], Counter, name="counter", restarts=1)
    assert_type(handle, rpc.ActorRef[Counter])
    assert_type(handle.rpc_sync().add(1), int)
    assert_type(handle.owner().name, str)
    handle.rpc_sync(timeout=1).add("one")  # type: ignore[arg-type]
    handle.rpc_sync().subtract(1)  # type: ignore[attr-defined]

    found: rpc.ActorRef[Counter] = rpc.lookup("counter")
    assert_type(found.rpc_sync().add(1), int)
