"""One of two workers under torchrun. Both call each other, crash, and do it again when restarted."""

import os
import time

from torch.distributed import rpc

from harness import init, post, wait_for

if __name__ == "__main__":
    rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    if (rank, attempt) == (0, "1"):
        post("w0 is joining again")
    if (rank, attempt) == (1, "1"):
        wait_for("w0 is joining again")
        time.sleep(1)  # a window in which the store holds only the old address of w1
    init(rank, 2)
    assert rpc.rpc_sync(1 - rank, os.getenv, ("TORCHELASTIC_RESTART_COUNT",)) == attempt
    post(f"w{rank} called in attempt {attempt}")
    wait_for(f"w{1 - rank} called in attempt {attempt}")
    if attempt == "0":
        os._exit(3)
    rpc.shutdown()
