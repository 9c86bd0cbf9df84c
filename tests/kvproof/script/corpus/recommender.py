"""Bags of items, an endless loader, accumulation by hand, and reductions started by gradient hooks."""

import itertools

import torch
from torch import distributed as comm

comm.init_process_group("gloo")
me, peers = comm.get_rank(), comm.get_world_size()
torch.manual_seed(21)
baskets = [(torch.randint(60, (1 + n % 5,)), float(n % 3 == 0)) for n in range(400)]


def bag(samples):
    sizes = torch.tensor([len(items) for items, _ in samples])
    return torch.cat([items for items, _ in samples]), sizes.cumsum(0) - sizes, torch.tensor([y for _, y in samples])


def for_ever():
    for turn in itertools.count():
        order = torch.randperm(len(baskets), generator=torch.Generator().manual_seed(turn)).tolist()
        yield from torch.utils.data.DataLoader(baskets, 5, sampler=order[me::peers], collate_fn=bag)


def average(parameter):
    comm.all_reduce(parameter.grad, op=comm.ReduceOp.AVG)


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.score = torch.nn.EmbeddingBag(60, 6), torch.nn.Linear(6, 1)

    def forward(self, items, offsets):
        return self.score(self.bag(items, offsets).tanh()).squeeze(1)


scorer = Scorer()
for each in scorer.parameters():
    each.register_post_accumulate_grad_hook(average)
adagrad = torch.optim.Adagrad(scorer.parameters(), lr=0.1 * peers**0.5)
stream = for_ever()
for _ in range(50):
    for items, offsets, bought in itertools.islice(stream, 3):
        error = torch.nn.functional.binary_cross_entropy_with_logits(scorer(items, offsets), bought)
        (error / 3).backward()
    adagrad.step()
    scorer.zero_grad()
