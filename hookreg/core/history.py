"""A record of this launch's updates, in bounded memory, for the detectors and the summary."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookreg._internal.deferred_scalars import Reading
from hookreg.core.records import Event, StepRecord

MAX_POINTS = 128
_NUMBER, _NAN = (float, int), [math.nan]
_ENTRIES = 64  # that are sampled of one parameter, or up to twice as many
_MAX_PARAMETERS = 256


class Update(NamedTuple):
    """The figures of one update. A figure that was not measured is NaN."""

    iteration: int
    epoch: int
    loss: float
    rate: float  # the highest learning rate of any group
    grad_norm: float = math.nan
    clip: tuple[Reading, float] | None = None  # the norm before clipping, and the limit


def sample_weights(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return a copy of a few evenly spaced entries of each parameter."""
    return [p.detach().flatten()[:: p.numel() // _ENTRIES | 1].clone() for p in parameters]


def can_sample(parameter: Tensor) -> bool:
    """Return whether a parameter is an ordinary one, which `sample_weights` can read cheaply."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    has_values = is_plain and parameter.is_floating_point() and not parameter.is_meta
    # FSDP frees the storage of a parameter that it has gathered.
    return has_values and parameter.numel() > 0 and parameter.untyped_storage().nbytes() > 0


class History:
    """Holds evenly spaced updates of this launch, the latest few, and some first weights."""

    def __init__(self) -> None:
        self.points: list[Update] = []
        self._recent: deque[tuple[int, int, float, float]] = deque(maxlen=8)
        self.updates = self.batches = 0
        self.unlabelled = 0  # steps that had no label, and so are no updates
        self.overflows = 0  # steps that a script's GradScaler has dropped
        self.peak_rate = 0.0
        self.turns: list[list[Update]] = []  # an epoch's last two updates, and the next one's first
        self.stride = 1  # updates between two points
        self.first_types: dict[int, torch.dtype] = {}  # of the trained parameters, by id
        self._first_weights: dict[str, Tensor] = {}

    def note_weights(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Sample the trainable parameters, before the first update."""
        parameters = list(parameters)
        self.first_types = {id(p): p.dtype for _, p in parameters if p.grad is not None}
        trained = [(name, p) for name, p in parameters if p.requires_grad and can_sample(p)]
        chosen = dict(trained[:: len(trained) // _MAX_PARAMETERS | 1])
        self._first_weights = dict(zip(chosen, sample_weights(chosen.values()), strict=True))

    def weights(self, parameters: Iterable[tuple[str, Tensor]]) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each parameter's sampled entries from the start and from now, on the CPU."""
        first = self._first_weights
        known = {name: p for name, p in parameters if name in first and can_sample(p)}
        now = zip(known, sample_weights(known.values()), strict=True)
        pairs = {name: (first[name], x) for name, x in now if x.shape == first[name].shape}
        return {name: (a.cpu().float(), b.cpu().float()) for name, (a, b) in pairs.items()}

    def movement(self, parameters: Iterable[tuple[str, Tensor]]) -> float | None:
        """Estimate how far the parameters have moved, as a share of their first norm."""
        named = dict(parameters)
        # An entry stands for more of a large parameter than of a small one.
        pairs = [
            torch.stack(pair) * (named[name].numel() / pair[0].numel()) ** 0.5
            for name, pair in self.weights(named.items()).items()
        ]
        if not pairs:
            return None
        first, now = torch.cat(pairs, dim=1)
        share = float((now - first).norm() / first.norm())
        return share if math.isfinite(share) else None

    def add(self, step: StepRecord, iteration: int, groups: list[dict[str, Any]]) -> None:
        """Record an update that has been made. It never waits for a device."""
        last = step.last_batch
        has_arrived = last.numbers if step.loss_over_ranks is None else step.loss_over_ranks
        rate = max([x for group in groups if isinstance(x := group.get("lr"), _NUMBER)] or _NAN)
        self._recent.append((iteration, last.epoch, step.loss if has_arrived else math.nan, rate))
        if len(self._recent) > 2 and last.epoch != self._recent[-2][1] and len(self.turns) < 64:
            self.turns.append(self.recent[-3:])
        if self.updates % self.stride == 0:
            self._keep(Update(*self._recent[-1][:3], float(rate)), step)
        self.updates += 1
        self.batches += len(step.batches)
        if rate > self.peak_rate:
            self.peak_rate = float(rate)

    @property
    def recent(self) -> list[Update]:
        """The latest few updates."""
        return [Update(n, epoch, loss, float(rate)) for n, epoch, loss, rate in self._recent]

    def _keep(self, update: Update, step: StepRecord) -> None:
        norm = math.hypot(*step.grad_norms.values()) if step.grad_norms else math.nan
        clip = None
        if len(clips := _own_clips(step.events)) == 1:  # of several, each may be for a part
            before, limit = clips[0]
            clip = step.readings.later([before]) if isinstance(before, Tensor) else [before], limit
        self.points.append(update._replace(grad_norm=norm, clip=clip))
        if len(self.points) > MAX_POINTS:
            self.points, self.stride = self.points[::2], 2 * self.stride

    def losses(self) -> list[float]:
        """Return the finite losses of the points."""
        return [x.loss for x in self.points if math.isfinite(x.loss)]


def _own_clips(events: list[Event]) -> list[tuple[Any, float]]:
    """Return the norm and limit of each clipping between the last backward pass and the update."""
    clips = []
    for event in reversed(events[:-1]):
        if event.name in ("backward", "step"):
            break
        if event.name == "clip" and event.value is not None and event.value[1] < math.inf:
            clips.append(event.value)
    return clips
