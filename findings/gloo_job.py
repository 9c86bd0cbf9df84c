"""What the scripts on torch's layouts share: a job of forked ranks on loopback, and a weight of 1."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist


def unit():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    return layer


def _rank(rank, ranks, folder, work, seen):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    status = 1
    try:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
        seen.put((rank, work(rank)))
        dist.barrier()
        status = 0
    except Exception as error:
        seen.put((rank, f"{error.__cause__ or error}".strip().partition("\n")[0][:200]))
    finally:
        os._exit(status)


def show(what, work, due, *, ranks=2):
    """Run `work(rank)` on each rank, print what they return or raise, and exit with 1 unless that is `due` on all."""
    context = torch.multiprocessing.get_context("fork")
    queue, seen = context.SimpleQueue(), {}
    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=_rank, args=(n, ranks, folder, work, queue)) for n in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
    while not queue.empty():
        seen.setdefault(*queue.get())
    print(f"{what}, by rank: seen {[seen.get(rank) for rank in range(ranks)]}, due {due}")
    sys.exit(int(any(seen.get(rank) != due for rank in range(ranks))))
