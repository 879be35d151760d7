"""Checks how a script turns a model's outputs into predictions and scores, in evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hookreg.core.incident import Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.script import Score
from hookreg.core.task import Task
from hookreg.detect.detector import Fault, finding
from hookreg.detect.traces import BINARY, CLASSES, DISTANCES, TraceDetector, loss_calls, value_of

KIND = "wrong_score"
# These keep each value as it is.
_KEEPING = {"cat", "clone", "contiguous", "cpu", "detach", "double", "flatten", "float", "get"}
_KEEPING |= {"getitem", "reshape", "squeeze", "to", "type", "view", "view_as"}
_ELEMENTWISE = {"abs", "double", "float", "int", "long", "pow", "square", "to", "type"}

define_kind(
    KIND,
    Topic.LEARNING,
    "A script's evaluation broadcasts predictions against targets, takes logits for probabilities, "
    "picks along the wrong dimension, or compares values of two scales",
    "The message names the operation",
    why="The model may be sound, but its reported score, and any choice made by it, is not",
    example="correct = (logits.argmax(1, keepdim=True) == labels).sum()",
)


@register_hook("scoring")
class Scoring(TraceDetector):
    """Warns of faults in the code that scores a model's outputs in a script's first evaluation."""

    config_switch = True

    def on_start(self, task: Task) -> None:
        self._losses: set[str] = set()  # that the model trains on
        self._targets: list[tuple[float, float]] = []  # the mean and std of a distance's targets
        self._checked = 0

    def read(self, task: Task, batch: BatchRecord) -> None:
        for call in loss_calls(batch):
            self._losses.add(call.name)
            target = value_of(call, "target") if call.name in DISTANCES else None
            if target is not None and target.numel() >= 16:
                self._targets.append((float(target.float().mean()), float(target.float().std())))

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        task.services.spare_batches(self, 64)  # an evaluation may have used no loader
        if len(task.run_state.script.scores) > self._checked:
            self.on_end(task)

    def on_end(self, task: Task) -> None:
        scores, own = task.run_state.script.scores, {id(p) for _, p in task.trained_parameters}
        new, self._checked = scores[self._checked :], len(scores)
        for score in (x for x in new if x.model and x.model.parameter_ids & own):
            faults = (
                *_broadcast(score),
                *_picked(score, self._losses),
                *_threshold(score, self._losses),
                *_other_scale(score, self._targets),
            )
            for what, line, fix in faults[:1]:
                self.warn_of_script(task, "", finding(KIND, f"in evaluation, {what}.", line, fix))


def _behind(score: Score, names: set[str]) -> Score:
    """Return the nearest score, from this one back, that none of these functions has returned."""
    while score.name in names and score.operands:
        score = next((x for x in score.operands if x.model), score.operands[0])
    return score


def _broadcast(score: Score) -> Iterator[Fault]:
    """Yield the fault of a total over all pairs of one column and one row of as many samples."""
    is_total = score.name in ("mean", "sum") and not score.shape
    if not (is_total or score.name in DISTANCES):
        return
    pairs = _behind(score.operands[0], _ELEMENTWISE) if is_total else score
    if len(pairs.operands) != 2 or pairs.name not in ("eq", "ne", "sub", "rsub", *DISTANCES):
        return
    row, column = sorted(pairs.operands, key=lambda x: len(x.shape))
    if len(row.shape) == 1 and column.shape == (*row.shape, 1) and row.shape[0] > 1:
        is_meant = column.name in ("getitem", "unsqueeze") or (row.model and column.model)
        what = (
            f"{pairs.name} broadcasts {list(column.shape)} against {list(row.shape)}, so each "
            "prediction is compared with the target of every sample"
        )
        if not is_meant:
            yield what, pairs.line, "Give both one shape, as with target.view_as(prediction)."


def _picked(score: Score, losses: set[str]) -> Iterator[Fault]:
    if score.name not in ("argmax", "max", "softmax") or not score.numbers:
        return
    given, dim = score.operands[0], int(score.numbers[0])
    is_output = _behind(given, _KEEPING | {"sigmoid", "softmax"}).name == "output"
    if not is_output or len(given.shape) < 2 or not -len(given.shape) <= dim < len(given.shape):
        return
    what = f"{score.name} is over dimension {dim} of the {list(given.shape)} outputs"
    if given.shape[dim] == 1 and given.shape[0] > 1 and losses & {*BINARY}:
        what += ", which has one entry, so all predictions are the same"
        yield what, score.line, "For one output, compare its logit with 0."
    # The maximum of each column is a statistic.
    is_table = len(given.shape) == 2 and min(given.shape) > 1 and score.name != "max"
    if dim == 0 and is_table and losses and losses <= {*CLASSES}:
        yield f"{what}, which is the batch's", score.line, "Use the classes' dimension, 1."


def _threshold(score: Score, losses: set[str]) -> Iterator[Fault]:
    is_cut = score.name in ("gt", "ge", "lt", "le") and len(score.numbers) == 1
    if not (is_cut or score.name == "round") or len(losses & {*BINARY}) != 1:
        return
    limit, given = score.numbers[0] if is_cut else 0.5, _behind(score.operands[0], _KEEPING)
    is_squashed = given.name == "sigmoid"
    output = _behind(given.operands[0], _KEEPING) if is_squashed else given
    if output.name != "output" or output.values is None or len(output.values) < 8:
        return
    is_probability = bool(((output.values >= 0) & (output.values <= 1)).all())
    if limit == 0.5 and not (is_squashed or is_probability) and BINARY[1] in losses:
        what = "logits are compared with the threshold 0.5, which is one for probabilities"
        yield what, score.line, "Apply a sigmoid first, or compare them with 0."
    elif limit == 0.5 and is_squashed and is_probability and BINARY[0] in losses:
        what = "a sigmoid is applied to outputs that are probabilities already, so all exceed 0.5"
        yield what, given.line, "Remove that sigmoid."
    elif limit == 0 and is_cut and (is_squashed or (is_probability and BINARY[0] in losses)):
        yield "probabilities are compared with 0, which all exceed", score.line, "Use 0.5."


def _other_scale(score: Score, trained: list[tuple[float, float]]) -> Iterator[Fault]:
    """Yield the fault of bare outputs that meet targets on another scale than in training."""
    if score.name not in ("sub", "rsub", *DISTANCES) or len(score.operands) != 2 or not trained:
        return
    data, output = sorted(score.operands, key=lambda x: x.model is not None)
    if data.model or data.values is None or len(data.values) < 16:
        return
    is_same_size = math.prod(data.shape) == math.prod(output.shape)
    if _behind(output, _KEEPING).name != "output" or not is_same_size:
        return
    mean, std = float(data.values.float().mean()), float(data.values.float().std())
    if all(b and (std > 10 * b or abs(mean - a) > 10 * b) for a, b in trained):
        what = (
            f"the outputs are compared with targets of mean {mean:.3g} and std {std:.3g}, but the "
            "model has trained on targets of mean {:.3g} and std {:.3g}".format(*trained[0])
        )
        yield what, score.line, "Scale the targets as in training, or scale the outputs back."
