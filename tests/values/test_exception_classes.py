"""Exceptions keep their type, fields and text, whatever their class does. And farcall's own form one family."""

import asyncio
import calendar
import configparser
import copy
import dataclasses
import email.errors
import http.client
import io
import json
import pickle
import smtplib
import ssl
import subprocess
import threading
import traceback
import urllib.error
import xml.etree.ElementTree
import xmlrpc.client

import httpx
import pydantic
import pytest
from torch.distributed import rpc

from harness import echo, post, stall


@pytest.fixture
def transport():
    """One is enough for `caller`."""


class Declined(Exception):
    def __init__(self, status, *, why):
        super().__init__(f"{status}, since {why}")
        self.status = status


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    status: int


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenWithSlots(Exception):
    status: int = 0


def noted(error):
    error.add_note("a note")
    return error


class Slotted(Exception):
    __slots__ = ("hint", "status")

    def __new__(cls, status, hint):
        return super().__new__(cls)

    def __init__(self, status, hint):
        self.status, self.hint = status, hint


class Final(Declined):
    def __init_subclass__(cls):
        raise TypeError("this class is final")


class Refusing(type):
    def __new__(cls, name, bases, namespace):
        if any(isinstance(base, cls) for base in bases):
            raise ValueError("this class is sealed")
        return super().__new__(cls, name, bases, namespace)


class Sealed(Declined, metaclass=Refusing):
    pass


class Forwarding(Declined):
    def __getattr__(self, name):
        return {}[name]


class WithOwnRecipe(Declined):
    def __reduce__(self):
        return own_recipe, (self.status,)


def own_recipe(status):
    error = WithOwnRecipe(status, why="full")
    error.rebuilt = True
    return error


class NarrowJsonError(json.JSONDecodeError):
    def __init__(self):
        super().__init__("bad", "{", 1)


class Model(pydantic.BaseModel):
    size: int


def throw(error):
    raise error


REQUEST = httpx.Request("GET", "http://localhost/")
# What raises, and what must be read the same from its exception on both workers.
CASES = [
    (lambda: throw(Declined(429, why="full")), lambda e: e.status),
    (lambda: throw(Frozen(429)), lambda e: e.status),
    (lambda: throw(FrozenWithSlots(status=429)), lambda e: e.status),
    (lambda: throw(ValueError("Bad.\n\nOn line 3")), lambda e: e.args),
    (lambda: throw(KeyError("Bad.\n\nOn line 3")), lambda e: e.args),
    (lambda: throw(Slotted(429, None)), lambda e: (e.status, e.hint)),
    (lambda: throw(Final(429, why="full")), lambda e: e.status),
    (lambda: throw(Sealed(429, why="full")), lambda e: e.status),
    (lambda: throw(Forwarding(429, why="full")), lambda e: e.status),
    (lambda: throw(NarrowJsonError()), lambda e: (e.pos, e.doc)),
    (lambda: json.loads("{"), lambda e: (e.pos, e.lineno, e.msg)),
    (lambda: b"\xff".decode(), lambda e: (e.start, e.object, e.reason)),
    (lambda: throw(BlockingIOError(11, "again", 5)), lambda e: (e.errno, e.characters_written)),
    (lambda: threading.Lock().absent, lambda e: e.name),
    (lambda: throw(subprocess.CalledProcessError(returncode=2, cmd="x", stderr=b"no")), lambda e: (e.cmd, e.stderr)),
    (lambda: throw(subprocess.TimeoutExpired(cmd="x", timeout=1)), lambda e: e.timeout),
    (lambda: throw(urllib.error.HTTPError("/x", 404, "gone", {"a": "b"}, io.BytesIO())), lambda e: (e.code, e.headers)),
    (lambda: throw(urllib.error.ContentTooShortError("short", b"x")), lambda e: e.content),
    (lambda: throw(http.client.IncompleteRead(b"x", 3)), lambda e: (e.partial, e.expected)),
    (lambda: throw(asyncio.IncompleteReadError(b"x", 3)), lambda e: (e.partial, e.expected)),
    (lambda: throw(configparser.InterpolationDepthError("o", "s", "raw")), lambda e: (e.option, e.section)),
    (lambda: throw(smtplib.SMTPSenderRefused(550, b"no", "me")), lambda e: (e.smtp_code, e.sender)),
    (lambda: throw(xmlrpc.client.Fault(3, "no")), lambda e: e.faultCode),
    (lambda: throw(email.errors.NonPrintableDefect("x")), lambda e: e.non_printables),
    (lambda: throw(ssl.SSLCertVerificationError(1, "untrusted")), lambda e: e.errno),
    (lambda: calendar.monthrange(2000, 13), lambda e: e.month),
    (lambda: xml.etree.ElementTree.fromstring("<"), lambda e: (e.code, e.position)),
    (lambda: Model(size="large"), lambda e: (e.title, e.errors())),
    (lambda: throw(pydantic.PydanticUserError("misused", code=None)), lambda e: e.message),
    (lambda: httpx.Response(503, text="later", request=REQUEST).raise_for_status(), lambda e: e.response.text),
    (lambda: throw(httpx.ConnectTimeout("slow", request=REQUEST)), lambda e: str(e.request.url)),
]


