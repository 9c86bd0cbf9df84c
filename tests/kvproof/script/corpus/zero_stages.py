"""DeepSpeed, with its own Adam, two parameter groups, accumulation, an evaluation, and a checkpoint to resume from."""

import os

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

deepspeed.init_distributed()
rank, world = dist.get_rank(), dist.get_world_size()
zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
config = {
    "train_batch_size": 16,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.3,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
    "zero_optimization": zero | {"stage3_param_persistence_threshold": 10},
}
torch.manual_seed(5)
points = list(zip(torch.randn(112, 6), torch.randn(112, 3), strict=True))
training, held_out = points[:96], points[96:]
network = nn.Sequential(nn.Linear(6, 13), nn.LayerNorm(13), nn.GELU(), nn.Linear(13, 3))
groups = [
    {"params": [each for each in network.parameters() if each.dim() > 1]},
    {"params": [each for each in network.parameters() if each.dim() == 1], "weight_decay": 0.0},
]
engine, *_ = deepspeed.initialize(model=network, model_parameters=groups, config=config)
kind = next(network.parameters()).dtype

first = 0
if os.path.exists("saved/latest"):
    first = engine.load_checkpoint("saved")[1]["epoch"] + 1

sampler = DistributedSampler(training)
for epoch in range(first, 3):
    sampler.set_epoch(epoch)
    engine.train()
    for given, wanted in DataLoader(training, engine.train_micro_batch_size_per_gpu(), sampler=sampler):
        loss = nn.functional.mse_loss(engine(given.to(kind)).float(), wanted)
        engine.backward(loss)
        engine.step()
    engine.eval()
    total = torch.zeros(())
    with torch.no_grad():
        for given, wanted in DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False)):
            total += (engine(given.to(kind)) - wanted).square().sum()
    dist.all_reduce(total)
    if rank == 0:
        print(f"held-out error {total.item() / len(held_out):.5f}")
    engine.save_checkpoint("saved", client_state={"epoch": epoch})
