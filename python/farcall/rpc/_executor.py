"""A `concurrent.futures.Executor` whose tasks run on the workers of the group.

1. A task is in the queue, or holds a place, or is being given its outcome. Whoever takes it out of the queue owns it.
2. Tasks are sent by the agent's jobs, and each one's end starts the next. So `submit` never waits for a link, no task
   inherits a thread's autograd context, and a graceful `rpc.shutdown` sees no idle moment while tasks can start.
3. Nothing of the user's runs under the lock: neither a pickler nor a future's callback.
"""

import concurrent.futures
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

import torch

from farcall._base import this_worker
from farcall._base.arguments import whole_number
from farcall._base.cuda_streams import Made
from farcall._base.errors import CallTimeoutError, RpcError, WorkerLostError
from farcall._base.worker_info import Target
from farcall._calling.calls import rpc_async
from farcall._calling.futures import StockFuture
from farcall.rpc._places import Places

__all__ = ["Executor"]

P = ParamSpec("P")
T = TypeVar("T")

# How soon a newcomer or the group's end is noticed. An observer could never be removed, and hears nothing of the end.
_POLL_SECONDS = 0.05
_NO_TIMEOUT = 0


@dataclass(eq=False, slots=True)
class _Task:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    retries_left: int
    # Where the submitter's CUDA streams stood, since another thread sends the arguments.
    order: Made | None
    submitted: float = field(default_factory=time.monotonic)
    future: concurrent.futures.Future[Any] = field(default_factory=concurrent.futures.Future)

    def begin(self) -> bool:
        """Whether it is still wanted. If so, it can no longer be cancelled."""
        return self.future.running() or self.future.set_running_or_notify_cancel()


