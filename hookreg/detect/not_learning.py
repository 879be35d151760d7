"""Warns of a run that has diverged, or does no better than chance, and lists the evidence."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean, variance
from typing import Any

import torch
from torch import Tensor

from hookreg._internal.criteria import IGNORED, ignored_label
from hookreg._internal.deferred_scalars import Reading
from hookreg._internal.graphs import BCE, ignored, loss_terms, node_value, operation
from hookreg._internal.torch_internals import node_saved
from hookreg.core.errors import some
from hookreg.core.incident import Incident, Topic, define_kind, is_cause
from hookreg.core.records import BatchRecord
from hookreg.core.registry import register_hook
from hookreg.core.task import Task
from hookreg.detect.detector import Detector, has_cause

OFTEN, SELDOM = 4, 128  # steps between looks: at first, and once it is seen to learn
MIN_STEPS = 100
PATIENCE = 2048  # steps before a verdict of chance, unless the run ends or has blown up
MIN_SAMPLES = 500
FEW_SAMPLES = 200  # enough beside other evidence
TEST_BATCHES = 16
BY_CHANCE, BEYOND_DOUBT = 2.0, 5.0  # z-scores
BLOWN_UP = 10  # times the first loss, and the loss of a guess
WARMING_UP = 1.2  # how much the rate has risen over the looks that are judged
_STATE = ("first", "peak", "every", "is_explained", "has_learned", "takes_labels")

MAX_ENTROPY = 15  # of equal scores for three million classes
MAX_ROWS = 256
MAX_COLUMNS = 1024
_TINY = 1e-30

define_kind(
    "not_learning",
    Topic.LEARNING,
    "The loss has diverged, the model does no better than chance, or decay has wiped it out",
    "Lower the learning rate, check that inputs and targets match, and run `hookreg check`",
    why="The run ends with a model that is of no use",
    example="torch.optim.SGD(model.parameters(), lr=100)",
    is_cause=True,
)


@register_hook("not_learning")
class NotLearning(Detector):
    """Warns when the loss has diverged, or the model does no better than chance."""

    config_switch = True
    needs = ("loss_with_graph",)

    def __init__(self) -> None:
        super().__init__()
        # Each has the iteration, the figures of `measure_loss`, and the rate soon after.
        self.looks: deque[tuple[float, ...]] = deque(maxlen=128)
        self.first: float | None = None
        self.peak = (0.0, 0)  # the highest loss that counts as blown up, and its iteration
        self.every = OFTEN
        self.is_explained = self.has_learned = self.takes_labels = False
        self._pending: tuple[int, Reading] | None = None
        self._tests: list[Reading] = []  # of the latest evaluation
        self._tested: tuple[str, int] = ("", 0)  # its split, and the iteration

    def next_look(self, task: Task) -> float:
        if self.is_explained or self.reported:
            return math.inf
        return task.iteration + -task.iteration % self.every

    def on_loss_and_meter(self, task: Task) -> None:
        if self.is_due(task) and task.last_batch.has_whole_graph:
            self._look(task)

    def see_batch(self, task: Task, batch: BatchRecord) -> None:
        task.services.spare_batches(self)
        # Only the last evaluation is judged. Where the run's length is unknown, any may be that.
        if batch.split == "train" or not self.takes_labels or task.where < 1:
            return
        if self._tested != (batch.split, task.iteration):
            self._tested, self._tests = (batch.split, task.iteration), []
        if len(self._tests) < TEST_BATCHES:
            self._look_at_test(task, batch)

    def on_incident(self, task: Task, incident: Incident) -> None:
        self.is_explained |= is_cause(incident.kind)

    def on_end(self, task: Task) -> None:
        self._collect(task)
        self._judge(task, is_last=task.stop_reason is None)
        self._judge_test(task)

    def _look(self, task: Task) -> None:
        loss = task.last_batch.loss_with_graph
        if loss is None or (self._pending and self._pending[0] == task.iteration):
            return
        self._collect(task)
        self._judge(task, is_last=False)
        if (figures := measure_loss(loss)) is None:
            self.every = SELDOM
        else:
            if not self.looks:
                self.takes_labels = takes_labels(loss, task.last_batch.target)
            # The figures reach the host with the step's gradient norms.
            self._pending = task.iteration, task.readings.later(figures)

    def _collect(self, task: Task) -> None:
        pending, self._pending = self._pending, None
        if pending is None or not all(map(math.isfinite, task.readings.arrived(pending[1]))):
            return
        iteration, (_, _, guess, loss, *_) = pending
        rate = task.optimizer.param_groups[0].get("lr")  # a tensor would cost a wait
        self.looks.append((iteration, *pending[1], float(rate) if isinstance(rate, float) else 0.0))
        self.first = loss if self.first is None else self.first
        if loss > BLOWN_UP * max(self.first, guess):
            self.peak = max(self.peak, (loss, iteration))
        recent = list(self.looks)[-8:]
        learns = loss < guess and combined((x[1], x[2]) for x in recent)[1] > BEYOND_DOUBT
        self.has_learned |= learns
        # Else 32 looks each time that the run doubles in length, or 16 if those have the samples.
        looks = 16 if 16 * pending[1][0] >= 2 * MIN_SAMPLES else 32
        is_too_early = 2.2 * iteration < min(task.max_iteration or 0, PATIENCE)
        if is_too_early:  # to count for a verdict of chance
            looks //= 2
        gap = (1 << iteration.bit_length()) // (2 * looks)
        self.every = SELDOM if learns else min(max(gap, OFTEN), SELDOM)

    def _judge(self, task: Task, *, is_last: bool) -> None:
        late = [look for look in self.looks if look[0] >= task.iteration / 2]
        if len(late) < 8 or self.first is None:
            return
        samples, z = combined((look[1], look[2]) for look in late)
        peak, when = self.peak
        losses = sorted(look[4] for look in late)
        guess, loss = sum(look[3] for look in late) / len(late), losses[len(losses) // 2]
        # Where all targets are alike, as for a GAN's generator, a high loss is part of the game.
        is_far_off = samples > 0 and losses[0] > BLOWN_UP * max(self.first, guess)
        is_guessing = samples >= FEW_SAMPLES and z < BY_CHANCE
        is_guessing = is_guessing and is_shuffled([(look[5], look[6]) for look in late])
        is_due = task.iteration >= (MIN_STEPS if is_last else max(PATIENCE, _tenth_of_run(task)))
        # A warm-up may be longer than that, or than all of a trial run.
        is_due = is_due and not late[-1][7] > WARMING_UP * late[0][7]
        # A language model first learns how common each token is, and may end a short run there.
        has_fallen = loss < self.first - 1 and self.first < 1.1 * guess < MAX_ENTROPY
        is_due = is_due and not (has_fallen and task.iteration < PATIENCE)
        if peak and (is_far_off or is_guessing):
            seen = (
                f"the run has diverged: the loss went from {self.first:.3g} to {peak:.3g} at "
                f"iteration {when}, and is now {loss:.3g}, where chance level is {guess:.3g}."
            )
            self._report(task, seen, "Try a tenth of the learning rate, a warm-up or clipping.")
        # A discriminator that has learned is meant to end at chance.
        elif is_guessing and is_due and samples >= MIN_SAMPLES and not self.has_learned:
            seen = (
                f"the model does no better than chance after {task.iteration} steps.\nOn {samples} "
                f"recent samples, its outputs fit their targets as they fit shuffled ones (z = "
                f"{z:.1f}). The loss began at {self.first:.3g}, and is now {loss:.3g}."
            )
            self._report(task, seen, "Check the learning rate, and that inputs and targets match.")

    def _look_at_test(self, task: Task, batch: BatchRecord) -> None:
        logits, labels = batch.model_output, batch.target
        if not (isinstance(logits, Tensor) and isinstance(labels, Tensor) and self.looks):
            return
        is_classifier = logits.ndim == 2 and labels.shape == logits.shape[:1]
        # Trained on as many classes, and not an embedding.
        if is_classifier and math.isclose(
            math.log(logits.shape[1]), self.looks[-1][3], rel_tol=1e-5
        ):
            labels = labels.to(logits.device, torch.long)
            is_no_class = (labels < 0) | (labels >= logits.shape[1])  # an index must never assert
            if (ignored := ignored_label(task.loss)) is not None:
                is_no_class |= labels == ignored
            labels = labels.masked_fill(is_no_class, IGNORED)
            self._tests.append(task.readings.later(measure_test(logits, labels)))

    def _judge_test(self, task: Task) -> None:
        """Warn of a model that fits its training labels, and is near chance on the test data.

        A weak signal scores near chance too. But then the outputs do not group by class.
        """
        if self._tested[1] < 0.9 * task.iteration:  # the model has moved on since
            return
        tests = [x for x in map(task.readings.arrived, self._tests) if x[0]]
        samples, z = combined((x[0], x[1]) for x in tests)
        hits, by_chance = sum(x[2] for x in tests), sum(x[3] for x in tests)
        if samples < FEW_SAMPLES or hits > by_chance + BEYOND_DOUBT * math.sqrt(by_chance):
            return
        grouping = combined((x[0], x[4]) for x in tests)[1]
        fit = combined((x[1], x[2]) for x in list(self.looks)[-8:])[1]
        if task.updates >= MIN_STEPS and fit > BEYOND_DOUBT and grouping > max(BEYOND_DOUBT, 3 * z):
            seen = (
                f"the model fits its training labels, but is near chance on the test data: "
                f"{hits / samples:.0%} right of {samples}, where chance level is "
                f"{by_chance / samples:.0%}.\nIts outputs do differ by test class (z = "
                f"{grouping:.0f}), so the inputs tell the classes apart."
            )
            remedy = (
                "Check that the training labels are in the order of their inputs, and that both "
                "splits number the classes alike."
            )
            self._report(task, seen, remedy)

    def _report(self, task: Task, seen: str, remedy: str) -> None:
        if not (self.is_explained or has_cause(task)):
            lines = [seen, *_evidence(task), f"{remedy} `hookreg check` probes for other causes."]
            self.warn(task, "", Incident("not_learning", "\n".join(lines)))

    def state_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in _STATE}
        # A step's readings have arrived by its end, unless no guard has asked for any.
        pending = self._pending if self._pending and self._pending[1] else None
        return super().state_dict() | own | {"looks": list(self.looks), "pending": pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        vars(self).update({key: state[key] for key in _STATE}, _pending=state["pending"])
        self.looks = deque(state["looks"], maxlen=self.looks.maxlen)


def _tenth_of_run(task: Task) -> float:
    """Return a tenth of the run's iterations, which is how long a warm-up may take."""
    return (task.max_iteration or 0) / 10


