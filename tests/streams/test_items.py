"""What a stream gives: its items in order, and then its end or its error."""

import asyncio
import functools
import pickle
import threading
import weakref

import pytest
import torch
from streaming import async_stream, both_kinds, count, count_async, held_back, none_left, plain_stream, read_async

from farcall import autograd, rpc
from harness import MIB, echo, ping, post, stall, status, until, wait_for

WEIGHT = torch.ones(3, requires_grad=True)
tokens = weakref.WeakSet()


class Countdown:
    """An iterator that is no generator, and has no `__iter__`."""

    def __init__(self, left):
        self.left = left

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


class Iterable:
    def __iter__(self):
        return Countdown(3)


class BoundToTheLoop:
    def __aiter__(self):
        asyncio.get_running_loop()
        return count_async(3)


class Model:
    def generate(self, limit, *, step=1):
        yield from range(0, limit, step)

    async def generate_async(self, limit):
        for number in range(limit):
            yield number


async def made_later(function, *args):
    await asyncio.sleep(0)
    return function(*args)


def passed_on(limit):
    return rpc.rpc_stream("w0", count, (limit,))


def test_anything_iterable_streams(caller):
    @caller.do
    def _():
        for read in (list, read_async):
            for function in (count, count_async, range, passed_on, functools.partial(made_later, count_async)):
                assert read(plain_stream(function, 3000)) == list(range(3000))
                assert read(plain_stream(function, 0)) == []
            assert read(plain_stream(Iterable)) == read(plain_stream(made_later, Iterable)) == [2, 1, 0]
            assert read(plain_stream(BoundToTheLoop)) == [0, 1, 2]
            assert read(plain_stream(count, 3000, to="w0")) == list(range(3000))
        assert list(rpc.rpc_stream("w1", count, kwargs={"limit": 2})) == [0, 1]
        rpc.rpc_sync("w1", lambda: rpc.expose(count) and None)
        assert list(rpc.rpc_stream("w1", "count", (2,))) == [0, 1]
        none_left()
        rpc.rpc_sync("w1", none_left)


def test_references_and_actors_stream_their_methods(reader):
    @reader.do
    def _():
        for handle in (rpc.remote("w1", Model), rpc.actor("w1", Model), rpc.RRef(Model())):
            assert list(handle.rpc_stream().generate(300, step=2)) == list(range(0, 300, 2))
            assert read_async(handle.rpc_stream().generate_async(300)) == list(range(300))
            with pytest.raises(AttributeError, match="absent"):
                next(handle.rpc_stream().absent())


def change_after_each_yield(size):
    tensor, numbers = torch.zeros(size), []
    for number in range(4):
        numbers.append(number)
        yield tensor.fill_(number), numbers
    tensor.fill_(-1)


@both_kinds
def test_an_item_is_captured_when_it_is_yielded(caller, start):
    @caller.do
    def _():
        for to, size in [("w1", 1), ("w1", 5 * MIB), ("w0", 1), ("w0", MIB)]:
            items = list(start(change_after_each_yield, size, to=to))
            assert [numbers for _, numbers in items] == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]
            assert all(tensor.eq(number).all() for number, (tensor, _) in enumerate(items))


def burst_and_stall(length):
    yield from range(length)
    yield stall("late")


@both_kinds
def test_items_leave_although_the_generator_then_blocks(caller, start):
    @caller.do
    def _():
        stream = start(burst_and_stall, 10)
        assert [next(stream) for _ in range(10)] == list(range(10))
        post("resume")
        assert list(stream) == ["late"]


def test_a_timeout_leaves_the_stream_open(reader):
    @reader.do
    def _():
        stream = plain_stream(burst_and_stall, 0, timeout=0.05)
        for read in (next, read_async, next):
            with pytest.raises(rpc.CallTimeoutError, match=r"burst_and_stall.*w1|w1.*burst_and_stall"):
                read(stream)
        post("resume")
        rpc.rpc_sync("w1", none_left, timeout=20)
        until(lambda: not status()["streams"], "the end to arrive")
        assert list(stream) == ["late"]


def fail_after(length, error):
    yield from range(length)
    raise error


def unpicklable():
    try:
        yield 0
        yield threading.Lock()
    finally:
        post("closed")


class Poison:
    def __reduce__(self):
        return int, ("poison",)


def poisoned():
    try:
        yield 0
        yield Poison()
        yield from count(mark="inner")
    finally:
        post("poisoned")


