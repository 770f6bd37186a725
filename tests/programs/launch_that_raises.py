"""The launcher starts no agent of its own, and must still rebuild what a worker raised."""

import pytest

from farcall import rpc
from farcall.serialization import Pickler

pickler = Pickler()
assert pickler.deserialize(*pickler.serialize(range(3))) == range(3)
with pytest.raises(ZeroDivisionError, match="worker0"):
    rpc.launch(lambda rank: 1 / rank, 1, start_method="fork")
