"""What this worker's threads are doing, for `farcall status --stacks`."""

import sys
import threading
import traceback
from types import FrameType

__all__ = ["stacks"]

_MOST_THREADS = 256
# The innermost are kept.
_MOST_FRAMES = 64
_LONGEST_LINE = 400


def stacks() -> list[tuple[str, list[str]]]:
    """The name and the frames of each other thread that runs Python, the main one first."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    # Python gives a dummy to any thread of farcall's that asks which it is.
    names = {thread.ident: thread.name for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
    shown = sorted(frames, key=lambda ident: ident != threading.main_thread().ident)[:_MOST_THREADS]
    return [(_line(names.get(ident, "a thread of farcall's")), _frames_of(frames[ident])) for ident in shown]


def _frames_of(innermost: FrameType) -> list[str]:
    frames = traceback.extract_stack(innermost, _MOST_FRAMES)
    return [_line(f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line or '?'}") for frame in frames]


def _line(text: str) -> str:
    """A file's name may hold bytes that are no text."""
    return text[:_LONGEST_LINE].encode(errors="replace").decode()