def _evidence(task: Task) -> list[str]:
    group = task.optimizer.param_groups[0]
    settings = {"learning rate": task.step_lr, "weight decay": group.get("weight_decay")}
    listed = "".join(f", {name} {value:.3g}" for name, value in settings.items() if value)
    is_known = task.run_state.optimization.stands_in_for is None
    lines = [f"The optimizer is {type(task.optimizer).__name__}{listed}."] * is_known
    gradients = {n: p.grad for n, p in task.trained_parameters if type(p.grad) is torch.Tensor}
    if zero := [name for name, x in gradients.items() if not (x.is_sparse or x.any())]:
        lines.append(f"The last gradient is exactly zero, as behind dead units, for {some(zero)}.")
    return lines


def measure_loss(loss: Tensor) -> list[Tensor] | None:
    """Return statistics of how well the outputs fit the targets, or None for an unknown loss.

    They are the number of samples that count, their z-score against shuffled targets, the loss of a
    blind guess, the loss, and the two values from `_level`.
    """
    # Label smoothing adds a term on the same scores.
    terms = [term for term in loss_terms(loss) if operation(term) != "LogSoftmax"]
    if len(terms) != 1 or (name := operation(term := terms[0])) not in ("NllLoss", "MseLoss", BCE):
        return None
    output, target = node_saved(term, "self"), node_saved(term, "target")
    if output is None or target is None or node_saved(term, "reduction") != 1 or not target.ndim:
        return None
    output, target = (x[:: len(x) // MAX_ROWS | 1][: 2 * MAX_ROWS] for x in (output, target))
    # The term without its weight, which may grow in a healthy run.
    if (value := loss.detach() if loss.grad_fn is term else node_value(term)) is None:
        return None
    value = value.float()
    if name == "NllLoss":
        guess = torch.full_like(loss, math.log(output.shape[1]), dtype=torch.float32)
        level = _level(target.float(), target != ignored(term))
        return [*measure_classes(output, target, ignored(term)), guess, value, *level]
    output, target = (x.reshape(len(x), -1) for x in (output, target))
    output, target = (x[:, :: x.shape[1] // MAX_COLUMNS | 1].float() for x in (output, target))
    guess = target.square().mean()
    fits = (output - output.mean(0)) @ (target - target.mean(0)).T
    count = (target != target[0]).any() * float(len(target))
    z = _z_score(fits, torch.ones_like(fits[0]))
    guess = torch.full_like(guess, math.log(2)) if name == BCE else guess
    return [count, z, guess, value, *_level(target[:, 0], torch.ones_like(fits[0]))]


def _level(targets: Tensor, counts: Tensor) -> list[Tensor]:
    """Return the mean of the targets that count, and that mean's variance for shuffled data."""
    size = counts.sum().clamp(min=1)
    mean = (targets * counts).sum() / size
    return [mean, ((targets - mean) * counts).square().sum() / (size * (size - 1).clamp(min=1))]


def is_shuffled(levels: Sequence[tuple[float, float]]) -> bool:
    """Return whether the batches' mean targets vary no more than they would in shuffled data.

    Otherwise a model may learn what sets batches apart, which no permutation within a batch shows.
    """
    means, variances = zip(*levels, strict=True)
    return bool(variance(means) <= 4 * fmean(variances))


def takes_labels(loss: Tensor, labels: object) -> bool:
    """Return whether the loss's cross-entropy uses `labels`. A contrastive loss makes its own."""
    saved = (node_saved(x, "target") for x in loss_terms(loss) if operation(x) == "NllLoss")
    return isinstance(labels, Tensor) and any(
        x is not None and x.data_ptr() == labels.data_ptr() for x in saved
    )


def measure_classes(
    log_probabilities: Tensor, labels: Tensor, ignore: int = IGNORED
) -> list[Tensor]:
    counts = labels != ignore
    fits = log_probabilities[:, labels * counts].float().exp()
    is_mixed = ((labels != labels[:, None]) & counts & counts[:, None]).any()
    return [(counts.sum() * is_mixed).float(), _z_score(fits, counts.float())]


def _z_score(fits: Tensor, counts: Tensor) -> Tensor:
    """Return the z-score of how much better outputs fit their own targets than shuffled ones.

    `fits[i, j]` says how well output i fits target j. `counts` is 0 for the rows to ignore.
    """
    size = counts.sum().clamp(min=2)
    fits = fits - (fits @ counts / size)[:, None]
    fits = (fits - counts @ fits / size) * counts * counts[:, None]
    return fits.trace() / (fits.square().sum() / (size - 1) + 1e-12).sqrt()


def measure_test(logits: Tensor, labels: Tensor) -> list[Tensor]:
    """Return the two values of `measure_classes`, then three more for a test batch.

    These are the correct predictions, the number expected by chance, and a z-score of how alike the
    outputs within a class are. Samples with the label -100 are left out.
    """
    logits, labels = logits[:MAX_ROWS].float().log_softmax(1), labels[:MAX_ROWS]
    counts = (labels != IGNORED).float()
    size = counts.sum().clamp(min=1)
    hits = (logits.argmax(1)[:, None] == labels).float() * counts[:, None]
    centred = torch.nn.functional.normalize(logits - counts @ logits / size, dim=1)
    first, second = torch.triu_indices(len(labels), len(labels), 1, device=labels.device)
    alike, same = (centred @ centred.T)[first, second], (labels[first] == labels[second]).float()
    pairs = counts[first] * counts[second]
    alike, same = ((x - x @ pairs / pairs.sum().clamp(min=1)) * pairs for x in (alike, same))
    grouping = alike @ same / (alike.norm() * same.norm() + _TINY) * pairs.sum().sqrt()
    return [*measure_classes(logits, labels), hits.trace(), hits.sum() / size, grouping]


def combined(batches: Iterable[tuple[float, float]]) -> tuple[int, float]:
    """Combine the batches' (samples, z-score) pairs into a total of samples and one z-score."""
    known = [(count, z) for count, z in batches if math.isfinite(z)]
    total = sum(count for count, _ in known)
    return int(total), sum(math.sqrt(count) * z for count, z in known) / math.sqrt(total or 1)
