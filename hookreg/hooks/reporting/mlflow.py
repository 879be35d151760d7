"""Sends the run's config, numbers, media and incidents to MLflow, by way of a helper process."""

from __future__ import annotations

import base64
import contextvars
import hashlib
import importlib.util
import json
import re
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import PositiveFloat

from hookreg._internal import mlflow_uploader
from hookreg._internal.jsonl import jsonable, read_json, write_json
from hookreg._internal.keys import leaves
from hookreg._internal.log import log
from hookreg._internal.media import Media
from hookreg._internal.secrets import mask_text
from hookreg.core.config_record import short_digest
from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.hooks.trackers import RemoteTracker

_OPEN_RUN = "mlflow.json"  # in the run folder until the launch ends, so a kill leaves it there


@register_hook("mlflow")
class MLflow(RemoteTracker):
    """Logs the config, metrics, media and incidents to MLflow.

    MLflow takes any option that is left out from its own environment variables.

    Config:
        wait_seconds: How long the end of the run waits for what is still unsent.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        wait_seconds: PositiveFloat = 30,
    ) -> None:
        if importlib.util.find_spec("mlflow") is None:
            raise ConfigError("The hook mlflow needs the client: pip install mlflow-skinny")
        super().__init__()
        self.options = {"tracking_uri": tracking_uri, "experiment": experiment}
        self.options["run_name"] = run_name
        self.wait_seconds = wait_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent: list[Any] = []  # messages from before the run has begun
        self._owners: dict[str, str] = {}  # of each name in MLflow, the name that it stands for

    def on_start(self, task: Task) -> None:
        config = jsonable(task.settings.record.config)
        self._choose_id(task, config)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", mlflow_uploader.__file__],
                bufsize=0,  # a forked worker must not inherit half a message
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            log.warning("MLflow: The process that uploads could not be started: %s", error)
            return
        relay = _relay_warnings, self._process.stdout
        self._relay = threading.Thread(target=contextvars.copy_context().run, args=relay)
        self._relay.daemon = True
        self._relay.start()
        params = {self._valid(key): str(value) for key, value in leaves(config)}
        self._unsent[:0] = [{"key": self.run_id, **self.options}, ["begin"], ["params", params]]
        self._post("tags", {"hookreg.folder": str(task.checkpoint_folder.resolve())})

    def _choose_id(self, task: Task, config: dict[str, Any]) -> None:
        if task.settings.test_only:  # or a later evaluation would pass for this run's result
            self.run_id = uuid.uuid4().hex
            return
        super().on_start(task)
        # A run that was killed before its first checkpoint starts again with no state.
        path, settings = task.checkpoint_folder / _OPEN_RUN, config | {"CHECKPOINT": None}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        if task.run_state.progress.is_new_run and isinstance(killed := read_json(path), dict):
            self.run_id = killed.get(digest, self.run_id)
        write_json(path, {digest: self.run_id})

    def send(self, task: Task, values: Mapping[str, Any]) -> None:
        when = int(1000 * time.time()), task.iteration
        self._post("metrics", *((self._valid(name), float(x), *when) for name, x in values.items()))

    def write_media(self, task: Task, media: Media) -> None:
        name = self._valid(media.name.encode("ascii", "replace").decode())
        if media.text is None:
            self._post("image", name, base64.b64encode(media.png()).decode(), task.iteration)
        else:
            path = f"text/{name}/{task.iteration}-{short_digest(media.text)}.txt"
            self._post("text", path, media.text)

    def on_incident(self, task: Task, incident: Incident) -> None:
        self.count_incident(task, incident.kind)
        self._post("tags", {"last_incident": mask_text(str(incident))})

    def _valid(self, name: str) -> str:
        """Return the name with `_` for what MLflow refuses, and a suffix if that name is taken."""
        parts = re.sub(r"[^\w./ -]|\.\.", "_", name[:200]).split("/")
        valid = "/".join("_" if part in ("", ".") else part for part in parts)
        is_own = self._owners.setdefault(valid, name) == name
        return valid if is_own else f"{valid}_{short_digest(name)}"

    def _post(self, *message: Any) -> None:
        self._unsent.append(message)
        if self._process is not None and self._process.stdin is not None:
            data, self._unsent = "".join(json.dumps(x) + "\n" for x in self._unsent).encode(), []
            with suppress(OSError):  # if the process has died, the run's end says so
                while data:
                    data = data[self._process.stdin.write(data) :]

    def on_end(self, task: Task) -> None:
        self._finish(task, "FINISHED")

    def on_exception(self, task: Task, error: BaseException) -> None:
        self._finish(task, "FAILED" if isinstance(error, Exception) else "KILLED")

    def _finish(self, task: Task, status: str) -> None:
        self._post("finish", status)
        process, self._process = self._process, None
        if process is None:
            return
        if not task.settings.test_only:
            with suppress(OSError):
                (task.checkpoint_folder / _OPEN_RUN).unlink()
        with process:
            try:
                self._relay.join(self.wait_seconds)  # it ends with the process
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0 if self._relay.is_alive() else 1)
            finally:
                process.kill()
                self._relay.join(1)
        if process.returncode:
            log.warning("MLflow: Not all was sent. %s has the full record.", task.checkpoint_folder)


def _relay_warnings(lines: Iterable[bytes]) -> None:
    for line in lines:
        log.warning("MLflow: %.400s", mask_text(line.decode(errors="replace").strip()))
