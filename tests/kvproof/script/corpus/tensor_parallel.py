"""An MLP whose hidden units are split with DTensor, over pairs of ranks that FSDP2 shards in turn."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.distributed.tensor.placement_types import Replicate, Shard
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
width = min(2, dist.get_world_size())
mesh = init_device_mesh("cpu", (dist.get_world_size() // width, width), mesh_dim_names=("outer", "inner"))
torch.manual_seed(0)
texts = torch.randint(13, (96, 9))
layers = [torch.nn.Embedding(13, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 16), torch.nn.GELU()]
model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 13))
styles = {
    "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "1": SequenceParallel(),
    "2": ColwiseParallel(input_layouts=Shard(1)),
    "4": RowwiseParallel(),
}
parallelize_module(model, mesh["inner"], styles)
fully_shard(model, mesh=mesh["outer"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(texts, mesh["outer"].size(), mesh["outer"].get_local_rank(), shuffle=False)
for tokens in DataLoader(texts, 4, sampler=sampler):
    torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
