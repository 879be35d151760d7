"""Recording what a script computes from a model's outputs in its first evaluation."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from hookreg._internal.storage import is_dense
from hookreg.core.script import ModelRecord, Score, ScriptRecord
from hookreg.integrations.observer.evidence import key_of

MAX_CALLS = 32  # of a model
MAX_OPERATIONS = 2048  # that are heard in all, whatever their operands
_MAX_SCORES, _MAX_COPIED = 256, 4096
_COMPARING = ("sub", "rsub", "eq", "_loss", "entropy")  # whose other operand is of interest


class ScoreCode:
    """Records the torch functions that are applied to an evaluated model's outputs.

    `LossCode` intercepts the calls, and passes each to `hear`.
    """

    def __init__(self, record: ScriptRecord) -> None:
        self._record = record
        self._known: dict[Hashable, Score] = {}  # by `key_of`
        self._left = MAX_OPERATIONS
        self.is_on = False

    def follow(self, model: ModelRecord, outputs: Iterable[Tensor]) -> bool:
        """Follow a call's outputs in the model's first evaluation. Return False in any other."""
        self.is_on = self._left > 0 and not model.is_scored
        model.is_scored |= model.evaluations.total() >= MAX_CALLS
        for output in outputs if self.is_on else ():
            if _is_plain(output):
                self._known[key_of(output)] = _score("output", output, model, copies=True)
        return self.is_on

    def end(self) -> None:
        """Stop following, since training goes on."""
        self.is_on, self._known = False, {}
        for model in self._record.models:
            model.is_scored |= model.evaluations.total() > 0

    def hear(self, name: str, args: Any, kwargs: Any, result: Any, line: str) -> None:
        """Record a torch function's call, if it was given a tensor that is followed."""
        self._left -= 1
        self.is_on = self._left > 0 and len(self._record.scores) < _MAX_SCORES
        given = [*(args[0] if name in ("cat", "stack") and args else args), *kwargs.values()]
        tensors = [x for x in given if _is_plain(x)]
        sources = [self._known[x] for x in map(key_of, tensors) if x in self._known]
        results = [x for x in (result if isinstance(result, tuple) else [result]) if _is_plain(x)]
        if not sources or not results:
            return
        if key_of(results[0]) in map(key_of, tensors):
            if name.endswith("_") and not name.endswith("__"):  # it has written over its input
                self._known[key_of(results[0])] = Score(
                    name, tuple(results[0].shape), sources[0].model
                )
            return
        name, model = name.strip("_"), sources[0].model
        score = _score(name, results[-1], model, copies=name in ("sigmoid", "mul", "add"))
        score.line, copies = line, name.endswith(_COMPARING)
        score.operands = [
            self._known.get(key_of(x)) or _score("data", x, None, copies=copies)
            for x in tensors[:2]
        ]
        score.numbers = [x for x in given if type(x) in (int, float)]
        self._record.scores.append(score)
        for tensor in results:
            self._known[key_of(tensor)] = score


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and is_dense(value)


def _score(name: str, tensor: Tensor, model: ModelRecord | None, *, copies: bool) -> Score:
    score = Score(name, tuple(tensor.shape), model)
    if copies and tensor.is_floating_point():
        score.values = tensor.detach().flatten()[:_MAX_COPIED].clone()
    return score
