"""What every engine does for hooks in the same way, whoever runs the loop."""

from __future__ import annotations

from hookreg.core.incident import Incident
from hookreg.engine.dispatch import Dispatcher
from hookreg.engine.incidents import IncidentDesk


class StepServices:
    hooks: Dispatcher
    incidents: IncidentDesk

    def report(self, incident: Incident) -> None:
        self.incidents.report(incident)

    def step_is_open(self) -> bool:
        return self.incidents.step_is_open

    def step_is_vetoed(self) -> bool:
        return self.incidents.vetoed()

    def skip_step(self) -> None:
        self.incidents.skip_step()

    def fire(self, event: str) -> None:
        self.hooks.fire(event)
        self.incidents.raise_if_stopped()
