import copy
import math
from pathlib import Path

import pytest
import torch
from faults import incidents
from methods import METHODS, images, method_task
from PIL import Image
from ranks import on_ranks
from support import Crash, assert_identical, checkpoints, crash_at, hook, lines, load, make_task
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hookreg
from hookreg.components.self_supervised.views import RandomViews

EVERY_STEP = "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=1"


def finished(task, *hooks):
    hookreg.run(task, hooks)
    return {"model": task.base_model.state_dict(), "loss": task.loss.state_dict()}


def interrupted(make, iterations):
    for iteration in iterations:
        with pytest.raises(Crash):
            hookreg.run(make(), [crash_at(iteration)])
    return finished(make())


@pytest.mark.parametrize("method", METHODS)
def test_it_resumes_exactly_from_every_step_and_test_phases_leave_no_trace(method):
    whole = finished(method_task(method, EVERY_STEP, folder="whole"))
    assert_identical(interrupted(lambda: method_task(method, EVERY_STEP), range(1, 8)), whole)
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    assert_identical(finished(method_task(method, folder="untested", test_data=None)), whole)


@pytest.mark.parametrize("method", METHODS)
def test_each_rank_resumes_with_its_own_state(method):
    def make(folder):
        overrides = EVERY_STEP, "OPTIMIZER.accumulate_steps=2"
        return method_task(method, *overrides, samples=35, folder=folder)

    def run(_):
        whole = finished(make("whole"))
        for last in (1, 3):
            finished(make("run"), hook(on_step=lambda t, n=last: t.iteration == n and t.stop()))
        assert_identical(finished(make("run")), whole)
        return whole

    first, second = on_ranks(2, run)
    assert_identical(first["model"], second["model"])
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    states = [rank["loss"]["_extra_state"] for rank in (first, second)]
    assert (str(states[0]) == str(states[1])) == (method == "moco")  # its queue is of all ranks


@pytest.mark.parametrize("method", METHODS)
def test_a_nan_sample_is_named_replays_and_leaves_the_state_as_it_was(method):
    data, states = images(14), []
    task = method_task(method, "HOOKS.NAN.ACTION=skip", train_data=data, test_data=None)

    def note(task):
        states.append(copy.deepcopy((task.updates, task.loss.state_dict())))

    def poison(task):
        data.tensors[0][5] = math.nan

    hookreg.run(task, [hook(on_step=note, on_phase_start=note, on_phase_end=poison)])
    [incident] = incidents()
    assert (incident["kind"], incident["samples"]) == ("nonfinite_input", [5])
    before, after = states[incident["iteration"] + 1 : incident["iteration"] + 3]
    assert_identical(before, after)
    assert hookreg.replay(Path("run", incident["path"])).samples == [5]


@pytest.mark.parametrize("method", METHODS)
def test_a_short_version_of_each_recipe_learns_digits(method, command):
    def accuracy(folder, *overrides):
        arguments = f"experiment={method}", f"CHECKPOINT.DIR={folder}", *overrides
        assert command("train", *arguments).err == ""
        return lines(f"{folder}/metrics.jsonl")[-1]["knn_top1"]

    # So narrow that its features are poor until it is trained.
    small = "MODEL.NET.channels=[16,12]", "MODEL.NET.strides=[2,1]", "MODEL.HEAD.hidden=[64]"
    mild = "DATA.TRAIN.VIEWS.area=[0.8,1]", "DATA.TRAIN.VIEWS.flip=0", "OPTIMIZER.lr=0.02"
    trained = accuracy("trained", *small, *mild, "DATA.TRAIN.VIEWS.small_count=0")
    assert (
        trained > accuracy("untrained", *small, "OPTIMIZER.lr=0", "OPTIMIZER.num_epochs=1") + 0.05
    )


def test_a_recipe_runs_on_an_image_folder(command):
    for split in ("train", "val"):
        for number, (pixels, label) in enumerate(images(9)):
            path = Path("pictures", split, str(int(label)), f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels * 255).byte().permute(1, 2, 0).numpy()).save(path)
    arguments = "DATA=image_folder", "DATA.ROOT=pictures", "OPTIMIZER.num_epochs=1", "HOOKS.knn.k=1"
    assert command("train", "experiment=swav", *arguments, "CHECKPOINT.DIR=run").err == ""
    assert lines("run/metrics.jsonl")[-1]["knn_top1"] == 1  # the two splits are the same pictures


def test_the_recipes_prototypes_hold_still_at_first():
    weights = []
    task = method_task("swav", "MODEL.TEMP_FROZEN_PARAMS_ITER_MAP=[[head.prototypes.*,2]]")
    note = lambda task: weights.append(task.base_model.head.prototypes[0].weight.clone())  # noqa: E731
    hookreg.run(task, [hook(on_update=note)])
    assert weights[0].allclose(weights[1]) and not weights[1].allclose(weights[2])


