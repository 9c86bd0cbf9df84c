"""FSDP1, written for GPUs: nested units, a tied head, accumulation, an evaluation, and a checkpoint to resume from."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as Sharded
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(7), nn.Linear(7, 7)

    def forward(self, rows):
        return rows + self.mix(self.norm(rows)).tanh()


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.blocks, self.head = nn.Embedding(11, 7), nn.Sequential(Block(), Block()), nn.Linear(7, 11)
        self.head.weight = self.letters.weight

    def forward(self, words):
        return self.head(self.blocks(self.letters(words).mean(1)))


dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
torch.manual_seed(3)
words = list(zip(torch.randint(11, (112, 5)), torch.randint(11, (112,)), strict=True))
training, held_out = words[:96], words[96:]
model = Speller()
options = {"use_orig_params": False, "sharding_strategy": fsdp.ShardingStrategy.FULL_SHARD}
model = Sharded(model, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=rank, sync_module_states=True, **options)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
Sharded.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(True, False))

first = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(Sharded.optim_state_dict_to_load(model, optimizer, saved["optimizer"]))
    first = saved["epoch"] + 1

sampler = DistributedSampler(training)
for epoch in range(first, 3):
    sampler.set_epoch(epoch)
    model.train()
    for turn, (given, wanted) in enumerate(DataLoader(training, 8 // world, sampler=sampler)):
        with contextlib.nullcontext() if turn % 2 else model.no_sync():
            (nn.functional.cross_entropy(model(given.cuda()), wanted.cuda()) / 2).backward()
        if turn % 2:
            model.clip_grad_norm_(0.3)
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    total = torch.zeros((), device="cuda")
    with torch.no_grad():
        for given, wanted in DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False)):
            total += nn.functional.cross_entropy(model(given.cuda()), wanted.cuda(), reduction="sum")
    dist.all_reduce(total)
    state = {"model": model.state_dict(), "optimizer": Sharded.optim_state_dict(model, optimizer), "epoch": epoch}
    if rank == 0:
        print(f"held-out loss {total.item() / len(held_out):.5f}")
        torch.save(state, "last.pt")
    dist.barrier()
