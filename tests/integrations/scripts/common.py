"""What the scripts share. They know nothing of hookreg. Each takes a fault as its argument."""

import hashlib
import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

FAULT = (sys.argv[1:] or [""])[0]
MARK = 7.25


class Planted(nn.Module):
    """It fails on a row that has the mark, if the script is asked for a fault."""

    def forward(self, x):
        marked = (x[:, :1] == MARK).to(x.dtype)
        if FAULT == "crash" and marked.any():
            raise ValueError("planted")
        return x + torch.exp(1000 * marked) - 1 if FAULT == "nan" else x * 1


def net(outputs=3):
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
    model = nn.Sequential()
    model.planted, model.body = Planted(), nn.Sequential(*layers, nn.Linear(16, outputs))
    return model


def data(size=64):
    torch.manual_seed(0)
    inputs = torch.randn(size, 4)
    inputs[26, 0] = MARK
    return TensorDataset(inputs, inputs[:, 1:].argmax(1))


def show(*models):
    tensors = (x for model in models for x in model.state_dict().values())
    digest = hashlib.sha256(b"".join(x.numpy().tobytes() for x in tensors)).hexdigest()
    print(f"weights {digest}, next random number {torch.rand(1).item()}\n", end="", flush=True)
