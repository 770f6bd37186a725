"""The callee's side of a call whose answer comes later."""
