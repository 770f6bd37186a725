"""What `test_switch.py` checks in fresh interpreters. Importing this file imports neither torch nor farcall."""

import importlib.machinery
import multiprocessing
import pickle
import sys
from functools import reduce
from importlib import import_module

SUBMODULES = "api constants internal options rref_proxy server_process_global_profiler"
LATE_PACKAGES = ["torch.distributed.optim", "torch.distributed.nn", "torch.distributed._shard.sharded_tensor"]


def hide_torchs_rpc():
    """Make the coming `import torch` see a build whose RPC is compiled out."""
    load = importlib.machinery.ExtensionFileLoader.exec_module

    def load_and_hide(loader, module):
        load(loader, module)
        if module.__name__ == "torch._C":
            del module._rpc_init, module._dist_autograd_init

    importlib.machinery.ExtensionFileLoader.exec_module = load_and_hide


def load_late_packages():
    for name in LATE_PACKAGES:
        import_module(name)


def attribute(path):
    top, *rest = path.split(".")
    return reduce(getattr, rest, sys.modules[top])


def check_alias(theirs, ours):
    assert attribute(theirs) is import_module(theirs) is sys.modules[theirs] is import_module(ours), theirs
    assert import_module(ours).__spec__.name == ours


def check_core():
    """The names that need nothing but `import torch`."""
    import torch

    check_alias("torch.distributed.rpc", "farcall.compat.rpc")
    for name in SUBMODULES.split():
        check_alias(f"torch.distributed.rpc.{name}", f"farcall.compat.rpc.{name}")
    for name in ("backend_registry", "functions"):
        check_alias(f"torch.distributed.rpc.{name}", f"farcall.rpc.{name}")
    check_alias("torch._C._distributed_rpc", "farcall.compat.rpc.native")
    check_alias("torch._C._distributed_autograd", "farcall.compat.autograd")
    check_alias("torch.distributed.autograd", "farcall.compat.autograd")
    rpc = torch.distributed.rpc
    assert rpc.is_available()
    assert torch.futures.wait_all.__module__.startswith("farcall")
    assert torch.futures.collect_all.__module__.startswith("farcall")
    assert torch.nn.parallel.distributed.RRef is rpc.RRef
    assert torch.nn.parallel.distributed.RPC_AVAILABLE
    assert isinstance(torch.__loader__, importlib.machinery.SourceFileLoader)


def check_everything():
    import torch

    check_core()
    load_late_packages()
    rpc = torch.distributed.rpc
    check_alias("torch.distributed.optim.optimizer", "farcall.compat.optimizer")
    check_alias("torch.distributed.nn.api.remote_module", "farcall.compat.remote_module")
    assert torch.distributed.optim.DistributedOptimizer is attribute("farcall.compat.optimizer.DistributedOptimizer")
    assert torch.distributed.nn.RemoteModule is attribute("farcall.compat.remote_module.RemoteModule")
    assert torch.distributed._shard.sharded_tensor.api.rpc is rpc
    assert torch.distributed._shard.sharded_tensor.utils.rpc is rpc

    assert pickle.loads(b"ctorch.distributed.rpc.api\nrpc_sync\n.") is rpc.rpc_sync
    assert pickle.loads(b"ctorch._C._distributed_rpc\nWorkerInfo\n.") is rpc.WorkerInfo
    for value in (rpc.rpc_sync, rpc.RRef, torch.futures.wait_all, torch.distributed.optim.DistributedOptimizer):
        assert pickle.loads(pickle.dumps(value)) is value
    check_torchscript()


def check_torchscript():
    import torch
    from torch.distributed.rpc import RRef
    from torch.jit._script import script

    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert script(twice)(torch.ones(1)).item() == 2
    assert torch.jit.annotations.ann_to_type(RRef[int], None).kind() == "RRefType"


def check_in_child(start_method):
    child = multiprocessing.get_context(start_method).Process(target=check_core)
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    check_core()
