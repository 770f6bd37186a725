"""What a caller sees of a failure, and what a failure leaves behind."""

import asyncio
import contextvars
import dataclasses
import gc
import subprocess
import sys
import threading
import types
import weakref

import pytest
import torch
from torch.distributed import rpc

import farcall
from harness import echo, ping, until


class Formatted(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


class NeedsKeywords(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


class Unprintable(Exception):
    def __str__(self):
        raise OSError


@dataclasses.dataclass
class Record(Exception):
    code: int


def throw(make):
    raise make()


def raised_by(make):
    """The exception on each path by which one can arrive."""
    for wait in (
        lambda: rpc.rpc_sync("w1", throw, (make,)),
        lambda: rpc.rpc_async("w1", throw, (make,)).wait(),
        lambda: rpc.remote("w1", throw, (make,)).to_here(),
        lambda: rpc.remote("w0", throw, (make,)).local_value(),
        lambda: rpc.rpc_sync("w1", rpc.rpc_sync, ("w0", throw, (make,))),
        lambda: torch.futures.wait_all([rpc.rpc_async("w1", throw, (make,))]),
        lambda: torch.futures.collect_all([rpc.rpc_async("w1", throw, (make,))]).wait(),
    ):
        try:
            wait()
        except Exception as error:
            yield error
        else:
            pytest.fail("nothing was raised")


KEPT = [
    (lambda: ValueError("bad\nvalue"), ["args"]),
    (lambda: ValueError(), ["args"]),
    (lambda: TypeError(1, 2), ["args"]),
    (lambda: Exception("plain"), ["args"]),
    (lambda: AssertionError("wrong"), ["args"]),
    (lambda: NotImplementedError("later"), ["args"]),
    (lambda: MemoryError("full"), ["args"]),
    (lambda: TimeoutError("late"), ["args"]),
    (lambda: KeyError(("a", 1)), ["args"]),
    (lambda: Formatted(7), ["args", "code"]),
    (lambda: NeedsKeywords(code=7), ["args"]),
    (lambda: Record(7), ["code"]),
    (lambda: PermissionError(13, "denied", "a.pt"), ["errno", "strerror", "filename"]),
    (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"), ["object", "start", "end", "reason"]),
    (lambda: SyntaxError("bad", ("a.py", 3, 1, "x")), ["lineno", "filename"]),
    (lambda: ModuleNotFoundError("gone", name="a"), ["name"]),
    (lambda: subprocess.CalledProcessError(2, "ls"), ["returncode", "cmd"]),
    (lambda: ExceptionGroup("several", [KeyError(1), ValueError(2)]), ["message"]),
    (lambda: torch.OutOfMemoryError("full"), ["args"]),
    (lambda: farcall.rpc.WorkerLostError("w9", "it died"), ["worker", "cause"]),
]


def test_an_exception_keeps_its_type_fields_and_text_on_every_path(caller):
    @caller.do
    def _():
        for make, fields in KEPT:
            original = make()
            for error in raised_by(make):
                assert isinstance(error, type(original)), error
                assert isinstance(error, RuntimeError) or type(original) in (ValueError, TypeError)
                assert [getattr(error, name) for name in fields] == [getattr(original, name) for name in fields]
                assert str(error).startswith(str(original))
                assert "On w" in str(error)
                assert "raise make()" in str(error)


DESCRIBED = {
    "StopIteration": StopIteration,
    "SystemExit: 3": lambda: SystemExit(3),
    "KeyboardInterrupt": KeyboardInterrupt,
    "GeneratorExit": GeneratorExit,
    "CancelledError": asyncio.CancelledError,
    "SystemExit: \\udc80": lambda: SystemExit("\udc80"),
}


def test_what_cannot_be_raised_again_arrives_as_a_plain_runtime_error(caller):
    @caller.do
    def _():
        for text, make in DESCRIBED.items():
            for error in raised_by(make):
                assert type(error) is RuntimeError
                assert text in str(error)


def test_an_exception_that_cannot_be_shown_or_pickled_whole_keeps_its_type(caller):
    @caller.do
    def _():
        for error in raised_by(Unprintable):
            assert isinstance(error, Unprintable)
            assert "raise make()" in str(error)
        for error in raised_by(lambda: KeyError(threading.Lock())):
            assert isinstance(error, KeyError)
            assert str(error).startswith("<unlocked")


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def missing_on_the_callee():
    module = sys.modules["only_here"] = types.ModuleType("only_here")
    exec("def function(): pass", vars(module))
    return module.function


def test_a_value_that_cannot_travel_names_the_cause_and_both_workers_keep_serving(caller):
    @caller.do
    def _():
        for kind, cause, function, args in [
            (TypeError, "cannot pickle '_thread.lock'", echo, (threading.Lock(),)),
            (TypeError, "cannot pickle '_thread.lock'", lambda: threading.Lock(), ()),
            (ValueError, "not a number", echo, (Unloadable(),)),
            (ValueError, "not a number", Unloadable, ()),
            (RuntimeError, "w1 cannot unpickle .*only_here", missing_on_the_callee(), ()),
            (TypeError, "callable", 5, ()),
        ]:
            for call in (rpc.rpc_sync, lambda *c: rpc.rpc_async(*c).wait(), lambda *c: rpc.remote(*c).to_here()):
                with pytest.raises(kind, match=cause):
                    call("w1", function, args)
                ping("w1")


class Local:
    pass


def fail_to_divide():
    return rpc.rpc_async("w1", divmod, (1, 0))


FAILING = {
    "a call": fail_to_divide,
    "a callback": lambda: fail_to_divide().then(lambda done: done.wait()),
    "collect_all": lambda: torch.futures.collect_all([fail_to_divide()]),
    "a reference": lambda: types.SimpleNamespace(wait=rpc.remote("w1", divmod, (1, 0)).to_here),
}


@pytest.mark.parametrize("start", FAILING.values(), ids=FAILING)
def test_a_stored_exception_keeps_no_frame_of_its_waiter(caller, start):
    @caller.do
    def _():
        def wait(future):
            local = Local()
            with pytest.raises(ZeroDivisionError):
                future.wait()
            return weakref.ref(local)

        future = start()
        local = wait(future)
        gc.collect()
        assert local() is None


arguments = weakref.WeakSet()


def note_and_fail(argument):
    arguments.add(argument)
    raise KeyError


def test_a_failed_value_keeps_no_frame_of_its_function(caller):
    @caller.do
    def _():
        reference = rpc.remote("w1", note_and_fail, (Local(),))
        with pytest.raises(KeyError):
            reference.to_here()
        until(lambda: rpc.rpc_sync("w1", count_arguments) == 0, "the argument to be freed", timeout=10)


def count_arguments():
    return len(arguments)


variable = contextvars.ContextVar("variable", default=None)
entered = []
MODES = [
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu", dtype=torch.float16),
    lambda: torch.device("meta"),
    farcall.autograd.context,
]


def leave_state_behind(make):
    entered.append(make())
    entered[-1].__enter__()
    variable.set("left")


def state():
    with farcall.autograd.context():
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
    return product.requires_grad, product.dtype, product.device, torch.get_autocast_dtype("cpu"), variable.get()


def test_every_call_and_callback_starts_from_clean_thread_state(caller):
    @caller.do
    def _():
        clean = state()
        for make in MODES:
            rpc.rpc_sync("w1", leave_state_behind, (make,))
            assert [rpc.rpc_sync("w1", state) for _ in range(10)] == [clean] * 10
            source = farcall.rpc.Future()
            source.then(lambda _, make=make: leave_state_behind(make))
            after = source.then(lambda _: state())
            source.set_result(None)
            assert after.wait() == clean


async def state_later():
    return state()


async def ask_from_within(make):
    with make():
        before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.ones(1).device
        other = await rpc.rpc_async("w1", state_later)
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.ones(1).device) == before
        return other


def test_an_async_handler_keeps_its_thread_state_to_itself_while_it_waits(caller):
    @caller.do
    def _():
        for make in MODES[:-1]:
            assert rpc.rpc_sync("w1", ask_from_within, (make,)) == state()
