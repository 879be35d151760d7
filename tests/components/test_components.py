import math

import pytest
import torch
import torchmetrics
from support import assert_identical, hook, lines, make_data, make_net, make_task, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import hookreg


def rates(*overrides, **parts):
    seen = []
    watch = hook(on_update=lambda task: seen.append(task.optimizer.param_groups[0]["lr"]))
    train("OPTIMIZER.lr=1e-3", *overrides, hooks=[watch], **parts)
    return [rate / 1e-3 for rate in seen]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("constant", "warmup_steps:4", [0.25, 0.5, 0.75] + [1] * 9),
        ("linear", "warmup_steps:2", [0.5, 1] + [1 - n / 10 for n in range(10)]),
        ("cosine", "end_factor:0.2", [0.6 + 0.4 * math.cos(math.pi * n / 12) for n in range(12)]),
        ("multistep", "milestones:[1]", [1] * 6 + [0.1] * 6),
        ("multistep", "milestones:[2,5],unit:steps,gamma:0.5", [1] * 2 + [0.5] * 3 + [0.25] * 7),
        (
            "custom",
            "_target_:torch.optim.lr_scheduler.StepLR,step_size:4,gamma:0.5",
            [1] * 4 + [0.5] * 4 + [0.25] * 4,
        ),
    ],
)
def test_schedules(name, options, expected):
    overrides = f"OPTIMIZER/lr_schedule={name}", f"++OPTIMIZER.lr_schedule={{{options}}}"
    assert rates(*overrides) == pytest.approx(expected)


def test_a_plateau_scheduler_follows_the_loss_of_each_phase():
    plateau = "_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,threshold:0.99"
    overrides = ["OPTIMIZER/lr_schedule=custom", f"+OPTIMIZER.lr_schedule={{{plateau}}}"]
    seen = rates("OPTIMIZER.num_epochs=3", *overrides, test_data=make_data())
    assert seen == pytest.approx([1] * 12 + [0.1] * 6)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_fused_optimizers_match_the_plain_ones_when_a_layer_joins_late(name):
    def go(*overrides, folder):
        net = make_net().double()
        net[0].requires_grad_(False)
        thaw = hook(on_phase_end=lambda _: net[0].requires_grad_(True))
        data = TensorDataset(make_data().tensors[0].double(), make_data().tensors[1])
        parts = {"model": net, "train_data": data, "hooks": [thaw], "folder": folder}
        return train(f"OPTIMIZER={name}", *overrides, **parts)

    fused, plain = go(folder="fused"), go("OPTIMIZER.fused=false", folder="plain")
    assert fused.optimizer.defaults["fused"] and not plain.optimizer.defaults["fused"]
    torch.testing.assert_close(fused.model.state_dict(), plain.model.state_dict())


def test_sparse_gradients_train_without_fusion():
    net = nn.Sequential(nn.EmbeddingBag(10, 3, sparse=True))
    data = TensorDataset(torch.arange(24).view(12, 2) % 10, torch.arange(12) % 3)
    task = train("OPTIMIZER.weight_decay=0", "LOG_FREQUENCY=1", model=net, train_data=data)
    assert task.updates == 6 and lines("run/steps.jsonl")[0]["grad_norm"] > 0


def test_lazy_layers_train_and_resume():
    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))

    train("OPTIMIZER.num_epochs=1", model=net())
    assert_identical(train(model=net()).model, train(model=net(), folder="whole").model)


@pytest.mark.parametrize(
    ("overrides", "exempt"),
    [
        ([], set()),
        (["OPTIMIZER.regularize_bn=false"], {"1.weight", "1.bias"}),
        (["OPTIMIZER.regularize_bias=false"], {"0.bias", "1.bias", "4.bias"}),
    ],
)
def test_norm_layers_and_biases_can_be_spared_weight_decay(overrides, exempt):
    task = make_task("OPTIMIZER=adamw", *overrides)
    names = {parameter: name for name, parameter in task.model.named_parameters()}
    decay = {names[p]: g["weight_decay"] for g in task.optimizer.param_groups for p in g["params"]}
    assert decay == {name: 0 if name in exempt else 0.01 for name in names.values()}