def throw(error):
    raise error


@both_kinds
def test_an_error_comes_after_the_items_and_ends_the_stream(reader, start):
    @reader.do
    def _():
        for arguments, length, kind, text in [
            ((fail_after, 500, KeyError("spent")), 500, KeyError, "spent"),
            ((fail_after, 1, TimeoutError("its own")), 1, TimeoutError, "its own"),
            ((fail_after, 1, StopIteration()), 1, RuntimeError, "StopIteration"),
            ((fail_after, 1, StopAsyncIteration()), 1, RuntimeError, "StopAsyncIteration"),
            ((fail_after, 1, SystemExit(3)), 1, RuntimeError, "SystemExit"),
            ((fail_after, 1, asyncio.CancelledError()), 1, RuntimeError, "CancelledError"),
            ((unpicklable,), 1, TypeError, "pickle.*lock"),
            ((poisoned,), 1, ValueError, "poison"),
        ]:
            stream = start(*arguments)
            assert [next(stream) for _ in range(length)] == list(range(length))
            with pytest.raises(kind, match=text):
                next(stream)
            assert list(stream) == []
        wait_for("closed")
        wait_for("poisoned")
        rpc.rpc_sync("w1", none_left)


def test_a_stream_that_cannot_begin_says_why(reader):
    @reader.do
    def _():
        for read in (list, read_async):
            for arguments, kind, text in [
                ((echo, 42), TypeError, "iterator, but echo returned int"),
                ((made_later, echo, None), TypeError, "iterator, but made_later returned NoneType"),
                ((count, 1, 2, 3), TypeError, "positional"),
                ((throw, StopIteration()), RuntimeError, "StopIteration"),
                (("absent",), RuntimeError, "no function named .absent"),
            ]:
                with pytest.raises(kind, match=text):
                    read(plain_stream(*arguments))
        with plain_stream(count) as stream, pytest.raises(RuntimeError, match="cannot be sent"):
            pickle.dumps(stream)
        ping("w1")


class Token:
    def __init__(self, number):
        self.number = number
        tokens.add(self)


def references(limit):
    for number in range(limit):
        yield rpc.RRef(Token(number)) if number % 2 else rpc.remote("w0", Token, (number,))


def no_tokens():
    until(lambda: not tokens, "the references to be released")


@both_kinds
def test_items_carry_references_and_unread_ones_are_released(reader, start):
    @reader.do
    def _():
        for read in (list, read_async):
            assert [item.to_here().number for item in read(start(references, 20))] == list(range(20))
        with start(references, 1000):
            rpc.rpc_sync("w1", held_back)
        rpc.rpc_sync("w1", no_tokens)
        no_tokens()


def scaled(x, limit):
    for factor in range(limit):
        yield rpc.rpc_sync("w0", torch.mul, (x, factor)) * WEIGHT if factor % 50 == 49 else x * factor * WEIGHT


def gradient_of_the_weight(context):
    return autograd.get_gradients(context)[WEIGHT]


def no_contexts():
    until(lambda: not status()["contexts"], "the contexts to be released")


def test_items_carry_gradients_and_an_open_stream_keeps_no_context(reader):
    @reader.do
    def _():
        x = torch.full((3,), 2.0, requires_grad=True)
        for start, read in [(plain_stream, next), (async_stream, lambda stream: asyncio.run(stream.__anext__()))]:
            with autograd.context() as context:
                stream = start(scaled, x, 10_000)
                autograd.backward(context, [sum(read(stream) for _ in range(200)).sum()])
                assert autograd.get_gradients(context)[x].eq(sum(range(200))).all()
                assert rpc.rpc_sync("w1", gradient_of_the_weight, (context,)).eq(2 * sum(range(200))).all()
            assert [next(stream)[0].item() for _ in range(1500)] == list(range(400, 3400, 2))
            no_contexts()
            rpc.rpc_sync("w1", no_contexts)
            stream.close()


def leaf_without_grad_mode(x):
    doubled = x * 2
    with torch.no_grad():
        yield doubled
    with torch.inference_mode():
        yield doubled


@both_kinds
def test_an_item_carries_its_gradient_whatever_mode_it_is_yielded_in(reader, start):
    @reader.do
    def _():
        x = torch.ones(3, requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [sum(start(leaf_without_grad_mode, x)).sum()])
            assert autograd.get_gradients(context)[x].eq(4).all()
