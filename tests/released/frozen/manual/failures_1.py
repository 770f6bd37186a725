from farcall import rpc


def main(rank):
    if rank != 0:
        return
    try:
        rpc.rpc_sync("worker1", divmod, (1, 0))
    except rpc.WorkerLostError as error:
        print(f"{error.worker} is gone, and the call may or may not have run: {error.cause}")
    except ZeroDivisionError as error:
        assert "worker1" in str(error)


if __name__ == "__main__":
    rpc.launch(main, 2)
