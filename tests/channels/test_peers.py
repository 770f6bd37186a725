"""What a `PeerChannel` can count on: when its ends open and close, and what it hears of each parcel."""

import random
from collections import Counter
from functools import partial

import pytest
from ways import LARGE, WITH_PEERS, check, exchange, noise, note_and_echo, start_pair

from farcall import channels, rpc
from harness import MIB, echo, peek, post, shut_down, stall, until, wait_for

pytestmark = pytest.mark.parametrize("way", WITH_PEERS)

# In each worker: what its channel has been told, and what to do in place of one of its methods.
EVENTS = []
INSTEAD = {}


def events():
    return list(EVENTS)


def count(kind):
    return sum(event[0] == kind for event in EVENTS)


def outcomes():
    return [event[1] for event in EVENTS if event[0] == "settle"]


def instead(method, action):
    INSTEAD[method] = action


def once(method, real, *arguments):
    return INSTEAD.pop(method, real)(*arguments)


class Watched(channels.PeerChannel):
    def __init__(self, inner):
        self._inner, self.name = inner, inner.name

    def open_sender(self, pair):
        EVENTS.append(("open_sender", pair))
        sender = once("open_sender", self._inner.open_sender, pair)
        return sender and WatchedSender(sender)

    def open_receiver(self, pair, greeting):
        EVENTS.append(("open_receiver", pair))
        receiver = once("open_receiver", self._inner.open_receiver, pair, greeting)
        return receiver and WatchedReceiver(receiver)


class WatchedSender(channels.Sender):
    def __init__(self, inner):
        self._inner, self.greeting = inner, inner.greeting

    def send(self, block):
        parcel = once("send", self._inner.send, block)
        if not isinstance(parcel, channels.Parcel):
            return parcel
        EVENTS.append(("send",))
        return channels.Parcel(parcel.data, partial(self._settle, parcel))

    def _settle(self, parcel, outcome):
        if parcel.settle:
            parcel.settle(outcome)
        EVENTS.append(("settle", outcome))

    def close(self):
        self._inner.close()
        EVENTS.append(("close_sender",))


class WatchedReceiver(channels.Receiver):
    def __init__(self, inner):
        self._inner = inner

    def receive(self, data, size):
        return once("receive", self._inner.receive, data, size)

    def close(self):
        self._inner.close()
        EVENTS.append(("close_receiver",))


@pytest.fixture
def watched(cluster, way):
    return start_pair(cluster, way, wrap=Watched, num_worker_threads=1)


def settled(worker, total):
    return worker.do(lambda: until(lambda: count("settle") >= total) and outcomes())


def route(to="w1"):
    return rpc.get_link_info(to).routes["cpu", "cpu"]


def break_down(*_):
    raise OSError("the wire is on fire")


def test_each_end_opens_once_knows_its_peer_and_closes_last(watched, way):
    assert [worker.do(events) for worker in watched] == [[], []]
    for _ in range(3):
        watched[0].do(exchange, way)
    shut_down(*watched)
    for worker, peer in zip(watched, ("w1", "w0"), strict=True):
        pair, heard = channels.Pair(peer, True, "cpu", "cpu"), worker.do(events)
        ends = [("open_sender", pair), ("open_receiver", pair), ("close_sender",), ("close_receiver",)]
        assert Counter(heard) == Counter([*ends, *3 * [("send",), ("settle", "consumed")]])
        assert [event for event in heard if event[0] != "close_receiver"][-1] == ("close_sender",)


def test_a_block_is_not_settled_while_its_call_is_queued_and_is_discarded_if_that_is_cancelled(watched, way):
    @watched[0].do
    def _():
        busy = rpc.rpc_async("w1", stall)
        wait_for("stalled")
        queued = rpc.rpc_async("w1", note_and_echo, (noise(9),))
        assert (count("send"), outcomes()) == (1, [])
        assert queued.cancel()
        post("resume")
        busy.wait()

    assert settled(watched[0], 1) == ["discarded"]
    shut_down(*watched)
    assert peek("ran") is None


def test_a_reply_that_comes_too_late_is_discarded(watched, way):
    watched[0].do(exchange, way)
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        watched[0].do(rpc.rpc_sync, "w1", lambda: stall(noise(9)), timeout=0.1)
    post("resume")
    assert sorted(settled(watched[1], 2)) == ["consumed", "discarded"]
    shut_down(*watched)


def test_the_blocks_of_a_message_that_cannot_be_sent_are_discarded(watched, way):
    @watched[0].do
    def _():
        exchange(way)
        instead("send", lambda _: instead("send", break_down) or channels.Parcel(b""))
        with pytest.raises(RuntimeError, match=f"{way.channel} raised OSError: the wire is on fire"):
            rpc.rpc_sync("w1", echo, ([noise(1), noise(2)],))

    assert sorted(settled(watched[0], 2)) == ["consumed", "discarded"]
    shut_down(*watched)


