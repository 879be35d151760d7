"""The contract that the runner, attach and Lightning all keep."""

import copy
import json
import math
from pathlib import Path

import lightning  # noqa: F401 (before ranks are forked, or each would import it)
import pytest
import torch
from faults import faulty_net, incidents, marked_data
from hosts import HOSTS, fit, lightnings_own_warnings, on, optimization
from ranks import batches_of, exact_net
from support import Crash, assert_identical, checkpoints, hook, lines, load, make_net, recorder
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg
from hookreg.core.hook import EVENTS

pytestmark = [pytest.mark.parametrize("host", HOSTS), lightnings_own_warnings]
SKIP = "HOOKS.NAN.ACTION=skip"
TIMES = ("step_seconds", "eta_seconds", "samples_per_second")


def anywhere(probe):
    probe.optional_events = EVENTS
    return probe


def log_lines(folder):
    both = lines(f"{folder}/steps.jsonl") + lines(f"{folder}/metrics.jsonl")
    return [{key: x for key, x in line.items() if key not in TIMES} for line in both]


def outcome():
    return json.loads(Path("run/outcome.json").read_text())


class Penalty(hookreg.Hook):
    """Adds a part to the logged loss, changes that loss, and keeps state that differs by rank."""

    optional_events = ("on_phase_start",)

    def __init__(self):
        self.seen = []

    def on_phase_start(self, task):
        self.seen = []

    def on_loss_and_meter(self, task):
        self.seen.append(10 * task.rank + task.batches)
        task.last_batch.loss_parts["loss.penalty"] = torch.tensor(float(sum(self.seen)))
        task.last_batch.loss = task.last_batch.loss + 100

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_healthy_run_is_a_plain_loop_to_the_bit(host, accumulate):
    plain = exact_net()
    optimizer, scheduler = optimization(plain)
    for number, (x, y) in enumerate(batches_of(0, 6), 1):
        (F.cross_entropy(plain(x), y) / accumulate).backward()
        if number % accumulate == 0:
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    fit(host, model := exact_net(), batches_of(0, 6), accumulate=accumulate)
    assert_identical(model, plain)
    assert incidents() == [] and outcome()["status"] == "finished"


