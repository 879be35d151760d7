"""A finding as an incident that a person can act on."""

from __future__ import annotations

from hookreg._internal.finite import Health, health
from hookreg._internal.lines import at
from hookreg._internal.modules import named_modules
from hookreg._internal.trees import tensors_in
from hookreg.core.errors import some
from hookreg.core.incident import Incident
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.data.datasets import describe_sample
from hookreg.explain.nan.inquiry import Finding, explain
from hookreg.explain.nan.loss_code import Fault, loss_fault
from hookreg.explain.nan.provenance import Origin
from hookreg.explain.nan.reasons import lead_up
from hookreg.explain.nan.samples import confirm_indices
from hookreg.explain.places import Place
from hookreg.explain.rerun import computed_inputs
from hookreg.explain.rows import Rows


def diagnose(task: Task, alarm: Incident | None = None) -> Incident | None:
    """Rerun the step, and return an incident that explains its NaN or infinity.

    If the rerun shows nothing, return None, and add the reason to the message of `alarm`.
    """
    try:
        with task.services.step_rewound():
            finding = explain(task)
            incident = None if finding is None else to_incident(task, finding)
        if incident is not None:
            return task.run_state.rerun.trace_further(task, incident)
        verdict = (
            "A second run with the same torch random state was clean, so the fault is not "
            "deterministic, or it comes from a hook, or from a compiled or fused kernel."
        )
        if not task.run_state.rerun.has_loss:
            verdict += " The loop's own code, such as a penalty on gradients, was not run again."
        if alarm is not None and alarm.kind == "nonfinite_gradient":
            verdict = task.run_state.rerun.other_source or verdict
    except Exception as error:  # the alarm matters more than its explanation
        verdict = f"The step could not be run again to find the cause: {error!r:.300}"
        if alarm is not None:
            alarm.details["error"] = type(error).__name__
    if alarm is not None:
        alarm.message += f"\n{verdict}"
        alarm.details["unexplained"] = True  # it may be an echo of another rank's fault
    return None


def to_incident(task: Task, finding: Finding) -> Incident:
    origin = finding.origin
    incident = _headline(task, finding)
    line = origin.place.line if origin.source == "operation" else None
    facts = _operation_facts(task, origin) if origin.source in ("operation", "statistics") else []
    rows, reason = origin.rows, origin.reason
    if origin.source == "operation" and _is_in_scripts_loss(task, origin.place):
        line = reason = None
        if fault := loss_fault(finding.batch, in_backward=finding.symptom == "gradient"):
            incident.details["operation"] = fault["operation"]
            facts, line, rows = _script_facts(fault), fault["line"], fault["rows"] or rows
            reason = fault.get("reason")
    if rows:
        facts.append(_name_rows(incident, rows, finding.batch))
    if origin.may_have_more_rows:
        facts.append("The search ended there, so later rows may be bad too.")
    if len(task.step_batches) > 1:
        incident.details["batch"] = finding.position
        facts.append(f"It is batch {finding.position} of the step, counting from 0.")
    is_input = origin.source == "batch"
    is_data = is_input and origin.name not in computed_inputs(task, finding.batch)
    lines = [incident.message, " ".join(facts), reason if is_data or not is_input else None]
    lines.append(None if is_data else lead_up(task.run_state.history))
    if line:
        incident.details["line"] = line
        lines.append(at(line))
    incident.message = "\n".join(filter(None, lines))
    return incident


def _is_in_scripts_loss(task: Task, place: Place) -> bool:
    """Return whether a place is in a loop's own code after the model, which is not run again."""
    return place.in_loss and not task.run_state.rerun.has_loss


def with_rows_of_output(task: Task, alarm: Incident) -> Incident:
    """Add the output's non-finite rows to an alarm that no rerun explains, and return it."""
    batch = task.last_batch
    for tensor in tensors_in(batch.model_output):
        if health(tensor) is Health.BROKEN and (rows := Rows(batch).of(tensor)):
            alarm.message += f"\n{_name_rows(alarm, rows, batch)}"
            break
    return alarm


def _name_rows(incident: Incident, rows: list[int], batch: BatchRecord) -> str:
    incident.rows = rows
    confirm_indices(batch)
    # A collate function may give the batch other rows than it has samples.
    if batch.indices is None or len(batch.indices) != batch.size:
        return f"Rows of the batch: {some(map(str, rows))}."
    incident.samples = [batch.indices[row] for row in rows]
    dataset = batch.loader and batch.loader.dataset()
    return f"Samples: {some(describe_sample(dataset, index) for index in incident.samples)}."


def _headline(task: Task, finding: Finding) -> Incident:
    origin, place = finding.origin, finding.origin.place
    if origin.source == "batch":
        message = f"the data is not finite: {origin.name} holds a NaN or an infinity."
        if finding.writes_to_batch:
            message += "\nThe model writes to its batch in place, and may have put it there itself."
        return Incident("nonfinite_input", message, details={"key": origin.name})
    if origin.source == "state":
        is_parameter = origin.name in dict(task.trained_parameters)
        return Incident(
            "nonfinite_state",
            f"{origin.name} was not finite before this step began.",
            module=origin.name.rpartition(".")[0],
            parameters=[origin.name] if is_parameter else None,
            details={"before_step": True},
        )
    who = _who(task, place)
    if origin.source == "statistics":
        message = f"this batch ruins the running statistic {origin.name} of {who}."
        return Incident("nonfinite_state", message, module=place.module)
    is_scripts = _is_in_scripts_loss(task, place)
    details = {} if is_scripts else {"operation": place.backward or origin.name}
    if finding.symptom == "gradient":
        message = (
            f"the backward pass of {who} gives a gradient that is not finite."
            if place.backward or is_scripts
            else f"{who} computes a value that is not finite, which the forward pass hides, but "
            "which reaches the gradients."
        )
        return Incident(
            "nonfinite_gradient",
            message,
            module=place.module,
            parameters=finding.parameters,
            details=details,
        )
    if place.in_loss:
        message = "the loss is not finite, though the model's output is finite."
        return Incident("nonfinite_loss", message, details=details)
    message = f"the output of {who} is not finite."
    return Incident("nonfinite_output", message, module=place.module, details=details)


def _operation_facts(task: Task, origin: Origin) -> list[str]:
    if _is_in_scripts_loss(task, origin.place):
        return ["It arose in the loop's code after the model, which is not run again."]
    facts = []
    if origin.source == "operation" and (operation := origin.place.backward or origin.name):
        is_literal = operation in ("scalar_tensor", "lift_fresh")
        facts.append("It is written as a constant." if is_literal else f"It arose in {operation}.")
    if origin.mask is not None:
        mask = origin.mask
        maker = _who(task, mask.place) if mask.source == "operation" else mask.name
        facts.append(f"It was given minus infinity from {maker}.")
    elif origin.largest_operand is not None:
        facts.append(f"Its inputs were finite, largest magnitude {origin.largest_operand:.2g}.")
    return facts


def _script_facts(fault: Fault) -> list[str]:
    if fault.get("was_given"):
        return [f"{fault['operation']} was given data that is not finite, such as a target."]
    facts = [f"It arose in {fault['operation']}."]
    if (largest := fault["largest_operand"]) is not None:
        facts.append(f"Its inputs were finite, largest magnitude {largest:.2g}.")
    return facts


def _who(task: Task, place: Place) -> str:
    if place.module is None:
        return "the loss" if place.in_loss else "Task.forward"
    kind = type(named_modules(task.base_model)[place.module]).__name__
    return f"{place.module or 'the model'} ({kind})"
