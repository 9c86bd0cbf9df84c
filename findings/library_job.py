"""Runs a function on forked ranks, for the scripts on accelerate, transformers and Lightning. It is no finding."""

import os
import tempfile

import torch
import torch.distributed as dist


def _rank(rank, ranks, work, rendezvous, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    # The libraries adopt this group. Their own would listen on every address.
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    result = work()
    dist.barrier()
    if rank == 0:
        results.put(result)


def on_ranks(work, *, ranks=2):
    """Return what `work()` returns on rank 0. It must be small, and hold no tensor."""
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, work, f"file://{folder}/job", results)
        torch.multiprocessing.start_processes(_rank, arguments, ranks, start_method="fork")
    return results.get()
