"""The exceptions that farcall has of its own. Every other failure is a plain RuntimeError, as in torch."""

__all__ = ["CallCancelledError", "NoMemoryError", "WorkerLostError"]


class WorkerLostError(RuntimeError):
    """A worker that was needed has died, fallen silent or shut down.

    Attributes:
        worker: Its name.
        cause: What was seen, and the remedy if there is one.
    """

    __module__ = "farcall.rpc"

    def __init__(self, worker: str, cause: str) -> None:
        super().__init__(worker, cause)
        self.worker = worker
        self.cause = cause

    def __str__(self) -> str:
        return f"worker {self.worker} is lost: {self.cause}"


class NoMemoryError(MemoryError, RuntimeError):
    """A worker had no memory for one message. Its call has failed, and nothing else is affected."""


class CallCancelledError(RuntimeError):
    """The future was cancelled."""

    __module__ = "farcall.rpc"
