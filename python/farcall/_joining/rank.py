"""A worker's rank and its group's size, from the arguments of `init_rpc`, its `init_method` and the launcher."""

import logging
import os
from urllib.parse import parse_qsl

from farcall import _native
from farcall._joining.init_method import parse

__all__ = ["find_rank_and_world_size"]

_log = logging.getLogger("farcall")


def find_rank_and_world_size(init_method: str, rank: int, world_size: int | None) -> tuple[int, int | None]:
    """Fill in a rank of -1 and a size of None.

    A launcher's WORLD_SIZE counts only if the rank comes from it too: with a rank and no size, the group is dynamic.
    """
    url = parse(init_method)
    query = dict(parse_qsl(url.query))

    def from_query(name: str) -> int:
        try:
            return int(query[name])
        except ValueError:
            raise ValueError(f"{name} in init_method must be a whole number, not {query[name]!r}") from None

    if world_size is None and "world_size" in query:
        world_size = from_query("world_size")
    if rank == -1:
        if "rank" in query:
            rank = from_query("rank")
        elif url.scheme != "env":
            raise ValueError(f"init_method {init_method}: rank parameter missing; pass a rank to init_rpc")
        elif world_size is None:
            rank, world_size = _from_launcher()
        else:
            rank = _native.rank_from_env()
    _native.check_rank(rank, world_size)
    return rank, world_size


def _from_launcher() -> tuple[int, int | None]:
    rank, world_size = _native.rank_and_world_size_from_env()
    if world_size is None and "WORLD_SIZE" in os.environ:
        _log.warning(
            "RANK is %d but WORLD_SIZE is empty, so this worker joins a dynamic group and waits for no other. "
            "Set WORLD_SIZE to the number of workers, or unset it if the group is meant to be dynamic",
            rank,
        )
    return rank, world_size