def run_case(index):
    CASES[index][0]()


def caught(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def shown(error):
    return str(error) + "".join(vars(error).get("__notes__", ()))


def check_every_case():
    for index, (_, read) in enumerate(CASES):
        original = caught(run_case, index)
        arrived = [
            caught(rpc.rpc_sync, "w1", run_case, (index,)),
            caught(rpc.rpc_async("w1", run_case, (index,)).wait),
            caught(rpc.remote("w1", run_case, (index,)).to_here),
            caught(rpc.rpc_sync, "w1", rpc.rpc_sync, ("w0", run_case, (index,))),
        ]
        arrived.append(caught(rpc.rpc_async("w1", run_case, (index,)).then(rpc.Future.wait).wait))
        for error in (pickle.loads(pickle.dumps(arrived[0])), copy.copy(arrived[0])):
            assert (read(error), str(error)) == (read(original), str(arrived[0]))
        for error in arrived:
            assert isinstance(error, type(original)), (type(original), str(error))
            assert read(error) == read(original)
            assert str(error).startswith(str(original))
            assert "in run_case:\n" in shown(error)


def test_an_exception_keeps_its_type_fields_and_text(caller):
    caller.do(check_every_case)


def test_notes_arrive_although_a_classs_own_pickle_drops_them(caller):
    @caller.do
    def _():
        error = caught(rpc.rpc_sync, "w1", lambda: throw(noted(json.JSONDecodeError("bad", "{", 1))))
        assert error.__notes__ == ["a note"]


def test_an_exception_is_a_value_like_any_other(caller):
    @caller.do
    def _():
        error, own = rpc.rpc_sync("w1", echo, ([Declined(429, why="full"), WithOwnRecipe(1, why="x")],))
        assert (type(error), error.status, str(error), own.rebuilt) == (Declined, 429, "429, since full", True)


def raise_with_a_lock():
    error = Declined(429, why="full")
    error.lock, error.args = threading.Lock(), (*error.args, threading.Lock())
    raise ExceptionGroup("several", [error])


def test_a_field_that_cannot_be_pickled_arrives_as_its_repr(caller):
    @caller.do
    def _():
        (error,) = caught(rpc.rpc_sync, "w1", raise_with_a_lock).exceptions
        assert (type(error), error.status, error.args[0]) == (Declined, 429, "429, since full")
        assert "lock" in error.lock
        assert "lock" in error.args[1]
        invalid = caught(rpc.rpc_sync, "w1", lambda: Model(size=threading.Lock()))
        assert [detail["loc"] for detail in invalid.errors()] == [("size",)]


def raise_group():
    raise ExceptionGroup("several", [ValueError(1), KeyError(2), Declined(429, why="full")])


def leave_part_of_a_group():
    try:
        try:
            rpc.rpc_sync("w1", raise_group)
        except* ValueError:
            pass
    except* KeyError:
        pass


def test_what_is_left_of_a_group_still_shows_the_worker_and_its_traceback(caller):
    @caller.do
    def _():
        rest = caught(leave_part_of_a_group)
        assert [type(error) for error in rest.exceptions] == [Declined]
        for text in (str(rest), "".join(traceback.format_exception(rest))):
            assert "On w1, in raise_group" in text
            assert "raise ExceptionGroup" in text


def test_farcalls_own_errors_are_one_family_of_runtime_errors(cluster):
    caller, _, victim = cluster.group(3)
    victim.kill()

    @caller.do
    def _():
        pending = rpc.rpc_async("w1", stall)
        assert type(caught(pending.wait, 0.01)) is TimeoutError
        pending.cancel()
        late = rpc.remote("w1", stall, timeout=0.01)
        expected = [
            (rpc.CallCancelledError, caught(pending.wait)),
            (rpc.CallTimeoutError, caught(rpc.rpc_sync, "w1", stall, (), None, 0.01)),
            (rpc.CallTimeoutError, caught(rpc.rpc_async("w1", stall, timeout=0.01).wait)),
            (rpc.CallTimeoutError, caught(late.to_here)),
            (rpc.CallTimeoutError, caught(rpc.remote("w1", stall).to_here, 0.01)),
            (rpc.CallTimeoutError, caught(rpc.barrier, ["w0", "w1"], 0.01)),
            (rpc.CallTimeoutError, caught(rpc.rpc_sync, "w1", rpc.rpc_sync, ("w0", stall, (), None, 0.01))),
            (rpc.WorkerLostError, caught(rpc.rpc_sync, "w2", abs, (1,))),
            (rpc.RpcError, caught(rpc.rpc_sync, "nobody", abs, (1,))),
            (rpc.RpcError, caught(rpc.init_rpc, "again")),
        ]
        post("resume")
        for kind, error in expected:
            assert isinstance(error, kind), repr(error)
            assert isinstance(error, rpc.RpcError)
            assert isinstance(error, RuntimeError)
            assert not isinstance(error, TimeoutError)
        assert not isinstance(caught(rpc.rpc_sync, "w1", throw, (RuntimeError("mine"),)), rpc.RpcError)
