"""One launch of hookreg's own loop, with its signal handlers and its watchdog."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from hookreg._internal.signals import SignalWatch
from hookreg.checkpoint.mirror import mirrored
from hookreg.core.hook import Hook
from hookreg.core.task import Task
from hookreg.data import make_feeds
from hookreg.engine.engine import Engine
from hookreg.engine.host import Host
from hookreg.engine.lifecycle import SaveConfig
from hookreg.engine.loop import Runner
from hookreg.engine.train_mode import set_train_mode
from hookreg.explain.hangs.thread import Watchdog


def launch(task: Task, hooks: Sequence[Hook], save_config: SaveConfig) -> None:
    feeds = make_feeds(task)
    with ExitStack() as stack:
        signals = stack.enter_context(SignalWatch())
        # The last copy is made once the watchdog has ended, since the other ranks do not wait.
        after_watchdog = stack.enter_context(ExitStack())
        watchdog = stack.enter_context(Watchdog(task, signals, feeds))
        for feed in feeds.values():
            stack.callback(feed.close)
        engine = None
        try:
            for name, root in zip(("model", "loss"), task.root_modules(), strict=False):
                task.notices += [x for x in set_train_mode(root, name) if x not in task.notices]
            engine = Engine(task, hooks, save_config, Host(), feeds=feeds, signals=signals)
            watchdog.local.is_saving = engine.checkpointer.writer.is_writing
            after_watchdog.enter_context(mirrored(engine.parallelism, lambda: engine.is_accepted))
            Runner(engine, feeds, signals).run()
        except BaseException as error:
            signals.ignore_dying_workers()
            is_agreed = engine is not None and engine.control.is_agreed(error)
            # The others are told of a crash only once it is explained, and they may then save too.
            is_crash = (
                engine and engine.failures.as_crash(error) and not watchdog.has_heard_of_failure()
            )
            cause = None if is_agreed or is_crash else watchdog.first_failure(error)
            # A broken connection is only how this rank has learnt of another's failure.
            shown = error if cause is None or isinstance(error, SystemExit) else cause.as_error()
            if engine is not None:
                engine.fail(shown)
                if is_crash and not engine.control.has_crashed:
                    watchdog.first_failure(error)
            if shown is error:
                raise
            raise shown from None
