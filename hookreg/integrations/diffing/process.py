"""Recording a process that descends from `hookreg diff`, and holding it until that ends it."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hookreg._internal.files import replacing, write_file
from hookreg.explain.diff.recording import RankRecording, rank_file
from hookreg.integrations.diffing.recorder import Recorder
from hookreg.integrations.diffing.settings import of_environment
from hookreg.integrations.hosting import at_process_end


class RecordedProcess:
    """Writes this process's recording once it is complete, or when the process ends."""

    def __init__(self, settings: dict[str, Any], seeds: Any, loads: Iterable[Any]) -> None:
        self._settings, self._seeds, self._pid = settings, seeds, os.getpid()
        self._recorder = Recorder(settings["first"], settings["last"], self._write_and_wait)
        self._folder, self._is_written = Path(settings["folder"]), False
        self._recorder.script.note_early_loads(loads)
        os.register_at_fork(after_in_child=self._recorder.hooks.close)
        at_process_end(self._end)

    def _write_and_wait(self, problem: str | None) -> None:
        """Write the recording, and run no more of the script: its handlers might save a model."""
        if problem is None:
            self._write(is_complete=True)
        else:
            write_file(self._folder / "refused", problem)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        while psutil.pid_exists(self._settings["pid"]):
            time.sleep(0.2)
        os.kill(self._pid, signal.SIGKILL)

    def _end(self) -> None:
        if os.getpid() == self._pid and not self._is_written:
            self._recorder.hooks.close()
            self._recorder.close_update()
            if self._recorder.updates or self._recorder.earlier:
                self._write(is_complete=False)

    def _write(self, *, is_complete: bool) -> None:
        recorder, folder, self._is_written = self._recorder, self._folder, True
        rank, ranks = recorder.place
        recording = RankRecording(
            rank=rank,
            ranks=ranks,
            command=self._settings["command"],
            environment=of_environment(recorder.device),
            unseeded=self._seeds.unseeded(),
            is_seeded=self._settings["seeds"],
            earlier=recorder.earlier,
            updates=recorder.updates,
        )
        with suppress(FileExistsError):  # another process of the command has trained first
            (folder / f"claim{rank}").mkdir()
            with replacing(rank_file(folder, rank)) as file:
                file.write(recording.model_dump_json().encode())
            if is_complete:
                (folder / f"done{rank}-of-{ranks}").touch()
