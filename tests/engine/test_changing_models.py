"""Models whose state changes in name, shape or value as they train."""

import copy

import pytest
import torch
from ranks import on_ranks, run_ranks
from support import (
    Crash,
    assert_identical,
    checkpoints,
    crash_at,
    hook,
    lines,
    load,
    make_data,
    make_net,
    seed_everything,
    train,
)
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune

import hookreg

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantization|reduce_range|run observer)")

EMA = "HOOKS=[ema]", "HOOKS.EMA_MODEL.DECAY=0.5", "HOOKS.EMA_MODEL.WARMUP=0"
CLIP = "MODEL.GRAD_CLIP.USE_GRAD_CLIP=true", "MODEL.GRAD_CLIP.MAX_NORM=0.1"
EVERYTHING = *EMA, *CLIP, "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1"


def lazy_net():
    seed_everything(0)
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))


def quantize(model, version=1):
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model.train(), inplace=True)


def stubbed_net():
    seed_everything(0)
    return nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def cut(model, _optimizer=None):
    prune.l1_unstructured(model[0], "weight", 0.3)


def identity(model):
    prune.identity(model[0], "weight")


def remove(model, _optimizer=None):
    prune.remove(model[0], "weight")


def weight_norm(model, optimizer=None):
    parametrizations.weight_norm(model[4])
    if optimizer is not None:
        optimizer.add_param_group({"params": list(model[4].parametrizations.parameters())})


def spectral_norm(model, _optimizer=None):
    parametrizations.spectral_norm(model[4])


def orthogonal(model, _optimizer=None):
    parametrizations.orthogonal(model[4])


def unparametrize(model, _optimizer=None):
    parametrize.remove_parametrizations(model[4], "weight")


def late_quantize(model, _optimizer=None):
    quantize(model)


# The model, what is done to it after which iterations, and how it is prepared for a resume.
CASES = {
    "lazy": (lazy_net, {}, None),
    "fused_qat": (lambda: quantize(stubbed_net()), {}, None),
    "qat": (lambda: quantize(stubbed_net(), 0), {}, None),
    "late_qat": (stubbed_net, {2: late_quantize}, quantize),
    "prune": (make_net, {2: cut, 4: cut, 9: remove}, identity),
    "weight_norm": (make_net, {2: weight_norm}, weight_norm),
    "spectral_norm": (make_net, {2: spectral_norm, 9: unparametrize}, spectral_norm),
    "orthogonal": (make_net, {2: orthogonal}, orthogonal),
}


def changing(changes):
    def change(task):
        if task.train and task.iteration in changes:
            changes[task.iteration](task.base_model, task.optimizer)

    return hook("change", on_step=change)


def run(case, *overrides, hooks=(), prepared=False, **parts):
    build, changes, prepare = CASES[case]
    model = build()
    if prepared and prepare:
        prepare(model)
    return train(*overrides, model=model, hooks=[changing(changes), *hooks], **parts)


def assert_resumes(case):
    whole = run(case, *EVERYTHING, folder="whole", test_data=make_data(8))
    for crash, prepared in ((1, False), (3, True), (7, True)):
        with pytest.raises(Crash):
            run(
                case,
                *EVERYTHING,
                hooks=[crash_at(crash)],
                prepared=prepared and crash > 3,
                test_data=make_data(8),
            )
    resumed = run(case, *EVERYTHING, prepared=True, test_data=make_data(8))
    assert_identical(resumed.base_model, whole.base_model)
    assert_identical(resumed.ema_model, whole.ema_model)
    assert all(p.isfinite().all() for p in whole.ema_model.state_dict().values())


def incidents(folder="run"):
    try:
        return lines(f"{folder}/incidents.jsonl")
    except FileNotFoundError:
        return []


@pytest.mark.parametrize("case", CASES)
def test_it_trains_with_no_alarm_averages_and_resumes(case):
    assert_resumes(case)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    assert incidents("whole") == incidents() == []


@pytest.mark.parametrize("case", ["fused_qat", "prune", "weight_norm", "orthogonal"])
def test_on_two_ranks(case):
    def job(_):
        options = *EVERYTHING, "OPTIMIZER.num_epochs=4"
        whole = run(case, *options, folder="whole", test_data=make_data(8))
        run(case, *EVERYTHING, test_data=make_data(8))
        resumed = run(case, *options, prepared=True, test_data=make_data(8))
        assert_identical(resumed.base_model, whole.base_model)
        assert_identical(resumed.ema_model, whole.ema_model)
        return {name: x.tolist() for name, x in whole.base_model.state_dict().items()}

    first, second = on_ranks(2, job)
    assert first == second and incidents("whole") == []


