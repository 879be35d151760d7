"""Checks that a model trains in training mode, and is evaluated in eval mode without gradients."""

from __future__ import annotations

import linecache

from torch import nn

from hookreg._internal.lines import short
from hookreg._internal.modules import named_modules
from hookreg._internal.torch_internals import NormBase
from hookreg.core.errors import some
from hookreg.core.incident import Topic, define_kind
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.script import Use
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, finding
from hookreg.detect.traces import label_of, name_of

KIND = "wrong_mode"
KEPT_GRAPHS = 16
_NO_GRAPH = Use(training=True, has_graph=False)

define_kind(
    KIND,
    Topic.LEARNING,
    "A model with dropout or BatchNorm trains in eval mode, or is evaluated in training mode",
    "Call `model.eval()` before each evaluation, and `model.train()` after it",
    why="Eval mode turns dropout off and freezes BatchNorm's statistics. Training mode makes "
    "scores noisy, and lets test data into those statistics",
    example="for epoch in range(10):\n    train(model)\n    model.eval()\n    validate(model)",
    is_cause=True,
)


@register_hook("modes")
class Modes(Detector):
    """Warns of training in eval mode, and of evaluation in training mode or with gradients."""

    config_switch = True
    before = ("not_learning",)

    def on_start(self, task: Task) -> None:
        self._has_trained: set[str] = set()  # the modules that were seen in training mode
        self._in_eval: set[str] = set()  # those that were in eval mode at the look before
        # For each set that was evaluated in training mode: the module, the line, the iteration
        # and the pass.
        self._evaluated: dict[str, tuple[str, str | None, int, int]] = {}
        self._is_meant: set[str] = set()  # sets
        self._trained: int | None = None  # the latest dataset's id

    def next_look(self, task: Task) -> float:
        gap = min(max(task.iteration // 8, 1), 256)
        return task.iteration + -task.iteration % (1 << gap.bit_length() - 1)

    def on_update(self, task: Task) -> None:
        if not self.is_due(task):
            return
        calls = task.last_batch.calls
        modes = {"": task.base_model.training} if calls is None else {}
        for call in calls or ():
            modes[call.module] = call.training or modes.get(call.module, False)
        self._has_trained.update(name for name, is_training in modes.items() if is_training)
        before, self._in_eval = self._in_eval, {name for name in modes if not modes[name]}
        for name in before & self._in_eval:
            self._check_training(task, name)

    def _check_training(self, task: Task, name: str) -> None:
        if (KIND, name) in self.reported:
            return
        module = named_modules(task.base_model)[name]
        layers = [x for x in mode_dependent(module) if not x.training]
        if name in self._has_trained and any(p.requires_grad for p in module.parameters()):
            how = "has not been put back in training mode after model.eval()"
        else:  # turning dropout off, or freezing pretrained statistics, may be meant
            layers, how = list(filter(_is_fresh_norm, layers)), "has never been in training mode"
        if layers:
            what = (
                f"{name or 'the model'} trains in eval mode: it {how}. That affects "
                f"{some((label_of(task, x) for x in layers), 4)}."
            )
            lines = (x.line for x in task.last_batch.calls or () if x.module == name)
            fix = "Call model.train() after each evaluation."
            self.warn(task, name, finding(KIND, what, next(lines, None), fix, module=name))

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        task.services.spare_batches(self)
        if batch.loader is None or not batch.calls:
            return
        if batch.split == "train":
            self._trained = batch.loader.dataset_id
            return
        if batch.loader.dataset_id == self._trained:  # as when statistics are measured again
            self._is_meant.add(batch.split)
        call = batch.calls[0]
        if call.has_graph and batch.graphs_kept >= KEPT_GRAPHS:
            what = (
                f"the evaluation runs with gradients, and keeps the graphs of {batch.graphs_kept} "
                "batches in memory, with all their activations."
            )
            fix = "Run it under torch.no_grad(), and add up loss.item()."
            self.warn(task, "evaluation", finding("growth", what, call.line, fix))
        this = call.module, call.line, task.iteration, batch.epoch
        first = self._evaluated.setdefault(batch.split, this)
        # Passes with no training between them are Monte Carlo dropout's.
        if not call.training or (first[2] == task.iteration and first[3] != batch.epoch):
            self._is_meant.add(batch.split)
        elif first[2] != task.iteration:
            self._check_evaluations(task)

    def on_end(self, task: Task) -> None:
        self._check_evaluations(task)
        own = {module: name for name, module in named_modules(task.base_model).items()}
        for model in task.run_state.script.models:
            is_evaluated = model.last_use == _NO_GRAPH and model.evaluations[_NO_GRAPH]
            name = own.get(model.module())  # type: ignore[arg-type]
            if name is not None and is_evaluated and not self._evaluated:
                self._warn_of_evaluation(task, name, model.last_line)

    def _check_evaluations(self, task: Task) -> None:
        for split in self._evaluated.keys() - self._is_meant:
            self._is_meant.add(split)
            self._warn_of_evaluation(task, *self._evaluated[split][:2])

    def _warn_of_evaluation(self, task: Task, name: str, line: str | None) -> None:
        # A GAN's generator is often sampled in training mode on purpose.
        script = task.run_state.script
        if script.is_adversarial or any(x.needs_training_mode for x in script.models):
            return
        if layers := mode_dependent(named_modules(task.base_model)[name]):
            what = (
                f"{name or 'the model'} is evaluated in training mode, which affects "
                f"{some((label_of(task, x) for x in layers), 4)}."
            )
            fix = "Call model.eval() first, and model.train() afterwards."
            self.warn(task, "evaluation", finding(KIND, what, line, fix, module=name))

    def see_trace(self, task: Task, batch: BatchRecord) -> None:
        if batch.split == "train" or (batch.calls and batch.calls[0].training):
            return
        for call in batch.trace or ():
            if "dropout" not in call.name or not (
                call.arguments.get("training") and call.arguments["p"]
            ):
                continue
            layer, line = call.layer(), call.line
            # A registered layer in training mode, or an explicit argument, is Monte Carlo dropout.
            if name_of(task, layer) is None and "Dropout" in call.layer_type.__name__:
                fix = "This layer is not registered, so eval() misses it. Build it in __init__."
            elif layer is not None and not layer.training and "training" not in _source(line):
                fix = f"F.{call.name} is on unless it is given training=self.training."
            else:
                continue
            what = f"dropout is active in eval mode{short(line)}."
            self.warn(task, "dropout", finding("live_dropout", what, line, fix))


def mode_dependent(model: nn.Module) -> list[nn.Module]:
    """Return the layers that compute something else in eval mode than in training mode."""

    def depends(layer: nn.Module) -> bool:
        if isinstance(layer, NormBase):
            return bool(layer.track_running_stats)
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            return layer.dropout > 0 and getattr(layer, "num_layers", 2) > 1
        return "Dropout" in type(layer).__name__ and bool(getattr(layer, "p", 0))

    return list(filter(depends, model.modules()))


def _is_fresh_norm(layer: nn.Module) -> bool:
    if not (isinstance(layer, NormBase) and layer.affine and layer.weight.requires_grad):
        return False
    return layer.running_mean is not None and not layer.running_mean.any()


def _source(line: str | None) -> str:
    """Return the code of the call at file:number, or "training" if that cannot be read."""
    file, _, number = (line or ":0").rpartition(":")
    lines = [linecache.getline(file, int(number) + n) for n in range(4)]
    is_whole = lines[0].count("(") <= lines[0].count(")")
    return (lines[0] if is_whole else "".join(lines)) or "training"
