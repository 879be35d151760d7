"""Telling from where the ranks are whether the job has stalled, and which rank is behind."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hookreg._internal import torch_internals
from hookreg.core.incident import Incident
from hookreg.core.sections import CHECKPOINT
from hookreg.core.task import Task
from hookreg.distributed.flags import SyncPoint
from hookreg.explain.hangs.hangs import format_stack, frames_of, is_reading_device
from hookreg.explain.ranks import waits
from hookreg.explain.ranks.records import Status
from hookreg.explain.ranks.whereabouts import pending_collective, users_code

_TORCH_DISTRIBUTED = str(Path(dist.__file__).parent)


@dataclass(frozen=True)
class RankStatus:
    """Says where one rank is in the run. Each rank's watchdog publishes it to the others."""

    tick: int
    position: list[int]  # phase, batches, and whether the gradients are on their way
    collectives: int  # how many the default group has begun
    iteration: int
    is_training: bool
    place: str
    is_waiting: bool  # for other ranks
    waiting_at: int  # the SyncPoint, if any
    stack: list[str]
    whereabouts: list[str]  # once it has been stuck for a while, and not waiting for others
    line: str = ""  # the user's innermost
    collective: dict[str, Any] | None = None  # once it has waited for a while

    @property
    def progress(self) -> tuple[object, ...]:
        return self.position, self.collectives, self.place, self.is_waiting


def status_of(
    task: Task, thread: int, tick: int, whereabouts: list[str], *, is_late: bool = False
) -> RankStatus:
    stack = format_stack(frames := frames_of(thread))
    # The engine says when it waits. Users' own collectives show only in the stack.
    in_collective = any(call.startswith(_TORCH_DISTRIBUTED) for call in stack[-3:])
    waiting_at, is_loading = task.sections.waiting_at, task.sections.current == "data"
    in_host_read = not is_loading and is_reading_device(frames)
    pending = pending_collective() if is_late else None
    return RankStatus(
        tick=tick,
        position=[task.phase_idx, task.batches, waiting_at == SyncPoint.WITH_GRADIENTS],
        collectives=torch_internals.collectives_begun(),
        iteration=task.iteration,
        is_training=task.train,
        place=task.sections.place,
        is_waiting=bool(waiting_at) or in_collective or in_host_read,
        waiting_at=waiting_at,
        stack=stack,
        whereabouts=whereabouts,
        line=users_code(frames),
        collective=None if pending is None else pending.model_dump(),
    )


class StallDetector:
    """Detects a stall: a rank has waited for the timeout, and no rank has got any further.

    If no rank is waiting, all are busy with something long, such as compiling. Times are this
    rank's own, because the nodes' clocks may differ.
    """

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self._since: dict[object, tuple[object, float]] = {}

    def _unchanged_for(self, key: object, value: object) -> float:
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = value, time.monotonic()
        return time.monotonic() - self._since[key][1]

    def is_held_up(self, own: RankStatus) -> bool:
        return self._unchanged_for("own", own.progress) > 0.01 and own.is_waiting

    def find_stall(self, ranks: Sequence[RankStatus | None]) -> Incident | None:
        idle = [self._unchanged_for(("at", n), x and x.progress) for n, x in enumerate(ranks)]
        silence = [self._unchanged_for(("tick", n), x and x.tick) for n, x in enumerate(ranks)]
        heard = {n: x for n, x in enumerate(ranks) if x and silence[n] < self.timeout / 2}
        are_all_waiting = len(heard) == len(ranks) and all(x.is_waiting for x in heard.values())
        saving = [x for x in heard.values() if x.place == CHECKPOINT]
        is_saving = len(saving) == len(ranks) and not are_all_waiting
        if min(idle) < self.timeout or is_saving:
            return None

        # A rank that does not answer; else one that holds the others up; else the least advanced.
        def lag(rank: int) -> tuple[object, ...]:
            if (own := heard.get(rank)) is None:
                return (False,)
            return True, own.is_waiting, own.position, own.collectives

        behind = min(range(len(ranks)), key=lag)
        lines = [f"rank {behind} has made no progress for {self.timeout:g} s (DDP.stall_timeout)."]
        lines += _describe([heard.get(rank) for rank in range(len(ranks))])
        if are_all_waiting:
            lines.append(
                "All are waiting, so they have called different collectives, or a device has hung."
            )
        if are_all_waiting and not all(x.is_training for x in heard.values()):
            lines.append(
                "Ranks have different numbers of test batches, so those take no collectives."
            )
        if any(x.waiting_at == SyncPoint.AFTER_BACKWARD for x in heard.values()):
            lines.append(
                "A hook that skips a step in on_backward on one rank must set rank_local = True."
            )
        if (culprit := ranks[behind]) is not None:
            calls = [f"Rank {behind}'s innermost calls:", *(f"  {x}" for x in culprit.stack[-4:])]
            lines += [f"On rank {behind}:", *culprit.whereabouts] if culprit.whereabouts else calls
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


def with_implied_waits(ranks: Sequence[RankStatus | None]) -> list[RankStatus | None]:
    """Mark each rank that has begun more collectives than another as waiting.

    On a GPU a collective returns at once, and nearly any later call may block on it.
    """
    fewest = min((rank.collectives for rank in ranks if rank), default=0)
    return [x and replace(x, is_waiting=x.is_waiting or x.collectives > fewest) for x in ranks]


def describe_ranks(ranks: Sequence[RankStatus | None]) -> list[str]:
    return ["No rank is waiting for another.", *_describe(ranks), "On rank 0:"]


def _describe(ranks: Sequence[RankStatus | None]) -> list[str]:
    def shown(x: RankStatus) -> Status:
        fields = {"place": x.place[:400], "line": x.line, "collective": x.collective}
        return Status.model_validate(fields | {"updates": x.iteration, "is_waiting": x.is_waiting})

    return waits.describe_ranks({n: None if x is None else shown(x) for n, x in enumerate(ranks)})
