"""Values of Python's basic types skip the pickler, and must arrive just as their pickle would."""

import enum
import pickle
import random
from collections import OrderedDict

import pytest
import torch
from torch.distributed import rpc

from harness import echo


class Colour(enum.IntEnum):
    RED = 1


class Name(str):
    pass


ATOMS = [None, True, False, 0, -1, 2**63 - 1, -(2**63), 0.5, -0.0, float("inf"), "", "é\0😀", b"", b"\0\xff" * 200]
# Each of these makes the whole value go by the pickler.
OTHERS = [2**63, "\ud800", Colour.RED, Name("x"), bytearray(b"x"), {1}, OrderedDict(a=1), 1j]


def random_value(rng, atoms, made, depth=4):
    """Some containers come more than once."""
    if made and rng.random() < 0.15:
        return rng.choice(made)
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(atoms)
    items = [random_value(rng, atoms, made, depth - 1) for _ in range(rng.randrange(5))]
    made.append(rng.choice([tuple, list, lambda items: dict(zip(rng.sample(ATOMS, 5), items, strict=False))])(items))
    return made[-1]


def structure(value, seen):
    """Types, contents, and which containers are one object."""
    if type(value) not in (tuple, list, dict):
        return type(value), repr(value)
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    items = [*value, *value.values()] if type(value) is dict else value
    return type(value), [structure(item, seen) for item in items]


@pytest.mark.parametrize("atoms", [ATOMS, ATOMS * 4 + OTHERS], ids=["basic", "mixed"])
def test_random_values_arrive_as_their_pickle_would(caller, atoms):
    @caller.do
    def _():
        for seed in range(500):
            value = random_value(random.Random(seed), atoms, [])
            expected = structure(pickle.loads(pickle.dumps(value)), {})
            assert structure(rpc.rpc_sync("w1", echo, (value,)), {}) == expected, seed


def twice(make):
    """Nothing but the result refers to what `make` gives."""
    return [make()] * 2


@pytest.mark.parametrize("make", [list, dict, lambda: torch.ones(1), lambda: str(10**50), lambda: ([],)])
def test_an_object_that_comes_twice_arrives_once(caller, make):
    @caller.do
    def _():
        pairs = rpc.rpc_sync("w1", echo, ([twice(make) for _ in range(20)],))
        assert all(first is second for first, second in pairs)
        assert len({id(first) for first, _ in pairs}) == 20


def test_cycles_and_deep_nesting_arrive(caller):
    @caller.do
    def _():
        ring = [1]
        ring.append((ring, {"ring": ring}))
        arrived = rpc.rpc_sync("w1", echo, (ring,))
        assert arrived[1][0] is arrived is arrived[1][1]["ring"]
        nested = 0
        for _ in range(60):
            nested = [nested]
            assert rpc.rpc_sync("w1", echo, (nested,)) == nested


def test_a_tensor_can_be_a_key_and_its_value(caller):
    @caller.do
    def _():
        one, two = torch.ones(1), torch.full((1,), 2.0)
        (first, second), (third, fourth) = rpc.rpc_sync("w1", echo, ({one: two, two: one},)).items()
        assert (first.item(), second.item()) == (1, 2) and first is fourth and second is third