def test_lazy_layers_on_two_ranks_are_refused_with_the_remedy():
    for ended in run_ranks(2, lambda _: run("lazy")):
        assert ended.status == 2 and "Run the model on one batch" in ended.error


class Poisoned(hookreg.Task):
    at = 0

    def prepare(self, batch):
        inputs, target = batch.sample
        if self.train and self.iteration == self.at:
            inputs = inputs.clone()
            inputs[1] = torch.nan
        return inputs, target


@pytest.mark.parametrize("at", [0, 2, 4])
@pytest.mark.parametrize("case", CASES)
def test_a_nan_is_named_and_its_step_changes_nothing(case, at):
    states = {}

    def note(task):
        parts = task.base_model, task.ema_model
        states[task.iteration] = [copy.deepcopy(dict(x.state_dict())) for x in parts]

    late = hook("note", on_step=note, after=("change", "ema"), stage=hookreg.Stage.REPORT)
    task_class = type("AtStep", (Poisoned,), {"at": at})
    options = *EMA, "HOOKS.NAN.ACTION=skip", "OPTIMIZER.num_epochs=1"
    task = run(case, *options, hooks=[late], task_class=task_class)
    (incident,) = incidents()
    assert (task.updates, incident["action"], incident["rows"]) == (5, "skip", [1]), incident
    assert "input" in incident["message"], incident["message"]
    if at:
        assert_identical(states[at + 1], states[at])
    assert all(x.isfinite().all() for state in states[6] for x in state.values())


@pytest.mark.parametrize("case", CASES)
def test_under_attach(case):
    build, changes, prepare = CASES[case]
    batches = list(torch.utils.data.DataLoader(make_data(48), 4))

    def loop(model, optimizer, steps, folder, state=None):
        overrides = [*EMA, f"CHECKPOINT.DIR={folder}"]
        with hookreg.attach(model, optimizer, overrides, state=state) as attached:
            for step in steps:
                torch.manual_seed(step)
                inputs, target = batches[step]
                assert attached.step(nn.functional.cross_entropy(model(inputs), target))
                changes.get(step + 1, lambda *_: None)(model, optimizer)
            return attached.state_dict()

    def sgd(model):
        return model, torch.optim.SGD(model.parameters(), 0.1)

    whole = loop(*sgd(model := build()), range(12), "whole")
    state = loop(*sgd(first := build()), range(6), "run")
    second = build()
    if prepare:
        prepare(second)
    second.load_state_dict(first.state_dict())
    resumed = loop(*sgd(second), range(6, 12), "run", state)
    assert_identical(second, model)
    assert_identical(resumed["ema_model"], whole["ema_model"])
    assert incidents("whole") == []


def test_the_average_follows_a_pruned_weight_by_name_and_takes_its_mask():
    model = make_net()
    weight, bias = model[0].weight, model[0].bias
    expected = [weight.detach().clone(), bias.detach().clone()]

    def average(_):
        expected[0].lerp_(weight.detach(), 0.5)
        expected[1].lerp_(bias.detach(), 0.5)

    task = train(*EMA, model=model, hooks=[hook(on_update=average), changing({2: cut, 12: cut})])
    layer = task.ema_model[0]
    assert layer.weight_orig.equal(expected[0]) and layer.bias.equal(expected[1])
    assert layer.weight_mask.equal(model[0].weight_mask) and layer.weight_mask.sum() == 15
    assert layer.weight.equal(expected[0] * layer.weight_mask)


def test_a_lazy_model_has_the_average_of_one_that_was_given_its_shape():
    model, start = lazy_net(), {}
    note = hook(on_forward=lambda _: start or start.update(copy.deepcopy(model.state_dict())))
    lazy = train(*EMA, model=model, hooks=[note])
    shaped = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    shaped.load_state_dict(start)
    shaped[1].reset_running_stats()
    assert_identical(lazy.ema_model, train(*EMA, model=shaped, folder="shaped").ema_model)


@pytest.mark.parametrize("register", [weight_norm, spectral_norm])
def test_a_parametrization_keeps_the_average_so_far(register):
    plain = train(*EMA, folder="plain").ema_model[4].weight
    held = train(*EMA, hooks=[changing({12: register})]).ema_model[4]
    found = held.weight if register is weight_norm else held.parametrizations.weight.original
    torch.testing.assert_close(found, plain)


def test_a_mask_of_minus_infinity_is_not_averaged_into_nan():
    model = make_net()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    assert train(*EMA, model=model).ema_model.mask.equal(model.mask)


def test_observers_are_copied_to_the_average_and_learn_nothing_from_a_test():
    tested = run("fused_qat", *EMA, test_data=make_data(8, seed=1))
    assert_identical(tested.base_model, run("fused_qat", folder="untested").base_model)
    assert_identical(*(dict(x.named_buffers()) for x in (tested.ema_model, tested.base_model)))


