"""Generators that several tests stream, and ways to see what has become of them."""

import asyncio
import itertools

import pytest

from farcall import rpc
from harness import post, status, until

# What a worker holds on to between two commands.
kept = {}


def count(limit=None, mark="closed"):
    try:
        yield from itertools.islice(itertools.count(), limit)
    finally:
        post(mark)


async def count_async(limit=None, mark="closed"):
    try:
        for number in itertools.islice(itertools.count(), limit):
            yield number
    finally:
        await asyncio.sleep(0)
        post(mark)


async def asynchronously(function, *args):
    """The same generator, as an async one."""
    generator = function(*args)
    try:
        for item in generator:
            yield item
    finally:
        generator.close()


def plain_stream(function, *args, to="w1", **options):
    return rpc.rpc_stream(to, function, args, **options)


def async_stream(function, *args, to="w1", **options):
    return rpc.rpc_stream(to, asynchronously, (function, *args), **options)


both_kinds = pytest.mark.parametrize("start", [plain_stream, async_stream], ids=["plain", "async"])


def read_async(stream):
    async def read():
        return [item async for item in stream]

    return asyncio.run(read())


def keep(name, start, *arguments):
    """Open a stream, and give its first item."""
    kept[name] = start(*arguments)
    return next(kept[name])


def kept_stream(name):
    return kept[name]


def unkeep(name):
    return kept.pop(name)


def take(name, number=None):
    return list(itertools.islice(kept[name], number))


def streams():
    return status()["streams"]


def held_back(number=1):
    """On the writer: wait until so many of its streams are held back, and give how many items each has sent."""

    def sent():
        items = [stream["items"] for stream in streams() if stream["state"] == "held_back"]
        return items if len(items) == number else None

    return until(sent, "the streams to be held back")


def none_left():
    until(lambda: not streams() and not status()["streams_written"], "every stream to end")
