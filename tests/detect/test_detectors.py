"""Each silent fault gives one incident, and what only resembles it gives none."""

import copy
from pathlib import Path

import pytest
import torch
from faults import incidents
from hosts import HOSTS, fit, lightnings_own_warnings, on
from support import assert_identical, hook, train
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import hookreg
from hookreg.core.registry import REGISTERED
from hookreg.detect import zero_gradients
from hookreg.detect.batches import DataDetector
from hookreg.detect.detector import Detector


class Net(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(*middle, out=4):
    return nn.Sequential(nn.Linear(8, 32), *middle, nn.ReLU(), nn.Linear(32, out))


def clusters(size=512):
    labels = torch.randint(4, (size,))
    return 3 * torch.eye(8)[labels] + torch.randn(size, 8), labels


def run(model, steps=4, data=None, *more, lr=1e-2, **parts):
    parts.setdefault("optimizer", torch.optim.Adam(model.parameters(), lr))
    loader = DataLoader(TensorDataset(*(data or clusters())), 32)
    train(f"OPTIMIZER.max_iterations={steps}", *more, model=model, train_data=loader, **parts)
    return incidents()


def assert_one(found, kind, *words):
    assert [incident["kind"] for incident in found] == [kind]
    assert [word for word in words if word not in found[0]["message"]] == []


def batches(count=4):
    return [clusters(32) for _ in range(count)]


@lightnings_own_warnings
@pytest.mark.parametrize("host", HOSTS)
def test_a_softmax_is_named_at_the_first_step_under_each_host(host):
    seen = []
    probe = hook(
        on_loss_and_meter=lambda task: seen.append(task.last_batch.loss_with_graph.requires_grad),
        on_step=lambda task: seen.append(task.last_batch.loss_with_graph),
    )
    fit(
        host,
        mlp().append(nn.Softmax(1)),
        batches(),
        accumulate=2,
        hooks=[probe],
    )
    assert_one(incidents(), "loss_wiring", "3 (Softmax)")
    assert incidents()[0]["iteration"] == 0 and seen == [True, None] * 4


def test_two_ranks_say_it_once():
    data = batches(8)
    on(
        2,
        lambda rank: fit("runner", mlp().append(nn.Softmax(1)), data[rank::2]).iteration,
    )
    assert_one(incidents(), "loss_wiring")


def test_a_resume_does_not_warn_again_and_the_last_lines_repeat_it():
    for steps in (3, 9):
        found = run(Net(lambda net, x: net.body(x).softmax(1), body=mlp()), steps)
    assert_one(found, "loss_wiring", "after the layer body.2")
    assert "loss_wiring, at iteration 0" in Path("run/log.txt").read_text().splitlines()[-1]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, lambda x, y: (x - y).square().mean()])
def test_broadcasting(loss):
    x, y = clusters()
    assert_one(run(mlp(out=1), 2, (x, y.float()), loss=loss), "loss_wiring", "[32, 1]", "[32, 32]")


def test_a_pairwise_loss_is_meant_to_broadcast():
    assert run(mlp(out=1), loss=lambda x, _: (x - x.T).square().mean()) == []


@pytest.mark.parametrize(("top", "count"), [(255.0, 1), (1.2, 0)])
def test_binary_targets(top, count):
    x, y = clusters()
    found = run(mlp(out=1), 40, (x, top * (y[:, None] < 2)), loss=nn.BCEWithLogitsLoss())
    assert ["from 0 to 255" in incident["message"] for incident in found] == [True] * count


@pytest.mark.parametrize("added", ["detached", "live", "constant"])
def test_a_term_with_no_gradient(added):
    def loss(output, target):
        size = output.square().mean()
        term = {"detached": size.detach(), "live": size, "constant": torch.tensor(3.0)}[added]
        return {"loss": sum([F.cross_entropy(output, target), 0.1 * term]), "size": size.detach()}

    found = run(mlp(), 10, loss=loss)
    assert [x["details"] for x in found] == [{"term": "loss.size"}] * (added == "detached")


def test_a_phase_with_no_weight():
    class Weightless(hookreg.Task):
        def batch_weight(self, batch):
            return 0

    assert_one(run(mlp(), 32, task_class=Weightless), "no_update", "16 steps")


