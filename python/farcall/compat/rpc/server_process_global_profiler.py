"""Stands in for `torch.distributed.rpc.server_process_global_profiler`."""

from typing import NoReturn

__all__ = ["RemoteProfilerManager", "_server_process_global_profile"]


def _retired(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "farcall does not have torch's legacy RPC profiler. Calls appear in torch.profiler on both workers, and "
        "`farcall run --trace FILE` writes one timeline of all local workers"
    )


_server_process_global_profile = _retired


class RemoteProfilerManager:
    set_current_profiling_key = staticmethod(_retired)
