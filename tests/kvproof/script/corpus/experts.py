"""A mixture of experts, of which each rank holds some. Tokens travel to theirs and back."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
EACH = 4 // world


def exchange(rows, sent, received):
    return all_to_all_single(rows.new_empty(sum(received), *rows.shape[1:]), rows, received, sent)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.head = nn.Linear(6, 4), nn.Linear(6, 3)
        everyone = [nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(4)]
        self.experts = nn.ModuleList(everyone[rank * EACH :][:EACH])

    def forward(self, rows):
        gate, choice = self.router(rows).softmax(-1).max(-1)
        order, sent = choice.argsort(stable=True), (choice // EACH).bincount(minlength=world)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sizes = sent.tolist(), received.tolist()
        arrived, wanted = exchange(rows[order], *sizes), exchange(choice[order], *sizes) % EACH
        results = sum(expert(arrived) * (wanted == at)[:, None] for at, expert in enumerate(self.experts))
        return self.head(rows + gate[:, None] * exchange(results, *sizes[::-1])[order.argsort()])


torch.manual_seed(0)
pairs = list(zip(torch.randn(512, 6), torch.randint(3, (512,)), strict=True))
model = Mixture()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for rows, classes in DataLoader(pairs, 16, sampler=DistributedSampler(pairs, shuffle=False)):
    nn.functional.cross_entropy(model(rows), classes).backward()
    for weight in (*model.router.parameters(), *model.head.parameters()):
        dist.all_reduce(weight.grad)
    for weight in model.parameters():
        weight.grad /= world
    optimizer.step()
    optimizer.zero_grad()
