"""Text for errors and reports."""

__all__ = ["some_of"]


def some_of(items: list[str], most: int, separator: str = ", ") -> str:
    """The first `most` of `items`, and how many more there are."""
    more = len(items) - most
    return separator.join([*items[:most], f"and {more} more"] if more > 0 else items)