class Executor(concurrent.futures.Executor):
    """Runs each task on a worker that has a free place, in the order of submission. Tasks have no timeout.

    A worker has one place, and so runs one of this executor's tasks at a time. The rest wait here, and can be
    cancelled. With no live worker they wait for one for `rpc_timeout`, and then fail with `CallTimeoutError`.

    Args:
        workers: Names, ranks or `WorkerInfo`s, which need not have joined yet. One that is listed several times has as
            many places. By default, every other Python worker, newcomers too.
        retries: How often a task is started again because its worker was lost. After that it raises `WorkerLostError`.
    """

    def __init__(self, workers: Iterable[Target] | None = None, retries: int = 0) -> None:
        self._retries = whole_number("retries", retries, least=0)
        self._agent = this_worker.native()
        self._places = Places(self._agent, workers)
        self._jobs = self._agent.promise()
        self._lock = threading.Condition()
        # Only memory limits it, since `submit` may neither wait nor refuse.
        self._queue: OrderedDict[concurrent.futures.Future[Any], _Task] = OrderedDict()
        # Counts a task until its future's callbacks have run.
        self._unfinished = 0
        self._threads_in_callbacks: list[int] = []
        self._last_saw_worker = -math.inf
        self._is_shut_down = False
        self._watcher: threading.Thread | None = None
        # Without a link to it, a member's death would go unseen until it had cost a task.
        self._agent.members(True)

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Queue `fn(*args, **kwargs)`. The arguments are read each time that it is sent, so leave them unchanged."""
        task = _Task(fn, args, kwargs, self._retries, Made() if torch.cuda.is_initialized() else None)
        task.future.add_done_callback(self._drop_if_cancelled)
        with self._lock:
            if self._is_shut_down:
                raise RpcError("this executor has been shut down, and takes no more tasks")
            if self._agent.is_stopped:
                raise RpcError("RPC has been shut down, so this executor takes no more tasks")
            if self._watcher is None:
                # No daemon, because a program must not exit before its executors' tasks have ended.
                watcher = threading.Thread(target=self._watch, name="farcall-executor", daemon=False)
                watcher.start()
                self._watcher = watcher
            self._queue[task.future] = task
            self._unfinished += 1
        self._fill_places()
        return task.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. The workers stay in the group.

        Args:
            wait: Return only when every task has ended, and its future's callbacks have run.
            cancel_futures: Cancel the tasks that have not been sent.
        """
        with self._lock:
            self._is_shut_down = True
            # Taken out at once, or a place that came free might get one. A task that awaits a retry has begun.
            unwanted = [future for future in self._queue if cancel_futures and not future.running()]
            for future in unwanted:
                del self._queue[future]
                self._count_finished()
        for future in unwanted:
            future.cancel()
            future.set_running_or_notify_cancel()
        if wait:
            self._wait_for_tasks()

    def _wait_for_tasks(self) -> None:
        with self._lock:
            if threading.get_ident() in self._threads_in_callbacks:
                raise RpcError("a future's callback cannot wait for its own executor. Call shutdown(wait=False)")
            self._lock.wait_for(lambda: not self._unfinished)
            watcher = self._watcher
            # It may have begun a pause before the executor was shut down.
            self._lock.notify_all()
        if watcher is not None:
            watcher.join()

    def _watch(self) -> None:
        """Does what no task's end brings about, for as long as there are tasks."""
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._is_shut_down and not self._unfinished, _POLL_SECONDS)
                if not self._unfinished:
                    self._watcher = None
                    return
            self._fill_places()
            while hopeless := self._take_hopeless():
                self._finish(*hopeless)

    def _take_hopeless(self) -> tuple[_Task, RpcError] | None:
        """The first task of the queue and its error, if no worker will ever get it."""
        with self._lock:
            while self._queue:
                task = next(iter(self._queue.values()))
                waited = time.monotonic() - max(task.submitted, self._last_saw_worker)
                if self._agent.is_stopped:
                    error = RpcError("RPC was shut down while the task waited for a worker")
                elif 0 < self._agent.timeout <= waited and not self._places.live():
                    error = CallTimeoutError(
                        f"the task waited {self._agent.timeout:g} s (rpc_timeout) for {self._places} to join"
                    )
                else:
                    return None
                if self._take_first() is not None:
                    return task, error
        return None

    def _take_first(self) -> _Task | None:
        """Under the lock. It gives nothing for a task that has just been cancelled."""
        _, task = self._queue.popitem(last=False)
        if task.begin():
            return task
        self._count_finished()
        return None

    def _drop_if_cancelled(self, future: concurrent.futures.Future[Any]) -> None:
        with self._lock:
            if self._queue.pop(future, None) is not None:
                # `wait` and `as_completed` take a cancelled future for done only after this.
                future.set_running_or_notify_cancel()
                self._count_finished()

    def _count_finished(self) -> None:
        self._unfinished -= 1
        if self._is_shut_down and not self._unfinished:
            self._lock.notify_all()

    def _fill_places(self) -> None:
        placed = []
        with self._lock:
            if not self._queue or self._agent.is_stopped:
                return
            live = self._places.live()
            if live:
                self._last_saw_worker = time.monotonic()
            while self._queue and (worker := self._places.find_free(live)):
                if task := self._take_first():
                    self._places.take(worker)
                    placed.append((task, worker))
        for task, worker in placed:
            self._jobs.spawn(partial(self._send, task, worker))

    def _send(self, task: _Task, worker: str) -> None:
        try:
            if task.order is not None:
                task.order.take((task.args, task.kwargs))
            call = rpc_async(worker, task.function, task.args, task.kwargs, _NO_TIMEOUT)
        except BaseException as error:
            self._release(worker)
            self._finish(task, error)
        else:
            call.add_done_callback(partial(self._receive, task, worker))

    def _receive(self, task: _Task, worker: str, call: StockFuture[Any]) -> None:
        try:
            result = call.wait()
        except Exception as error:
            is_queued_again = self._queue_again(task, worker, error)
            self._release(worker)
            if not is_queued_again:
                # These frames would keep the task's arguments for as long as its future lives.
                self._finish(task, error.with_traceback(None))
        else:
            self._release(worker)
            self._finish(task, None, result)

    def _queue_again(self, task: _Task, worker: str, error: Exception) -> bool:
        # One that the task itself raised arrives as a subclass, whichever worker it names.
        if type(error) is not WorkerLostError or error.worker != worker:
            return False
        with self._lock:
            self._places.pass_over(worker)
            if not error.refused:
                if not task.retries_left:
                    return False
                task.retries_left -= 1
            # It was live until now, and the wait for another starts here.
            self._last_saw_worker = time.monotonic()
            self._queue[task.future] = task
            self._queue.move_to_end(task.future, last=False)
        return True

    def _release(self, worker: str) -> None:
        with self._lock:
            self._places.release(worker)
        self._fill_places()

    def _finish(self, task: _Task, error: BaseException | None, result: object = None) -> None:
        with self._lock:
            self._threads_in_callbacks.append(threading.get_ident())
        try:
            if error is None:
                task.future.set_result(result)
            else:
                task.future.set_exception(error)
        finally:
            with self._lock:
                self._threads_in_callbacks.remove(threading.get_ident())
                self._count_finished()
