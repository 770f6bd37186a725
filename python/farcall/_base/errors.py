"""The exceptions that farcall has of its own. Each is an `RpcError`, and so a RuntimeError, as in torch."""

import torch

from farcall._native import RpcError

__all__ = [
    "CallCancelledError",
    "CallFailedError",
    "CallTimeoutError",
    "NoMemoryError",
    "RpcError",
    "WorkerLostError",
    "no_memory_error",
]


class WorkerLostError(RpcError):
    """A worker that was needed has died, fallen silent or shut down, or is leaving.

    Attributes:
        worker: Its name.
        cause: What was seen, and the remedy if there is one.
        refused: Whether the call's function is known not to have started, so that the call can safely be repeated.
    """

    __module__ = "farcall.rpc"

    def __init__(self, worker: str, cause: str, refused: bool = False) -> None:
        super().__init__(worker, cause)
        self.worker = worker
        self.cause = cause
        self.refused = refused

    def __str__(self) -> str:
        return f"worker {self.worker} is lost: {self.cause}"


class CallFailedError(RpcError):
    """A failure with a code that callers can match on, in Python and in Rust. A function may raise it.

    Attributes:
        code: The function's own. A call by name can also fail with "unknown_function", "bad_arguments" or "panic".
    """

    __module__ = "farcall.rpc"

    def __init__(self, message: str, code: str) -> None:
        if not isinstance(code, str):
            raise TypeError(f"a failure's code must be a string, not {code!r}")
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class NoMemoryError(MemoryError, RpcError):
    """A worker had no memory for one message. Its call has failed, and nothing else is affected."""


class NoDeviceMemoryError(NoMemoryError, torch.OutOfMemoryError):
    """The same where it was an accelerator, for the programs that catch torch's error."""


def no_memory_error(text: str) -> NoMemoryError:
    """`text` may come from another worker, and quotes what the allocator raised."""
    return NoDeviceMemoryError(text) if f"{torch.OutOfMemoryError.__name__}: " in text else NoMemoryError(text)


class CallCancelledError(RpcError):
    """The future was cancelled."""

    __module__ = "farcall.rpc"


class CallTimeoutError(RpcError):
    """A call's timeout has passed, or that of a barrier or a shutdown. The function may still run.

    It is no TimeoutError, which is what `Future.wait` raises for a call that goes on.
    """

    __module__ = "farcall.rpc"
