"""Optimizers that take turns."""

import copy
import math

import pytest
import torch
from faults import incidents
from killing import assert_resumes_exactly
from ranks import exact_data, on_ranks
from support import (
    Crash,
    assert_identical,
    composed,
    hook,
    lines,
    make_data,
    make_task,
    seed_everything,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg

ALTERNATE = "+OPTIMIZER.alternate={critic:{match:'critic.*'},generator:{match:'generator.*'}}"


class Pair(nn.Module):
    def __init__(self, *, is_exact=False):
        super().__init__()
        seed_everything(0)
        self.generator, self.critic = (
            nn.Sequential(nn.Linear(4, 8), nn.Tanh() if is_exact else nn.BatchNorm1d(8), last)
            for last in (nn.Linear(8, 4), nn.Linear(8, 1))
        )
        self.is_exact = is_exact

    def forward(self, real, name):
        fake = self.generator(real.flip(1) if self.is_exact else torch.randn_like(real))
        if name == "generator":
            return F.softplus(-self.critic(fake)).mean()
        return F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean()


class Game(hookreg.Task):
    def forward(self, batch):
        return self.model(batch[0], self.optimizer_name)

    def compute_loss(self, output, batch):
        return output


def adams(model):
    return {name: torch.optim.Adam(getattr(model, name).parameters(), 0.01) for name in NAMES}


NAMES = "critic", "generator"


def play(*overrides, model=None, **parts):
    model = model or Pair()
    parts.setdefault("optimizer", adams(model))
    return train(*overrides, model=model, task_class=Game, meters={}, **parts)


def at(iteration, name, action):
    def act(task):
        if task.train and (task.iteration, task.optimizer_name) == (iteration, name):
            action(task)

    return act


@pytest.mark.parametrize(("every", "accumulate"), [(1, 1), (5, 1), (2, 2)])
def test_it_equals_a_loop_by_hand(every, accumulate):
    batches, model = list(DataLoader(make_data(), 4)), Pair()
    optimizers, losses = adams(model), {name: [] for name in NAMES}
    schedulers = {n: torch.optim.lr_scheduler.StepLR(x, 2, 0.5) for n, x in optimizers.items()}
    for step in range(12 // accumulate):
        for name in NAMES[: 1 if step % every else 2]:
            optimizers[name].zero_grad()
            for real, _ in (batches * 2)[step * accumulate :][:accumulate]:
                (loss := model(real, name) / accumulate).backward()
                losses[name].append(loss.item() * accumulate)
            optimizers[name].step()
            schedulers[name].step()
    own = adams(ours := Pair())
    play(
        f"+OPTIMIZER.alternate.generator.every={every}",
        f"OPTIMIZER.accumulate_steps={accumulate}",
        "LOG_FREQUENCY=6",
        model=ours,
        optimizer=own,
        scheduler=[torch.optim.lr_scheduler.StepLR(x, 2, 0.5) for x in own.values()],
        train_data=DataLoader(batches, None, generator=torch.Generator()),
    )
    assert_identical(ours, model)
    assert incidents() == []
    first = lines("run/metrics.jsonl")[0]
    assert first["loss"] == first["loss.critic"] == pytest.approx(sum(losses["critic"][:6]) / 6)
    count = math.ceil(6 / accumulate / every) * accumulate
    assert first["loss.generator"] == pytest.approx(sum(losses["generator"][:count]) / count)
    assert first["samples"] == 24
    assert {"loss.critic", "loss.generator", "lr.generator"} < lines("run/steps.jsonl")[0].keys()


def test_the_gan_experiment_equals_a_loop_by_hand():
    task = hookreg.build_task(composed("experiment=gan", "OPTIMIZER.max_iterations=8"))
    model, batches, start = copy.deepcopy(task.base_model), [], torch.get_rng_state()
    keep = hook(on_batch_start=lambda task: task.train and batches.append(task.last_batch.sample))
    hookreg.run(task, [keep])
    torch.set_rng_state(start)
    critic, generator = model.critic, model.generator
    for_critic, for_generator = (
        torch.optim.AdamW(x.parameters(), 1e-3, (0.5, 0.999), weight_decay=0, fused=True)
        for x in (critic, generator)
    )
    for real, _ in batches:
        for_critic.zero_grad()
        fake = generator(torch.randn(len(real), 32)).detach()
        of_real, of_fake = critic(torch.cat([real, fake])).chunk(2)
        (F.softplus(-of_real).mean() + F.softplus(of_fake).mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        F.softplus(-critic(generator(torch.randn(len(real), 32)))).mean().backward()
        for_generator.step()
    assert len(batches) == 8
    assert_identical(task.base_model, model)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gan_experiment_resumes_exactly_after_a_kill(ranks):
    arguments = "experiment=gan", "OPTIMIZER.max_iterations=30", "HOOKS=[ema]"
    arguments += "OPTIMIZER.alternate.generator.every=3", f"DISTRIBUTED.NUM_PROC_PER_NODE={ranks}"
    last = assert_resumes_exactly(*arguments, kill_at=17, save_every=4)[-1]
    assert last["split"] == "test" and last["loss.generator"] > 0


def test_the_events_of_a_step():
    seen = {hookreg.Stage.MODIFY: [], hookreg.Stage.REPORT: []}

    def listener(stage):
        def note(event):
            def call(task):
                with_gradients = {
                    n.split(".")[0] for n in task.grad_norms if event == "on_backward"
                }
                seen[stage].append((event, task.optimizer_name, *with_gradients))

            return (
                call
                if event == "on_backward"
                else (lambda task: seen[stage].append((event, task.optimizer_name)))
            )

        events = "on_batch_start", "on_forward", "on_backward", "on_update", "on_step"
        return hook(stage.name, stage=stage, **{event: note(event) for event in events})

    task = play("OPTIMIZER.max_iterations=1", hooks=map(listener, seen))
    turns = [[("on_forward", x), ("on_backward", x, x), ("on_update", x)] for x in NAMES]
    expected = [("on_batch_start", "critic"), *turns[0], *turns[1], ("on_step", "critic")]
    assert seen[hookreg.Stage.MODIFY] == expected
    assert seen[hookreg.Stage.REPORT] == [x for x in expected if x != ("on_update", "critic")]
    assert (task.iteration, task.updates, task.batches) == (1, 1, 1)


@pytest.mark.parametrize("iteration", [0, 3])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_turn_undoes_the_whole_step(iteration, name):
    states = {}

    def note(task):
        states[task.iteration] = copy.deepcopy(
            [x.state_dict() for x in (task.model, task.optimizer)]
        )

    spoil = at(iteration, name, lambda task: task.add_loss("bad", torch.tensor(math.nan)))
    hooks = [hook(on_start=note, on_step=note, on_forward=spoil)]
    task = play("HOOKS.NAN.ACTION=skip", hooks=hooks)
    (model, optimizer), (model_after, optimizer_after) = states[iteration], states[iteration + 1]
    assert_identical([model, optimizer["state"]], [model_after, optimizer_after["state"]])
    assert task.updates == 11 and [x["kind"] for x in incidents()] == ["nonfinite_loss"]


def test_a_generator_that_is_always_bad_ends_the_skipping():
    def spoil(task):
        task.add_loss("bad", torch.tensor(math.nan if task.optimizer_name == "generator" else 0))

    with pytest.raises(hookreg.TrainingAborted, match="The 10 steps before it were skipped too"):
        play("HOOKS.NAN.ACTION=skip", hooks=[hook(on_forward=spoil)])


class Logarithm(Game):
    def compute_loss(self, output, batch):
        return (
            (-output).log() if (self.iteration, self.optimizer_name) == (3, "generator") else output
        )


def test_a_nan_in_the_second_turn_is_explained_replayed_and_resumed_from():
    with pytest.raises(hookreg.TrainingAborted, match="It arose in log") as stop:
        train(ALTERNATE, model=Pair(), task_class=Logarithm, meters={})
    folder = f"run/{stop.value.incident.path}"
    assert hookreg.replay(folder, model=Pair(), task_class=Logarithm).kind == "nonfinite_loss"
    whole = play(ALTERNATE, optimizer=None, folder="whole")
    assert_identical(play(ALTERNATE, optimizer=None).base_model, whole.base_model)


def test_a_crash_in_the_second_turn_leaves_the_weights_of_the_step_before():
    def crash(task):
        raise Crash

    model = Pair()
    with pytest.raises(Crash):
        play(model=model, hooks=[hook(on_forward=at(3, "generator", crash))])
    assert_identical(model, play("OPTIMIZER.max_iterations=3", folder="three").base_model)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["none", "full"])
def test_two_ranks_give_the_result_of_one_and_skip_together(strategy):
    def run(size, *overrides, folder):
        def spoil(task):
            is_bad = task.rank == task.world_size - 1
            task.add_loss("bad", torch.tensor(math.nan if is_bad else 0))

        task = play(
            *(ALTERNATE, "+OPTIMIZER.alternate.generator.lr=0.02"),
            *("+OPTIMIZER.alternate.generator.every=2", "HOOKS.NAN.ACTION=skip", *overrides),
            *(f"DATA.TRAIN.BATCHSIZE_PER_REPLICA={size}", "MODEL.GRAD_CLIP.USE_GRAD_CLIP=true"),
            model=Pair(is_exact=True).double(),
            optimizer=None,
            train_data=exact_data(26),
            test_data=exact_data(9),
            folder=folder,
            hooks=[hook(on_forward=at(2, "generator", spoil))],
        )
        assert (task.iteration, task.updates) == (8, 7)
        return task.base_model.state_dict()

    alone = run(8, folder="alone")
    for weights in on_ranks(2, lambda _: run(4, f"FSDP={strategy}", folder="run")):
        torch.testing.assert_close(weights, alone)
    assert [x["kind"] for x in incidents()] == ["nonfinite_loss"]
    for found, expected in zip(
        *(lines(f"{x}/metrics.jsonl") for x in ("run", "alone")), strict=True
    ):
        for name in ("samples", "loss", "loss.critic", "loss.generator"):
            assert found[name] == pytest.approx(expected[name])


def test_each_optimizer_takes_its_own_keys_and_inherits_the_rest():
    own = "+OPTIMIZER.alternate.critic.lr=0.3", "+OPTIMIZER.alternate.generator.name=adamw"
    task = make_task(ALTERNATE, *own, "OPTIMIZER.lr=0.2", model=Pair(), task_class=Game)
    critic, generator = task.optimizer.optimizers
    assert (type(critic), critic.defaults["lr"]) == (torch.optim.SGD, 0.3)
    assert (type(generator), generator.defaults["lr"]) == (torch.optim.AdamW, 0.2)
    assert critic.defaults["momentum"] == task.config["OPTIMIZER"]["momentum"] > 0


def test_optimizers_may_share_parameters_and_still_resume():
    def run(*overrides, folder="run"):
        shared = "OPTIMIZER.alternate.generator.match='*'"
        return play(ALTERNATE, shared, *overrides, optimizer=None, folder=folder).base_model

    run("OPTIMIZER.num_epochs=1")
    assert_identical(run(), run(folder="whole"))


def test_check_tries_a_first_step(capsys):
    assert hookreg.check(make_task(ALTERNATE, model=Pair(), task_class=Game, meters={})) == []
    assert "the optimizers alternate" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("OPTIMIZER.alternate.critic.match='critic.0.*'", "no optimizer matches critic.1.weight"),
        ("OPTIMIZER.alternate.critic.match=critic", r"Write critic\.\*"),
        ("OPTIMIZER.alternate.critic.match=null", "critic.match is required"),
        ("+OPTIMIZER.alternate.critic.every=0", "OPTIMIZER.alternate.critic.every"),
        ("+OPTIMIZER.alternate.critic.lrr=1", "OPTIMIZER.alternate.critic.lrr is not a valid"),
        ("OPTIMIZER.alternate={critic:{every:2},generator:{every:2}}", "needs every: 1"),
    ],
)
def test_bad_config(override, message):
    with pytest.raises(hookreg.ConfigError, match=message):
        make_task(ALTERNATE, "+" * ("{" in override) + override, model=Pair(), task_class=Game)