def test_events_come_in_the_same_order_with_the_same_counters(host):
    events = []
    probe = recorder(events, lambda t: (t.iteration, t.updates, t.batches))
    fit(host, exact_net(), batches_of(0, 2), hooks=[anywhere(probe)], accumulate=2)
    assert events == [
        *((f"on_{x}", (0, 0, 0)) for x in ("start", "phase_start", "forward", "loss_and_meter")),
        *((f"on_{x}", (0, 0, 1)) for x in ("step", "forward", "loss_and_meter")),
        *((f"on_{x}", (0, 0, 1)) for x in ("backward", "update")),
        *((f"on_{x}", (1, 1, 2)) for x in ("step", "phase_end", "end")),
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hook_gives_the_same_log_lines_and_the_same_saved_state(host, ranks):
    def job(rank):
        for name in dict.fromkeys(["runner", host]):
            options = {"hooks": [Penalty()], "accumulate": 2, "folder": name}
            fit(name, exact_net(), batches_of(rank, 4), "LOG_FREQUENCY=1", **options)

    on(ranks, job)
    assert log_lines(host) == log_lines("runner")
    first, second, phase = log_lines(host)
    assert (first["loss.penalty"], second["loss.penalty"]) == (0.5, 4.5)
    assert 100 < first["loss"] < 102 and 100 < phase["loss"] < 102
    parts = load(checkpoints(host)[-1])["ranks"]
    expected = [[10 * rank + batch for batch in range(4)] for rank in range(ranks)]
    assert [part["hooks"]["Penalty"]["seen"] for part in parts] == expected


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_resumes_in_mid_epoch_with_each_ranks_state_and_running_loss(host, ranks):
    def crash(task):
        if task.iteration == 3:
            raise Crash

    def job(rank, *hooks, **options):
        data, penalty = batches_of(rank, 6), Penalty()
        overrides = "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1", "HOOKS=[ema]"
        overrides += "HOOKS.EMA_MODEL.DECAY=0.5", "HOOKS.EMA_MODEL.WARMUP=0"
        task = fit(host, model := exact_net(), data, *overrides, hooks=[penalty, *hooks], **options)
        return model.state_dict(), list(task.ema_model.state_dict().values()), penalty.seen

    def crashing(rank):
        with pytest.raises((Crash, RuntimeError)):
            job(rank, hook(on_loss_and_meter=crash))

    on(ranks, crashing)
    resumed = on(ranks, lambda rank: job(rank, resume=True))
    assert_identical(resumed, on(ranks, lambda rank: job(rank, folder="whole")))
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


@pytest.mark.parametrize("fault", ["overflow", "backward"])
def test_a_skip_changes_nothing(host, fault):
    def note(task):
        states.append(copy.deepcopy([model.state_dict(), task.optimizer.state_dict()["state"]]))
        rates.append(task.step_lr)

    model, states, rates = faulty_net(fault), [], []
    task = fit(host, model, list(DataLoader(marked_data(9), 4)), SKIP, hooks=[hook(on_step=note)])
    assert_identical(states[1], states[2])
    assert rates[2] == rates[3] < rates[1] and (task.iteration, task.updates) == (6, 5)
    assert [(x["action"], x["module"][-3:]) for x in incidents()] == [("skip", "2.1")]
    assert lines("run/metrics.jsonl")[0]["samples"] == 20


def test_a_nan_on_one_rank_is_skipped_by_all(host):
    def job(rank):
        data = list(DataLoader(marked_data(*[9] * rank, value=math.nan), 4))
        task = fit(host, model := make_net(), data, SKIP)
        return [parameter.detach() for parameter in model.parameters()], task.updates

    first, second = on(2, job)
    assert_identical(first, second)
    assert first[1] == 5 and [(x["rank"], x["rows"]) for x in incidents()] == [(1, [1])]


def test_a_guards_stop_saves_the_state_before_the_step(host):
    with pytest.raises(hookreg.TrainingAborted):
        fit(host, model := faulty_net("overflow"), list(DataLoader(marked_data(9), 4)))
    saved = load(checkpoints()[-1])
    assert (saved["iteration"], saved["batches"], outcome()["status"]) == (2, 2, "aborted")
    assert_identical(list(saved["model"].values()), list(model.state_dict().values()))
    assert model[3].num_batches_tracked == 2


def test_an_exception_undoes_the_open_step_and_hooks_hear_of_it(host):
    def crash(task):
        if task.iteration == 2:
            raise Crash

    heard, model = [], make_net()
    probe = hook(on_backward=crash, on_exception=lambda _, error: heard.append(type(error)))
    with pytest.raises(Crash) as raised:
        fit(host, model, list(DataLoader(marked_data(), 4)), hooks=[probe])
    assert "In the hook probe, on_backward, at iteration 2" in raised.value.__notes__[0]
    assert heard == [Crash] and outcome()["status"] == "crashed"
    assert model[1].num_batches_tracked == 2


def test_a_hook_can_save_and_stop(host):
    def ask(task):
        if task.iteration == 1:
            task.save_checkpoint()
        if task.iteration == 3:
            task.stop("enough")

    task = fit(host, exact_net(), batches_of(0, 6), hooks=[hook(on_update=ask)])
    assert [load(path)["iteration"] for path in checkpoints()] == [2, 4] and task.updates == 4
    assert (outcome()["status"], outcome()["reason"]) == ("stopped", "enough")


def test_a_hook_after_the_checkpoint_hook_finds_the_file(host):
    found = []
    look = hook(after="checkpoint", on_step=lambda _: found.append(len(checkpoints())))
    every = "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=2"
    fit(host, exact_net(), batches_of(0, 4), every, hooks=[look])
    assert found == [0, 1, 1, 2]
