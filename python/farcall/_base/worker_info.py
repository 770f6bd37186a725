"""A worker's public identity."""

from dataclasses import dataclass

from farcall import _native

__all__ = ["Target", "WorkerInfo"]


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, and its rank as `id`. As a target it means whoever has that name now."""

    name: str
    id: int

    def __post_init__(self) -> None:
        _native.check_name(self.name)

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


Target = str | int | WorkerInfo
