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
    pass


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
