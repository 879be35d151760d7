"""A healthy script runs under `watch` as it does without."""

import gc
import itertools
import random
import sys
import warnings
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import assert_identical, composed
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import hookreg

BUDGET_MB = 0.25
MENU = {
    "layers": ("plain", "batch norm", "dropout", "checkpointed", "recurrent", "compiled"),
    "update": ("sgd", "adam", "fused", "closure", "two optimizers", "by hand"),
    "precision": ("float32", "bfloat16", "scaler"),
    "accumulate": (1, 3),
    "clips": (False, True),
    "extra": (None, "evaluation", "saliency", "teacher", "dropped batch", "no labels"),
    "models": (1, 2),
}


class Net(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.first, self.last = layers, nn.Linear(256, 16), nn.Linear(16, 4)
        kinds = {"batch norm": nn.BatchNorm1d(16), "dropout": nn.Dropout(0.2)}
        self.middle = kinds.get(layers, nn.GRUCell(16, 16) if layers == "recurrent" else nn.Tanh())

    def forward(self, x):
        if self.layers == "checkpointed":
            return self.last(checkpoint(self.first, x, use_reentrant=False).tanh())
        return self.last(self.middle(self.first(x)))


def live_bytes():
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
    storages = (x.untyped_storage() for x in tensors if not x.is_meta)
    return sum({x.data_ptr(): x.nbytes() for x in storages}.values())


def train_one(data, peaks, layers, update, precision, accumulate, clips, extra):
    net, teacher = Net(layers), Net("plain").requires_grad_(False)
    model = torch.compile(net, backend="eager") if layers == "compiled" else net
    parts = [[net.first, net.middle], [net.last]] if update == "two optimizers" else [[net]]
    kind = torch.optim.SGD if update in ("sgd", "closure") else torch.optim.AdamW
    options = {"fused": True} if update == "fused" else {}
    groups = [nn.ModuleList(x).parameters() for x in parts if update != "by hand"]
    optimizers = [kind(group, 0.01, **options) for group in groups]
    is_scaled = precision == "scaler" and update not in ("closure", "by hand")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, enabled=is_scaled)
    dtype = torch.float16 if is_scaled else torch.bfloat16

    def backward(x, y):
        with torch.autocast("cpu", dtype, enabled=precision != "float32"):
            out = model(x)
            loss = F.cross_entropy(out, y)
            if extra == "teacher":
                loss = loss + 0.1 * F.mse_loss(out, teacher(x))
        scaler.scale(loss / accumulate).backward()
        return loss

    for number, (x, y) in enumerate(DataLoader(data, 64, shuffle=True), 1):
        if number == 7 and extra == "no labels":
            y = y * 0 - 100
        if number == 7 and extra == "dropped batch" and layers != "batch norm":
            backward(x * torch.nan, y)
            net.zero_grad()
            continue
        if update == "closure":
            net.zero_grad()
            optimizers[0].step(lambda x=x, y=y: backward(x, y))
            continue
        backward(x, y)
        if number == 12:
            peaks.append(live_bytes())
        if number % accumulate:
            continue
        for optimizer in optimizers if clips else ():
            scaler.unscale_(optimizer)
        if clips:
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        for optimizer in optimizers:
            scaler.step(optimizer)
        for parameter in net.parameters() if update == "by hand" else ():
            parameter.data -= 0.01 * parameter.grad
        if optimizers:
            scaler.update()
        net.zero_grad()
    net.eval()
    for x, _ in DataLoader(data, 64) if extra in ("evaluation", "saliency") else ():
        with torch.set_grad_enabled(extra == "saliency"):
            out = model(x.requires_grad_(extra == "saliency"))
            if extra == "saliency":
                out.sum().backward()
    peaks.append(live_bytes())
    return net.state_dict()


def script(models, **choices):
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = torch.randn(64 * 12, 256)
    data, peaks = TensorDataset(inputs, inputs[:, :4].argmax(1)), []
    gc.collect()
    before = live_bytes()
    states = [train_one(data, peaks, **choices) for _ in range(models)]
    Path("outputs").mkdir()
    Path("outputs").rmdir()
    return (states, torch.get_rng_state()), max(peaks) - before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("seed", range(40))
