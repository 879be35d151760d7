"""A thread in each rank that passes records through torch's store, and on rank 0 to the comparer.

The training thread never uses the store, so no rank waits for another on its account.
"""

from __future__ import annotations

import math
import re
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from hookreg._internal.log import log
from hookreg.core.incident import Incident
from hookreg.explain.ranks.comparer import Comparer
from hookreg.explain.ranks.last_words import LastWords, abort_verdict, remove
from hookreg.explain.ranks.records import Facts, Status, parsed
from hookreg.explain.ranks.waits import describe_ranks, likely_cause, odd_rank

TICK = 0.25
ANSWER_SECONDS = 1.0  # that ranks have to say where they are
_BEFORE_TORCH = 0.7  # of torch's own timeout


class Rank(Protocol):
    """What the exchange needs of the process that it runs in."""

    may_abort: bool  # as gloo makes it when the ranks' collectives do not match

    @property
    def version(self) -> int: ...  # of its facts

    def facts(self) -> Facts: ...

    def status(self) -> Status: ...

    def idle_seconds(self) -> float: ...

    def report(self, incident: Incident) -> None: ...

    def run_folder(self) -> Path: ...

    def hear(self, incidents: list[Incident]) -> None: ...

    def notice(self, text: str) -> None: ...


def stall_verdict(ranks: Mapping[int, Status | None], seconds: float) -> Incident:
    """Return the incident for ranks that have waited for this long."""
    lines = [f"the ranks have made no progress for {seconds:.3g} s.", *describe_ranks(ranks)]
    lines += likely_cause(ranks)
    return Incident("stall", "\n".join(lines), rank=odd_rank(ranks))


