"""How values travel: pickles whose tensors go out of band, and how another pickler takes the default's place."""

from farcall.serialization._override import Pickler, use_pickler

__all__ = ["Pickler", "use_pickler"]
