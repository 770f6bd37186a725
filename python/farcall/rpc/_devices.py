"""Checks the devices and device maps of a group, from what each worker's card declares.

A card's devices take one of three forms:

- The accelerators that the worker's options list.
- The CPU and every accelerator that the worker has, if its options list none but its maps name some.
- Nothing, if its options name no accelerator. Its hardware is then probed only when another worker's map names it.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch

from farcall import _native

__all__ = ["check_group", "declare"]

_CPU = "cpu"
# Seconds that a worker may take to say what it has. A map that stays unchecked fails when it is first used.
_PATIENCE = 10.0

DeviceMaps = dict[str, list[tuple[str, str]]]


class _Card(NamedTuple):
    name: str
    devices: list[str]
    maps: DeviceMaps


def _present() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count()
    return [_CPU, *(f"{accelerator.type}:{index}" for index in range(count) if accelerator)]


def _accelerators(devices: Iterable[str]) -> list[str]:
    return [device for device in devices if device != _CPU]


def _listed(devices: Iterable[str]) -> str:
    return ", ".join(devices) or "no accelerator"


def declare(name: str, devices: list[str], maps: DeviceMaps) -> list[str]:
    """The devices for this worker's card. Raises if its options list some that it cannot use."""
    if len(set(devices)) < len(devices):
        raise ValueError(f"Node {name} has duplicated devices: {_listed(devices)}. Give each to set_devices once")
    listed = _accelerators(devices)
    if not listed and not _accelerators(device for pairs in maps.values() for pair in pairs for device in pair):
        return []
    present = _present()
    if absent := [device for device in listed if device not in present]:
        raise ValueError(
            f"Node {name} has devices with invalid indices: {_listed(absent)}. "
            f"It has {_listed(_accelerators(present))}, so take them out of set_devices"
        )
    return listed or present


def check_group(core: _native.Agent, name: str, is_dynamic: bool) -> None:
    """Raise for the first fault in a map: any worker's in a group of fixed size, else one from or to this worker."""
    cards = {card[0]: _Card(*card) for card in _native.declared_devices(core)}
    links = [(caller, to) for caller in cards.values() for to in caller.maps]
    for caller, to in links:
        if not is_dynamic and to not in cards:
            raise ValueError(
                f"Node {caller.name} has invalid target node names in its device maps: no worker is named {to!r}. "
                f"Give set_device_map one of {', '.join(list(cards)[:32])}{', ...' * (len(cards) > 32)}"
            )
        if not is_dynamic or name in (caller.name, to):
            _check_map(caller, cards.get(to) or _Card(to, [], {}))
    # Only a worker that has declared devices asks, and only one that has not is asked, so no two wait for each other.
    for caller, to in links:
        targets = _accelerators(target for _, target in caller.maps[to])
        if not targets or to not in cards or cards[to].devices:
            continue
        if caller.name == name:
            with suppress(RuntimeError):
                _check_map(caller, cards[to]._replace(devices=core.call(to, _present, (), None, _PATIENCE)))
        elif to == name and is_dynamic:
            _check_map(caller, cards[to]._replace(devices=_present()))


def _check_map(caller: _Card, callee: _Card) -> None:
    pairs = caller.maps[callee.name]
    where = f"in its device map for {callee.name}"
    sources: dict[str, str] = {}
    for source, target in pairs:
        if sources.setdefault(target, source) != source:
            raise ValueError(
                f"Node {caller.name} has duplicated target devices {where}: both {sources[target]} and {source} go to "
                f"{target}. Results come back by the map's inverse, so give each source a target of its own"
            )
    for side, worker, named in (("source", caller, sources.values()), ("target", callee, sources.keys())):
        strangers = [device for device in _accelerators(named) if device not in worker.devices]
        if not strangers or not worker.devices:
            continue
        if _CPU in worker.devices:
            raise ValueError(
                f"Node {caller.name} has {side} devices with invalid indices {where}: {_listed(strangers)}. "
                f"{worker.name} has {_listed(_accelerators(worker.devices))}, so change the map"
            )
        raise ValueError(
            f"Node {caller.name} has unexpected {side} devices {where}: {_listed(strangers)}. {worker.name} may use "
            f"only {_listed(worker.devices)}, so add them to its set_devices, or change the map"
        )
