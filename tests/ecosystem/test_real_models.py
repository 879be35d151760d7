import importlib.util
import math
import this
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import incidents
from PIL import Image
from support import ROOT, assert_identical, hook, lines

import hookreg

specification = importlib.util.spec_from_file_location(
    "finetune", ROOT / "examples/gpt2/finetune.py"
)
finetune = importlib.util.module_from_spec(specification)
specification.loader.exec_module(finetune)


def gpt2(folder, *overrides):
    Path("text.txt").write_text("".join(this.d.get(letter, letter) for letter in this.s))
    return finetune.build(
        "text.txt", [f"CHECKPOINT.DIR={folder}", "CHECKPOINT.KEEP_LAST=1", *overrides]
    )


def test_gpt2_learns_with_no_alarm_stays_tied_and_resumes_exactly():
    hookreg.run(whole := gpt2("whole", "OPTIMIZER.num_epochs=2"))
    first, second = lines("whole/metrics.jsonl")
    assert second["loss"] < first["loss"] and incidents("whole") == [] and whole.notices == []
    assert whole.base_model.is_activation_checkpointing and whole.base_model.training

    stop = hook(on_step=lambda task: task.iteration == 4 and task.stop())
    hookreg.run(gpt2("run", "OPTIMIZER.num_epochs=2"), [stop])
    hookreg.run(resumed := gpt2("run", "OPTIMIZER.num_epochs=2"))
    assert_identical(resumed.base_model, whole.base_model)
    assert resumed.base_model.lm_head.weight is resumed.base_model.transformer.wte.weight
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")


def test_accumulating_by_tokens_gives_the_gradient_of_one_batch():
    task, seen = gpt2("run", "OPTIMIZER.max_iterations=1", "+HOOKS.checkpoint=false"), {}
    torch.manual_seed(1)  # an order in which the two batches differ in their tokens
    model = task.base_model
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0

    def compare(task):
        first, second = (batch.sample for batch in task.step_batches)
        assert task.step_batches[0].weight != task.step_batches[1].weight
        pad = torch.nn.utils.rnn.pad_sequence
        joined = {
            key: pad([*first[key], *second[key]], True, -100 if key == "labels" else 0)
            for key in first
        }
        weight = model.transformer.h[2].mlp.c_fc.weight
        [seen["joined"]] = torch.autograd.grad(model(**joined, use_cache=False).loss, weight)
        seen["accumulated"] = weight.grad.clone()

    hookreg.run(task, [hook(on_backward=compare, stage=hookreg.Stage.PREPARE)])
    torch.testing.assert_close(seen["accumulated"], seen["joined"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("host", ["run", "attach"])
def test_an_overflow_in_gpt2_is_named_by_its_block(host):
    task = gpt2("run", "HOOKS.NAN.MAX_DUMPS=0")
    model = task.base_model
    model.transformer.h[3].mlp.c_fc.weight.data *= 1e38
    with pytest.raises(hookreg.TrainingAborted) as aborted:
        if host == "run":
            hookreg.run(task)
        with hookreg.attach(model.train(), task.optimizer, ["HOOKS.NAN.MAX_DUMPS=0"]) as run:
            run.step(model(**next(iter(task.train_data)), use_cache=False).loss)
    incident = aborted.value.incident
    assert incident.kind == "nonfinite_output" and incident.module.startswith("transformer.h.3.mlp")


def test_a_timm_resnet_learns_an_image_folder_from_config_alone(command):
    draw = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 8)):
        for number in range(count):
            stripes = np.sin(np.arange(64) * draw.uniform(0.5, 1) + draw.uniform(0, math.tau))
            pixels = np.tile(127 + 120 * stripes, (64, 1)).astype(np.uint8)
            path = Path("data", split, ["across", "down"][number % 2], f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels if number % 2 else pixels.T).save(path)
    arguments = "--config-dir", str(ROOT / "examples/resnet"), "experiment=resnet", "DATA.ROOT=data"
    sizes = "MODEL.NET.num_classes=2", "USER.size=64", "DATA.TRAIN.BATCHSIZE_PER_REPLICA=8"
    outcome = command("train", *arguments, *sizes, "CHECKPOINT.DIR=run")
    assert outcome.status == 0 and lines("run/metrics.jsonl")[-1]["top1"] == 1, outcome
    assert incidents() == []
