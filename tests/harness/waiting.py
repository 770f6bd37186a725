"""Waiting for conditions, and marks that a test's processes can leave each other without RPC."""

import os
import tempfile
import time
from pathlib import Path

__all__ = ["DEADLINE", "MARKS_VARIABLE", "Hung", "peek", "post", "stall", "until", "wait_for"]

# Seconds. Generous for a loaded machine, yet below the default RPC timeout of 60 s, which would mask a hang.
DEADLINE = 30
MARKS_VARIABLE = "HARNESS_MARKS"


class Hung(AssertionError):
    """Something had not happened by its deadline."""


def until(condition, what=None, *, timeout=DEADLINE):
    """Give the first true value of `condition()`, or raise `Hung`."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > end:
            raise Hung(f"waited {timeout} s for {what or condition}")
        time.sleep(0.002)
    return value


def post(key, text=""):
    """Leave a mark. Readers see all of its text or none."""
    folder = os.environ[MARKS_VARIABLE]
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
        draft.write(text)
    os.replace(draft.name, Path(folder, key))


def peek(key):
    """The text of a mark, or None if it has not been posted."""
    path = Path(os.environ[MARKS_VARIABLE], key)
    return path.read_text() if path.exists() else None


def wait_for(key, *, timeout=DEADLINE):
    """The text of a mark, once it has been posted."""
    until(lambda: peek(key) is not None, f"the mark {key!r}", timeout=timeout)
    return peek(key)


def stall(result=None):
    """A call that stays in flight: posts "stalled", and gives `result` once the test posts "resume"."""
    post("stalled")
    wait_for("resume", timeout=10 * DEADLINE)
    return result
