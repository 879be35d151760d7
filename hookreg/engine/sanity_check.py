"""Evaluating one batch of each set before training, so that a broken set fails in seconds.

No hook hears of it, and all that it changes is put back.
"""

from __future__ import annotations

import copy
import queue
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from hookreg._internal import rng
from hookreg.core.hook import Stage, handles
from hookreg.core.monitor import meters_of
from hookreg.core.registry import REGISTERED
from hookreg.core.splits import data_name
from hookreg.data import is_indexable
from hookreg.data.feed import BatchSource
from hookreg.data.rereading import generators_preserved, parts_of
from hookreg.engine.engine import Engine
from hookreg.engine.state.phase import Phase
from hookreg.explain.rerun import eagerly
from hookreg.explain.rewind import restoring_attributes, state_preserved

_SHAPING_EVENTS = ("on_phase_start", "on_batch_start", "on_forward")


def check_sanity(
    engine: Engine, feeds: Mapping[str, BatchSource], try_batch: Callable[[BatchSource, bool], None]
) -> None:
    """Call `try_batch` for each evaluated set, with whether it may run the model or only read."""
    runs_model = _runs_without_hooks(engine)
    for split, data in engine.state.splits.evaluated.items():
        if all(engine.parallelism.gather(_can_be_read_again(data))):
            try:
                with _leaving_no_trace(engine, split, feeds[split], runs_model):
                    try_batch(feeds[split], runs_model)
            except Exception as error:
                error.add_note(
                    f"This was a trial of the first batch of the {data_name(split)}, before "
                    "training. SANITY_CHECK=false leaves it out."
                )
                raise
            engine.safe_point()  # where ranks hear of one that has crashed


def _runs_without_hooks(engine: Engine) -> bool:
    """Return whether the model evaluates alike with no hook, and draws no weights as it does."""
    roots = engine.task.root_modules()
    tensors = (x for root in roots for x in (*root.parameters(), *root.buffers()))
    return not any(map(nn.parameter.is_lazy, tensors)) and not any(
        handles(hook, event)
        for hook in engine.hooks.plan
        if hook.stage in (Stage.PREPARE, Stage.MODIFY) and type(hook) not in REGISTERED.built_in
        for event in _SHAPING_EVENTS
    )


def _can_be_read_again(data: Any) -> bool:
    """Return False for data that reading would use up, or whose own state it would advance."""
    source = data.dataset if isinstance(data, DataLoader) else data
    if is_indexable(source):
        return not hasattr(data, "state_dict")
    is_spent = (issubclass(type(part), Iterator | queue.Queue) for part in parts_of(source))
    return isinstance(source, IterableDataset) and not any(is_spent)


@contextmanager
def _leaving_no_trace(
    engine: Engine, split: str, feed: BatchSource, runs_model: bool
) -> Iterator[None]:
    """Enter a test phase for the block. After an error the phase stays open, to be explained."""
    task, state, progress = engine.task, engine.state, engine.progress
    counters, phase, step = copy.copy(progress), state.phase, state.step
    holders = [
        x for x in parts_of(feed.data) if issubclass(type(x), Dataset | Sampler | DataLoader)
    ]
    with ExitStack() as undo:
        undo.enter_context(state_preserved(task) if runs_model else rng.preserved(task.device))
        undo.enter_context(generators_preserved(feed.data))
        undo.enter_context(restoring_attributes([task, *holders]))
        progress.begin_phase(split, 0)
        state.phase = Phase(meters_of(task, split)[0])
        state.phase.enter_eval(task.root_modules(), task.device)
        with engine.hooks.muted(), eagerly(task), torch.no_grad():
            yield
        feed.restart_epoch()
        state.phase.leave_eval(task.device)
    for meter in state.phase.meters.values():
        meter.reset()
    progress.load_state_dict(counters.state_dict())
    progress.is_restored, state.phase, state.step = counters.is_restored, phase, step
