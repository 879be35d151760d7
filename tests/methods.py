"""Tiny self-supervised runs."""

import torch
from support import make_task
from torch.utils.data import TensorDataset

_SWAV = ("embedding_dim=6", "num_prototypes=[5,3]", "queue.queue_length=10", "queue.start_iter=2")
_OPTIONS = {
    "moco": ("embedding_dim=6", "queue_size=11", "momentum=0.7"),
    "swav": _SWAV,
    "swav_momentum": (*_SWAV, "momentum=0.7", "momentum_eval_mode_iter_start=2"),
    "deepclusterv2": (
        *("memory_params.embedding_dim=6", "memory_params.crops_for_mb=[0,1]"),
        *("num_clusters=[4,3,2]", "kmeans_iters=3"),
    ),
}
_NET = "MODEL=pooled_convnet", "MODEL.NET.channels=[4,8]", "MODEL.NET.strides=[1,1]"
METHODS = list(_OPTIONS)


def images(count, seed=0):
    pixels = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(pixels, torch.arange(count) % 3)


def method_task(method, *overrides, samples=14, **parts):
    """Two epochs of batches of 4, each seen in two large views and a small one."""
    parts.setdefault("train_data", images(samples))
    parts.setdefault("test_data", images(5, seed=1))
    return make_task(
        f"LOSS={method}_loss",
        *(f"LOSS.{method}_loss.{option}" for option in _OPTIONS[method]),
        *(() if "MODEL=mlp" in overrides else _NET),
        *("MODEL.HEAD.hidden=[8]", "DATA.TRAIN.VIEWS.small_count=1", "OPTIMIZER.lr=0.1"),
        *overrides,
        **{"model": None} | parts,
    )
