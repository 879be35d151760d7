import torch
from accelerate import Accelerator
from common import data, net, show
from torch.nn import functional as F
from torch.utils.data import DataLoader

accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
loader, model = DataLoader(data(), 4), net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(2):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
show(model)