class Exchange:
    """Publishes one rank's records until `close`. Any error of the store ends it in silence."""

    def __init__(
        self, own: Rank, store: Any, place: tuple[int, int], timeout: float, ends_with_rank_0: bool
    ) -> None:
        self._own, self._store, self._timeout = own, store, timeout
        self._rank, self._ranks = place
        # torch prints a trace for each request to a store that has gone, so rank 0 gives notice.
        self._ends_with_rank_0 = ends_with_rank_0
        self._last_of_rank_0: Status | None = None
        self._version = self._asked = self._comparisons = self._news = self._incidents = 0
        self._compared_at = self._next_look = 0.0
        self._has_spoken = False
        self.asked_at = -math.inf  # when a rank last asked where all are
        self._kinds: set[str] = set()
        self.last_words: LastWords | None = None
        self._comparer: Comparer | None = None
        self._last_work: Callable[[], None] | None = None
        self._thread = threading.Thread(target=self._run, name="hookreg-ranks", daemon=True)
        self._wake = threading.Event()
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def wake(self) -> None:
        """Have new facts published at once."""
        self._wake.set()

    def close(self, last: Status, *, asks: bool = False) -> Mapping[int, Status | None]:
        """Publish a last status, and end. With `asks`, return where all the ranks are.

        The result is empty if another rank, or an earlier verdict, has spoken for them.
        """
        answers: dict[int, Status | None] = {}
        words = self.last_words
        death = abort_verdict(words.folder) if asks and words else None
        is_spoken_for = words is not None and words.is_spoken_for()

        def work() -> None:
            self._set("status", last)
            if asks and self._claim() and not is_spoken_for:
                if death is None:
                    answers.update(self._ask() | {self._rank: last})
                else:
                    self._own.report(death)
            if self._rank == 0:
                self._compare()
            if self._rank == 0 and self._ends_with_rank_0:
                self._store.set("over", "")
                time.sleep(2 * TICK)

        self._last_work = work
        self._wake.set()
        self._thread.join(3 * ANSWER_SECONDS + self._ranks / 200)
        if self.last_words is not None:
            self.last_words.close()
        if self._rank == 0 and words is not None:
            remove(words.folder)
        if asks and not (answers or death) and self._last_of_rank_0 and self._rank == 1:
            return {0: self._last_of_rank_0, 1: last}
        return dict(answers)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # which a script may have reset
        try:
            self._begin()
            while True:
                self._wake.wait(TICK)
                self._wake.clear()
                work = self._last_work
                if self._ends_with_rank_0 and self._rank and self._store.check(["over"]):
                    self._last_of_rank_0 = self._status_of(0)
                    return None
                if (version := self._own.version) != self._version:
                    self._version, self._comparisons = version, 2
                    self._publish(self._own.facts())
                if work is not None:
                    return work()
                self._tick()
        except Exception as error:  # the store may have gone with its rank
            log.debug("The ranks' records are no longer exchanged: %.300r", error)
        finally:
            self._store = None
            if self._comparer is not None:
                self._comparer.close()

    def _begin(self) -> None:
        job = re.sub(r"\W", "", self._store.compare_set("job", "", uuid.uuid4().hex).decode())
        folder = Path(tempfile.gettempdir(), f"hookreg-ranks-{job:.32}")
        with suppress(OSError):
            self.last_words = LastWords(folder, self._rank) if self._own.may_abort else None
        with suppress(OSError):
            self._comparer = None if self._rank else Comparer(folder, self._own.run_folder())

    def _publish(self, facts: Facts) -> None:
        self._set("facts", facts)
        if len(facts.incidents) > self._incidents:  # which rank 0 is to copy
            self._incidents = len(facts.incidents)
            self._store.set(f"news/{self._store.add('news', 1) - 1}", "")

    def _tick(self) -> None:
        self._answer()
        now, idle = time.monotonic(), self._own.idle_seconds()
        # Twice, since the other ranks may be a little behind.
        if self._rank == 0 and self._store.check([f"news/{self._news}"]):
            self._news, self._comparisons, self._compared_at = self._news + 1, 1, -math.inf
        if self._rank == 0 and self._comparisons and now > self._compared_at + 1 + self._ranks / 20:
            self._comparisons, self._compared_at = self._comparisons - 1, now
            self._compare()
        if idle < min(1.0, self._timeout / 2):
            self._next_look = 0.0
            if self._has_spoken:
                self._release()
        elif idle >= self._next_look:
            self._look_for_stall(idle)

    def _answer(self) -> None:
        key = f"question/{self._asked}"
        if self._store.check([key]):
            self._asked, self.asked_at = self._asked + 1, time.monotonic()
            self._set("status", self._own.status().model_copy(update={"tick": self._asked}))

    def _ask(self) -> dict[int, Status | None]:
        """Return each rank's status, or None for a rank that is running and does not answer."""
        while self._store.check([f"question/{self._asked}"]):
            self._asked += 1
        self._store.set(f"question/{self._asked}", "")
        self._asked += 1
        answers: dict[int, Status | None] = dict.fromkeys(range(self._ranks))
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            silent = [rank for rank, x in answers.items() if x is None and rank != self._rank]
            if not silent or time.monotonic() > deadline:
                return answers
            time.sleep(0.05)
            for rank in silent:
                status = self._status_of(rank)
                if status and (status.tick >= self._asked or status.state != "running"):
                    answers[rank] = status

    def _look_for_stall(self, idle: float) -> None:
        own, limit = self._own.status(), self._timeout
        if own.collective:
            limit = min(limit, _BEFORE_TORCH * own.collective.timeout)
        self._next_look = limit if idle < limit else idle + limit
        if idle < limit or not own.is_waiting or not self._claim():
            return
        ranks = self._ask() | {self._rank: own}
        others = (x for x in ranks.values() if x is not None and x.state == "running")
        if all(x.idle >= limit / 2 for x in others):
            self._next_look, self._has_spoken, self.asked_at = math.inf, True, time.monotonic()
            self._own.report(stall_verdict(ranks, limit))
        else:
            self._release()

    def _claim(self) -> bool:
        """Return whether this rank is the one to speak for all, until it makes progress again."""
        mark = str(self._rank)
        return (
            not self._has_spoken and self._store.compare_set("speaker", "", mark).decode() == mark
        )

    def _release(self) -> None:
        self._has_spoken = False
        self._store.compare_set("speaker", str(self._rank), "")

    def _compare(self) -> None:
        records = [self._get(f"facts/{rank}") for rank in range(self._ranks)]
        comparer, folder = self._comparer, self._own.run_folder()
        if comparer is None or (answer := comparer.compare(records, folder)) is None:
            self._own.notice("the ranks are no longer compared: the process for that has ended.")
            return
        self._own.hear(answer.own)
        for incident in answer.joint:
            if incident.kind not in self._kinds:
                self._kinds.add(incident.kind)
                self._own.report(incident)

    def _set(self, name: str, record: Status | Facts) -> None:
        self._store.set(f"{name}/{self._rank}", record.model_dump_json(exclude_defaults=True))

    def _get(self, key: str) -> bytes:
        return bytes(self._store.get(key)) if self._store.check([key]) else b""

    def _status_of(self, rank: int) -> Status | None:
        return parsed(Status, self._get(f"status/{rank}"))