@pytest.mark.parametrize("event", ["on_phase_start", "on_phase_end"])
def test_pruning_at_every_epoch_resumes(event):
    def go(epochs, folder, model):
        pruning = hook(**{event: lambda task: cut(task.base_model)})
        options = *EMA, f"OPTIMIZER.num_epochs={epochs}"
        return train(*options, model=model, hooks=[pruning], folder=folder)

    whole = go(3, "whole", make_net())
    go(1, "run", make_net())
    identity(model := make_net(seed=1))
    assert_identical(go(3, "run", model).ema_model, whole.ema_model)
    assert_identical(model, whole.base_model)


def test_a_model_prepared_for_pruning_resumes_from_after_its_removal():
    whole = run("prune", *EVERYTHING, folder="whole")
    with pytest.raises(Crash):
        run("prune", *EVERYTHING, hooks=[crash_at(10)])
    resumed = run("prune", *EVERYTHING, prepared=True)
    assert list(resumed.base_model.state_dict()) == list(whole.base_model.state_dict())
    assert_identical(resumed.base_model, whole.base_model)


def test_a_parametrization_from_a_test_phase_resumes_in_training_mode():
    def register(task):
        if not task.train and task.iteration == 6:
            spectral_norm(task.base_model)
            task.save_checkpoint()

    parts = {"hooks": [hook(on_phase_end=register)], "test_data": make_data(8)}
    whole = train(folder="whole", **parts)
    train("OPTIMIZER.num_epochs=1", **parts)
    spectral_norm(model := make_net())
    assert_identical(train(model=model, **parts).base_model, whole.base_model)


def test_a_rollback_goes_back_to_before_the_pruning():
    def spike(task):
        if task.iteration == 4 and not task.rollbacks:
            details = {"first_bad_iteration": 2}
            task.report(hookreg.Incident("mine", "no", "rollback", details=details))

    once = changing({3: lambda model, _: cut(model)})
    task = train(*EVERYTHING, hooks=[once, hook(on_backward=spike)])
    assert task.rollbacks == 1 and not prune.is_pruned(task.base_model)
    assert task.ema_model.state_dict().keys() == task.base_model.state_dict().keys()


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("prune", r"prune.identity\(model.get_submodule\('0'\)"),
        ("orthogonal", "parametrized 4.weight"),
    ],
)
def test_a_model_that_is_not_prepared_is_refused_with_the_remedy(case, cause):
    run(case, "OPTIMIZER.num_epochs=1")
    with pytest.raises(hookreg.ConfigError, match=cause):
        run(case)


def test_a_quantized_model_of_another_size_is_refused_and_can_be_fine_tuned():
    def wider():
        model = stubbed_net()
        model[3] = nn.Linear(8, 5)
        return quantize(model)

    run("fused_qat")
    with pytest.raises(hookreg.ConfigError, match=r"3.weight \(\[3, 8\] in the file, \[5, 8\]"):
        train(model=wider())
    train(f"CHECKPOINT.INIT_FROM={checkpoints()[-1]}", model=wider(), folder="tuned")
    assert load(checkpoints("tuned")[-1])["model"]["3.weight_fake_quant.scale"].shape == (5,)


def test_a_frozen_weight_stays_so_once_it_is_pruned():
    task = train("MODEL.TEMP_FROZEN_PARAMS_ITER_MAP=[[0.weight,99]]", hooks=[changing({2: cut})])
    assert task.base_model[0].weight_orig.equal(make_net()[0].weight)


def test_a_compiled_model_that_binds_a_buffer_stays_one_graph():
    class Counting(nn.Linear):
        def forward(self, x):
            self.total = self.total + x.sum()
            return super().forward(x)

    model = Counting(4, 3)
    model.register_buffer("total", torch.zeros(()))
    assert train(model=torch.compile(model, backend="eager", fullgraph=True)).updates == 12


def test_a_nan_in_an_observer_is_not_saved():
    def spoil(task):
        task.base_model[1].weight_fake_quant.activation_post_process.min_val.fill_(torch.nan)
        task.save_checkpoint()

    with pytest.raises(hookreg.TrainingAborted):
        run("fused_qat", hooks=[hook(on_update=spoil)])
    assert "min_val" in incidents()[0]["message"] and not checkpoints()


def test_a_nan_in_a_test_batch_is_skipped_and_spoils_no_observer():
    (data := make_data(8)).tensors[0][1] = torch.nan
    tested = run("fused_qat", "HOOKS.NAN.ACTION=skip", test_data=data)
    assert [incident["rows"] for incident in incidents()] == [[1], [1]]
    assert_identical(tested.base_model, run("fused_qat", folder="untested").base_model)
