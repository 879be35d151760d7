"""The summary's line on the loss: its terms with their weights, and how it has changed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from torch import Tensor

from hookreg._internal.lines import is_users, short
from hookreg.core.records import BatchRecord
from hookreg.core.task import Task
from hookreg.detect.summary.wording import owner, percent, plural
from hookreg.detect.terms import Term, chance_of, lone_loss, terms_of
from hookreg.detect.traces import BINARY, CLASSES, loss_calls, value_of
from hookreg.runs.folder.summary import Line

LOOKS = 8


class LossFacts:
    """Reads the terms of the loss from the graphs of the first traced passes."""

    def __init__(self) -> None:
        self._formulas: dict[str, tuple[int, str]] = {}  # by line, with how much of each is known
        self._chance: float | None = None
        self._looks = 0
        self._varying: set[str] = set()  # the lines at which the weights have changed
        self._labels: Tensor | None = None  # how often each class has been a target

    def _count_classes(self, batch: BatchRecord) -> None:
        calls = [x for x in loss_calls(batch) if x.name in (*CLASSES, *BINARY, "ctc_loss")]
        if calls and all(x.name in BINARY for x in calls):
            for labels in (value_of(x, "target") for x in calls):
                if labels is not None and ((labels == 0) | (labels == 1)).all():
                    self._add_labels(labels.flatten(), 2)
            return
        if len(calls) != 1 or (scores := calls[0].input) is None or len(scores.shape) < 2:
            return
        is_ctc = calls[0].name == "ctc_loss"
        labels = value_of(calls[0], "target" + "s" * is_ctc)
        classes = scores.shape[-1 if is_ctc else 1]
        if labels is not None and not labels.is_floating_point():
            unused = calls[0].arguments["blank" if is_ctc else "ignore_index"]
            labels = labels[(labels >= 0) & (labels < classes) & (labels != unused)]
            self._add_labels(labels, classes)

    def _add_labels(self, labels: Tensor, classes: int) -> None:
        counts = labels.long().bincount(minlength=classes)
        earlier = self._labels
        self._labels = counts if earlier is None or len(earlier) != classes else counts + earlier

    def read(self, task: Task, batch: BatchRecord) -> None:
        self._looks += 1
        self._count_classes(batch)
        if self._looks > LOOKS or batch.loss_with_graph is None:
            return
        if not (terms := terms_of(batch)):
            return
        lines = [x.call.line for x in terms if x.call]
        lines += [x.line for x in batch.loss_operations or ()][::-1]
        place = short(next((x for x in lines if x and is_users(x)), None))
        # A trace may have ended before the loss, and a graph may have lost its constants.
        known = sum((x.call is not None) + (not math.isnan(x.weight)) for x in terms)
        if known < self._formulas.get(place, (0, ""))[0]:
            return
        earlier, formula = self._formulas.get(place), _formula(terms)
        if earlier and earlier[0] == known and not earlier[1].startswith(formula + place):
            self._varying.add(place)
        self._formulas[place] = known, formula + place
        lone = lone_loss(terms) if len(self._formulas) == 1 and terms[0].weight == 1 else None
        self._chance = None if lone is None else chance_of(lone)

    def lines(self, task: Task) -> Iterator[Line]:
        history = task.run_state.history
        counts = None if task.run_state.script.is_adversarial else self._labels
        if counts is not None and (total := int(counts.sum())):
            text = (
                f"{owner(task)}a sample of {plural(total, 'label')} has "
                f"{int(counts.count_nonzero()):,} of the {len(counts):,} classes; "
                f"{percent(int(counts.max()) / total)} are class {int(counts.argmax())}"
            )
            yield {"topic": "Data", "text": text}
        first = next(iter(history.losses()), None)
        recent = [x.loss for x in history.recent if math.isfinite(x.loss)]
        recent = recent[-max(history.updates // 4, 1) :]
        # Where a script's backward pass is out of sight, the record has a loss of 0.
        if first is None or not recent or not (first or any(recent)):
            return
        text = f"from {first:.3g} to {fmean(recent):.3g}"
        # A script's loss is the sum over its backward passes.
        is_mean = history.batches == history.updates or not task.last_batch.has_own_backward
        if self._chance is not None and is_mean:
            text += f", where chance is {self._chance:.3g}"
        texts = [
            text + ", with weights that vary" * (place in self._varying)
            for place, (_, text) in self._formulas.items()
        ]
        formula = ", and ".join(texts[:2])
        text = owner(task) + "; ".join(filter(None, [formula, text]))
        yield {"topic": "Loss", "text": text, "first": first, "last": fmean(recent)}


def _formula(terms: list[Term]) -> str:
    """Return the sum of the terms, with weights as against the first one's."""
    unit, parts = abs(terms[0].weight) or 1.0, Counter[str]()
    for number, term in enumerate(terms):
        size = abs(term.weight) / unit if number or not term.weight else 1.0
        factor = "c x " if math.isnan(size) else f"{size:.3g} x " * (f"{size:.3g}" != "1")
        parts[f"{'-' if term.weight < 0 else '+'} {factor}{term.name}"] += 1
    texts = [text + f", {count} times" * (count > 1) for text, count in parts.items()]
    formula = " ".join(texts[:5] + ["and more"] * (len(texts) > 5)).removeprefix("+ ")
    # A mean's own factor is mostly that of accumulation.
    is_scaled = "sum" in terms[0].name and abs(math.log(unit)) > 1e-6
    return f"({formula}) x {unit:.3g}" if is_scaled else formula
