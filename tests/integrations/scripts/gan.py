import torch
from common import data, net, show
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

noise, generator = data(), net(outputs=4)
critic = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
of_generator, of_critic = (torch.optim.Adam(x.parameters(), lr=1e-3) for x in (generator, critic))
for _ in range(3):
    for z, _ in DataLoader(noise, 8):
        critic.zero_grad()
        F.softplus(-critic(torch.randn(8, 4) + 1)).mean().backward()
        fake = generator(z)
        F.softplus(critic(fake.detach())).mean().backward()
        of_critic.step()
        generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        of_generator.step()
show(generator, critic)
