"""Evaluating one batch of each set before training, so that a broken set fails in seconds.

No hook hears of it, and all that it changes is put back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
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
from hookreg.data.scratch import Scratch, scratch_of, scratch_of_task
from hookreg.engine.engine import Engine
from hookreg.engine.state.phase import Phase
from hookreg.explain.rerun import eagerly
from hookreg.explain.rewind import restoring_attributes, state_preserved

_SHAPING_EVENTS = ("on_phase_start", "on_batch_start", "on_forward", "on_phase_end")


def check_sanity(
    engine: Engine, feeds: Mapping[str, BatchSource], try_batch: Callable[[BatchSource, bool], None]
) -> None:
    """Call `try_batch` for each evaluated set, with whether it may run the model or only read."""
    task, gather = engine.task, engine.parallelism.gather
    for split, data in engine.state.splits.evaluated.items():
        of_task = scratch_of_task(task) if _runs_without_hooks(engine) else None
        of_data = _scratch_of_data(data)
        if not all(gather(of_data is not None)) or of_data is None:
            continue
        runs_model = all(gather(of_task is not None))
        try:
            with ExitStack() as undo:
                undo.enter_context(rng.preserved(task.device))
                undo.enter_context(generators_preserved(data))
                undo.enter_context(of_data.swapped_in())
                undo.enter_context(restoring_attributes(filter(_reads_data, parts_of(data))))
                if runs_model and of_task is not None:
                    undo.enter_context(of_task.swapped_in())
                    undo.enter_context(state_preserved(task))
                with _trial_phase(engine, split):
                    try_batch(feeds[split], runs_model)
                feeds[split].restart_epoch()
        except Exception as error:
            error.add_note(
                f"This was a trial of the first batch of the {data_name(split)}, before training. "
                "SANITY_CHECK=false leaves it out."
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


def _scratch_of_data(data: Any) -> Scratch | None:
    """Return what a trial reads the data from, or None if reading might use the data up."""
    source = data.dataset if isinstance(data, DataLoader) else data
    if is_indexable(source) and not hasattr(data, "state_dict"):
        return Scratch(SimpleNamespace(), {})
    is_stream = isinstance(source, IterableDataset) and type(data) in (DataLoader, type(source))
    return scratch_of(source, vars(source)) if is_stream else None


def _reads_data(part: object) -> bool:
    return issubclass(type(part), Dataset | Sampler | DataLoader)


@contextmanager
def _trial_phase(engine: Engine, split: str) -> Iterator[None]:
    """Enter a test phase for the block. After an error the phase stays open, to be explained."""
    task, state, progress = engine.task, engine.state, engine.progress
    counters, before = progress.state_dict(), (state.phase, state.step, dict(state.logged))
    progress.begin_phase(split, 0)
    state.phase = Phase(meters_of(task, split)[0])
    state.phase.enter_eval(task.root_modules(), task.device)
    with engine.hooks.muted(), eagerly(task), torch.no_grad():
        yield
    state.phase.leave_eval(task.device)
    for meter in state.phase.meters.values():
        meter.reset()
    progress.load_state_dict(counters)
    progress.is_restored, (state.phase, state.step, state.logged) = False, before
