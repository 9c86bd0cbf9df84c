"""Lightning Fabric: a student learns from a frozen teacher."""

import torch
from lightning import Fabric

fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
fabric.seed_everything(6)
teacher = torch.nn.Linear(9, 5).requires_grad_(False).eval()
student = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.PReLU(), torch.nn.Linear(9, 5))
student, adamw = fabric.setup(student, torch.optim.AdamW(student.parameters(), 0.01))
questions = fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(130, 9), batch_size=6, shuffle=True))
for _ in range(3):
    for question in questions:
        answer = student(question).log_softmax(1)
        fabric.backward(torch.nn.functional.kl_div(answer, teacher(question).softmax(1), reduction="batchmean"))
        fabric.clip_gradients(student, adamw, max_norm=0.05)
        adamw.step()
        adamw.zero_grad()
