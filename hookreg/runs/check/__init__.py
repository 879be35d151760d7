"""`hookreg.check`: run one checked step and the probes on a task, then restore its state."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from omegaconf import OmegaConf
from torch import nn

from hookreg._internal.log import as_plain_text, log
from hookreg._internal.shards import is_sharded
from hookreg._internal.signals import SignalWatch
from hookreg.config.build import build_hooks
from hookreg.config.validation import validate
from hookreg.core.errors import ConfigError, TrainingAborted, first_line
from hookreg.core.hook import Hook, Stage, switches_of
from hookreg.core.incident import Incident
from hookreg.core.settings import HooksConfig
from hookreg.core.task import Task
from hookreg.data.batch_size import loader_sizes
from hookreg.data.preparing import prepare_batch
from hookreg.detect.probes import PROBES
from hookreg.detect.probes.bench import Bench, NotApplicable
from hookreg.engine.engine import Engine
from hookreg.engine.host import Host
from hookreg.engine.loop import Runner
from hookreg.engine.train_mode import set_train_mode
from hookreg.explain.rerun import eagerly
from hookreg.explain.rewind import state_preserved
from hookreg.runs.check.reading import FirstBatches
from hookreg.runs.check.scratch import scratch_task

_FIRST_STEP = "The guards and detectors pass a first step"


def check(task: Task) -> list[Incident]:
    """Probe the model, loss and data for faults, print what was tried, and return what was found.

    The model, the optimizer, the data and the random generators are left as they were.
    """
    if task.train_data is None or task.settings.test_only:
        raise ConfigError("check needs a task from build_task that trains, on its training data.")
    if is_sharded(task.base_model):
        raise ConfigError("check runs on one rank, and so needs a model that is not sharded.")
    tensors = (x for root in task.root_modules() for x in (*root.parameters(), *root.buffers()))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ConfigError(
            "check would initialise this model's lazy layers. Run one batch through it first."
        )
    with state_preserved(task), TemporaryDirectory() as folder:
        scratch = scratch_task(task, Path(folder))
        with eagerly(scratch), warnings.catch_warnings():
            # The copy of a scheduler cannot tell that the copy of its optimizer has stepped.
            warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")
            try:
                bench = _first_step(scratch)
            except NotApplicable as reason:
                for what in (_FIRST_STEP, *PROBES):
                    _say("not tried", what, str(reason))
                return []
            _say("found" if bench.found else "ok", _FIRST_STEP)
            _run_probes(bench)
    for incident in bench.found:
        print(as_plain_text(f"{incident.kind}: {incident.message}").join("\n\n"), end="")
    count = len(bench.found)
    print(f"\nFound {count or 'no'} fault{'s' * (count != 1)}.")
    return bench.found


def _say(result: str, what: str, why: str = "") -> None:
    print(as_plain_text(f"{result:<11}{what}{why and ': '}{why}"), flush=True)


def _run_probes(bench: Bench) -> None:
    ignored = bench.task.settings[HooksConfig].IGNORE_INCIDENTS
    is_broken = any(incident.action != "warn" for incident in bench.found)
    for what, probe in PROBES.items():
        try:
            if is_broken:
                raise NotApplicable("the first step has to work first")
            if bench.task.run_state.optimization.alternates:
                raise NotApplicable("it takes one loss, and the optimizers alternate")
            incident = probe(bench)
        except NotApplicable as reason:
            _say("not tried", what, str(reason))
        except Exception as error:  # a probe's batch may be one that the model cannot take
            _say("not tried", what, f"it raised {first_line(error)}")
        else:
            if incident is not None and not incident.is_listed(ignored):
                # A probe's experiment says more than a detector's warning of the same fault.
                bench.found[:] = [x for x in bench.found if x.kind != incident.kind]
                bench.found.append(incident)
            result = "found" if incident in bench.found else "ignored"
            _say("ok" if incident is None else result, what)


class _OneStep(Hook):
    stage = Stage.SAVE

    def __init__(self) -> None:
        self.incidents: list[Incident] = []

    def on_step(self, task: Task) -> None:
        if not task.accumulating:
            task.stop()

    def on_incident(self, task: Task, incident: Incident) -> None:
        message = _without_folder(task, incident.message)
        self.incidents.append(replace(incident, message=message, path=None))


def _first_step(task: Task) -> Bench:
    """Run one training step in the real engine, and return a `Bench` for the probes.

    The step uses new instances of the CHECK-stage hooks, so that any such hook can take part.
    """
    config = validate(OmegaConf.create(task.config), loss_is_given="loss" in task.built["given"])
    hooks = [x for x in build_hooks(config) if x.stage is Stage.CHECK and not x.needs_runner]
    feeds, signals, one_step = {"train": FirstBatches(task)}, SignalWatch(), _OneStep()
    for name, root in zip(("model", "loss"), task.root_modules(), strict=False):
        set_train_mode(root, name)
    with _quiet():
        engine = Engine(
            task, [*hooks, one_step], lambda *_: None, Host(), feeds=feeds, signals=signals
        )
        try:
            Runner(engine, feeds, signals).run()
        except BaseException as error:
            engine.fail(error)
            if not isinstance(error, TrainingAborted):
                _explain_failure(task, error)
                raise
    # The step has found the batch's layout, but the model may have written to its tensors.
    stepped = task.step_batches[0]
    batch = replace(stepped, sample=feeds["train"].first_sample, model_output=None)
    prepare_batch(task, batch)
    loaded = loader_sizes(feeds["train"].loader)(0) if batch.indices is None else len(batch.indices)
    return Bench(
        task,
        batch,
        batch.layout is not None and (loaded == batch.size or batch.layout == "columns"),
        one_step.incidents,
    )


def _explain_failure(task: Task, error: BaseException) -> None:
    if notes := getattr(error, "__notes__", None):
        notes[:] = [_without_folder(task, note) for note in notes]
    # The hook that belongs to a loss may have to pass over all the data before the first step.
    for hook in task.configured_hooks if isinstance(error, IndexError) else ():
        if any(switch.key == "LOSS.name" for switch in switches_of(type(hook))):
            raise NotApplicable(f"without the hook {hook.name}, it raised {first_line(error)}")


def _without_folder(task: Task, text: str) -> str:
    """Drop the lines that name the temporary run folder, which is about to be deleted."""
    return "\n".join(x for x in text.splitlines() if str(task.checkpoint_folder) not in x)


@contextmanager
def _quiet() -> Iterator[None]:
    def drop(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