def test_a_script_from_the_menu_is_left_as_it_is(seed):
    choices = {name: random.Random(f"{seed}{name}").choice(x) for name, x in MENU.items()}
    expected, plain_peak = script(**choices)
    with hookreg.watch(composed(f"HOOKS.EVIDENCE_MB={BUDGET_MB}")) as run:
        result, peak = script(**choices)
    assert_identical(result, expected)
    assert not run.incidents, choices
    assert run.summary["steps"] > 0 and [x.name for x in Path().iterdir()] == [".hookreg"]
    # Beside the budget: the latest batch and what its graph holds, and each call's random state.
    assert peak <= plain_peak + BUDGET_MB * 2**20 + 3 * 64 * 256 * 4 + 30 * 5056, choices


def small_run(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("fault", ["crash", "nan"])
def test_a_run_that_fails_lets_go_of_its_model(fault):
    def train():
        model = nn.Linear(4, 2)
        weights.append(weakref.ref(model.weight))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            inputs = torch.randn(8, 5 if step == 2 and fault == "crash" else 4)
            optimizer.zero_grad()
            (model(inputs).sum() * (torch.nan if step == 2 else 1)).backward()
            optimizer.step()

    weights = []
    with suppress(RuntimeError, hookreg.TrainingAborted), hookreg.watch() as run:
        train()
    gc.collect()
    assert len(run.incidents) == 1 and weights[0]() is None


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_can_be_scripted_after_a_ctrl_c_inside_it():
    def interrupt(*_):
        handle.remove()
        raise KeyboardInterrupt

    model = nn.Sequential(nn.Linear(4, 2))
    handle = model[0].register_forward_hook(interrupt)
    with hookreg.watch(composed()):
        with pytest.raises(KeyboardInterrupt):
            small_run(model)
        assert torch.jit.script(model)(torch.ones(1, 4)).shape == (1, 2)


def test_compiling_gives_no_warning():
    with hookreg.watch(composed()) as run, warnings.catch_warnings():
        warnings.filterwarnings("error", "Using `torch.compile")
        small_run(torch.compile(nn.Linear(4, 2), backend="eager"))
    assert run.summary["steps"] == 3


def test_a_large_buffer_is_not_kept_twice():
    model = nn.Linear(4, 2)
    model.register_buffer("bank", torch.zeros(2**20))
    before = live_bytes()
    with hookreg.watch(composed("HOOKS.EVIDENCE_MB=1")):
        small_run(model)
        assert live_bytes() - before < 2**20


def test_a_container_of_numbers_is_not_walked():
    class Counted(dict):
        reads = 0

        def items(self):
            Counted.reads += 1
            return super().items()

    model, graph = nn.Linear(4, 2), Counted({n: [n + 1] for n in range(2000)})
    model.forward = lambda x, _: nn.Linear.forward(model, x)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with hookreg.watch(composed()) as run:
        model(torch.randn(8, 4), graph).sum().backward()
        optimizer.step()
    assert run.summary["steps"] == 1 and not Counted.reads


def test_a_healthy_steps_gradients_are_never_written_to():
    model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer, versions = torch.optim.AdamW(model.parameters(), fused=True), []
    optimizer.register_step_pre_hook(lambda *_: versions.append(model.weight.grad._version))
    with hookreg.watch(composed()):
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        versions.append(model.weight.grad._version)
        scaler.step(optimizer)
    assert versions[1] - versions[0] <= 1  # the scaler's own check writes once


def test_an_update_by_hand_is_followed():
    model = nn.Linear(4, 1)
    with hookreg.watch(composed()) as run:
        for step in range(9):
            model.zero_grad()
            model(torch.randn(8, 4) + (torch.nan if step == 5 else 0)).square().mean().backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
    assert [(x.kind, x.action, x.iteration) for x in run.incidents] == [
        ("nonfinite_input", "warn", 5)
    ]
    assert "not applied" not in run.incidents[0].message


def run_with_a_nan(model, optimizer, step=lambda optimizer, _: optimizer.step()):
    torch.manual_seed(1)
    for number in range(6):
        inputs = torch.randn(8, 4) + (torch.nan if number == 2 else 0)

        def closure(inputs=inputs):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()

        closure()
        step(optimizer, closure)
    return model


def new_model():
    torch.manual_seed(0)
    return nn.Linear(4, 2)


class Careful(torch.optim.SGD):
    def step(self):
        if all(p.grad.isfinite().all() for p in self.param_groups[0]["params"]):
            super().step()


def with_repairing_hook(parameters):
    def repair(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad.nan_to_num_()

    (optimizer := torch.optim.SGD(parameters)).register_step_pre_hook(repair)
    return optimizer


@pytest.mark.parametrize("make", [Careful, with_repairing_hook])
def test_an_optimizer_that_copes_with_a_nan_is_not_stopped(make):
    expected = run_with_a_nan(model := new_model(), make(model.parameters()))
    with hookreg.watch(composed()):
        run_with_a_nan(model := new_model(), optimizer := make(model.parameters()))
    assert_identical(model, expected)
    assert len(optimizer._optimizer_step_pre_hooks) == (make is with_repairing_hook)


class TwoSteps(torch.optim.Adam):
    def step(self, closure):
        super().step()
        closure()
        super().step()


def test_an_optimizer_that_does_not_cope_is_undone_and_stopped(capsys):
    optimizer = TwoSteps((model := new_model()).parameters())
    with pytest.raises(hookreg.TrainingAborted), hookreg.watch(composed()) as run:
        run_with_a_nan(model, optimizer, TwoSteps.step)
    state = optimizer.state[model.weight]
    assert model.weight.isfinite().all() and state["exp_avg"].isfinite().all()
    assert state["step"] == 4 and [x.kind for x in run.incidents] == ["nonfinite_input"]
    assert "reaches no weight" not in capsys.readouterr().err


def test_an_optimizer_that_is_given_another_model_is_still_guarded():
    optimizer = torch.optim.SGD((first := new_model()).parameters())
    with pytest.raises(hookreg.TrainingAborted), hookreg.watch(composed()):
        first(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["params"] = list((second := new_model()).parameters())
        run_with_a_nan(second, optimizer)
    assert second.weight.isfinite().all()


def test_a_step_that_only_makes_the_optimizers_state_is_not_counted():
    from torch.distributed.checkpoint.state_dict import get_state_dict

    optimizer = torch.optim.AdamW((model := new_model()).parameters())
    with pytest.raises(hookreg.TrainingAborted), hookreg.watch(composed()) as run:
        get_state_dict(model, optimizer)
        run_with_a_nan(model, optimizer)
    assert run.incidents[0].iteration == 2 and not run.summary["unchecked"]


def test_evaluation_with_gradients_and_a_reused_input_stay_within_the_budget():
    model = nn.Sequential(nn.Linear(4, 64))
    shared = torch.randn(2**10, 4)
    with hookreg.watch(composed("HOOKS.EVIDENCE_MB=1")):
        small_run(model)
        before = live_bytes()
        loss = sum(model(shared).mean() for _ in range(30))
        assert live_bytes() - before < 2 * 2**20
        loss.backward()
        for _ in range(30):
            model.eval()(torch.randn(2**10, 4, requires_grad=True)).sum().backward()
        assert live_bytes() - before < 2 * 2**20


def test_the_work_grows_in_proportion_to_a_steps_calls():
    def work(calls):
        model, count = nn.Linear(4, 4), itertools.count()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with hookreg.watch(composed()):
            small_run(model)
            sys.setprofile(lambda *_: next(count))
            try:
                sum(model(torch.ones(2, 4)).mean() for _ in range(calls)).backward()
                optimizer.step()
            finally:
                sys.setprofile(None)
        return next(count)

    assert work(400) < 4.4 * work(100)


def test_a_nan_in_evaluation_stops_nothing():
    model = new_model()
    with hookreg.watch(composed()) as run:
        small_run(model)
        with torch.no_grad():
            for (inputs,) in DataLoader(TensorDataset(torch.full((8, 4), torch.nan)), 4):
                model.eval()(inputs)
        small_run(model.train())
    assert run.summary["steps"] == 6 and all(x.action == "warn" for x in run.incidents)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_attached_model_can_be_scripted():
    model = nn.Sequential(nn.Linear(4, 2))
    with hookreg.attach(model, torch.optim.Adam(model.parameters()), ["CHECKPOINT.DIR=run"]) as run:
        run.step(model(torch.randn(8, 4)).square().mean())
        assert torch.equal(torch.jit.script(model)(torch.ones(4)), model(torch.ones(4)))
