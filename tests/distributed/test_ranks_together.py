"""What happens on one rank takes effect on all, and nothing hangs in silence."""

import math
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from faults import MARK, faulty_net, incidents, marked_data
from ranks import batches_of, exact_net, on_ranks, run_ranks, statuses, stream
from support import (
    SHARDED,
    assert_identical,
    checkpoints,
    gathered,
    hook,
    load,
    make_data,
    make_net,
    not_sharded,
    saved_iterations,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg
from hookreg import Incident


def bad_on_rank_1(rank, sample, value=MARK):
    return DataLoader(marked_data(*[sample] * rank, value=value), 4)


def on_gradient(layer, function):
    layer.register_forward_hook(lambda _, __, output: output.register_hook(function) and None)


def places():
    return [(x["kind"], x["action"], x["iteration"], x["rank"]) for x in incidents()]


@pytest.mark.parametrize("sample", [9, 13])  # in the first and in the second batch of its step
@pytest.mark.parametrize(("fault", "kind"), [("nan", "output"), ("backward", "gradient")])
def test_a_nan_on_one_rank_is_skipped_by_all_at_that_step(fault, kind, sample):
    def job(rank):
        updated = []
        task = train(
            "HOOKS.NAN.ACTION=skip",
            "OPTIMIZER.accumulate_steps=2",
            model=faulty_net(fault),
            train_data=bad_on_rank_1(rank, sample),
            hooks=[hook(on_update=lambda task: updated.append(task.iteration))],
        )
        assert updated == [0, 2, 3, 5]
        return task.model.state_dict()

    first, second = on_ranks(2, job)
    assert_identical(first, second)
    assert all(tensor.isfinite().all() for tensor in first.values())
    assert places() == [(f"nonfinite_{kind}", "skip", iteration, 1) for iteration in (1, 4)]
    assert (incidents()[0]["module"], incidents()[0]["rows"]) == ("2.1", [1])
    replayed = hookreg.replay(Path("run", incidents()[0]["path"]), model=faulty_net(fault))
    assert (replayed.module, replayed.rank) == ("2.1", 1)


def test_the_limit_on_skips_counts_those_of_all_ranks():
    def job(rank):
        data = DataLoader(marked_data(*range(4 * rank, 24, 8), value=math.nan), 4)
        train("HOOKS.NAN.ACTION=skip", "HOOKS.NAN.MAX_SKIPS=3", train_data=data)

    assert statuses(run_ranks(2, job)) == [3, 3]
    assert [(action, rank) for _, action, _, rank in places()] == [
        ("skip", 0),
        ("skip", 1),
        ("skip", 0),
        ("stop", 1),
    ]


@pytest.mark.parametrize("spreads", [False, True])
def test_a_nan_stops_all_ranks_and_saves_the_step_before(spreads):
    def loss(output, target):
        total = output.detach().mean()
        torch.distributed.all_reduce(total)
        return F.cross_entropy(output, target) + 0 * total

    def job(rank):
        train(train_data=bad_on_rank_1(rank, 13, math.nan), loss=loss if spreads else None)

    results = run_ranks(2, job)
    assert statuses(results) == [3, 3] and all("rank 1" in result.error for result in results)
    assert places() == [("nonfinite_input", "stop", 3, 1)]
    assert saved_iterations() == [3]


def test_a_nan_in_one_ranks_test_data_stops_all():
    results = run_ranks(2, lambda _: train(test_data=marked_data(5, value=math.inf)))
    assert statuses(results) == [3, 3]
    assert [(x["phase"], x["rank"], x["samples"]) for x in incidents()] == [("test", 1, [5])]


def test_an_overflow_on_one_rank_lowers_the_scale_on_all():
    def job(rank):
        net, steps = make_net(), iter(range(100))
        on_gradient(net[4], lambda g: g * (math.inf if (next(steps), rank) == (3, 1) else 1))
        task = train("AMP=fp16", "+AMP.loss_scale.init_scale=64", model=net)
        return task.loss_scale, task.updates, task.model.state_dict()

    first, second = on_ranks(2, job)
    assert_identical(first, second)
    assert first[:2] == (32, 5) and incidents() == []


def on_rank_1(event, act, **members):
    return hook(
        **{event: lambda task: (task.rank, task.iteration) == (1, 2) and act(task)}, **members
    )


def skip(task):
    task.report(Incident("mine", "not this one", "skip"))


@pytest.mark.parametrize("event", ["on_forward", "on_loss_and_meter", "on_backward"])
def test_a_hooks_skip_on_one_rank_is_for_all(event):
    def job(_):
        updated = []
        watch = hook("watch", on_update=lambda task: updated.append(task.iteration))
        task = train(hooks=[on_rank_1(event, skip, rank_local=True), watch])
        return updated, task.model.state_dict()

    first, second = on_ranks(2, job)
    assert_identical(first, second)
    assert first[0] == [0, 1, 3, 4, 5] and places() == [("mine", "skip", 2, 1)]


def test_an_undeclared_skip_after_the_reduction_is_an_error_that_says_what_to_declare():
    parts = {"train_data": make_data(80), "hooks": [on_rank_1("on_backward", skip)]}
    # Under FSDP the others wait in the next forward pass, where only the watchdog finds them.
    results = run_ranks(2, lambda _: train(*[STALL] * bool(SHARDED), **parts))
    assert all(statuses(results))
    assert "rank_local = True" in incidents()[0]["message"] and not checkpoints()


@pytest.mark.parametrize("event", ["on_forward", "on_update", "on_step"])
def test_a_hooks_stop_and_save_on_one_rank_are_for_all(event):
    def job(_):
        task = train(
            train_data=make_data(80), hooks=[on_rank_1(event, lambda task: task.stop("enough"))]
        )
        return task.iteration

    first, second = on_ranks(2, job)
    assert first == second <= 4 and saved_iterations() == [first]


def test_a_loss_spike_is_judged_on_the_global_loss_and_rolled_back_by_all():
    class Spiking(hookreg.Task):
        def compute_loss(self, output, batch):
            spike = 99 if (self.rank, self.iteration) == (1, 15) else 1
            return F.cross_entropy(output, batch[1]) * spike

    def job(_):
        overrides = "+HOOKS.loss_spike.action=rollback", "OPTIMIZER.show_dominant_parameters=false"
        task = train(*overrides, "OPTIMIZER.num_epochs=7", task_class=Spiking)
        return task.updates, task.model.state_dict()

    first, second = on_ranks(2, job)
    assert_identical(first, second)
    assert first[0] == 18 and [x["action"] for x in incidents()] == ["rollback"]


class Dropping(nn.Module):
    def __init__(self, never=False):
        super().__init__()
        self.net, self.extra = exact_net(), nn.Linear(3, 3, bias=False).double()
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        if never:
            self.never, self.dropped = (nn.Linear(4, 2, bias=False).double() for _ in range(2))
        self.is_used = True

    def forward(self, x):
        if hasattr(self, "dropped"):
            self.dropped(x)
        return self.extra(self.net(x)) if self.is_used else self.net(x)


def drop_on_rank_1(task):
    task.base_model.is_used = (task.rank, task.iteration) != (1, 7)


def test_a_parameter_unused_on_one_rank_is_named_before_the_update():
    def job(rank):
        train(
            model=Dropping(),
            train_data=stream(batches_of(rank, 10)),
            hooks=[hook(on_step=drop_on_rank_1)],
        )

    assert statuses(run_ranks(2, job)) == [3, 3]
    [incident] = incidents()
    assert places() == [("unused_parameters", "stop", 7, 1)]
    assert incident["parameters"] == ["extra.weight"]
    assert "DDP.find_unused_parameters=true" in incident["message"]
    assert load(checkpoints()[-1])["updates"] == 7


def test_with_find_unused_parameters_it_warns_and_trains_on():
    def job(rank):
        net = Dropping(never=True)
        untouched = net.never.weight.clone()
        parts = {"model": net, "train_data": stream(batches_of(rank, 10 + rank))}
        train("DDP=find_unused", hooks=[hook(on_step=drop_on_rank_1)], **parts)
        assert torch.equal(gathered(net.never.weight), untouched) or rank  # no weight decay on it
        return net.state_dict()

    assert_identical(*on_ranks(2, job))
    assert [(x["iteration"], x["rank"], x["parameters"]) for x in incidents()] == [
        (0, 0, ["never.weight", "dropped.weight"]),
        (7, 1, ["extra.weight", "never.weight", "dropped.weight"]),
    ]


def test_a_parameter_that_only_the_last_batch_of_a_step_leaves_out_is_no_fault():
    def job(rank):
        toggle = hook(
            on_step=lambda t: setattr(t.base_model, "is_used", not (rank and t.accumulating))
        )
        parts = {"model": Dropping(), "train_data": stream(batches_of(rank, 6))}
        return train("OPTIMIZER.accumulate_steps=2", hooks=[toggle], **parts).model.state_dict()

    assert_identical(*on_ranks(2, job))
    assert incidents() == []


@not_sharded("no two ranks hold the same rows")
def test_replicas_that_drift_apart_are_caught_and_not_saved():
    def nudge(task):
        if (task.rank, task.iteration) == (2, 4):
            weight = task.base_model[4].weight.data
            weight[0, 0] = weight[0, 0].nextafter(weight[0, 0] + 1)

    def job(_):
        overrides = "DDP.fingerprint_frequency=5", "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=5"
        train(*overrides, train_data=make_data(120), hooks=[hook(on_update=nudge)])

    assert statuses(run_ranks(3, job)) == [3, 3, 3]
    assert places() == [("rank_divergence", "stop", 5, 2)]
    assert incidents()[0]["parameters"] == ["4.weight"] and not checkpoints()


@not_sharded("no two ranks hold the same rows")
def test_a_divergence_is_traced_to_its_update_and_cause():
    def halve(task):
        if task.rank == 1 and task.iteration >= 5:
            task.optimizer.param_groups[0]["lr"] = 0.005

    overrides = "DDP.fingerprint_frequency=10", "OPTIMIZER.lr=0.01"
    hooks = [hook(on_backward=halve)]
    run_ranks(2, lambda _: train(*overrides, train_data=make_data(120), hooks=hooks))
    assert places() == [("rank_divergence", "stop", 10, 1)]
    assert "at update 6" in (said := incidents()[0]["message"]) and "0.005 against 0.01" in said


def test_ranks_whose_hook_plans_differ_get_an_error_at_the_start():
    results = run_ranks(2, lambda rank: train(hooks=[hook("only_here", on_step=print)] * rank))
    assert statuses(results) == [2, 2]
    assert all("on_step" in result.error and "only_here" in result.error for result in results)


def test_an_exception_on_one_rank_is_the_one_that_all_show():
    def job(_):
        told = hook("told", on_exception=lambda task, _: Path(f"told{task.rank}").touch())
        train(hooks=[on_rank_1("on_forward", lambda _: {}["my key"]), told])

    first, second = run_ranks(2, job)
    assert statuses([first, second]) == [1, 1]
    assert (
        "On rank 1: KeyError('my key')" in first.error and "hook probe, on_forward" in first.error
    )
    assert Path("told0").exists() and Path("told1").exists()
    assert "KeyError: 'my key'" in Path("run/log.rank1.txt").read_text()


STALL = "DDP.stall_timeout=2"


def sleep(*_):
    time.sleep(1000)


def sleepy_batches(rank):
    for index, batch in enumerate(batches_of(rank, 6)):
        if (rank, index) == (1, 2):
            sleep()
        yield batch


def sleepy_backward(rank):
    net, calls = exact_net(), iter(range(100))
    on_gradient(net[4], lambda _: sleep() if (rank, next(calls)) == (1, 3) else None)
    return net


@pytest.mark.parametrize(
    ("parts", "place"),
    [
        (lambda _: {"hooks": [on_rank_1("on_forward", sleep)]}, "the hook probe, on_forward"),
        (lambda rank: {"model": exact_net(), "train_data": sleepy_batches(rank)}, "the loader"),
        (
            lambda r: {"model": sleepy_backward(r), "train_data": stream(batches_of(r, 6))},
            "backward",
        ),
    ],
    ids=["hook", "loader", "backward"],
)
def test_a_stall_names_the_rank_and_where_it_is_and_ends_the_job(parts, place):
    assert statuses(run_ranks(2, lambda rank: train(STALL, **parts(rank)))) == [3, 3]
    [incident] = incidents()
    assert (incident["kind"], incident["rank"]) == ("stall", 1)
    assert f"Rank 1 is in {place}" in incident["message"] and "in sleep" in incident["message"]
    assert "Rank 0 is waiting" in incident["message"]
    assert all(
        any("hookreg/engine/loop.py" in x for x in stack) for stack in incident["details"]["stacks"]
    )


def test_a_collective_on_rank_0_alone_is_a_stall_that_names_the_hook():
    lonely = hook("lonely", primary_only=True, on_step=lambda task: task.dist.barrier())
    assert statuses(run_ranks(2, lambda _: train(STALL, hooks=[lonely]))) == [3, 3]
    [incident] = incidents()
    assert incident["rank"] == 0 and incident["details"]["places"][0] == "the hook lonely, on_step"
    assert "different collectives" in incident["message"]


def test_a_rank_that_is_frozen_whole_is_named():
    def job(rank):
        def freeze(_):
            waker = f"(sleep 6; kill -CONT {os.getpid()}) &"
            os.system(waker)
            os.kill(os.getpid(), signal.SIGSTOP)

        train(STALL, hooks=[on_rank_1("on_forward", freeze)])

    assert statuses(run_ranks(2, job))[0] == 3
    assert incidents()[0]["rank"] == 1 and "Rank 1 does not answer" in incidents()[0]["message"]


def test_a_long_checkpoint_is_no_stall():
    class SlowToSave(nn.Linear):
        def state_dict(self, *args, **kwargs):
            time.sleep(3 * saving.pop() if saving else 0)
            return super().state_dict(*args, **kwargs)

    saving = []

    def job(_):
        slow = hook(on_phase_end=lambda _: saving.append(1))
        return train(
            "DDP.stall_timeout=1.5", "OPTIMIZER.num_epochs=1", model=SlowToSave(4, 3), hooks=[slow]
        ).updates

    assert on_ranks(2, job) == [3, 3] and incidents() == []


def test_an_answer_to_an_incident_on_one_rank_is_for_all():
    def job(_):
        warn = on_rank_1("on_forward", lambda task: task.report(Incident("odd", "look")))
        answer = hook(
            "answer", primary_only=True, on_incident=lambda t, x: x.kind == "odd" and skip(t)
        )
        task = train(hooks=[warn, answer])
        return task.updates, task.model.state_dict()

    first, second = on_ranks(2, job)
    assert_identical(first, second)
    assert first[0] == 5


def test_a_long_run_of_collectives_in_one_hook_is_no_stall():
    def evaluate(task):
        for _ in range(25):
            time.sleep(0.1 * task.rank)
            task.dist.all_reduce(torch.ones(1))

    def job(_):
        return train("DDP.stall_timeout=1.5", hooks=[hook(on_end=evaluate)]).updates

    assert on_ranks(2, job) == [6, 6]


def test_ranks_that_all_wait_inside_a_checkpoint_have_stalled():
    def job(rank):
        def state_dict():
            return {} if rank else torch.distributed.barrier()

        train(STALL, hooks=[hook(state_dict=state_dict, load_state_dict=print)])

    assert statuses(run_ranks(2, job)) == [3, 3]
    assert incidents()[0]["details"]["places"] == ["a checkpoint"] * 2
