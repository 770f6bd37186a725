"""The asyncio tasks that belong to an actor, and which code has one of its turns."""

import asyncio
import contextvars
from contextlib import suppress
from typing import Any

__all__ = ["ACTORS_TASKS", "CURRENT_ACTOR", "ActorId", "Tasks", "Turn"]

ActorId = tuple[int, int, int]


class Turn:
    """Marks a constructor or a method, and what it starts, so that a blocking call to its own actor can be told.

    A task that outlives it has no turn, and may wait for one.
    """

    __slots__ = ("actor",)

    def __init__(self, actor: ActorId | None) -> None:
        self.actor = actor

    def end(self) -> None:
        self.actor = None


class Tasks:
    """Those that an actor's constructor and methods have started. They are cancelled when the actor ends."""

    def __init__(self) -> None:
        # Changed only on the event loop.
        self._running: set[asyncio.Task[Any]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def add(self, task: "asyncio.Task[Any]") -> None:
        self._loop = task.get_loop()
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    def cancel(self) -> None:
        """Any thread may call this."""
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has closed, and cancelled them itself.
                self._loop.call_soon_threadsafe(self._cancel_on_loop)

    def _cancel_on_loop(self) -> None:
        for task in list(self._running):
            task.cancel()


CURRENT_ACTOR: contextvars.ContextVar[Turn] = contextvars.ContextVar("farcall_actor")
ACTORS_TASKS: contextvars.ContextVar[Tasks] = contextvars.ContextVar("farcall_tasks")
