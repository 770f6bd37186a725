"""A worker that is told only its name. In the first attempt, the ranks that are given as arguments crash."""

import os
import signal
import sys

from farcall import rpc
from harness import peek, post, wait_for

if __name__ == "__main__":
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # torchrun's own count grows only on the nodes where a worker failed.
    attempt = os.environ["ATTEMPT"] = "0" if peek(f"w{rank} called in attempt 0") is None else "1"
    rpc.init_rpc(f"w{rank}")
    assert [info.id for info in rpc.get_worker_infos()] == list(range(size))
    assert rpc.rpc_sync((rank + 1) % size, os.getenv, ("ATTEMPT",)) == attempt
    post(f"w{rank} called in attempt {attempt}", os.environ["TORCHELASTIC_RESTART_COUNT"])
    for other in range(size):
        wait_for(f"w{other} called in attempt {attempt}")
    if attempt == "0" and str(rank) in sys.argv[1:]:
        os._exit(3)
    while attempt == "0":
        signal.pause()
    rpc.shutdown()
