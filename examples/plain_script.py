"""An ordinary PyTorch script with a bug in it. Try: hookreg watch examples/plain_script.py"""

import torch
from torch import nn


class LogFeatures(nn.Module):
    def forward(self, x):
        return x.log()


torch.manual_seed(0)
inputs = torch.rand(640, 8) + 0.1
targets = inputs.log().sum(1, keepdim=True)
inputs[421, 3] = -1  # a missing value

model = nn.Sequential(LogFeatures(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x, y in zip(inputs.split(32), targets.split(32), strict=True):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
print(f"final loss: {loss.item():.3f}")
