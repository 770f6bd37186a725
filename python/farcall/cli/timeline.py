"""Turns the record of calls that workers keep (`trace.rs` in the agent) into a timeline in Chrome's trace format."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TextIO

__all__ = ["TRACE_VARIABLE", "write_timeline"]

TRACE_VARIABLE = "FARCALL_TRACE"
_SIDES = {"call": "calls", "end": "calls", "serve": "handlers", "item": "handlers", "answer": "handlers"}


@dataclass(slots=True)
class _Span:
    """A call as one of its ends saw it. Times are in nanoseconds."""

    worker: tuple[str, str]
    side: str
    call: tuple[str, str]
    function: str
    peer: str
    start: int
    # "call", "stream", "actor" for a method, or "constructor".
    kind: str
    # When each item of a stream was sent.
    items: list[int] = field(default_factory=list)
    end: int | None = None
    outcome: str = "unfinished"


def write_timeline(record: Iterable[str], output: TextIO) -> int:
    """Returns the number of calls."""
    spans = _read(record)
    output.write('{"displayTimeUnit":"ns","traceEvents":[')
    for index, event in enumerate(_events(spans)):
        output.write(("," if index else "") + "\n" + json.dumps(event, separators=(",", ":")))
    output.write("\n]}\n")
    return len({span.call for span in spans})


def _read(record: Iterable[str]) -> list[_Span]:
    spans: dict[tuple[str, str, str], _Span] = {}
    for line in record:
        fields = line.removesuffix("\n").split(" ", 7)
        # A full disk, or a worker that outlives the command, can cut a line short.
        if len(fields) != 8 or not fields[1].isdecimal():
            continue
        word, time, pid, worker, caller, number, peer, function = fields
        step, _, detail = word.partition("-")
        side = _SIDES.get(step, "")
        if step in ("call", "serve"):
            span = _Span((worker, pid), side, (caller, number), function, peer, int(time), detail or "call")
            spans[side, caller, number] = span
        elif (side, caller, number) in spans:
            span = spans[side, caller, number]
            if step == "item":
                span.items.append(int(time))
            else:
                span.end, span.outcome = int(time), detail or "done"
    return sorted(spans.values(), key=lambda span: span.start)


class _Lanes:
    """Spans on one track must not overlap, so each takes the first lane that is free. They come in order of start."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._busy: list[tuple[int, int]] = []

    def take(self, start: int, end: int) -> int:
        while self._busy and self._busy[0][0] < start:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        lane = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (end, lane))
        return lane


def _events(spans: list[_Span]) -> Iterator[dict[str, Any]]:
    if not spans:
        return
    origin, last = spans[0].start, max(span.end or max(span.items, default=span.start) for span in spans)
    served = {span.call for span in spans if span.side == "handlers"}
    arrows = {span.call: number for number, span in enumerate(spans) if span.side == "calls" and span.call in served}
    lanes: dict[object, _Lanes] = defaultdict(_Lanes)
    # Viewers take processes and threads from one range of numbers.
    numbers, tracks = count(1), dict[object, int]()
    for span in spans:
        end = max(span.end or last, span.start + 1)
        lane = lanes[span.worker, span.side].take(span.start, end)
        track = (span.worker, span.side, lane)
        if span.worker not in tracks:
            tracks[span.worker] = next(numbers)
            name = "{} (pid {})".format(*span.worker)
            yield {"ph": "M", "name": "process_name", "pid": tracks[span.worker], "args": {"name": name}}
        if is_new := track not in tracks:
            tracks[track] = next(numbers)
        where = {"pid": tracks[span.worker], "tid": tracks[track]}
        if is_new:
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": span.side}}
        at = {**where, "ts": (span.start - origin) / 1000}
        outgoing = span.side == "calls"
        details = {"callee" if outgoing else "caller": span.peer, "outcome": span.outcome}
        if span.kind != "call":
            details["kind"] = span.kind
        yield {
            "ph": "X",
            "name": span.function,
            "cat": span.side,
            **at,
            "dur": (end - span.start) / 1000,
            "args": details,
        }
        for sent in span.items:
            yield {"ph": "i", "s": "t", "name": "item", "cat": "items", **where, "ts": (sent - origin) / 1000}
        if span.call in arrows:
            tip = {"ph": "s"} if outgoing else {"ph": "f", "bp": "e"}
            yield {**tip, "name": "call", "cat": "farcall", "id": arrows[span.call], **at}
