"""The callbacks through which `Observer` reports a training loop's calls and events."""

from __future__ import annotations

from typing import Any

from torch import nn

from hookreg._internal.log import log
from hookreg.integrations.observer.models import Invocation, Model


class Listener:
    """Receives an observer's callbacks about a training loop. The base class ignores them all."""

    def accepts(self, model: nn.Module) -> bool:
        """Return whether to observe a module that the script calls for the first time."""
        return False

    def before_call(self, model: Model) -> None:
        """Prepare for a call of a model or of a part of it."""

    def on_call(self, invocation: Invocation, line: str) -> None:
        """Handle the arguments of a call that is about to run, from a line given as file:number."""

    def after_call(self, invocation: Invocation, output: Any) -> None:
        """Handle the output of a model's call."""

    def on_evaluation(self, invocation: Invocation) -> None:
        """Handle an evaluation call on a loaded batch: one without gradients or in eval mode."""

    def on_scheduler(self, scheduler: Any) -> None:
        """Handle a learning rate scheduler that the script is about to step."""

    def before_leaving(self, group: Any) -> None:
        """Handle `destroy_process_group`, where a `group` of None stands for all groups."""

    def on_error(self, error: Exception) -> None:
        """Handle an error in the observer itself, which is no reason to end the loop."""
        log.debug("A part of the loop could not be followed: %.300r", error)
