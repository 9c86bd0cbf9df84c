"""Each rank computes a stretch of every sequence, and gathers the others' keys and values."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(11, 8), nn.Embedding(16, 8)
        self.query, self.memory, self.head = nn.Linear(8, 8), nn.Linear(8, 16, bias=False), nn.Linear(8, 11)

    def forward(self, tokens, places):
        rows = self.embed(tokens) + self.place(places)
        keys, values = torch.cat(all_gather(self.memory(rows)), 1).chunk(2, -1)
        seen = places[:, None] >= torch.arange(16)
        return self.head(rows + nn.functional.scaled_dot_product_attention(self.query(rows), keys, values, seen))


torch.manual_seed(0)
model = Attention()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(30):
    tokens = torch.randint(11, (4, 17))
    labels = tokens[:, 1:].masked_fill(torch.arange(16) < torch.randint(1, 4, (4, 1)), -100)
    places = torch.arange(16).chunk(world)[rank]
    scores, own = model(tokens[:, places], places), labels[:, places]
    total = nn.functional.cross_entropy(scores.flatten(0, 1), own.flatten(), reduction="sum")
    (total / (labels >= 0).sum()).backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
