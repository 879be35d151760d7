"""Following where one rank of a watched script waits for the others."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from hookreg._internal import torch_internals
from hookreg._internal.trees import tensors_in
from hookreg.explain.hangs.hangs import frames_of
from hookreg.explain.ranks import whereabouts
from hookreg.explain.ranks.last_words import LastWords
from hookreg.explain.ranks.records import Collective, Status


class RankPlaces:
    """Tells where the thread that constructs it is: in a backward pass, a collective or the script.

    Before each wait it writes that to `last_words()`, in case the rank dies there. `counted` adds
    the rank's counts of steps and batches to a status.
    """

    def __init__(
        self, counted: Callable[[Status], Status], last_words: Callable[[], LastWords | None]
    ) -> None:
        self.thread = threading.get_ident()
        self._counted, self._last_words = counted, last_words
        self._backward_line = ""  # of the latest backward pass
        self._backward_began = self._backward_ended = math.inf

    def before_backward(self) -> None:
        self._backward_line = whereabouts.users_code(frames_of(self.thread))
        self._backward_began, self._backward_ended = time.time(), -math.inf
        status = Status(is_waiting=True, place="backward", line=self._backward_line)
        self._write(status, dist.group.WORLD)

    def after_backward(self) -> None:
        self._backward_ended = time.time()

    def before_collective(self, name: str, args: tuple[Any, ...], _: object) -> None:
        """Hear a call of a process group's method, whose first argument is the group."""
        if threading.get_ident() != self.thread or torch_internals.backward_pass_id() is not None:
            return
        frames, given = frames_of(self.thread), tensors_in(args[1:3])[-1:]
        sizes = "".join(f"{list(x.shape)!s:.100}" for x in given if not x.is_nested)
        group = f"{args[0].group_name:.100}"
        collective = Collective(name=name, sizes=sizes, group=group, number=0, timeout=0)
        place, line = whereabouts.caller_of_collective(frames) or "", whereabouts.users_code(frames)
        self._write(Status(is_waiting=True, collective=collective, place=place, line=line), args[0])

    def _write(self, status: Status, group: Any) -> None:
        if (words := self._last_words()) is not None and group is not None:
            turn = f"{group.group_name}/{torch_internals.collectives_begun(group)}"
            words.write(self._counted(status), turn)

    def status_at(self, frames: whereabouts.Frames, *, has_failed: bool = False) -> Status:
        """Return the status of a rank whose stack, or whose error's traceback, has these frames."""
        collective = whereabouts.pending_collective(or_last=has_failed)
        caller, place = whereabouts.caller_of_collective(frames), whereabouts.place_of(frames)
        is_waiting = collective is not None or place == whereabouts.WAITING
        if is_waiting:
            place = caller or ("" if place == whereabouts.WAITING and collective else place)
        line = whereabouts.users_code(frames)
        # On a device, a rank runs on from its backward pass until it next reads a result.
        if collective and self._backward_began <= collective.began <= self._backward_ended:
            place, line = "backward", self._backward_line
        return self._counted(
            Status(is_waiting=is_waiting, collective=collective, place=place, line=line)
        )
