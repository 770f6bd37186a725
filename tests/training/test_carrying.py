"""The autograd context follows work that runs later or on another thread."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from farcall import _native, autograd, rpc


def triple_on(worker, x):
    return rpc.rpc_sync(worker, torch.mul, (x, 3))


def state(*_):
    context = _native.current_context()
    return context and context.id, torch.is_grad_enabled()


def after_then(ready, work):
    return ready.then(work)


def after_two_thens(ready, work):
    return ready.then(id).then(work)


def after_collecting(ready, work):
    return rpc.collect_all([ready]).then(work)


def after_a_done_callback(ready, work):
    outcome = torch.futures.Future()
    ready.add_done_callback(lambda done: outcome.set_result(work(done)))
    return outcome


def test_a_call_in_a_callback_of_torchs_future_is_recorded(caller):
    @caller.do
    def _():
        x = torch.ones(1, requires_grad=True)
        for chain in (after_then, after_two_thens, after_collecting, after_a_done_callback):
            with autograd.context() as context:
                ready = torch.futures.Future()
                tripled = chain(ready, lambda _: triple_on("w1", x))
                threading.Thread(target=ready.set_result, args=(None,)).start()
                autograd.backward(context, [(tripled.wait() + x).sum()])
                assert autograd.get_gradients(context)[x].item() == 4, chain


def test_only_a_callback_added_in_a_context_takes_its_state_along(caller):
    @caller.do
    def _():
        ready = torch.futures.Future()
        with autograd.context() as first, torch.no_grad():
            inside, failing = ready.then(state), ready.then(lambda _: 1 / 0)
            with pytest.raises(TypeError):
                ready.then(None)
        with torch.no_grad():
            outside = ready.then(state)
        with autograd.context() as second:
            ready.set_result(None)
            assert inside.wait() == (first, False)
            assert outside.wait() == state() == (second, True)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            failing.wait()


async def in_to_thread(*work):
    return await asyncio.to_thread(*work)


async def in_the_default_executor(*work):
    return await asyncio.get_running_loop().run_in_executor(None, *work)


async def in_a_pool_of_its_own(*work):
    with ThreadPoolExecutor(1) as pool:
        return await asyncio.get_running_loop().run_in_executor(pool, *work)


def test_a_handlers_work_on_another_thread_is_recorded(caller):
    @caller.do
    def _():
        x = torch.ones(1, requires_grad=True)
        for handler in (in_to_thread, in_the_default_executor, in_a_pool_of_its_own):
            with autograd.context() as context:
                autograd.backward(context, [(rpc.rpc_sync("w1", handler, (triple_on, "w0", x)) + x).sum()])
                assert autograd.get_gradients(context)[x].item() == 4, handler
                with torch.no_grad():
                    assert rpc.rpc_sync("w1", handler, (state,)) == (context, False)
            assert rpc.rpc_sync("w1", handler, (state,)) == (None, True)


async def triple_the_value(reference):
    return 3 * await reference


@pytest.mark.parametrize("worker", ["w0", "w1"], ids=["on the owner", "elsewhere"])
def test_awaiting_a_reference_is_recorded(caller, worker):
    @caller.do
    def _():
        x = torch.ones(1, requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [(rpc.rpc_sync(worker, triple_the_value, (rpc.RRef(x),)) + x).sum()])
            assert autograd.get_gradients(context)[x].item() == 4


async def gradient_in_a_context_of_its_own(factor):
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        await asyncio.sleep(0)  # lets the other task in
        autograd.backward(context, [(await rpc.rpc_async("w0", torch.mul, (x, factor))).sum()])
        return autograd.get_gradients(context)[x].item()


async def interleave():
    outcomes = await asyncio.gather(*map(gradient_in_a_context_of_its_own, (2, 3)), return_exceptions=True)
    return [outcome if isinstance(outcome, float) else str(outcome) for outcome in outcomes]


def test_tasks_have_a_context_each_in_a_handler_and_are_refused_a_second_on_the_programs_loop(caller):
    assert caller.do(rpc.rpc_sync, "w1", interleave) == [2, 3]
    gradient, refusal = caller.do(lambda: asyncio.run(interleave()))
    assert gradient == 2
    assert "Already have an autograd context" in refusal
