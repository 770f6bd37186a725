"""The callee's side of calls, streams and actors: the event loop, generators, and what a function may ask."""
