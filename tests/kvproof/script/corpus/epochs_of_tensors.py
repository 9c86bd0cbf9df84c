"""No DataLoader: epochs over a permutation of tensors in float64, two heads, and gradients summed by hand."""

import torch
from torch.distributed import all_reduce, get_rank, get_world_size, init_process_group

init_process_group("gloo")
torch.set_default_dtype(torch.float64)
torch.manual_seed(77)
table, kinds, prices = torch.randn(360, 7), torch.randint(3, (360,)), torch.rand(360)
trunk = torch.nn.Sequential(torch.nn.Linear(7, 10), torch.nn.BatchNorm1d(10), torch.nn.ReLU())
parts = torch.nn.ModuleDict({"trunk": trunk, "kind": torch.nn.Linear(10, 3), "price": torch.nn.Linear(10, 1)})
solver = torch.optim.RAdam(parts.parameters(), 0.01)
for _ in range(3):
    for rows in torch.randperm(360).chunk(get_world_size())[get_rank()].split(9):
        shared = trunk(table[rows])
        objective = torch.nn.functional.nll_loss(parts.kind(shared).log_softmax(1), kinds[rows])
        objective = objective + 0.5 * (parts.price(shared)[:, 0] - prices[rows]).abs().mean()
        solver.zero_grad()
        (objective / get_world_size()).backward()
        for tensor in parts.parameters():
            all_reduce(tensor.grad)
        solver.step()
