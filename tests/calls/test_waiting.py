"""Waiting for several futures, and for references in asyncio."""

import asyncio
import gc
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch.distributed import rpc

import farcall
from harness import DEADLINE, post, stall, until, wait_for


def test_as_completed_lets_go_of_what_it_has_handed_out(caller):
    @caller.do
    def _():
        results = []
        for future in rpc.as_completed(rpc.rpc_async("w1", torch.ones, (9,)) for _ in range(20)):
            results.append(weakref.ref(future.value()))
            until(lambda: not any(result() is not None for result in results[:-1]), "the earlier results to go")
        assert len(results) == 20


def test_polling_with_as_completed_piles_nothing_up(caller):
    @caller.do
    def _():
        futures = [rpc.rpc_async("w1", stall), torch.futures.Future()]
        tracemalloc.start()
        for _ in range(1000):
            rpc.as_completed(futures)
            with pytest.raises(TimeoutError, match="2 of 2"):
                next(rpc.as_completed(futures, timeout=0))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 100_000
        futures[1].set_result(1)
        given = rpc.as_completed(futures)
        assert next(given) is futures[1]
        post("resume")
        assert list(given) == futures[:1]


FINISHES = {
    "wait_all": torch.futures.wait_all,
    "collect_all": lambda futures: torch.futures.collect_all(futures).wait(),
}


@pytest.mark.parametrize("finish", FINISHES)
@pytest.mark.parametrize("attach", ["then", "add_done_callback"])
def test_torchs_waits_end_after_the_callbacks_that_came_before(caller, attach, finish):
    @caller.do
    def _():
        future, may_end, seen = rpc.rpc_async("w1", stall, (7,)), threading.Event(), []
        getattr(future, attach)(lambda done: may_end.wait(DEADLINE) and seen.append(done.value()))
        collected = torch.futures.collect_all([future])
        post("resume")
        assert farcall.rpc.wait_all([future]) == [7]
        assert not collected.done()
        threading.Timer(0.05, may_end.set).start()
        assert len(FINISHES[finish]([future])) == 1
        assert seen == [7]
        assert collected.wait() == [future]


@pytest.mark.parametrize("finish", FINISHES)
def test_callbacks_may_wait_for_their_own_and_each_others_futures(caller, finish):
    @caller.do
    def _():
        futures = [rpc.rpc_async("w1", stall) for _ in range(3)]
        chained = [future.then(lambda _: len(FINISHES[finish](futures))) for future in futures]
        post("resume")
        assert torch.futures.wait_all(chained) == [3, 3, 3]


def test_a_callback_that_waits_for_the_caller_of_wait_all_holds_it_up_only_for_a_while(caller):
    @caller.do
    def _():
        farcall.compat.futures._PATIENCE = 0.05
        future, waited = rpc.rpc_async("w1", stall), threading.Event()
        chained = future.then(lambda _: waited.wait(DEADLINE))
        post("resume")
        future.wait()
        for finish in FINISHES.values():
            finish([future])
        waited.set()
        assert chained.wait()


def test_a_failure_ends_torchs_waits_without_the_callbacks(caller):
    @caller.do
    def _():
        good = rpc.rpc_async("w1", stall)
        good.add_done_callback(lambda _: wait_for("end"))
        post("resume")
        for finish in FINISHES.values():
            with pytest.raises(ZeroDivisionError):
                finish([good, rpc.rpc_async("w1", divmod, (1, 0))])
        post("end")


async def wait_for_references(slow):
    quick, broken = rpc.remote("w1", abs, (-1,)), rpc.remote("w1", divmod, (1, 0))
    assert await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED) == ({quick}, {slow})
    assert await asyncio.wait([slow, broken], return_when=asyncio.FIRST_EXCEPTION) == ({broken}, {slow})
    assert (quick.result(), quick.exception()) == (1, None)
    assert isinstance(broken.exception(), ZeroDivisionError)
    future = rpc.rpc_async("w1", stall, (8,))
    for _ in range(3):
        assert await asyncio.wait([slow, future], timeout=0.01) == (set(), {slow, future})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow, 0.01)
    post("resume")
    assert await asyncio.wait([slow, future]) == ({slow, future}, set())
    assert await asyncio.gather(slow, future, asyncio.wait_for(slow, DEADLINE)) == [7, 8, 7]
    assert [await first for first in asyncio.as_completed([slow])] == [7]


@pytest.mark.parametrize("where", ["w0", "w1"], ids=["on the maker", "on the owner"])
def test_asyncios_waits_take_references_and_can_be_repeated(caller, where):
    @caller.do
    def _():
        slow = rpc.remote("w1", stall, (7,))
        if where == "w0":
            asyncio.run(wait_for_references(slow))
        else:
            rpc.rpc_sync(where, wait_for_references, (slow,))


@pytest.mark.parametrize("wait", [farcall.rpc.wait_all, torch.futures.wait_all, torch.futures.collect_all])
def test_waiting_for_what_is_no_future_names_the_function_that_takes_it(caller, wait):
    @caller.do
    def _():
        with pytest.raises(TypeError, match=r"not a PyRRef\. For references use as_completed"):
            wait([rpc.rpc_async("w1", abs, (1,)), rpc.remote("w1", abs, (1,))])
        assert [done.to_here() for done in farcall.rpc.as_completed([rpc.remote("w1", abs, (-1,))])] == [1]
        with farcall.rpc.Executor() as pool, pytest.raises(TypeError, match=r"concurrent\.futures\.wait"):
            wait([pool.submit(abs, 1)])
