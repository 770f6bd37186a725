"""Leaving a group."""

import logging
import threading
from typing import Any, Literal

from farcall import _native
from farcall._base import this_worker
from farcall._base.at_exit import after_exit_functions
from farcall._base.errors import RpcError
from farcall._serving.current_call import served_call
from farcall._serving.event_loop import stop_event_loop
from farcall.rpc._agent import RpcAgent
from farcall.serialization._classes import forget_classes

__all__ = ["await_departure", "leave", "shutdown"]

_log = logging.getLogger("farcall")
# The thread that ends the worker once the function which asked for that has answered.
_departure: threading.Thread | None = None


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the group. This worker has left even if that raises, and `init_rpc` may be called again.

    A function that a peer has called may call this too. The worker then goes once that function has answered.

    Args:
        graceful: Wait first. In a group of fixed size, until every live worker has called this and all calls and
            callbacks everywhere have ended. In a dynamic group, or on a client, until its own have.
        timeout: The most seconds to wait, or 0 for no limit.
    """
    _exit("shutdown" if graceful else "stop", timeout)


def leave(timeout: float | None = None) -> None:
    """Refuse the calls that have not started, finish the others, and go, in a group of either kind.

    A refused call raises a `WorkerLostError` whose `refused` is true. In all else this is as `shutdown`.

    Args:
        timeout: The most seconds to wait, or 0 for no limit. By default, the timeout of calls. A stream that this
            worker writes may go on for half of it.
    """
    _exit("leave", timeout)


def _exit(manner: Literal["stop", "shutdown", "leave"], timeout: float | None) -> None:
    global _departure
    agent, core = this_worker.agent(), this_worker.native()
    way_out = core.exit(manner, timeout, served_call())
    if not way_out.is_deferred:
        return _finish(agent, core, way_out)
    try:
        way_out.prepare()
    finally:
        # No daemon, so that the process outlives the answer even if its main thread ends first.
        thread = threading.Thread(target=_finish_later, args=(agent, core, way_out), name="farcall-exit", daemon=False)
        thread.start()
        _departure = thread


def _finish(agent: Any, core: _native.Agent, way_out: _native.Exit) -> None:
    try:
        way_out.finish()
    finally:
        if core.is_stopped:
            _clean_up(agent)
        _native.flush_log()


def _clean_up(agent: Any) -> None:
    if this_worker.deactivate(agent):
        stop_event_loop()
        forget_classes()
        agent.close()


def _finish_later(agent: Any, core: _native.Agent, way_out: _native.Exit) -> None:
    try:
        _finish(agent, core, way_out)
    except RpcError as error:
        _log.warning("this worker has stopped before its work was done: %s", error)


def await_departure() -> None:
    """Wait for a worker that one of its functions has shut down. That function cannot wait for its own answer."""
    if _departure is None or not _departure.is_alive():
        return
    if served_call() is not None and this_worker.is_active():
        _stop_now()
    _departure.join()


def _stop_now() -> None:
    agent, core = this_worker.agent(), this_worker.native()
    _finish(agent, core, core.exit("stop", 0, None))


@after_exit_functions
def _leave_at_exit() -> None:
    if this_worker.is_active() and isinstance(this_worker.agent(), RpcAgent):
        _stop_now()
