"""What saving a model needs."""

from typing import Any

__all__ = ["versions_in"]


def versions_in(state: Any) -> dict[str, Any]:
    """The version of each submodule that a state dict records, by prefix. Changes to it are changes to that."""
    return vars(state).setdefault("_metadata", {}) if hasattr(state, "__dict__") else {}
