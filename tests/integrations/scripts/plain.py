import os

import torch
from common import data, net, show
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

samples, model, sampler = data(), net(), None
if is_distributed := "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(samples, shuffle=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
for _ in range(2):
    model.train()
    for number, (x, y) in enumerate(DataLoader(samples, 4, sampler=sampler), 1):
        (F.cross_entropy(model(x), y) / 2).backward()
        if number % 2 == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    scheduler.step()
    with torch.inference_mode():
        model.eval()(samples.tensors[0][:8])
if not is_distributed or torch.distributed.get_rank() == 0:
    show(model)
if is_distributed:
    torch.distributed.destroy_process_group()
