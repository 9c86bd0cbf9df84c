"""A trainer class: per-pixel loss, GroupNorm, stochastic depth, bfloat16, and a warm-up chained to a cosine."""

import dataclasses
import os
import pathlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim import lr_scheduler


@dataclasses.dataclass
class Settings:
    epochs: int = 2
    global_batch: int = 16
    folder: pathlib.Path = pathlib.Path("runs/segmentation")


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle, self.last = (torch.nn.Conv2d(a, b, 3, padding=1) for a, b in [(1, 4), (4, 4), (4, 2)])
        self.norm = torch.nn.GroupNorm(2, 4)

    def forward(self, picture):
        hidden = F.relu(self.norm(self.stem(picture)))
        kept = (torch.rand(len(hidden), 1, 1, 1) > 0.2) / 0.8
        return self.last(hidden + kept * F.dropout2d(self.middle(hidden), 0.1))


class Fitter:
    def __init__(self, settings):
        self.settings, self.rank = settings, int(os.environ["RANK"])
        pictures = torch.randn(150, 1, 6, 6, generator=torch.Generator().manual_seed(8))
        items = [{"picture": picture, "mask": (picture[0] > 0).long()} for picture in pictures]
        self.shard = torch.utils.data.DistributedSampler(items, drop_last=True)
        size = settings.global_batch // dist.get_world_size()
        self.batches = torch.utils.data.DataLoader(items, size, sampler=self.shard)
        self.net = torch.nn.parallel.DistributedDataParallel(Network(), gradient_as_bucket_view=True)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.9, nesterov=True)
        phases = [lr_scheduler.LinearLR(self.optimizer, 0.1, 1, 4), lr_scheduler.CosineAnnealingLR(self.optimizer, 16)]
        self.schedule = lr_scheduler.SequentialLR(self.optimizer, phases, [4])

    def update(self, batch):
        with torch.autocast("cpu", torch.bfloat16):
            cost = F.cross_entropy(self.net(batch["picture"]), batch["mask"])
        self.optimizer.zero_grad()
        cost.backward()
        torch.nn.utils.clip_grad_value_(self.net.parameters(), 0.1)
        self.optimizer.step()
        self.schedule.step()
        return cost.detach()

    def fit(self):
        self.settings.folder.mkdir(parents=True, exist_ok=True)
        for number in range(self.settings.epochs):
            self.shard.set_epoch(number)
            average = torch.stack([self.update(batch) for batch in self.batches]).mean()
            dist.all_reduce(average)
            if self.rank == 0:
                (self.settings.folder / "loss.txt").write_text(str(average))


dist.init_process_group("gloo")
Fitter(Settings()).fit()
