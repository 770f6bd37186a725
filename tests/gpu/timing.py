"""Times a tensor's way from one process to another on cuda:0, beside torch's RPC and a plain copy on the device.

A call takes the tensor, waits until its stream has it, and returns nothing. Each figure is a median.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from importlib import import_module

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "256 MiB": 256 << 20}
SIMULATED = "cudasim" in os.environ.get("LD_PRELOAD", "")
# Seconds: for each figure, and for each side.
SPELL, SIDE_LIMIT = 2, 55
WARM_UP = 5


def median_seconds(action):
    for _ in range(WARM_UP):
        action()
    times, end = [], time.perf_counter() + SPELL
    while (began := time.perf_counter()) < end or len(times) < 3:
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def take(tensor):
    sys.modules["torch"].cuda.current_stream().synchronize()


def measure(torch, rpc, size):
    sent = torch.ones(size // 4, device="cuda:0")
    place = torch.empty_like(sent)
    assert rpc.rpc_sync("w1", torch.equal, (sent, sent.clone())) and rpc.rpc_sync("w1", torch.min, (sent,)) == 1
    return {
        "call": median_seconds(lambda: rpc.rpc_sync("w1", take, (sent,))),
        "copy": median_seconds(lambda: take(place.copy_(sent))),
    }


def work(side, rank):
    torch = import_module("torch")
    if SIMULATED:
        import_module("cudasim")
    rpc = import_module("farcall.rpc" if side == "farcall" else "torch.distributed.rpc")
    options = rpc.TensorPipeRpcBackendOptions(device_maps={f"w{1 - rank}": {0: 0}})
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        figures = {name: measure(torch, rpc, size) for name, size in SIZES.items()}
        figures["machine"] = f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}"
        if side == "farcall":
            figures["channel"] = rpc.get_link_info("w1").routes["cuda:0", "cuda:0"]
        print(json.dumps(figures), flush=True)
    rpc.shutdown()


def run_side(side):
    """Its figures, or None if it gave none."""
    # A bound socket keeps the kernel from giving the port to anyone else, while the store can still listen on it.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1]), "TP_SOCKET_IFNAME": "lo"}
        options = {"env": os.environ | address | {"FARCALL_SWITCH": "0"}, "stdout": subprocess.PIPE, "text": True}
        workers = [subprocess.Popen([sys.executable, __file__, side, str(rank)], **options) for rank in range(2)]
        try:
            output, _ = workers[0].communicate(timeout=SIDE_LIMIT)
        except subprocess.TimeoutExpired:
            output = ""
        for worker in workers:
            worker.kill()
            worker.wait()
    return next((json.loads(line) for line in output.splitlines() if line.startswith("{")), None)


def report(ours, theirs):
    """Gives whether every target was met."""
    print(f"{ours['machine']}; farcall used {ours['channel']}\n")
    print(f"{'µs':>8} {'farcall':>10} {'torch':>10} {'plain copy':>10}")
    for name in SIZES:
        seconds = ours[name]["call"], theirs[name]["call"] if theirs else float("nan"), ours[name]["copy"]
        print(f"{name:>8}", *(f"{1e6 * figure:10.1f}" for figure in seconds))
    if theirs is None:
        print("\ntorch's RPC gave no figures, so the targets cannot be checked")
        return False
    small, large = ours["4 KiB"], ours["256 MiB"]
    targets = [
        (
            "4 KiB: torch's time over farcall's, at least 3",
            ratio := theirs["4 KiB"]["call"] / small["call"],
            ratio >= 3,
        ),
        ("256 MiB: the same, at least 1", ratio := theirs["256 MiB"]["call"] / large["call"], ratio >= 1),
        ("256 MiB: farcall's time over the copy's, at most 3", ratio := large["call"] / large["copy"], ratio <= 3),
    ]
    print()
    for target, ratio, met in targets:
        print(f"{target}: {ratio:.2f}, {'met' if met else 'MISSED'}")
    return all(met for _, _, met in targets)


def main():
    if (ours := run_side("farcall")) is None:
        sys.exit("farcall gave no figures")
    met = report(ours, run_side("torch"))
    if SIMULATED:
        print("The simulator has no timing, so these figures mean nothing.")
    return 0 if met or SIMULATED else 1


if __name__ == "__main__":
    sys.exit(work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main())
