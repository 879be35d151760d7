"""Finding the first thing that went wrong in a step."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from hookreg._internal import torch_internals
from hookreg._internal.finite import Health, health, largest_magnitude, largest_rows
from hookreg._internal.modules import named_buffers, named_modules
from hookreg._internal.quantization import is_unobserved, quantizer_buffers
from hookreg._internal.trees import tensors_in
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task, keeps_default
from hookreg.explain.nan.provenance import Origin, Provenance
from hookreg.explain.places import Places
from hookreg.explain.rerun import batches_run, eagerly, fresh_sample, run_forward, run_loss


@dataclass
class Finding:
    """Says where a non-finite value did harm (`symptom`), and where it came from (`origin`)."""

    symptom: str  # output, statistics, loss or gradient
    origin: Origin
    batch: BatchRecord
    parameters: list[str] = field(default_factory=list)
    position: int = 0  # of the batch in its step
    writes_to_batch: bool = False


def explain(task: Task) -> Finding | None:
    """Rerun the rewound step, and return its first non-finite value, or None if it is clean."""
    return _Inquiry(task).run()


class _Inquiry:
    def __init__(self, task: Task) -> None:
        self.task, self.rerun = task, task.run_state.rerun
        self.places = Places(task.base_model)
        self.provenance = Provenance(self.places)
        self.writes_to_batch = False
        self.ruined_statistics: list[Origin] = []

    def run(self) -> Finding | None:
        task = self.task
        # An observer that has seen nothing yet is infinite by design.
        unset = {n for n, b in quantizer_buffers(task.base_model).items() if is_unobserved(n, b)}
        buffers = [x for x in named_buffers(task.base_model).items() if x[0] not in unset]
        self.provenance.declare("state", [*task.trained_parameters, *buffers])
        total_weight = sum(batch.weight for batch in task.step_batches)
        with (
            eagerly(task),
            self._watching_statistics(),
            self.places.following(inspect.currentframe()),
        ):
            for position, batch in enumerate(batches_run(task)):
                if finding := self.run_batch(batch, total_weight):
                    return replace(finding, position=position, writes_to_batch=self.writes_to_batch)
        return None

    def run_batch(self, batch: BatchRecord, total_weight: float) -> Finding | None:
        task, provenance = self.task, self.provenance
        sample = fresh_sample(task, batch)
        provenance.declare_batch(batch, sample, self.rerun.named_inputs(sample))

        self.places.in_loss = not self.rerun.has_loss  # then no other code runs beside modules
        try:
            with provenance:
                output = run_forward(task, sample)
        except Exception:  # code such as BCELoss or a distribution raises when it is handed a NaN
            if provenance.last_broken_operand is None:
                raise
            return Finding("output", provenance.last_broken_operand, batch)
        self.writes_to_batch = any(
            torch_internals.version(x) for _, x in self.rerun.named_inputs(sample)
        )
        if batch.model_output is None:  # the loop keeps only the latest batch's
            batch.model_output = output
        outputs = tensors_in(output) if batch.weight else ()  # else they count for nothing
        broken = [tensor for tensor in outputs if health(tensor) is Health.BROKEN]
        findings = [Finding("output", provenance.origin(tensor), batch) for tensor in broken]
        listed = [x for items in provenance.rows.lists(output) for x in tensors_in(items)]
        for finding, tensor in zip(findings, broken, strict=True):
            if not any(tensor is item for item in listed):
                self._confirm_rows(finding.origin, provenance.rows.of(tensor))
        findings += [Finding("statistics", origin, batch) for origin in self.ruined_statistics]
        # An output with no tensors to look at, such as a distribution.
        is_opaque = not self.rerun.has_loss and not tensors_in(output)
        if is_opaque and batch.weight and (origin := provenance.last_broken_operand):
            findings.append(Finding("output", origin, batch))
        if findings or not batch.weight:
            return min(findings, key=lambda finding: finding.origin.order, default=None)

        # Then the recorded loss is not finite for a reason that this run has not met.
        if not self.rerun.has_loss and Health.BROKEN in map(health, tensors_in(batch.model_output)):
            return None

        self.places.in_loss = True
        try:
            with provenance:
                loss = run_loss(task, output, sample)
        except Exception:
            if provenance.last_broken_operand is None:
                raise
            return Finding("loss", provenance.last_broken_operand, batch)
        if health(loss) is not Health.FINITE:
            origin = provenance.origin(loss)
            if origin.is_mask:
                origin = provenance.new_origin("operation", "", mask=origin)
            harmed, has_more = self._rows_with_bad_loss(output, sample)
            if not (has_more and origin.rows):
                self._confirm_rows(origin, harmed)
                origin.may_have_more_rows = has_more
            return Finding("loss", origin, batch)
        if self.ruined_statistics:  # by modules that the loss has run
            return Finding("statistics", self.ruined_statistics[0], batch)
        if not task.train:
            return None

        with provenance:
            task.run_state.optimization.scale(loss, batch.weight, total_weight).backward()
        origins = {
            name: provenance.origin(parameter.grad)
            for name, parameter in task.trained_parameters
            if parameter.grad is not None and health(parameter.grad) is not Health.FINITE
        }
        # A module that is called by itself may pass the fault on, and keep its own gradients sound.
        passed_on = (x.grad for _, x in self.rerun.named_inputs(sample) if origins and x.is_leaf)
        broken = [x for x in passed_on if x is not None and health(x) is not Health.FINITE]
        suspects = [*origins.values(), *map(provenance.origin, broken)]
        first = min(suspects, key=lambda origin: origin.order, default=None)
        if first is not None and first.place.in_loss and not self.rerun.has_loss:
            first.rows, _ = self._rows_with_bad_loss(output, sample)
        return None if first is None else Finding("gradient", first, batch, list(origins))

    def _confirm_rows(self, origin: Origin, harmed: list[int]) -> None:
        """Correct the origin's rows by the rows that are bad in the output or the loss.

        Inside a model, rows may be sorted, be time steps, or hold a NaN that is dealt with.
        """
        if 0 < len(harmed) < self.provenance.rows.size:
            origin.rows = sorted(set(origin.rows).intersection(harmed)) or harmed
        elif not origin.rows:
            origin.rows = harmed

    def _rows_with_bad_loss(self, output: Any, sample: Any) -> tuple[list[int], bool]:
        """Return the rows whose loss is not finite, and whether there may be more.

        A loss that reduces in one operation shows no rows, so it is run on parts of the batch.
        """
        task, rows = self.task, self.provenance.rows
        if not self.rerun.has_loss:
            broken = (
                x.abs() for x in self.rerun.loss_gradients(sample) if health(x) is not Health.FINITE
            )
            return sorted({row for gradient in broken for row in rows.of(gradient)}), False

        def is_bad(chosen: slice) -> bool:
            part = rows.take(sample, chosen)
            if health(run_loss(task, rows.take(output, chosen), part)) is Health.FINITE:
                return False
            # Rows with no labels have the mean of nothing.
            weigh = task.loss_divisor if keeps_default(task, "batch_weight") else task.batch_weight
            return weigh(part) != 0

        # Not every loss can take a part of its batch.
        with torch.no_grad(), suppress(Exception):
            return rows.search(is_bad)
        return [], False

    @contextmanager
    def _watching_statistics(self) -> Iterator[None]:
        """Check each module's buffers after its forward pass, for the length of the block.

        BatchNorm's kernels write their running statistics where a dispatch mode cannot see it.
        """
        with ExitStack() as handles:
            for name, module in named_modules(self.task.base_model).items():
                own = module.named_buffers(recurse=False)
                sound = [key for key, buffer in own if health(buffer) is Health.FINITE]
                if sound and not isinstance(module, torch.jit.ScriptModule):
                    check = partial(self._check_statistics, name, sound)
                    handles.enter_context(module.register_forward_hook(check))
            yield

    def _check_statistics(
        self, name: str, keys: list[str], module: nn.Module, inputs: Any, _output: Any
    ) -> None:
        provenance = self.provenance
        with provenance.paused():
            ruined = [key for key in keys if health(getattr(module, key)) is Health.BROKEN]
            if not ruined:
                return
            tensors = tensors_in(inputs)
            if bad := [tensor for tensor in tensors if health(tensor) is not Health.FINITE]:
                self.ruined_statistics.append(provenance.origin(bad[0]))
                return
            origin = provenance.new_origin("statistics", f"{name}.{ruined[0]}".lstrip("."))
            origin.largest_operand = largest_magnitude(tensors)
            if tensors:
                origin.rows = provenance.rows.of(tensors[0], largest_rows)
            self.ruined_statistics.append(origin)
