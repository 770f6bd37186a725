import farcall

farcall.install()  # before the next line: a name that is already bound keeps its value

from torch.distributed import rpc

assert rpc.rpc_sync is farcall.rpc.rpc_sync