def test_a_receiver_that_raises_fails_only_that_call(watched, way):
    watched[1].do(instead, "receive", break_down)
    with pytest.raises(RuntimeError, match=f"w1 cannot receive.*{way.channel} raised OSError: the wire is on fire"):
        watched[0].do(exchange, way)
    assert settled(watched[0], 1) == ["discarded"]
    watched[0].do(exchange, way)
    shut_down(*watched)


def test_a_peer_that_dies_has_its_blocks_settled_and_its_ends_closed(watched, way):
    caller, callee = watched
    caller.do(exchange, way)
    assert settled(caller, 1) == ["consumed"]
    caller.do(lambda: rpc.rpc_async("w1", stall) and None)
    wait_for("stalled")
    caller.do(lambda: rpc.rpc_async("w1", echo, (noise(9),)) and None)
    callee.kill()
    caller.do(until, lambda: count("close_sender") and count("close_receiver"))
    assert caller.do(outcomes) == ["consumed", "peer_gone"]
    shut_down(caller)
    assert caller.do(lambda: (count("close_sender"), count("close_receiver"))) == (1, 1)


@pytest.mark.parametrize("how", [lambda *_: None, break_down], ids=["none", "raises"])
@pytest.mark.parametrize(("rank", "method"), [(0, "open_sender"), (1, "open_receiver")])
def test_a_pair_that_is_declined_goes_by_the_next_channel(watched, way, rank, method, how):
    watched[rank].do(instead, method, how)
    for _ in range(2):
        watched[0].do(exchange, way)
    assert watched[0].do(route) == "basic"
    assert watched[0].do(lambda: (count("open_sender"), count("send"))) == (1, 0)
    shut_down(*watched)
    assert watched[0].do(count, "close_sender") == rank


def test_a_pair_that_lacked_memory_is_tried_again(watched, way):
    def lack(*_):
        raise MemoryError

    watched[1].do(instead, "open_receiver", lack)
    watched[0].do(exchange, way)
    assert watched[0].do(count, "send") == 0
    watched[0].do(until, lambda: exchange(way) or count("send"))
    shut_down(*watched)


def test_a_sender_can_leave_one_block_to_the_next_channel(watched, way):
    @watched[0].do
    def _():
        instead("send", lambda _: None)
        back = rpc.rpc_sync("w1", echo, ([noise(LARGE, 1), noise(LARGE, 2)],))
        for seed, tensor in enumerate(back, 1):
            check(tensor, noise(LARGE, seed), "cpu")
        assert (count("send"), route()) == (1, way.channel)

    shut_down(*watched)


def test_a_peer_that_is_slow_to_open_holds_up_a_call_only_until_its_timeout(watched, way):
    watched[1].do(instead, "open_receiver", lambda *_: stall())
    watched[0].do(lambda: rpc.rpc_async("w1", echo, (noise(9),), timeout=0.2) and None)
    assert watched[0].do(count, "send") == 0
    post("resume")
    shut_down(*watched)


@pytest.mark.parametrize(("rank", "method"), [(0, "send"), (0, "receive"), (1, "send")])
def test_a_wait_in_a_channel_ends_with_its_call(watched, way, rank, method):
    watched[0].do(exchange, way)
    watched[rank].do(instead, method, lambda *_: channels.wait_until(lambda: False))
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        watched[0].do(exchange, way, timeout=0.5)
    watched[0].do(exchange, way)
    shut_down(*watched)


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (lambda _: b"bytes", "send must give None or a Parcel, not a bytes"),
        (lambda _: channels.Parcel("text"), "data must be bytes, not a str"),
        (lambda _: channels.Parcel(bytes(LARGE + MIB)), f"exceeds the block's {LARGE} bytes"),
    ],
)
def test_a_sender_that_breaks_its_contract_fails_only_the_call(watched, way, sent, message):
    watched[0].do(instead, "send", sent)
    with pytest.raises(RuntimeError, match=message):
        watched[0].do(exchange, way)
    watched[0].do(exchange, way)
    shut_down(*watched)


def test_every_parcel_is_settled_once_whatever_becomes_of_its_call(watched, way):
    @watched[0].do
    def _():
        dice, waiting = random.Random(1), []
        for seed in range(200):
            # The bytes are large enough to use up the callee's credit, so some calls are withdrawn before they leave.
            arguments = (noise(dice.choice([0, 9, MIB]), seed), bytes(dice.choice([0, 4 * MIB])))
            future = rpc.rpc_async(dice.choice(["w0", "w1", "w1"]), first, arguments, timeout=dice.choice([1e-3, 25]))
            waiting.append(future)
            if dice.random() < 0.3:
                dice.choice(waiting[-10:]).cancel()
        assert len(list(rpc.as_completed(waiting))) == 200
        exchange(way)

    for worker in watched:
        worker.do(until, lambda: count("settle") == count("send"))
    shut_down(*watched)
    for worker in watched:
        assert worker.do(lambda: count("settle") - count("send")) == 0
    assert {"consumed", "discarded"} == set(watched[0].do(outcomes))


def first(tensor, _):
    return tensor