def test_layers_in_a_list_are_named_but_not_a_teacher():
    def forward(net, x):
        return net.body(net.blocks[0](x) + net.teacher[0](x).detach())

    model = Net(forward, body=mlp(), blocks=[nn.Linear(8, 8)], teacher=[nn.Linear(8, 8)])
    assert [x["parameters"] for x in run(model)] == [["blocks[0].weight", "blocks[0].bias"]]


@pytest.mark.parametrize("part", ["frozen", "eval", "teacher", "new"])
def test_frozen_statistics(part):
    norm = nn.BatchNorm1d(8)
    if part != "new":
        norm(torch.randn(32, 8))
    norm.requires_grad_(False).train(part != "eval")
    average = hook(on_update=lambda _: part == "teacher" and norm.bias.data.add_(1e-6))
    found = run(nn.Sequential(norm, mlp()), 18, hooks=[average])
    expected = [("frozen_statistics", "0")] * (part == "frozen")
    assert [(x["kind"], x["module"]) for x in found] == expected


@pytest.mark.parametrize("decay", [0.9, None])
def test_an_attribute_that_keeps_every_graph(decay):
    def forward(net, x):
        output = net.body(x)
        net.mean = decay * net.mean + output.mean() if decay else output.mean()
        return output

    found = run(Net(forward, body=mlp(), mean=0), 66)
    assert [x["details"] for x in found] == [{"attributes": ["model.mean"]}] * bool(decay)


@pytest.mark.parametrize("is_blocked", [True, False])
def test_a_step_function_is_named_and_not_the_last_layer(is_blocked):
    def forward(net, x):
        code = net.encoder(x)
        return net.head(code.sign() + (0 if is_blocked else code - code.detach()))

    found = run(Net(forward, encoder=mlp(), head=nn.Linear(4, 4)), 40)
    if is_blocked:
        assert_one(found, "stuck_parameters", "encoder.0.weight", "sign")
    else:
        assert found == []


def test_dead_units():
    model = mlp()
    nn.init.constant_(model[0].bias, -100)
    assert_one(run(model, 66), "stuck_parameters", "0.weight", "relu")


@pytest.mark.parametrize("reduce", [torch.mean, torch.max, lambda x: x[x >= 0].mean()])
def test_a_satisfied_hinge_and_a_head_with_no_weight_are_no_fault(reduce):
    model = Net(lambda net, x: net.body(x) + 0 * net.aux(x), body=mlp(), aux=mlp())
    assert run(model, 66, loss=lambda x, _: reduce((x - 100).relu()) + 1) == []


@pytest.mark.parametrize(("lr", "count"), [(1e-4, 1), (3e-2, 0)])
def test_updates_that_round_away(lr, count):
    body = mlp(nn.LayerNorm(32)).bfloat16()
    found = run(Net(lambda net, x: net.body(x.bfloat16()).float(), body=body), 34, lr=lr)
    assert ["body.1.weight" in x["parameters"] for x in found] == [True] * count


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_is_blamed_and_not_the_adapter():
    def forward(net, x):
        return net.head(checkpoint(net.adapter, x, use_reentrant=True))

    found = run(Net(forward, adapter=mlp(), head=nn.Linear(4, 4)))
    assert_one(found, "unused_parameters", "adapter.0.weight", "use_reentrant=False")
    assert "freeze them" not in found[0]["message"]


@pytest.mark.parametrize("name", ["StepLR", "CosineAnnealingWarmRestarts"])
def test_a_schedule_that_dies(name):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, 3)
    found = run(model, 60, optimizer=optimizer, scheduler=scheduler)
    assert [name in x["message"] for x in found] == [True] * (name == "StepLR")


def test_a_run_that_diverges():
    x, y = clusters()
    found = run(mlp(), 70, (x, F.one_hot(y).float()), lr=100.0, loss=F.mse_loss)
    assert_one(found[-1:], "not_learning", "diverged", "learning rate 100")


def test_a_run_at_chance():
    x, y = clusters(32 * 160)
    found = run(mlp(), 160, (x, y[torch.randperm(len(y))]))
    assert_one(found, "not_learning", "chance", "learning rate 0.01", "hookreg check")


