"""accelerate, with accumulation and a prepared scheduler."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

EPOCHS = 3
accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(42)
table = torch.randn(256, 10)
dataloader = torch.utils.data.DataLoader([(row, row[:2] * 3) for row in table], batch_size=4, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(10, 24), torch.nn.LayerNorm(24), torch.nn.Linear(24, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
total_steps = EPOCHS * len(dataloader) // 2
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=total_steps)
model, optimizer, dataloader, scheduler = accelerator.prepare(model, optimizer, dataloader, scheduler)

for _ in range(EPOCHS):
    for source, wanted in dataloader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.smooth_l1_loss(model(source), wanted))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.wait_for_everyone()
    accelerator.save_state("state")
