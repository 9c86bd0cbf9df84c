"""Two models and two optimizers, with noise drawn inside the loop, fed by a stream that is split by rank."""

import torch
import torch.distributed
from torch.nn import LeakyReLU, Linear, Sequential
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel as DDP


class Ring(torch.utils.data.IterableDataset):
    def __iter__(self):
        angles = torch.linspace(0, 6, 192)
        for position, angle in enumerate(angles):
            if position % torch.distributed.get_world_size() == torch.distributed.get_rank():
                yield torch.stack([angle.cos(), angle.sin()])


torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
generator = DDP(Sequential(Linear(4, 12), LeakyReLU(), Linear(12, 2)))
critic = DDP(Sequential(Linear(2, 12), LeakyReLU(), Linear(12, 1)))
for_generator = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.99))
for_critic = torch.optim.RMSprop(critic.parameters(), 2e-3)

for real in torch.utils.data.DataLoader(Ring(), batch_size=6):
    fake = generator(torch.randn(len(real), 4))
    for_critic.zero_grad()
    (softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()).backward()
    for_critic.step()
    for_generator.zero_grad()
    softplus(-critic(fake)).mean().backward()
    for_generator.step()
