"""Worker RANK of two, which reaches the end of its program with a call running in each direction."""

import sys
import time

from torch.distributed import rpc

from harness import init, post, wait_for


def keep_busy(caller):
    post(f"the call of w{caller} runs")
    for _ in range(300):
        time.sleep(0.01)  # each return takes the GIL back from an interpreter that is shutting down


if __name__ == "__main__":
    rank = int(sys.argv[1])
    init(rank, 2)
    rpc.rpc_async(1 - rank, keep_busy, (rank,))
    wait_for("the call of w0 runs")
    wait_for("the call of w1 runs")
