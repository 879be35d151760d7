"""One launch of a run, from claiming its folder to the last word in its log."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from hookreg.core.errors import TrainingAborted
from hookreg.core.hook import Hook
from hookreg.core.log import log
from hookreg.core.task import Task
from hookreg.engine import loop, outcome, run_folder
from hookreg.engine.engine import Engine
from hookreg.engine.ranks import job as jobs
from hookreg.engine.ranks.watchdog import Watchdog
from hookreg.engine.signals import SignalWatch


def launch(task: Task, hooks: Sequence[Hook], save_config: Callable[[], None]) -> None:
    with ExitStack() as stack:
        signals = stack.enter_context(SignalWatch())
        watchdog = stack.enter_context(Watchdog(task)) if task.world_size > 1 else None
        engine, has_started = None, False
        try:
            job = stack.enter_context(jobs.opened(task))
            job.check_same_plan(task, hooks)
            _open_folder(task, job, stack)
            engine = stack.enter_context(closing(Engine(task, hooks, job, signals, save_config)))
            engine.restore()
            has_started = True
            outcome.begin(task, engine.hooks.plan)
            loop.train(engine)
            outcome.record(task, stop_reason=engine.agreement.stop_reason)
        except BaseException as error:
            is_agreed = engine is not None and _is_agreed(engine, error)
            cause = None if is_agreed or watchdog is None else watchdog.first_failure(error)
            # A broken connection is only how this rank has learnt of another's failure.
            shown = error if cause is None else cause.as_error()
            if engine is not None and has_started:
                _wind_up(engine, shown, is_agreed=is_agreed)
            if shown is error:
                raise
            raise shown from None


def _open_folder(task: Task, job: jobs.Job, stack: ExitStack) -> None:
    folder = getattr(task, "checkpoint_folder", task.settings.run_folder)
    task.checkpoint_folder = folder = stack.enter_context(run_folder.shared(folder, job))
    stack.enter_context(run_folder.logging_to(folder, job.rank))
    log.info("Run folder: %s", folder)
    if job.world_size > 1:
        log.info("This is rank %d of %d, on %s.", job.rank, job.world_size, task.device)
    for notice in task.notices:
        log.warning("Notice: %s", notice)


def _is_agreed(engine: Engine, error: BaseException) -> bool:
    """Whether all ranks are leaving together."""
    if isinstance(error, TrainingAborted):
        return error.incident is engine.incidents.pending
    received = engine.agreement.signal
    return isinstance(error, SystemExit) and received is not None and error.code == 128 + received


def _wind_up(engine: Engine, error: BaseException, *, is_agreed: bool) -> None:
    try:
        engine.checkpoints.writer.wait()
    except (Exception, KeyboardInterrupt) as failure:
        log.error("The last checkpoint is not written: %r", failure)
    engine.hooks.fire_exception(error)
    if is_agreed and isinstance(error, TrainingAborted):
        try:
            engine.rescue()
        except Exception:
            log.exception("The state before the bad step could not be saved.")
    elif not isinstance(error, SystemExit):
        # For the log file. The terminal gets it from whoever catches the error.
        log.debug("The run failed.\n%s", "".join(traceback.format_exception(error)).rstrip())
    engine.incidents.record_undelivered()
    outcome.record(engine.task, error=error)
    if newest := engine.checkpoints.newest:
        log.warning(
            "Last good checkpoint: %s\nTo resume, run the same command, with CHECKPOINT.DIR=%s",
            newest,
            engine.task.checkpoint_folder,
        )
