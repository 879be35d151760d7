"""A program that reads a run's messages from standard input, and sends them to MLflow.

It is a process of its own because MLflow's client blocks on a server that hangs, takes its time
limits only from the environment, and draws from `random` when it retries. It imports nothing of
hookreg's, so that it needs no torch.

Each line of the input is a JSON list: the name of a method of `Uploader`, and its arguments. The
first line has the constructor's keywords. Each line of the output is a warning.
"""

from __future__ import annotations

import base64
import io
import json
import os
import signal
import sys
import threading
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_MAX_WAITING_BYTES = 256 << 20
_RETRY_SECONDS = 5
_MAX_TEXT = 5000  # the limit of a tag's value in MLflow 2, and below that of a param
_warned: set[str] = set()


def warn_once(message: str, error: Exception | None = None) -> None:
    if message not in _warned:
        _warned.add(message)
        detail = "" if error is None else f" {type(error).__name__}: {error}"
        with suppress(OSError):  # the run may have been killed
            os.write(1, " ".join(f"{message}{detail}".split()).encode(errors="replace") + b"\n")


class Inbox:
    """Reads standard input in a thread, so that the training process never waits to write."""

    def __init__(self) -> None:
        self.is_closed = threading.Event()
        self._lines: deque[bytes] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        last = b'["finish", null]'
        for line in sys.stdin.buffer:
            if not line.endswith(b"\n"):  # cut short by a kill
                break
            if line.startswith(b'["finish"'):
                last = line
                break
            if self._bytes > _MAX_WAITING_BYTES:
                warn_once("Too much is waiting to be sent, so some values are left out.")
            else:
                self._add(line)
        self.is_closed.set()
        self._add(last)

    def _add(self, line: bytes) -> None:
        with self._changed:
            self._lines.append(line)
            self._bytes += len(line)
            self._changed.notify()

    def take(self) -> Any:
        """Wait for the next message. Up to 100 messages of metrics in a row are joined into one."""
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            lines = [self._lines.popleft()]
            while self._lines and len(lines) < 100 and _are_metrics(lines[0], self._lines[0]):
                lines.append(self._lines.popleft())
            self._bytes -= sum(map(len, lines))
        first, *others = map(json.loads, lines)
        return [*first, *(x for other in others for x in other[1:])] if others else first


def _are_metrics(*lines: bytes) -> bool:
    return all(line.startswith(b'["metrics"') for line in lines)


@dataclass
class Uploader:
    """Writes to the MLflow run whose tag `hookreg.id` is `key`, and creates that run if need be."""

    key: str
    tracking_uri: str | None
    experiment: str | None
    run_name: str | None

    def __post_init__(self) -> None:
        self._launch = uuid.uuid4().hex
        self._run_id = os.environ.get("MLFLOW_RUN_ID")

    def connect(self) -> None:
        """Find or create the run. Raise if the server does not answer."""
        from mlflow import MlflowClient

        self._client = client = MlflowClient(self.tracking_uri)
        if not self._run_id:
            experiment = self._experiment_id()
            found = client.search_runs([experiment], f"tags.`hookreg.id` = '{self.key}'")
            own = {"tags": {"hookreg.id": self.key}, "run_name": self.run_name}
            self._run_id = (found[0] if found else client.create_run(experiment, **own)).info.run_id
        self._run = client.get_run(self._run_id)

    def _experiment_id(self) -> Any:
        if not (name := self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if (found := self._client.get_experiment_by_name(name)) is None:
            with suppress(Exception):  # another job of a sweep may have been quicker
                self._client.create_experiment(name)
            found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def begin(self) -> None:
        self._client.update_run(self._run_id, "RUNNING", self.run_name)
        self.tags({"hookreg.launch": self._launch})

    def params(self, config: dict[str, str]) -> None:
        """Log the config. A param cannot change, so a new value goes in the tag `changed.<key>`."""
        from mlflow.entities import Param

        old, config = self._run.data, {key: _fitted(x) for key, x in config.items()}
        new = [Param(key, value) for key, value in config.items() if key not in old.params]
        self._client.log_batch(self._run_id, params=new, synchronous=True)
        changed = {
            f"changed.{key}": value
            for key, value in config.items()
            if old.tags.get(f"changed.{key}", old.params.get(key, value)) != value
        }
        self.tags(changed)

    def tags(self, values: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        tags = [RunTag(name, _fitted(value)) for name, value in values.items()]
        self._client.log_batch(self._run_id, tags=tags, synchronous=True)

    def metrics(self, *rows: tuple[str, float, int, int]) -> None:
        """Log rows of a name, a value, a time in milliseconds and a step."""
        from mlflow.entities import Metric

        self._client.log_batch(self._run_id, [Metric(*row) for row in rows], synchronous=True)

    def image(self, name: str, png: str, step: int) -> None:
        from PIL import Image

        image = Image.open(io.BytesIO(base64.b64decode(png)))
        self._client.log_image(self._run_id, image, key=name, step=step, synchronous=True)

    def text(self, path: str, text: str) -> None:
        self._client.log_text(self._run_id, text.encode(errors="backslashreplace").decode(), path)

    def finish(self, status: str | None) -> None:
        """Set the run's final status, which is None if the training process was killed."""
        tags = self._client.get_run(self._run_id).data.tags
        if status or tags.get("hookreg.launch") == self._launch:  # else it has been resumed since
            self._client.set_terminated(self._run_id, status or "KILLED")


def _fitted(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[:_MAX_TEXT]


def _wait_for_server(uploader: Uploader, inbox: Inbox) -> None:
    """Connect, and try again for as long as the training goes on. After that, exit."""
    while True:
        try:
            return uploader.connect()
        except Exception as error:
            warn_once("The tracking server cannot be used, so values wait until it can.", error)
            if inbox.is_closed.is_set():
                sys.exit(1)
            inbox.is_closed.wait(_RETRY_SECONDS)


def main() -> None:
    # A scheduler signals every process of a job, and the run still has its end to report.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    sys.stdout = sys.stderr  # for what MLflow prints
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    inbox = Inbox()
    uploader, method = Uploader(**inbox.take()), None
    _wait_for_server(uploader, inbox)
    while method != "finish":
        method, *arguments = inbox.take()
        # A message is given up only if it fails again and again while the server answers.
        for is_last_try in (False, False, True):
            try:
                getattr(uploader, method)(*arguments)
                break
            except Exception as error:
                _wait_for_server(uploader, inbox)
                if is_last_try:
                    warn_once(f"A request was refused ({method}).", error)


if __name__ == "__main__":
    main()
