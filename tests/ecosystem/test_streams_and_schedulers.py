"""Hugging Face's streams, and other libraries' schedulers from a YAML file."""

from pathlib import Path

import datasets
import pytest
import timm.scheduler
import torch
import transformers
from support import assert_identical, hook, make_data, make_net, train, write

import hookreg


def stop_at(iteration):
    return hook("stop", on_step=lambda task: task.iteration == iteration and task.stop())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("buffer", [0, 16])
def test_a_stream_resumes_exactly_and_rereads_only_with_a_shuffle_buffer(workers, buffer):
    def run(*hooks, folder="run"):
        inputs, labels = make_data(96).tensors
        table = datasets.Dataset.from_dict({"input": inputs.tolist(), "target": labels.tolist()})
        stream = table.to_iterable_dataset(4)
        stream = stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream
        parts = {"train_data": stream.with_format("torch"), "hooks": hooks, "folder": folder}
        return train(f"DATA.NUM_DATALOADER_WORKERS={workers}", **parts).base_model

    for iteration in (9, 37):
        run(stop_at(iteration))
    assert_identical(run(), run(folder="whole"))
    assert ("Reading past" in Path("run/log.txt").read_text()) == bool(buffer)


SCHEDULES = {
    "transformers.get_scheduler, name: cosine, num_warmup_steps: 3, "
    "num_training_steps: '${OPTIMIZER.max_iterations}'": lambda x: transformers.get_scheduler(
        "cosine", x, 3, 12
    ),
    "transformers.get_linear_schedule_with_warmup, num_warmup_steps: 3, num_training_steps: 12": (
        lambda x: transformers.get_linear_schedule_with_warmup(x, 3, 12)
    ),
    "timm.scheduler.CosineLRScheduler, t_initial: 12, warmup_t: 3, t_in_epochs: false": (
        lambda x: timm.scheduler.CosineLRScheduler(x, 12, warmup_t=3, t_in_epochs=False)
    ),
}


@pytest.mark.parametrize("spec", SCHEDULES)
def test_a_scheduler_from_yaml_gives_its_own_rates_across_a_resume(spec):
    optimizer, expected, seen = torch.optim.SGD([torch.zeros(1)], 0.1), [], []
    scheduler = SCHEDULES[spec](optimizer)
    for step in range(1, 13):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step_update(step) if "timm" in spec else scheduler.step()
    experiment = f"""
        # @package _global_
        defaults:
          - override /OPTIMIZER/lr_schedule: custom
        CHECKPOINT: {{DIR: run}}
        OPTIMIZER:
          lr: 0.1
          max_iterations: 12
          lr_schedule: {{_target_: {spec}}}
    """
    write("conf/experiment/mine.yaml", experiment)
    note = hook(on_update=lambda task: seen.append(task.optimizer.param_groups[0]["lr"]))
    for hooks in ([note, stop_at(5)], [note]):
        cfg = hookreg.compose(["experiment=mine"], config_dir="conf")
        hookreg.run(hookreg.build_task(cfg, model=make_net(), train_data=make_data()), hooks)
    assert seen == expected