@pytest.mark.parametrize("name", ["RMSprop", "LBFGS"])
def test_any_optimizer_by_target_matches_a_plain_loop(name):
    def parts():
        torch.manual_seed(0)
        return nn.Linear(4, 3), DataLoader(make_data(), 12)

    plain, loader = parts()
    optimizer = getattr(torch.optim, name)(plain.parameters(), lr=0.01)
    for inputs, targets in [*loader, *loader]:

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            loss = F.cross_entropy(plain(inputs), targets)
            loss.backward()
            return loss.detach()

        optimizer.step(closure)

    net, loader = parts()
    target = f"+OPTIMIZER._target_=torch.optim.{name}"
    train("OPTIMIZER=custom", target, "+OPTIMIZER.lr=0.01", model=net, train_data=loader)
    assert_identical(net, plain)


def test_a_loss_with_parameters_is_trained_and_saved():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return F.cross_entropy(output * self.scale, target)

    train("OPTIMIZER.num_epochs=1", loss=Scaled())
    resumed, whole = train(loss=Scaled()).loss, train(loss=Scaled(), folder="whole").loss
    assert resumed.scale == whole.scale != 1


def test_top_k_and_torchmetrics_meters():
    f1 = "_target_:torchmetrics.classification.MulticlassF1Score,num_classes:3,average:none"
    data = make_data(50, seed=3)
    task = train("+METERS.top2={name:accuracy,topk:2}", f"+METERS.f1={{{f1}}}", test_data=data)
    output, targets = task.model.eval()(data.tensors[0]), data.tensors[1]
    assert task.metrics["top2"] == (output.argmin(1) != targets).sum().item() / 50
    expected = torchmetrics.functional.f1_score(
        output, targets, "multiclass", num_classes=3, average="none"
    )
    assert lines("run/metrics.jsonl")[-1]["f1"] == expected.tolist()


@pytest.mark.parametrize("model", ["mlp", "convnet"])
def test_built_in_networks_take_their_sizes_from_the_data(model):
    whole = TensorDataset(torch.rand(12, 2, 9, 5), torch.arange(12) % 4)
    cfg = hookreg.compose([f"MODEL={model}", "OPTIMIZER.num_epochs=1"])
    task = hookreg.build_task(cfg, train_data=random_split(whole, [8, 4])[0])
    assert hookreg.run(task)["samples"] == 8
    assert task.model.head.out_features == 4


def test_regression_from_config_alone():
    data = TensorDataset(torch.rand(16, 5), torch.rand(16, 2))
    cfg = hookreg.compose(["LOSS=custom", "+LOSS._target_=torch.nn.MSELoss", "METERS.top1=null"])
    task = hookreg.build_task(cfg, train_data=data, test_data=data)
    metrics, (inputs, targets) = hookreg.run(task), data.tensors
    assert metrics["loss"] == F.mse_loss(task.model.eval()(inputs), targets).item()


def test_the_fashion_mnist_network_has_under_100k_parameters():
    data = TensorDataset(torch.rand(10, 1, 28, 28), torch.arange(10))
    task = hookreg.build_task(hookreg.compose(["experiment=fashion_mnist"]), train_data=data)
    assert sum(parameter.numel() for parameter in task.model.parameters()) < 100_000


def test_accuracy_leaves_out_the_labels_that_the_loss_ignores():
    inputs, targets = make_data().tensors
    data = TensorDataset(inputs, torch.where(torch.arange(24) % 2 == 0, targets, -100))
    task = train(test_data=data)
    hits = task.model.eval()(inputs).argmax(1) == targets
    assert task.metrics["top1"] == hits[::2].sum().item() / 12
