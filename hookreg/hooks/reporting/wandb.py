"""Sends the run's numbers and incidents to Weights & Biases, all against the iteration."""

from __future__ import annotations

import html
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from hookreg._internal import rng
from hookreg._internal.jsonl import jsonable
from hookreg._internal.log import log
from hookreg._internal.media import Media
from hookreg._internal.secrets import mask_arguments
from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.hooks.trackers import RemoteTracker


@contextmanager
def _masked_arguments() -> Iterator[None]:
    """Mask `sys.argv` for a while, because W&B uploads it with each run."""
    arguments, sys.argv = sys.argv, mask_arguments(sys.argv)
    try:
        yield
    finally:
        sys.argv = arguments


@register_hook("wandb")
class Wandb(RemoteTracker):
    """Logs metrics, media and incidents to Weights & Biases.

    W&B takes any option that is left out from its own environment variables and settings.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        run_name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise ConfigError("The hook wandb needs the client: pip install wandb")
        super().__init__()
        self.options = {"project": project, "entity": entity, "name": run_name, "group": group}
        self.options |= {"tags": list(tags) or None, "mode": mode}  # type: ignore[dict-item]
        self._run: Any = None
        self._media: list[Media] = []  # logged before the run has begun

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        with rng.preserved(task.device), _masked_arguments():
            wandb = importlib.import_module("wandb")
            try:
                self._run = wandb.init(
                    **self.options,
                    id=self.run_id,
                    resume="allow" if task.iteration else None,
                    dir=task.checkpoint_folder,
                    config=jsonable(task.settings.record.config),
                    reinit="create_new",  # a run of the user's own is left alone
                )
            except wandb.Error as error:
                raise ConfigError(f"HOOKS.{self.name}: {error}") from error
        # W&B's own step cannot go back, as a resumed or rolled-back run does.
        self._run.define_metric("*", step_metric="iteration")
        while self._media:
            self.write_media(task, self._media.pop(0))

    def write_media(self, task: Task, media: Media) -> None:
        if self._run is None:
            self._media.append(media)
            return
        with rng.preserved():
            wandb = importlib.import_module("wandb")
            if media.pixels is None:
                shown = wandb.Html(f"<pre>{html.escape(jsonable(media.text))}</pre>")
            else:
                shown = wandb.Image(media.pixels.numpy())
            self.send(task, {f"media/{media.name}": shown})

    def on_incident(self, task: Task, incident: Incident) -> None:
        self.count_incident(task, incident.kind)
        if self._run is not None:
            self._run.summary["last_incident"] = jsonable(str(incident))

    def send(self, task: Task, values: Mapping[str, Any]) -> None:
        try:
            if self._run is not None:
                self._run.log({**values, "iteration": task.iteration})
        except Exception as error:  # a tracker is not worth the run
            log.warning("W&B did not take iteration %d: %.200r", task.iteration, error)

    def on_end(self, task: Task) -> None:
        self._finish(0)

    def on_exception(self, task: Task, error: BaseException) -> None:
        self._finish(1)

    def _finish(self, exit_code: int) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(exit_code=exit_code)