def test_the_loss_name_alone_is_enough_and_a_given_loss_turns_its_hook_off():
    task = hookreg.build_task(
        hookreg.compose(["LOSS.name=swav_loss", "OPTIMIZER.max_iterations=1"])
    )
    assert task.notices == [] and math.isfinite(hookreg.run(task)["loss"])
    given = make_task("LOSS.name=moco_loss", loss=nn.CrossEntropyLoss())
    assert "moco" not in [hook.name for hook in given.configured_hooks]


def test_a_users_trunk_and_views_are_used_as_they_are():
    pairs = [([x, x + 0.1], 0) for x in torch.randn(12, 7)]
    loader = DataLoader(pairs, batch_size=4)
    trunk = nn.Sequential(nn.Linear(7, 5), nn.Tanh())
    task = method_task("moco", model=trunk, train_data=loader, test_data=loader)
    assert hookreg.run(task)["knn_top1"] == 1 and task.base_model.trunk is trunk


def test_a_momentum_network_starts_from_the_weights_that_the_run_starts_from():
    finished(method_task("moco", folder="first"))
    source, seen = checkpoints("first")[-1], []
    task = method_task("moco", f"CHECKPOINT.INIT_FROM={source}")
    note = lambda task: seen.append(copy.deepcopy(task.loss.key_encoder.state_dict()))  # noqa: E731
    hookreg.run(task, [hook(on_phase_start=note)])
    assert_identical(seen[0], load(source)["model"])


def test_deepcluster_labels_every_sample_after_dropped_batches_and_on_other_ranks():
    overrides = "DATA.TRAIN.DROP_LAST=true", "OPTIMIZER.num_epochs=3"
    stop = hook(on_step=lambda task: task.iteration == 2 and task.stop())
    on_ranks(2, lambda _: finished(method_task("deepclusterv2", *overrides, samples=30), stop))
    labels = []
    note = hook(on_phase_start=lambda task: labels.extend(task.loss.assignments))
    finished(method_task("deepclusterv2", *overrides, samples=30), note)
    assert len(labels) > 6 and torch.stack(labels).min() >= 0


@pytest.mark.parametrize(
    ("method", "override", "parts", "message"),
    [
        ("swav", "LOSS.swav_loss.crops_for_assign=[0,3]", {}, "views are numbered 0 to 2"),
        ("swav", "+LOSS.swav_loss.queue.length=4", {}, "Did you mean LOSS.swav_loss.queue.queue_"),
        ("moco", "DATA.TRAIN.VIEWS.flip=2", {}, "DATA.TRAIN.VIEWS.flip: 2 is not valid"),
        (
            "moco",
            "MODEL=mlp SANITY_CHECK=false",
            {"train_data": [(torch.ones(4), 0)] * 4},
            "a list of views",
        ),
        ("moco", "HOOKS.knn.layer=trunc", {}, "Did you mean trunk?"),
        ("deepclusterv2", "LOSS.deepclusterv2_loss.num_clusters=[15]", {}, "there are 14 samples"),
        ("deepclusterv2", "SEED_VALUE=0", {"train_data": DataLoader(images(8), 4)}, "not a loader"),
    ],
)
def test_what_cannot_work_says_why(method, override, parts, message):
    with pytest.raises(hookreg.ConfigError, match=message):
        hookreg.run(method_task(method, *override.split(), **parts))


def test_views_have_their_sizes_and_show_the_share_of_the_image_that_was_asked_for():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 40).expand(200, 1, 20, 40)
    plain = {"jitter": 0, "flip": 0.25, "area": (0.25, 0.25), "small_count": 1}
    views = RandomViews(**plain)(ramp)
    assert [view.shape[2:] for view in views] == [(20, 40), (20, 40), (10, 20)]
    widths = views[0][:, 0, 0, -1] - views[0][:, 0, 0, 0]
    assert widths.abs().min() > 0.42 and widths.abs().max() < 0.58
    assert 30 < (widths < 0).sum() < 70 and not views[0].equal(views[1])


@pytest.mark.parametrize("method", ["moco", "swav"])
def test_a_pretrained_trunk_in_float64_trains_and_so_does_a_last_batch_of_one(method):
    trunk = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4))
    data = TensorDataset(images(9).tensors[0].double(), torch.zeros(9))
    finished(method_task(method, model=trunk.double().eval(), train_data=data, test_data=None))
    assert trunk[2].num_batches_tracked >= 6


def test_testing_a_file_uses_its_clusters():
    finished(trained := method_task("deepclusterv2", folder="first"))
    source = f"CHECKPOINT.INIT_FROM={checkpoints('first')[-1]}"
    finished(tested := method_task("deepclusterv2", "TEST_ONLY=true", source))
    assert_identical(tested.loss.centroids, trained.loss.centroids)
