"""One rank of a watched script, which tells the other ranks its progress through their store."""

from __future__ import annotations

import os
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hookreg._internal import torch_internals
from hookreg._internal.jsonl import append_line
from hookreg.core.errors import TrainingAborted, first_line
from hookreg.core.incident import Incident, Topic, define_kind
from hookreg.core.script import Use
from hookreg.explain.hangs import hangs
from hookreg.explain.ranks.exchange import Exchange
from hookreg.explain.ranks.last_words import KIND, LastWords
from hookreg.explain.ranks.records import MAX_INCIDENTS, Facts, Found, Status
from hookreg.explain.ranks.waits import describe_ranks, likely_cause, odd_rank
from hookreg.integrations.observer.entry_points import COLLECTIVES
from hookreg.integrations.observer.observer import Observer
from hookreg.integrations.observer.passes import BackwardPass
from hookreg.integrations.watching.folders import CommandFolder
from hookreg.integrations.watching.rank_facts import RankFacts
from hookreg.integrations.watching.rank_places import RankPlaces

_JOINS = count()  # of this process
_UNWRITTEN = FileNotFoundError, EOFError

define_kind(
    KIND,
    Topic.RANKS,
    "A rank has failed because the others were elsewhere: done, gone, in another collective, "
    "or not yet past a save",
    "Make all ranks take the same steps, and put a barrier between a save and a load",
    why="The job dies with an error that names neither the other rank nor the reason",
    example="if loss.isnan():\n    continue  # on one rank alone",
)


