"""The tables that `farcall status` prints."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from farcall._base.text import some_of

__all__ = ["CALL_STATES", "render"]

CALL_STATES = ("running", "queued", "outgoing")
# Rows for each worker and state, and items in a list. `--json` has the rest.
_MOST_SHOWN = 10


def render(workers: list[dict[str, Any]]) -> str:
    answering = [worker for worker in workers if worker["error"] is None]
    sections = [
        _table(
            ["WORKER", "RANK", "HOST", "PID", "STATE", "SERVING", "OWNS", "HOLDS", "CONTEXTS", "LINKS"],
            map(_summary, workers),
        ),
        _table(
            ["WORKER", "CALL", "FUNCTION", "PEER", "AGE"],
            (row for worker in answering for state in CALL_STATES for row in _calls(worker, state)),
        ),
        _table(
            ["WORKER", "ACTOR", "NAME", "CREATOR", "STATE", "RUNNING", "QUEUED", "RESTARTS"],
            (row for worker in answering for row in _actors(worker)),
        ),
        _table(
            ["WORKER", "STREAM", "FUNCTION", "PEER", "ITEMS", "AGE"],
            (row for worker in answering for row in _streams(worker)),
        ),
        _table(["CLIENT", "HOST", "LINKED TO"], _clients(answering)),
        _table(["HOST", "SNAPSHOT", "SIZE", "ON HOST", "KEPT BY", "HELD BY"], _snapshots(answering)),
        "\n".join(map(_printable, _remarks(workers, answering))),
        *("\n".join(map(_printable, _stacks(worker))) for worker in answering if "stacks" in worker),
    ]
    return "\n\n".join(filter(None, sections))


def _summary(worker: dict[str, Any]) -> list[object]:
    identity = [worker["name"], worker["rank"], worker["host"]]
    if worker["error"] is not None:
        return [*identity, "-", "NO ANSWER", *["-"] * 5]
    links = [
        f"{link['peer']} ({link['transport']}" + (f", {link['backlog']:,} bytes unsent)" if link["backlog"] else ")")
        for link in sorted(worker["links"], key=lambda link: -link["backlog"])
    ]
    counts = [worker["unanswered"], worker["refs"]["owned"], worker["refs"]["held"], worker["contexts"]]
    return [
        *identity,
        worker["pid"],
        "in shutdown" if worker["in_shutdown"] else "up",
        *counts,
        some_of(links, _MOST_SHOWN) or "-",
    ]


def _calls(worker: dict[str, Any], state: str) -> Iterable[list[object]]:
    """One row for all the calls of one function and peer, with the age of the oldest."""
    oldest_first = [((call["function"], call["peer"]), call["age"]) for call in worker[state]]
    counts, ages = Counter(key for key, _ in oldest_first), dict(reversed(oldest_first))
    for (function, peer), count in list(counts.items())[:_MOST_SHOWN]:
        yield [
            worker["name"],
            state if count == 1 else f"{state} x{count}",
            function,
            f"{'to' if state == 'outgoing' else 'from'} {peer}",
            f"{ages[function, peer]:.1f} s",
        ]
    if len(counts) > _MOST_SHOWN:
        yield [worker["name"], state, f"and {len(counts) - _MOST_SHOWN} more", "", ""]


def _actors(worker: dict[str, Any]) -> Iterable[list[object]]:
    for actor in worker["actors"][:_MOST_SHOWN]:
        state = "up" if actor["is_made"] else "starting"
        turns = [f"{actor['running']} of {actor['concurrency']}", actor["queued"]]
        restarts = f"{actor['restarts']} of {actor['most_restarts']}"
        yield [worker["name"], actor["class"], actor["name"] or "-", actor["creator"], state, *turns, restarts]
    if worker["actors_owned"] > _MOST_SHOWN:
        yield [worker["name"], f"and {worker['actors_owned'] - _MOST_SHOWN} more", *[""] * 6]


def _streams(worker: dict[str, Any]) -> Iterable[list[object]]:
    """One row for all the streams of one state, function and peer, with the age of the oldest."""
    alike: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for stream in worker["streams"]:
        alike.setdefault((stream["state"].replace("_", " "), stream["function"], stream["peer"]), []).append(stream)
    for (state, function, peer), streams in list(alike.items())[:_MOST_SHOWN]:
        items, unread = (sum(stream[count] for stream in streams) for count in ("items", "unread"))
        yield [
            worker["name"],
            state if len(streams) == 1 else f"{state} x{len(streams)}",
            function,
            f"{'from' if state == 'reading' else 'to'} {peer}",
            f"{items:,}" + (f" and {unread:,} unread" if unread else ""),
            f"{streams[0]['age']:.1f} s",
        ]
    if len(alike) > _MOST_SHOWN:
        yield [worker["name"], f"and {len(alike) - _MOST_SHOWN} more", *[""] * 4]


def _clients(workers: list[dict[str, Any]]) -> Iterable[list[object]]:
    links: dict[tuple[str, str], list[str]] = {}
    for worker in workers:
        for client in worker["clients"]:
            link = f"{worker['name']} ({client['transport'] or 'link lost'})"
            links.setdefault((client["name"], client["host"]), []).append(link)
    for (name, host), linked_to in sorted(links.items())[:_MOST_SHOWN]:
        yield [name, host, some_of(linked_to, _MOST_SHOWN)]
    if len(links) > _MOST_SHOWN:
        yield [f"and {len(links) - _MOST_SHOWN} more", "", ""]


def _stacks(worker: dict[str, Any]) -> Iterable[str]:
    if worker["stacks_error"] is not None:
        yield f"{worker['name']} cannot give its stacks: {worker['stacks_error']}"
    for stack in worker["stacks"]:
        yield f"{worker['name']}, {stack['thread']}:"
        yield from (f"  {frame}" for frame in stack["frames"])


def _snapshots(workers: list[dict[str, Any]]) -> Iterable[list[object]]:
    """One row for each copy, with the holders that it serves. Only an owner knows who those are."""
    hosts = {worker["name"]: worker["host"] for worker in workers}
    owned = (copy for worker in workers for copy in worker["snapshots"] if copy["owner"] == worker["name"])
    holders = {(copy["owner"], copy["id"]): copy["holders"] for copy in owned}
    for worker in sorted(workers, key=lambda worker: worker["host"]):
        host, copies = worker["host"], worker["snapshots"]
        for copy in copies[:_MOST_SHOWN]:
            everywhere = holders.get((copy["owner"], copy["id"]), [])
            # The owner's copy stays for those on other hosts too.
            held_by = [name for name in everywhere if copy["holders"] or hosts.get(name) == host]
            sizes = [f"{copy['size']:,}", f"{copy['kept']:,}"]
            yield [host, f"{copy['owner']}:{copy['id']}", *sizes, worker["name"], some_of(held_by, _MOST_SHOWN) or "-"]
        if len(copies) > _MOST_SHOWN:
            yield [host, f"and {len(copies) - _MOST_SHOWN} more", "", "", worker["name"], ""]


def _remarks(workers: list[dict[str, Any]], answering: list[dict[str, Any]]) -> Iterable[str]:
    for worker in workers:
        if worker["error"] is not None:
            yield f"{worker['name']} does not answer: {worker['error']}"
    listed = {worker["rank"] for worker in workers}
    if absent := sorted({rank for worker in answering for rank in worker["missing"]} - listed):
        yield f"Not joined: {some_of([f'rank {rank}' for rank in absent], _MOST_SHOWN)}"


def _printable(value: object) -> str:
    """Names come from other processes. None of them may steer the terminal or start a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def _table(heading: list[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heading, *([_printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if lines[1:] else ""
