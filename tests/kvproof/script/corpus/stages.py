"""A pipeline of torch's, on pairs of ranks, whose embedding is tied to its head."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
depth = min(2, world)
line = [dist.new_group(range(first, first + depth)) for first in range(0, world, depth)][rank // depth]
copies = [dist.new_group(range(first, world, depth)) for first in range(depth)][rank % depth]
is_first, is_last = rank % depth == 0, rank % depth == depth - 1

torch.manual_seed(0)
texts = torch.randint(11, (160, 7))
layers = [nn.Embedding(11, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 11)]
layers[-1].weight = tied = layers[0].weight
model = nn.Sequential(*layers[rank % depth * 6 // depth :][: 6 // depth])


def loss_of(scores, labels):
    return nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


stage = PipelineStage(model, rank % depth, depth, torch.device("cpu"), group=line)
schedule = Schedule1F1B(stage, 4, loss_fn=loss_of)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for tokens in DataLoader(texts, 8, sampler=DistributedSampler(texts, world // depth, rank // depth, shuffle=False)):
    schedule.step(*[tokens[:, :-1].contiguous()] * is_first, target=tokens[:, 1:] if is_last else None)
    dist.all_reduce(tied.grad, group=line)
    for weight in model.parameters():
        dist.all_reduce(weight.grad, group=copies)
        weight.grad /= world // depth
    square = sum(weight.grad.square().sum() for weight in model.parameters() if is_first or weight is not tied)
    dist.all_reduce(square, group=line)
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, square.sqrt())
    optimizer.step()
    optimizer.zero_grad()
