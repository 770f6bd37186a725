"""Starts the processes of `launch`, hears their reports, and answers each death as `on_death` says."""

import logging
import multiprocessing
import pickle
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from farcall._base.errors import RpcError, WorkerLostError
from farcall.rpc._launching.job import Job, pack
from farcall.rpc._launching.worker import MAY_LEAVE, ROLL_CALL, Stage, work
from farcall.serialization._exceptions import rebuild

__all__ = ["Launcher"]

_log = logging.getLogger("farcall")

# Seconds between SIGTERM and SIGKILL.
_KILL_AFTER_SECONDS = 5
# A worker's children inherit its pipe, so its death may close nothing, and has to be looked for.
_POLL_SECONDS = 0.1


@dataclass
class _Worker:
    """The latest process of one rank."""

    rank: int
    process: BaseProcess
    pipe: Connection
    restarts: int
    stage: Stage = Stage.STARTING
    # The result once it has finished, or the description of its exception once it has failed.
    outcome: Any = None

    def send(self, message: bytes) -> None:
        # Its death is noticed where its reports are read.
        with suppress(ConnectionError):
            self.pipe.send_bytes(message)

    def read_reports(self) -> bool:
        """Returns false if it has died with none left to read."""
        has_ended = not self.process.is_alive()
        while self.stage not in (Stage.FINISHED, Stage.FAILED):
            if not self.pipe.poll():
                return not has_ended
            try:
                report = self.pipe.recv_bytes()
            except (EOFError, OSError):
                return False
            self.stage, self.outcome = pickle.loads(report)
        return True

    def describe_end(self) -> str:
        self.process.join(_KILL_AFTER_SECONDS)
        status = self.process.exitcode or 0
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Launcher:
    """One run of `launch`. Call `stop` after `run`, whatever that did."""

    def __init__(self, job: Job, n: int, port: int, start_method: str, on_death: str, max_restarts: int) -> None:
        self._context: Any = multiprocessing.get_context(start_method)
        self._inherited = job if start_method == "fork" else None
        self._pickled = None if start_method == "fork" else pack(job)
        self._n = n
        self._port = port
        self._on_death = on_death
        self._max_restarts = max_restarts
        self._workers: dict[int, _Worker] = {}
        self._has_called_roll = False
        self._is_group_ending = False

    def run(self) -> list[Any]:
        """The results by rank."""
        for rank in range(self._n):
            self._start(rank, restarts=0)
        for worker in self._workers.values():
            self._hand_job_to(worker)
        while awaited := [worker for worker in self._workers.values() if worker.stage is not Stage.FINISHED]:
            wait([worker.pipe for worker in awaited], _POLL_SECONDS)
            self._hear(awaited)
            if self._on_death == "restart":
                self._check_successors_can_join()
                self._end_group_if_done()
        for worker in self._workers.values():
            worker.process.join()
            if worker.process.exitcode and self._on_death == "stop":
                raise _stopped_for(worker)
        return [worker.outcome for worker in self._workers.values()]

    def stop(self) -> None:
        end = time.monotonic() + _KILL_AFTER_SECONDS
        try:
            for worker in self._workers.values():
                worker.process.terminate()
            for worker in self._workers.values():
                worker.process.join(max(0, end - time.monotonic()))
        finally:
            for worker in self._workers.values():
                worker.kill()

    def _start(self, rank: int, restarts: int) -> None:
        ours, theirs = self._context.Pipe()
        arguments = (theirs, rank, self._n, self._port, self._inherited, self._on_death == "restart")
        process = self._context.Process(target=work, args=arguments, name=f"worker{rank}")
        with theirs:
            process.start()
        self._workers[rank] = _Worker(rank, process, ours, restarts)

    def _hand_job_to(self, worker: _Worker) -> None:
        # Not as an argument of the process: `start` would wait for ever to hand a large one to a dead worker.
        if self._pickled is not None:
            worker.send(self._pickled)

    def _hear(self, workers: list[_Worker]) -> None:
        dead = [worker for worker in workers if not worker.read_reports()]
        # A death that stops the group is raised first, since an exception may be no more than the news of it.
        for worker in dead:
            self._check_group_can_go_on_after(worker)
        for worker in workers:
            if worker.stage is Stage.FAILED:
                raise rebuild(*worker.outcome)
        for worker in dead:
            self._go_on_after(worker)

    def _check_group_can_go_on_after(self, dead: _Worker) -> None:
        if self._on_death == "stop":
            raise _stopped_for(dead)
        if self._on_death == "continue" and not self._has_group_formed():
            raise _stopped_for(dead, " before the group had formed")
        if self._on_death == "restart" and self._is_group_ending:
            raise _stopped_for(dead, " when the group was ending")
        if self._on_death == "restart" and dead.restarts >= self._max_restarts:
            raise _stopped_for(dead, f" with no restart left (max_restarts={self._max_restarts})")

    def _has_group_formed(self) -> bool:
        # A call can kill a worker before it has reported joining. But the caller has, though that may be unread.
        for worker in self._workers.values():
            worker.read_reports()
        return any(worker.stage is not Stage.STARTING for worker in self._workers.values())

    def _go_on_after(self, dead: _Worker) -> None:
        name, end = dead.process.name, dead.describe_end()
        # It may only have closed its pipe.
        dead.kill()
        if self._on_death == "continue":
            _log.warning("%s %s, and the other workers go on", name, end)
            dead.stage, dead.outcome = Stage.FINISHED, WorkerLostError(name, f"it {end}")
            return
        _log.warning("%s %s, and is started again (%d of %d)", name, end, dead.restarts + 1, self._max_restarts)
        self._has_called_roll = False
        self._start(dead.rank, dead.restarts + 1)
        self._hand_job_to(self._workers[dead.rank])

    def _check_successors_can_join(self) -> None:
        """If all the others have left without waiting, a successor would wait for them until its start timed out."""
        staying = [worker for worker in self._workers.values() if worker.stage is not Stage.FINISHED]
        successors = [worker for worker in staying if worker.restarts and worker.stage is Stage.STARTING]
        if 0 < len(successors) == len(staying) < self._n:
            raise RpcError(f"{successors[0].process.name} died, and has no group to join again: the others have left")

    def _end_group_if_done(self) -> None:
        staying = [worker for worker in self._workers.values() if worker.stage is not Stage.FINISHED]
        if self._is_group_ending or any(worker.stage is not Stage.IN_SHUTDOWN for worker in staying):
            return
        # A worker may have seen a death that has not shown here yet. So each answers once more, as the dead cannot.
        if self._has_called_roll:
            self._is_group_ending = True
            for worker in staying:
                worker.send(MAY_LEAVE)
        else:
            self._has_called_roll = True
            for worker in staying:
                worker.stage = Stage.JOINED
                worker.send(ROLL_CALL)


def _stopped_for(dead: _Worker, when: str = "") -> RpcError:
    return RpcError(f"{dead.process.name} {dead.describe_end()}{when}, so the other workers were stopped")
