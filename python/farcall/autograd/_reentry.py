"""Backward passes that torch starts within a node of ours, as reentrant checkpoints and reversible layers do.

Their graphs exist only once that node runs, so the leaves in them must be found then.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from farcall._torch.autograd import current_graph_task
from farcall.autograd._graph import running
from farcall.autograd._partial import refuse_if_it_crosses

__all__ = ["watch_checkpoint", "watched_engine_entry"]


def watch_checkpoint(node: Any) -> None:
    """If `node` is a checkpoint, every leaf that its function reaches is the model's, but for the inputs."""
    function = getattr(node, "run_function", None)
    if function is not None and getattr(function, "func", None) is not _recompute:
        node.run_function = functools.partial(_recompute, function)


def _recompute(function: Callable[..., Any], /, *inputs: object, **keywords: object) -> Any:
    outputs = function(*inputs, **keywords)
    if running.share is not None:
        running.share.leave_alone([*inputs, *keywords.values()])
        running.share.explore_late(outputs if isinstance(outputs, tuple | list) else [outputs], lambda leaf: True)
    return outputs


def watched_engine_entry(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, but it looks at each pass that torch's own functions start."""

    @functools.wraps(run)
    def watched(outputs: tuple[Tensor, ...], *args: Any, **kwargs: Any) -> Any:
        # The fourth is the inputs.
        if len(args) > 3 and args[3]:
            refuse_if_it_crosses(outputs, args[3])
        if running.share is not None and kwargs.get("accumulate_grad") and current_graph_task() != -1:
            # Here Parameters are the model's. The node reads `.grad` of the leaves that it made itself.
            running.share.explore_late(outputs, lambda leaf: isinstance(leaf, Parameter))
        return run(outputs, *args, **kwargs)

    return watched
