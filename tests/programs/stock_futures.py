"""Without the switch: torch's own `wait_all` and `collect_all` take farcall's futures."""

import pytest
import torch

from farcall import rpc

assert torch.futures.wait_all.__module__ == "torch.futures"
rpc.init_rpc("only", rpc.BackendType.LOCAL)
futures = [rpc.rpc_async("only", abs, (-n,)) for n in range(100)]
futures.append(futures[-1].then(lambda done: done.wait() + 1))
assert torch.futures.wait_all(futures) == list(range(101))
assert [future.wait() for future in torch.futures.collect_all(futures).wait()] == list(range(101))
with pytest.raises(ZeroDivisionError):
    torch.futures.wait_all([rpc.rpc_async("only", divmod, (1, 0))])
rpc.shutdown()
