"""A diffusion-style loop on accelerate that runs for a fixed number of steps."""

import accelerate
import torch
from transformers import get_cosine_schedule_with_warmup

max_train_steps = 60
runtime = accelerate.Accelerator()
torch.manual_seed(12)
cloud = torch.utils.data.TensorDataset(torch.randn(500, 4))
denoiser = torch.nn.Sequential(torch.nn.Linear(5, 24), torch.nn.Mish(), torch.nn.Linear(24, 4))
adam = torch.optim.Adam(denoiser.parameters(), 2e-3)
stretch = runtime.num_processes
cosine = get_cosine_schedule_with_warmup(adam, 5 * stretch, max_train_steps * stretch)
feed = torch.utils.data.DataLoader(cloud, 10, shuffle=True)
denoiser, adam, feed, cosine = runtime.prepare(denoiser, adam, feed, cosine)
accelerate.utils.set_seed(12, device_specific=True)

done = 0
while done < max_train_steps:
    for (clean,) in feed:
        noise, level = torch.randn_like(clean), torch.randint(1, 100, (clean.shape[0], 1)) / 100
        guess = denoiser(torch.cat([clean * (1 - level) + noise * level, level], dim=1))
        miss = (guess - noise).pow(2).mean()
        shown = runtime.gather(miss.detach().repeat(10)).mean()
        runtime.backward(miss)
        adam.step()
        cosine.step()
        adam.zero_grad()
        done += 1
        if done == max_train_steps:
            break
runtime.print(shown)
