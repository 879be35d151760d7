"""What only a GPU can show. `make test-gpu` runs it, and the other tests see no GPU."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from faults import faulty_net, incident_of, incidents, marked_data
from methods import METHODS, images, method_task
from support import Augmented, assert_identical, hook, lines, make_data, train
from torch.utils.data import TensorDataset

import hookreg

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "MACHINE.DEVICE=cuda"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_method_trains_and_resumes(method, precision):
    def coloured(count, seed):
        """Red, green or blue by class, which only a collapsed trunk cannot tell apart."""
        pixels, labels = images(count, seed).tensors
        return TensorDataset(0.02 * pixels + 0.9 * torch.eye(3)[labels, :, None, None], labels)

    def note(task):
        assert all(parameter.is_cuda for parameter in task.base_model.parameters())
        states.append(copy.deepcopy([task.base_model.state_dict(), task.loss.state_dict()]))

    states, updates = [], []
    watch = hook(
        stage=hookreg.Stage.REPORT,
        on_update=lambda task: updates.append(task.updates),
        on_end=note,
        on_start=note,
    )
    for epochs in (1, 2):
        overrides = GPU, f"AMP={precision}", f"OPTIMIZER.num_epochs={epochs}", "HOOKS.knn.k=1"
        task = method_task(method, *overrides, train_data=coloured(14, 0), test_data=coloured(6, 1))
        assert hookreg.run(task, [watch])["knn_top1"] == 1
    assert updates == list(range(8)) and incidents() == []
    fresh, saved, restored, final = states
    assert_identical(restored, saved)
    for before, after in ((fresh, saved), (restored, final)):
        for name, _ in task.base_model.trunk.named_parameters("trunk"):
            assert "weight" not in name or not torch.equal(before[0][name], after[0][name])


@pytest.mark.parametrize("where", ["gpu", "cpu"])
def test_the_average_is_measured_on_either_device(where):
    options = "HOOKS.EMA_MODEL.DECAY=0", f"HOOKS.EMA_MODEL.EMA_DEVICE={where}"
    metrics = train(GPU, "HOOKS=[ema,output_mask]", *options, test_data=make_data()).metrics
    assert metrics["top1_ema"] == metrics["top1"]


def test_queued_work_counts_for_the_section_that_queued_it():
    busy = hook("busy", on_forward=lambda task: torch.cuda._sleep(200_000_000))
    train(GPU, "HOOKS=[perf_stats]", hooks=[busy])
    sections = lines("run/perf_stats.jsonl")[-1]["sections_ms"]
    assert max(sections, key=sections.get) == "hook busy"


def test_the_memory_and_profiling_hooks_write_their_gpu_parts():
    train(GPU, "HOOKS=[profile,layer_memory,cuda_sync,tensorboard,complexity]")
    log = Path("run/log.txt").read_text()
    assert log.count("PyTorch CUDA memory summary") == 4 and "nvidia-smi" in log
    assert "CUDA" in Path("run/profile/cuda_time_rank0.txt").read_text()
    layers = json.loads(Path("run/profile/memory_rank_0_iteration_0.json").read_text())
    assert layers[0]["allocated_after_bytes"] > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_update_waits_for_the_gpu_once(precision):
    def watch(task):
        if task.iteration in (2, 42):
            torch.cuda.set_sync_debug_mode("warn" if task.iteration == 2 else "default")

    overrides = f"AMP={precision}", "MODEL.GRAD_CLIP.USE_GRAD_CLIP=true", "OPTIMIZER.num_epochs=1"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(GPU, *overrides, train_data=make_data(200), hooks=[hook(on_step=watch)])
    assert sum("called a synchronizing" in str(x.message) for x in caught) <= 40


def test_batches_come_from_pinned_memory():
    pinned = []

    class Looking(hookreg.Task):
        def batch_weight(self, batch):
            pinned.append(batch[0].is_pinned())
            return super().batch_weight(batch)

    train(GPU, task_class=Looking, test_data=Augmented())
    assert pinned and all(pinned)


@pytest.mark.parametrize("fault", ["overflow", "backward"])
def test_a_fault_is_named_on_a_gpu(fault):
    incident = incident_of(GPU, model=faulty_net(fault), train_data=marked_data(9))
    assert (incident.module, incident.samples) == ("2.1", [9])
