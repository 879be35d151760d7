"""Following a script through torch's global hooks, from its start to its end."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hookreg._internal import shards, torch_internals
from hookreg._internal.buffers import BufferSnapshot
from hookreg._internal.modules import all_parameters
from hookreg._internal.structure import watching_registrations
from hookreg.core.errors import TrainingAborted, crash_notes, first_line
from hookreg.core.incident import Incident
from hookreg.detect.copies import stale_copies
from hookreg.detect.loading import failed_loads
from hookreg.detect.optimizer_settings import rebuilt_optimizers
from hookreg.detect.untrained import has_tried_to_train
from hookreg.distributed.group import own_rank
from hookreg.engine.logs import logging_for
from hookreg.explain.debugger import open_debugger
from hookreg.integrations.hosting import Arguments, StopRequested, ends_script, with_wrapped_closure
from hookreg.integrations.hosts import snapshot_bytes
from hookreg.integrations.observer.crashes import locate
from hookreg.integrations.observer.models import Invocation, Model, callers
from hookreg.integrations.observer.passes import BackwardPass, PassListener, PassObserver
from hookreg.integrations.observer.run import PATIENCE, ObservedRun
from hookreg.integrations.observer.top_level import calling_frame
from hookreg.integrations.watching import discovery
from hookreg.integrations.watching.folders import CommandFolder
from hookreg.integrations.watching.messages import say
from hookreg.integrations.watching.ranks import WatchedRank
from hookreg.integrations.watching.runs import Runs
from hookreg.integrations.watching.sharded import ShardedRun, broken_shards
from hookreg.integrations.watching.stalls import StallWatch
from hookreg.integrations.watching.trial import Trial, needs_trial
from hookreg.runs.folder import summary

ACTIVE: list[Watcher] = []  # of this process: none or one


def _leave_child_alone() -> None:
    """Stop watching in a forked process, such as a worker, so it cannot write to the run."""
    while ACTIVE:
        ACTIVE.pop().hooks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)


class Watcher(PassListener):
    """Finds a script's optimizers as they step, and gives each an engine of its own."""

    def __init__(
        self, cfg: DictConfig, folder: CommandFolder, *, opens_debugger: bool = False
    ) -> None:
        self.folder, self._opens_debugger = folder, opens_debugger
        self._snapshot_bytes = snapshot_bytes(cfg.HOOKS)
        self._observer = PassObserver(self, cfg.HOOKS.EVIDENCE_MB)
        self.script = self._observer.script
        self.script.record.has_several_runs = True
        self.runs = Runs(cfg, self._observer, folder)
        self._rank = WatchedRank(
            self._observer, folder, cfg.DDP.stall_timeout, self._report, self.runs.notice
        )
        self.runs.on_incident = self._rank.note_incident
        self._stalls = StallWatch(cfg.DDP.stall_timeout, self._report, self._rank.asked_at)
        self._early_stalls: list[Incident] = []  # from before there was a folder
        self._has_flat_shards = False
        self._stepping: int | None = None  # the id of the frame of the outermost `step`
        self._checked: ObservedRun | None = None  # whose update is under way
        self._held_back: list[tuple[Tensor, Tensor]] = []  # the gradients of a skipped step
        self._stopped: ObservedRun | None = None  # the latest that a guard has stopped
        self._errors: dict[ObservedRun, BaseException] = {}
        action = cfg.HOOKS.NAN.ACTION if cfg.HOOKS.CHECK_NAN else None
        self._stops, self._skips = action == "stop", action == "skip"
        self._trial: Trial | None = None  # of the step that is under way
        self.hooks, self._during_step = ExitStack(), ExitStack()
        self.hooks.callback(self._during_step.close)
        self.hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self.hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
        self.hooks.enter_context(register_module_parameter_registration_hook(self._on_parameter))
        # A run may end inside that hook, when torch's table of such hooks must not change.
        self.hooks.enter_context(watching_registrations())
        self.hooks.callback(self._observer.stop)
        self.hooks.callback(self._rank.listening.close)
        self._observer.start()
        self._rank.join()

    def stopping(self, reason: BaseException) -> BaseException:
        """Return the exception that carries a guard's stop, or a hook's, out of the script."""
        return reason

    def on_update(self) -> None:
        """Note that an optimizer's step has passed the guards."""

    # Models.

    def accepts(self, model: nn.Module) -> bool:
        if is_flat := discovery.has_flat_shards(model):
            self._has_flat_shards = True
            self.runs.notice(
                f"FSDP1 or DeepSpeed holds {type(model).__name__}, so no optimizer is watched."
            )
        return not is_flat

    def _on_parameter(self, *_: object) -> None:
        """Close the runs of freed optimizers, since a new model may need their models' memory."""
        if not torch.compiler.is_compiling():
            self.runs.close_freed()

    def before_call(self, model: Model) -> None:
        self._stalls.progress += 1
        self._rank.join()
        if self.runs.freed:
            self.runs.close_freed(model)
        if not model.passes and not (torch.is_grad_enabled() or model.root.training):
            return
        for run in (runs := self.runs.of(model) or self._before_any_step(model)):
            with self._guarding(run):
                run.before_call()
        if model.passes and model.passes[-1].is_used:
            model.passes.clear()
        is_first = not (model.passes or (model.buffers and self._observer.awaits_backward))
        if not runs and is_first and any(p.requires_grad for p in all_parameters(model.root)):
            model.buffers = BufferSnapshot(model.root, max_bytes=self._snapshot_bytes)
            model.buffers.take()

    def before_backward(self, each: BackwardPass) -> None:
        self._rank.before_backward(each)
        # Of a pass that several optimizers may use, it is not yet known whose it is.
        trained = {x.model for x in each.invocations if x.model.passes[-1:] == [each]}
        runs = {run for model in trained for run in self.runs.of(model)}
        if len(runs) == 1 and trained <= (run := runs.pop()).prefixes.keys():
            with self._guarding(run):
                run.before_backward(each)

    def after_backward(self, each: BackwardPass) -> None:
        self._rank.after_backward()
        for run in list(self.runs.open):
            run.after_backward(each)
            is_training = any(x.call.training for x in each.invocations)
            if run.is_by_hand and run.engine.is_open and is_training and id(run) in each.seen_by:
                with self._guarding(run):
                    run.check()
                    run.close_step()

    def on_evaluation(self, invocation: Invocation) -> None:
        for run in self.runs.of(invocation.model)[:1]:
            with self._guarding(run):
                run.evaluate(invocation)

    def on_scheduler(self, scheduler: Any) -> None:
        for run in self.runs.open:
            run.recorder.note_scheduler(scheduler)

    def before_leaving(self, group: Any) -> None:
        if group is None or group is torch.distributed.group.WORLD:
            self._leave_ranks(sys.exception())

    def _leave_ranks(self, error: BaseException | None) -> None:
        if (incident := self._rank.leave(error)) is not None:
            self._report(incident)

    def _before_any_step(self, model: Model) -> list[ObservedRun]:
        """Open a run for a model with no optimizer step, if it is updated by hand or has NaNs."""
        if not (model.passes and model.root.training) or model.passes[-1].is_used:
            return []
        # An optimizer that is not watched also changes weights.
        if not (self.runs.count or self.runs.unchecked) and model.is_updated_by_hand():
            return [self.runs.by_hand(model)]
        # A GradScaler never steps a model that is broken from the start.
        if (loss := model.passes[-1].loss) is not None and not loss.isfinite():
            return [self.runs.without_optimizer([model])]
        if model.drops != PATIENCE or not discovery.has_collapsed_scaler():
            return []
        run = self.runs.without_optimizer([model])
        with self._guarding(run):
            run.end_batch()
            with run.running():
                run.explain_drops()
        return [run]

    def on_error(self, error: Exception) -> None:
        """Print a notice for a fault of hookreg's own, which must not end the script.

        A guard's stop, or an error in the config or in a user's hook, is raised again.
        """
        if ends_script(error) or error in self._errors.values():
            raise error
        self.runs.notice(f"a part of this script cannot be watched: {first_line(error)}")

    # Optimizers.

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if torch.compiler.is_compiling() or self._has_flat_shards:
            return None
        if torch_internals.is_transforming():  # reading a gradient would break the capture
            self.runs.notice(
                "an optimizer step that is traced or captured in a graph is not watched."
            )
            return None
        if torch_internals.backward_pass_id() is not None:
            self.runs.notice("an optimizer that steps inside the backward pass is not watched.")
            return None
        if threading.get_ident() != self._observer.calls.thread:
            self.runs.notice("an optimizer that steps in another thread is not watched.")
            return None
        frame = calling_frame()
        # An optimizer may step another, or call the `step` of its base class.
        if self._stepping is not None and any(
            id(x) == self._stepping and x.f_code is frame.f_code for x in callers(frame.f_back)
        ):
            return None
        self._stepping, self._trial = id(frame), None
        self._during_step.close()
        if torch_internals.has_step_pre_hooks(optimizer):  # which may yet change the gradients
            self._during_step.enter_context(optimizer.register_step_pre_hook(self._begin_step))
            return None
        return self._begin_step(optimizer, args, kwargs)

    def _begin_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        try:
            if self._stops and _loss_scale(optimizer) is None and needs_trial(optimizer):
                self._trial = Trial(optimizer)
                self._during_step.enter_context(self._observer.paused())
                return None
        except Exception as error:
            self.on_error(error)
        wrapped = with_wrapped_closure(args, kwargs, self._evaluate, optimizer)
        if wrapped is None:
            self._check(optimizer)
        return wrapped

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Run and check a closure as a step of its own, since weights may change between calls."""
        self._close_step()
        loss = closure()
        self._check(optimizer)
        return loss

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or id(calling_frame()) != self._stepping:
            return
        trial, self._trial, self._stepping = self._trial, None, None
        self._during_step.close()
        if trial is not None and trial.has_broken_a_weight():
            trial.undo()
            self._check(optimizer)
        self._close_step()
        if self._rank.is_joined:
            try:
                self._rank.noted.after_update(optimizer)
            except Exception as error:
                self.on_error(error)

    def _check(self, optimizer: Optimizer) -> None:
        self._close_step()
        self._stalls.progress += 1
        self._observer.loss_code.stop()
        self._observer.loaders.after_update()
        self._observer.tracer.take()
        self._observer.note_event("step", calling_frame())
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if all(p.grad is None for p in parameters):
            events = (event for event, _ in reversed(self._observer.events))
            self.script.note_idle_step(optimizer, events)
            return
        run, broken = None, {}
        try:
            self.script.note_step(optimizer, self._observer.events[-1][0].line)
            if shards.has_shards(parameters):
                broken = broken_shards(optimizer, asks_ranks=self._skips)
            run = self.runs.for_optimizer(optimizer)
            if self._rank.is_joined:
                self._rank.noted.before_update(optimizer)
        except Exception as error:
            self.on_error(error)
        if run in self._errors:  # the script has caught it, and must not go on to the update
            raise self._errors[run]
        if run is None or not run.engine.is_open:
            self._hold_back(parameters if broken and self._skips else ())
            return
        if isinstance(run, ShardedRun):
            run.broken = broken
        with self._guarding(run):
            on_stop = open_debugger if self._opens_debugger else lambda _: None
            if run.check(_loss_scale(optimizer), on_stop):
                self.on_update()
            else:
                self._hold_back(parameters)
                for other in self.runs.open:
                    other.may_have_met_nan = True
            self._checked = run
        if (stop := run.stop) is not None:
            # The run stays open, so a script that catches this loses only the bad update.
            self._close_step()
            self._during_step.close()
            self._stepping, run.stop, self._stopped = None, None, run
            raise self.stopping(stop)

    def _hold_back(self, parameters: Sequence[Tensor]) -> None:
        """Take the gradients away for one step. An optimizer passes over a parameter with none."""
        self._held_back = [(p, p.grad) for p in parameters if p.grad is not None]
        for parameter, _ in self._held_back:
            parameter.grad = None

    def _close_step(self) -> None:
        while self._held_back:  # the script may go on to read them
            parameter, gradient = self._held_back.pop()
            parameter.grad = gradient.detach().zero_()
        run, self._checked = self._checked, None
        if run is not None:
            with self._guarding(run):
                run.close_step()
            if run.engine.control.stop_reason is not None:
                raise self.stopping(StopRequested())

    def _guarding(self, run: ObservedRun) -> _OnError:
        return _OnError(self._run_has_raised, run)

    def _run_has_raised(self, run: ObservedRun, error: Exception) -> None:
        """Raise a run's stop or a hook's error into the script, and swallow any other error."""
        if isinstance(error, TrainingAborted):
            self._errors[run] = self.stopping(error)
            raise self._errors[run] from None
        if ends_script(error):
            self._errors[run] = error
            raise error
        self.on_error(error)
        abort = run.engine.control.abort
        if abort is not None and abort.kind != "exception" and run not in self._errors:
            self._errors[run] = self.stopping(TrainingAborted(abort))  # it has been announced
            raise self._errors[run] from None

    # The end.

    def _report(self, incident: Incident) -> None:
        """Record a stall, or a verdict on the ranks. This may run in another thread."""
        if (run := next((x for x in self.runs.open if x.engine.is_open), None)) is None:
            self._early_stalls.append(incident)
            self.runs.incidents.append(incident)
            say(str(incident), on_any_rank=True)
            return
        self.runs.note_incident(
            run.engine.control.incident_log, incident := incident.placed(run.task)
        )
        with logging_for(run.task), suppress(OSError):
            run.engine.control.incident_log.record(incident)

    def end(self, error: BaseException | None) -> None:
        self.hooks.close()
        self._stalls.close()
        try:
            self._end_runs(error)
        except Exception as failure:  # it must not take the place of the script's error
            if error is None and ends_script(failure):
                raise
            say(f"the run could not be recorded: {failure!r:.300}")
        finally:
            for model in self._observer.models:
                model.passes.clear()  # each holds a graph, whose hooks hold the pass

    def _end_runs(self, error: BaseException | None) -> None:
        runs, cause = self.runs, _cause_of(error)
        if cause is None:
            self._observer.end_batch()
        self._leave_ranks(cause)
        if isinstance(cause, TrainingAborted) and (run := self._stopped) is not None:
            run.engine.control.abort = cause.incident
        if isinstance(cause, Exception) and cause not in self._errors.values():
            self._explain(cause)
            if cause is not error:  # the script has printed it, without the note
                for note in crash_notes(cause):
                    say(note.replace("\n  ", "\n"), on_any_rank=True)
        elif isinstance(cause, SystemExit) and self._observer.awaits_backward:
            latest = self._observer.latest
            if latest is not None and latest.model.is_alive:
                self._run_of(latest.model).explain_exit(latest)
        script = self.script.record
        has_tried = has_tried_to_train(script)
        is_worth_a_run = own_rank() == 0 and (type(self) is Watcher or has_tried)
        if not runs.count and (self._early_stalls or is_worth_a_run):
            runs.without_optimizer([])
        elif not runs.open and runs.count and own_rank() == 0:  # its optimizers are long gone
            faults = (*failed_loads(script), *stale_copies(script), *rebuilt_optimizers(script))
            if any((x.kind, place) not in script.reported for place, x in faults):
                runs.without_optimizer([])
        for run in runs.open[:1]:
            for incident in self._early_stalls:
                run.engine.control.incident_log.write(incident.placed(run.task))
        for run in list(runs.open):
            runs.close(run, None if cause is None else partial(run.engine.fail, cause, save=True))
        if lines := runs.summary():
            say(summary.as_text(lines))
        if cause is None and (runs.count or not self.folder.has_runs()):
            runs.say_result()

    def _run_of(self, model: Model) -> ObservedRun:
        return next(iter(self.runs.of(model)), None) or self.runs.without_optimizer([model])

    def _explain(self, error: Exception) -> None:
        if isinstance(error, TrainingAborted):
            return
        stage, invocations = locate(error, self._observer)
        runs, run = self.runs, self._checked
        if run is not None:
            stage, invocations = "optimizer", []
        elif invocations:
            run = self._run_of(invocations[0].model)
        else:
            run = next((x for x in runs.open if x.engine.is_open), None)
            run = run or runs.without_optimizer([x for x in self._observer.models if x.is_alive])
        runs.close(run, partial(run.fail, error, stage, invocations))


class _OnError:
    """A context manager that gives a run's error to a handler. A generator would cost more."""

    def __init__(self, handler: Callable[[ObservedRun, Exception], None], run: ObservedRun) -> None:
        self._handler, self._run = handler, run

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._handler(self._run, error)
        return True


def _loss_scale(optimizer: Optimizer) -> float | None:
    """Return the scale that a GradScaler has left in the gradients, or None.

    A GradScaler leaves it to a fused optimizer to unscale, and to skip an overflow.
    """
    if getattr(optimizer, "found_inf", None) is None:
        return None
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)


def _cause_of(error: BaseException | None) -> BaseException | None:
    """Return the error that ended the script, or None for an ordinary end such as exit(0).

    Hydra, for one, prints an exception and then exits, so an exit's context counts as its cause.
    """
    if not isinstance(error, SystemExit):
        return None if isinstance(error, StopRequested) else error
    return (error.__context__ or error) if error.code else None
