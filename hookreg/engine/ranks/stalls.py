"""Telling from the ranks' stacks whether the job has stalled, and which rank is behind."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch.distributed as dist

from hookreg.core.incident import Incident
from hookreg.core.task import Task

_WAITING_MODULES = (
    "torch.distributed.",
    "hookreg.core.collectives",
    "hookreg.engine.ranks.agreement",
)
_CHECKPOINT = "a checkpoint"
# By the qualified name of a function on the stack. The innermost counts.
_PLACES = {
    "Feed.take": "the loader",
    "forward": "the forward pass",
    "_loss": "the loss",
    "GuardedUpdate.backward": "backward",
    "GuardedUpdate.apply": "the optimizer's step",
    "Tally.results": "the meters",
    "CheckpointKeeper.save": _CHECKPOINT,
    "CheckpointKeeper.wait_for_files": _CHECKPOINT,
    "CheckpointKeeper.load": _CHECKPOINT,
}


@dataclass(frozen=True)
class Sighting:
    tick: int
    position: list[int]  # phase, batches, and whether the gradients are on their way
    collectives: int  # how many the default group has begun
    iteration: int
    is_training: bool
    place: str
    is_waiting: bool  # for other ranks
    stack: list[str]

    @property
    def progress(self) -> tuple[object, ...]:
        return self.position, self.collectives, self.place, self.is_waiting


def sight(task: Task, thread: int, tick: int) -> Sighting:
    frames = list(traceback.walk_stack(sys._current_frames()[thread]))
    own = [frame for frame, _ in frames if _module(frame).startswith("hookreg.engine")]
    place = next(filter(None, map(_place, own)), "the engine, between steps")
    is_reducing = any(getattr(f.f_locals.get("self"), "is_reducing", False) for f in own[:2])
    in_collective = any(_module(frame).startswith(_WAITING_MODULES) for frame, _ in frames[:3])
    stack = traceback.StackSummary.extract(iter(frames), limit=40)
    group: Any = dist.group.WORLD
    return Sighting(
        tick=tick,
        position=[task.phase_idx, task.batches, is_reducing],
        collectives=group._get_sequence_number_for_group(),
        iteration=task.iteration,
        is_training=task.train,
        place=place,
        is_waiting=is_reducing or in_collective,
        stack=[f"{x.filename}:{x.lineno} in {x.name}: {x.line}" for x in reversed(stack)],
    )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _place(frame: FrameType) -> str | None:
    if frame.f_code.co_qualname == "Dispatcher.fire" and "hook" in frame.f_locals:
        return f"the hook {frame.f_locals['hook'].name}, {frame.f_locals['event']}"
    return _PLACES.get(frame.f_code.co_qualname)


class StallJudge:
    """A stall is a rank that has waited for the timeout, while no rank has got any further.

    If none is waiting, all are busy with something long, such as compiling. Times are this rank's
    own, because the nodes' clocks may differ.
    """

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self._since: dict[object, tuple[object, float]] = {}

    def _unchanged_for(self, key: object, value: object) -> float:
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, time.monotonic()
        return time.monotonic() - self._since[key][1]

    def is_held_up(self, own: Sighting) -> bool:
        return self._unchanged_for("own", own.progress) > 0.01 and own.is_waiting

    def verdict(self, ranks: Sequence[Sighting | None]) -> Incident | None:
        idle = [self._unchanged_for(("at", n), x and x.progress) for n, x in enumerate(ranks)]
        silence = [self._unchanged_for(("tick", n), x and x.tick) for n, x in enumerate(ranks)]
        heard = {n: x for n, x in enumerate(ranks) if x and silence[n] < self.timeout / 2}
        are_all_waiting = len(heard) == len(ranks) and all(x.is_waiting for x in heard.values())
        saving = [x for x in heard.values() if x.place == _CHECKPOINT]
        is_saving = len(saving) == len(ranks) and not are_all_waiting
        if min(idle) < self.timeout or is_saving:
            return None

        # A rank that does not answer; else one that holds the others up; else the least advanced.
        def lag(rank: int) -> tuple[object, ...]:
            return (
                (True, heard[rank].is_waiting, heard[rank].position) if rank in heard else (False,)
            )

        behind = min(range(len(ranks)), key=lag)
        lines = [f"rank {behind} has made no progress for {self.timeout:g} s (DDP.stall_timeout)."]
        lines += [_describe(rank, ranks[rank], rank in heard) for rank in range(len(ranks))]
        if are_all_waiting:
            lines.append("All are waiting, so they have called different collectives.")
        if are_all_waiting and not all(x.is_training for x in heard.values()):
            lines.append(
                "Ranks have different numbers of test batches, so those take no collectives."
            )
        if any("in _ends_objections" in call for x in heard.values() for call in x.stack):
            lines.append(
                "A hook that objects in on_backward on one rank must set rank_local = True."
            )
        if (culprit := ranks[behind]) is not None:
            lines += [f"Rank {behind}'s innermost calls:", *(f"  {x}" for x in culprit.stack[-4:])]
        lines.append("Every rank's stack is in incidents.jsonl.")
        return Incident(
            "stall",
            "\n".join(lines),
            "stop",
            rank=behind,
            iteration=heard[behind].iteration if behind in heard else None,
            details={
                "places": [x and x.place for x in ranks],
                "stacks": [x and x.stack for x in ranks],
            },
        )


def _describe(rank: int, seen: Sighting | None, answers: bool) -> str:
    if seen is None:
        return f"Rank {rank} has not started the run."
    where = f"{seen.place}, at iteration {seen.iteration}"
    if not answers:
        return f"Rank {rank} does not answer. It was last in {where}."
    return f"Rank {rank} is {'waiting for others in' if seen.is_waiting else 'in'} {where}."
