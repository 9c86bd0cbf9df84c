"""DeepSpeed's pipeline engine, with a stage on each rank."""

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

deepspeed.init_distributed()
torch.manual_seed(1)
points = list(zip(torch.randn(128, 6), torch.randn(128, 3), strict=True))
layers = [nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 3)]
stages = PipelineModule(layers, torch.distributed.get_world_size(), loss_fn=nn.MSELoss(), partition_method="uniform")
config = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
optimizer = torch.optim.SGD(stages.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=stages, optimizer=optimizer, config=config, training_data=points)
for _ in range(32):
    engine.train_batch()