def test_splits_that_number_the_classes_differently():
    x, y = clusters()
    test = DataLoader(TensorDataset(x + torch.randn_like(x), (y + 1) % 4), 32)
    assert_one(run(mlp(), 112, test_data=test), "not_learning", "test data", "classes alike")


def test_a_contrastive_loss_is_not_judged_by_the_datas_labels():
    model = Net(lambda net, x: net.a(x) @ net.b(x).T, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    test = DataLoader(TensorDataset(*clusters()), 32)
    assert (
        run(model, 112, test_data=test, loss=lambda x, _: F.cross_entropy(x, torch.arange(32)))
        == []
    )


def test_a_healthy_run_is_the_same_without_them_and_none_has_failed():
    names = [name for name, x in REGISTERED.items() if issubclass(x, Detector | DataDetector)]
    watched, data = mlp(nn.BatchNorm1d(32), nn.Dropout()), clusters()
    unwatched, state = copy.deepcopy(watched), torch.get_rng_state()
    assert run(watched, 130, data) == []
    assert "could not look" not in Path("run/log.txt").read_text()
    torch.set_rng_state(state)
    run(unwatched, 130, data, *(f"+HOOKS.{name}=false" for name in names), folder="off")
    assert_identical(watched, unwatched)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_watching_a_sparse_activation_does_not_end_the_run():
    def forward(net, x):
        return net.body(net.first(x).to_sparse_csr().relu().to_dense()) + 0 * net.aux(x)

    assert run(Net(forward, first=nn.Linear(8, 8), body=mlp(), aux=mlp()), 66) == []


@pytest.mark.parametrize("is_regression", [True, False])
def test_a_model_that_learns_what_sets_batches_apart_is_not_at_chance(is_regression):
    x, y = (part.repeat_interleave(32, 0) for part in clusters(160))
    y = torch.where(torch.rand(len(y)) < 0.1, torch.randint(4, y.shape), y)
    if is_regression:
        assert run(mlp(out=1), 160, (x, y[:, None].float()), loss=F.mse_loss) == []
    else:
        assert run(mlp(), 160, (x, y)) == []


def test_a_run_that_ends_in_its_warm_up_is_not_at_chance():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=10_000)
    x, y = clusters(32 * 160)
    assert run(model, 160, (x, y.flip(0)), optimizer=optimizer, scheduler=scheduler) == []


def test_a_long_recurrence_is_not_walked_once_for_each_of_its_steps(monkeypatch):
    def forward(net, x):
        state = net.body(x)
        for _ in range(50):
            state = state / 2 + state.sign()
        return state + 0 * net.aux(x)

    walks, leaves = [], zero_gradients.leaves
    monkeypatch.setattr(zero_gradients, "leaves", lambda *x: walks.append(0) or leaves(*x))
    assert run(Net(forward, body=mlp(), aux=mlp()), 1) == []
    assert 0 < len(walks) < 5


def test_a_loss_whose_weight_grows_has_not_diverged():
    weights = iter(range(1, 10_000, 10))
    x, y = clusters()
    y = torch.where(torch.rand(len(y)) < 0.5, y, torch.randint(4, y.shape))
    found = run(mlp(), 400, (x, y), loss=lambda x, y: next(weights) * F.cross_entropy(x, y))
    assert found == []


def test_a_parameter_as_wide_as_the_batch_is_long_does_not_broadcast():
    model = Net(lambda net, x: net.mean.tanh() - x, mean=nn.Parameter(torch.zeros(32)))
    data = torch.randn(128, 32), torch.zeros(128)
    assert run(model, 4, data, loss=lambda x, _: x.square().mean()) == []


def test_rising_targets_of_a_regression_are_not_sorted_classes():
    targets = (torch.arange(512.0) // 32)[:, None]
    data = targets / 8 - 1 + torch.randn(512, 8), targets
    assert run(mlp(out=1), 16, data, loss=F.mse_loss) == []


def test_the_settings_of_another_librarys_optimizer_cost_no_later_step(monkeypatch):
    class Own(torch.optim.SGD):
        pass

    detector, looks = REGISTERED["optimizer_settings"], []
    look = detector.on_update
    monkeypatch.setattr(detector, "on_update", lambda x, task: looks.append(look(x, task)))
    model = mlp()
    run(model, 8, optimizer=Own(model.parameters(), 0.01))
    assert len(looks) == 1
