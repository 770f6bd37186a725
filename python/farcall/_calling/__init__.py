"""The caller's side of a call: futures and references."""
