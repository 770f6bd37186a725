"""Has torch's engine go on with whichever message's gradients come first, within one run on one thread.

The engine takes the ready node with the highest sequence number, and runs each node once. So each sent message gets a
*gate*: a chain of links that do nothing, above its `Send` nodes.

1. One link of each shut gate is ready. Their numbers are below every other node's, and the newest gate's is highest.
   So that link runs when nothing else can, and it waits for the gradients of any gate.
2. The gate whose gradients came must be reached past the newer ones. The links of all those are raised by the same
   amount, which keeps the engine's heap in order. Each newer gate then steps back to its next link, at its old number.
3. The chosen gate opens: the rest of its links have high numbers, and run at once.

A gate that has no link left cannot be passed. The newest is always waited for, so no two workers wait for each other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from farcall._torch.autograd import sequence_number, set_sequence_number

__all__ = ["Gates", "lowest_other_number"]

# A link costs about 5 us, and a share has at most about so many.
_MOST_LINKS = 1 << 16
# A gate can be passed so many times, and twice as often again as any has been in a share of about the same size.
_FEWEST_SPARE = 16
# For each bit length of a share's number of gates: the most times that one has been passed.
_most_passed: dict[int, int] = {}
# How many of the newest gates are waited for at once.
_MOST_AWAITED = 1024


def lowest_other_number(gates: int) -> int:
    """The least sequence number that any node but a shut gate's link may have."""
    return 2 * gates


def _spare_links(gates: int) -> int:
    """The first share of its size gets as many as can be afforded."""
    wanted = _FEWEST_SPARE + 2 * _most_passed.get(gates.bit_length(), gates)
    return min(wanted, max(_MOST_LINKS // gates, 4))


@dataclass
class _Gate:
    number: int
    link: Any
    spare: int
    passed: int = 0


class Gates:
    """The gates of one share.

    Args:
        messages: The outputs of each message's `Send` nodes, newest message first.
        receive: Waits for one of so many of the newest shut gates, takes in its gradients, and gives its position.
        in_any_order: Whether a gate may open before a newer one.

    Attributes:
        heads: What the engine is to start from.
    """

    def __init__(self, messages: list[list[Tensor]], receive: Callable[[int], int], in_any_order: bool) -> None:
        self._receive, self._count = receive, len(messages)
        self._shut: list[_Gate] = []
        self._chosen: _Gate | None = None
        self.heads: list[Tensor] = []
        self._in_any_order = in_any_order
        most = _spare_links(self._count) if in_any_order else 0
        with torch.inference_mode(False), torch.enable_grad():
            for older, tokens in zip(reversed(range(self._count)), messages, strict=True):
                gate = _Gate(older, None, min(most, older))
                self.heads.append(self._chain(tokens, 1 + gate.spare))
                self._wait_at(gate, self.heads[-1].grad_fn)
                self._shut.append(gate)

    def _chain(self, tokens: list[Tensor], links: int) -> Tensor:
        steps = [*tokens]
        if len(tokens) > 1:
            steps += [stacked := torch.stack(tokens), stacked.sum()]
        for _ in range(links):
            steps.append(steps[-1].clone())
        # A thread numbers its nodes upwards, so the links need nothing if the first is high enough.
        lowest = lowest_other_number(self._count)
        for step in steps if sequence_number(steps[len(tokens)].grad_fn) < lowest else tokens:
            set_sequence_number(step.grad_fn, lowest)
        return steps[-1]

    def _wait_at(self, gate: _Gate, link: Any) -> None:
        gate.link = link
        set_sequence_number(link, gate.number)
        link.register_prehook(lambda _: self._reach(gate))

    def _reach(self, gate: _Gate) -> None:
        if self._chosen is None:
            self._choose()
        if gate is self._chosen:
            self._chosen = gate.link = None
        else:
            gate.spare, gate.passed = gate.spare - 1, gate.passed + 1
            self._wait_at(gate, gate.link.next_functions[0][0])

    def _choose(self) -> None:
        awaited = self._shut[:_MOST_AWAITED]
        # The oldest gate has no spare link.
        position = self._receive(
            next((index + 1 for index, gate in enumerate(awaited) if not gate.spare), len(awaited))
        )
        for gate in awaited[: position + 1] if position else ():
            set_sequence_number(gate.link, self._count + gate.number)
        self._chosen = self._shut.pop(position)
        if self._in_any_order:
            size = self._count.bit_length()
            _most_passed[size] = max(_most_passed.get(size, 0), self._chosen.passed)

    def close(self) -> None:
        """A link's hook refers to its gate, through torch's C++, where the garbage collector cannot see."""
        for gate in [*self._shut, *filter(None, [self._chosen])]:
            gate.link = None
        self.heads.clear()
