"""Saying where a script hangs, if it is not waiting for other ranks. It never ends the script."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from hookreg._internal.signals import is_unhandled
from hookreg.core.incident import Incident
from hookreg.explain.hangs import hangs
from hookreg.explain.ranks.whereabouts import LOADER, WAITING, pending_collective, place_of

_GRACE_SECONDS = 3


class StallWatch:
    """Runs a thread that reports where a watched script is when it makes no progress."""

    def __init__(
        self,
        timeout: float,
        report: Callable[[Incident], None],
        asked_at: Callable[[], float | None],
    ) -> None:
        self.progress = 0  # calls and steps
        self._timeout, self._report = timeout, report
        self._asked_at = asked_at
        self._watched = threading.get_ident()
        self._workers = hangs.WorkerStacks(can_use_signal=is_unhandled("SIGURG"))
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hookreg-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        self._workers.close()

    def _is_spoken_for(self, place: str, since: float) -> bool:
        """Return whether a report on all ranks' places explains this stall, or may yet do so."""
        if (asked := self._asked_at()) is None:
            return False
        is_early = time.monotonic() < since + self._timeout + _GRACE_SECONDS
        return is_early or asked > since or place == WAITING or pending_collective() is not None

    def _watch(self) -> None:
        seen, since, is_reported = None, 0.0, False
        while not self._done.wait(min(self._timeout / 8, 1.0)):
            frames = hangs.frames_of(self._watched)
            if not frames:  # the thread has ended
                return
            place = place_of(frames)
            # Before training, a script may well download or prepare its data for long.
            is_preparing = not self.progress and place not in (LOADER, WAITING)
            if self.progress != seen or is_preparing or hangs.is_excused(frames):
                seen, since, is_reported = self.progress, time.monotonic(), False
            elif time.monotonic() - since >= self._timeout and not is_reported:
                if place != LOADER and self._is_spoken_for(place, since):
                    del frames
                    continue
                is_reported, loading = True, self._workers if place == LOADER else None
                lines, fields = hangs.whereabouts(frames, place, loading, None)
                lines.append(hangs.STILL_WAITING)
                self._report(hangs.stall_incident(self._timeout, place, lines, fields))
            del frames  # they hold the script's tensors