class WatchedRank:
    """Runs an `Exchange` with the other ranks for as long as the script has a process group."""

    def __init__(
        self,
        observer: Observer,
        folder: CommandFolder,
        timeout: float,
        report: Callable[[Incident], None],
        notice: Callable[[str], None],
    ) -> None:
        self._observer, self.noted = observer, RankFacts(observer)
        self._places = RankPlaces(self._counted, self._last_words)
        self.report, self.notice = report, notice
        self.listening = ExitStack()  # to the script's collectives
        self.may_abort = False
        self._folder, self._timeout = folder, timeout
        self._exchange: Exchange | None = None
        self._has_joined = False
        self._progress: object = None
        self._since = time.monotonic()
        self._copied = Counter[int]()  # how many incidents, by rank

    @property
    def is_joined(self) -> bool:
        return self._exchange is not None

    def join(self) -> None:
        """Start the exchange, if the script has a new process group of several ranks."""
        if not self._has_joined and dist.is_available() and dist.is_initialized():
            self._has_joined = True
            if dist.get_world_size() > 1 and dist.get_backend() != "fake":
                # The launcher's store outlives a restart.
                prefix = (
                    f"hookreg-watch/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_JOINS)}"
                )
                store = dist.PrefixStore(prefix, base := torch_internals.default_store())
                place = dist.get_rank(), dist.get_world_size()
                self.noted, self.may_abort = RankFacts(self._observer), dist.get_backend() != "nccl"
                self._exchange = Exchange(
                    self, store, place, self._timeout, _ends_with_rank_0(base)
                )
                if self.may_abort:
                    hear = self._places.before_collective
                    self.listening.enter_context(COLLECTIVES.listening(hear))

    def before_backward(self, each: BackwardPass) -> None:
        if self._exchange is not None:
            self.noted.note_pass(each)
            self._places.before_backward()

    def after_backward(self) -> None:
        if self._exchange is not None:
            self.noted.after_pass()
            self._places.after_backward()

    def asked_at(self) -> float | None:
        """Return when a waiting rank last asked where this one is, or None with no exchange."""
        exchange = self._exchange
        return exchange.asked_at if exchange is not None and exchange.is_alive else None

    def note_incident(self, incident: Incident) -> None:
        """Pass on an incident of this rank's own, for a rank 0 that cannot see its folder."""
        if self._exchange is not None and len(self.noted.record.incidents) < MAX_INCIDENTS:
            fields = incident.record() | {"message": incident.message[:2000]}
            self.noted.record.incidents.append(Found.model_validate({"iteration": 0} | fields))
            self.noted.version += 1
            self._exchange.wake()

    def leave(self, error: BaseException | None = None) -> Incident | None:
        """Leave the exchange, and return what the other ranks have to do with an error."""
        exchange, self._exchange, self._has_joined = self._exchange, None, False
        self.listening.close()
        if exchange is None:
            return None
        self.noted.record.is_over, self.noted.version = True, self.noted.version + 1
        if not isinstance(error, Exception) or isinstance(error, TrainingAborted):
            exchange.close(self._counted(Status(state="ended")))
            return None
        is_lost = torch_internals.has_lost_a_rank(error)
        frames = list(traceback.walk_tb(error.__traceback__))
        own = self._places.status_at(frames, has_failed=is_lost)
        own.state, own.error, own.is_waiting = "failed", first_line(error)[:300], is_lost
        is_load = (
            isinstance(error, _UNWRITTEN) and re.search(r"\bload(_\w+)?\(", own.line) is not None
        )
        is_load &= own.place == "the script"
        ranks = exchange.close(own, asks=is_lost or is_load)
        if is_lost and ranks:
            lines = [
                "a collective has failed, because the ranks are apart.",
                *describe_ranks(ranks),
                *likely_cause(ranks),
            ]
            return Incident(KIND, "\n".join(lines), rank=odd_rank(ranks))
        if (first := ranks.get(0)) is not None and first.state == "running" and is_load:
            what = (
                f"rank {dist.get_rank()} cannot read a file, at {own.line}\nRank 0 has met no such "
                f"error, and is at {first.line}\nIf rank 0 writes that file, it has not yet: put a "
                "dist.barrier() between the save and the load."
            )
            return Incident(KIND, what)
        return None

    # What the exchange's thread calls.

    @property
    def version(self) -> int:
        return self.noted.version

    def facts(self) -> Facts:
        record = self.noted.record
        return record.model_copy(update={"steps": record.steps[:], "samples": dict(record.samples)})

    def idle_seconds(self) -> float:
        script = self._observer.script.record
        progress = script.calls, self._observer.event_count, torch_internals.collectives_begun()
        if progress != self._progress:
            self._progress, self._since = progress, time.monotonic()
        return time.monotonic() - self._since

    def status(self) -> Status:
        frames = hangs.frames_of(self._places.thread)
        status = self._places.status_at(frames)
        status.idle = 0.0 if hangs.is_excused(frames) else self.idle_seconds()
        return status

    def run_folder(self) -> Path:
        return self._folder.path

    def hear(self, incidents: list[Incident]) -> None:
        """Copy the incidents of the ranks whose folders are on other disks."""
        counts = Counter[int]()
        for incident in incidents:
            counts[rank := incident.rank or 0] += 1
            if rank and counts[rank] > self._copied[rank] and not self._folder.has_rank(rank):
                self._copied[rank] = counts[rank]
                with suppress(OSError):
                    (folder := self._folder.path / f"rank{rank}").mkdir(parents=True, exist_ok=True)
                    (folder / "log.txt").touch()
                    append_line(folder / "incidents.jsonl", incident.record())

    def _last_words(self) -> LastWords | None:
        return None if self._exchange is None else self._exchange.last_words

    def _counted(self, status: Status) -> Status:
        script = self._observer.script.record
        status.updates, status.backwards = script.updates, script.backwards
        status.forwards = sum(x.uses[Use(True, True)] for x in script.models if x.backwards)
        status.skipped = self.noted.skipped
        status.batches, status.epochs = self.noted.batches, self.noted.epochs
        return status


def _ends_with_rank_0(store: Any) -> bool:
    """Return whether rank 0 serves a store, and neither a launcher nor a file holds it."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return isinstance(store, dist.TCPStore) and not is_launchers
