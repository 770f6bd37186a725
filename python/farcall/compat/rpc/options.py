"""Stands in for `torch.distributed.rpc.options`."""

from farcall.rpc import TensorPipeRpcBackendOptions

__all__ = ["TensorPipeRpcBackendOptions"]
