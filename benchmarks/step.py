"""A step's time over that of a bare loop with the same fused optimizer.

python benchmarks/step.py [mlp] [deep] [rollouts] [gpt]
"""

import contextlib
import io
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import (
    SGD,
    TURN,
    Clock,
    Loop,
    bare_loop,
    deep_net,
    hookreg_loop,
    interleave,
    ready_batches,
    scratch_run,
    small_mlp,
)
from torch.nn import functional as F
from torch.utils.data import DataLoader

import hookreg
from hookreg.components.meters import Accuracy
from hookreg.core.registry import REGISTERED
from hookreg.detect.detector import Detector

UNGUARDED = [
    "HOOKS.CHECK_NAN=false",
    "OPTIMIZER.detect_anomalous_params=false",
    "OPTIMIZER.show_dominant_parameters=false",
    *(f"+HOOKS.{name}=false" for name, kind in REGISTERED.items() if issubclass(kind, Detector)),
]


def attached_loop(model, loader, tick) -> None:
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    with scratch_run() as run, hookreg.attach(model, optimizer, run[1:]) as attached:
        for inputs, targets in loader:
            attached.step(F.cross_entropy(model(inputs), targets))
            tick()


def watched_loop(model, loader, tick) -> None:
    with scratch_run() as run, contextlib.redirect_stderr(io.StringIO()), hookreg.watch(run[1:]):
        bare_loop(model, loader, tick, fused=True)


def loop_with_norms(model, loader, tick) -> None:
    """The least that any check of the gradients can cost."""
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, **SGD, fused=True)
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        norms = torch._foreach_norm([parameter.grad for parameter in parameters])  # noqa: SLF001
        torch.stack(norms).tolist()
        optimizer.step()
        tick()


def classifier_loops(model, loader) -> dict[str, Loop]:
    from peers import ignite_loop, lightning_loop

    def ours(*overrides: str, **parts: object) -> Loop:
        return lambda tick: hookreg_loop(model, loader, tick, *overrides, **parts)

    return {
        "bare loop": partial(bare_loop, model, loader, fused=True),
        "bare loop again, to show the noise": partial(bare_loop, model, loader, fused=True),
        "bare loop with one pass of norms": partial(loop_with_norms, model, loader),
        "hookreg": ours(),
        "hookreg with the accuracy meter": ours(meters={"top1": Accuracy()}),
        "hookreg with no guard or detector": ours(*UNGUARDED),
        "attach": partial(attached_loop, model, loader),
        "watch": partial(watched_loop, model, loader),
        "Ignite": partial(ignite_loop, model, loader),
        "Lightning": partial(lightning_loop, model, loader),
    }


def rollouts(steps: int, guard: str, tick) -> None:
    """Before each update, the model acts on 32 single observations, with no gradient."""
    model, observations = small_mlp(), torch.randn(steps, 32, 64)
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    with scratch_run() as run, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if guard == "watch":
            stack.enter_context(hookreg.watch(run[1:]))
        elif guard == "attach":
            attached = stack.enter_context(hookreg.attach(model, optimizer, run[1:]))
        for episode in observations:
            with torch.no_grad():
                actions = [model(x).softmax(0).multinomial(1).item() for x in episode]
            rewards = (torch.tensor(actions) == episode[:, :10].argmax(1)).float()
            losses = F.cross_entropy(model(episode), torch.tensor(actions), reduction="none")
            loss = (losses * (rewards - rewards.mean())).mean()
            if guard == "attach":
                attached.step(loss)
            else:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            tick()


def gpt_loops(folder: str, steps: int) -> dict[str, Loop]:
    """The recipe's own model, optimizer and data. The bare loop has a constant learning rate."""
    text = Path(folder, "book.txt")
    text.write_text(" ".join(map(str, np.random.default_rng(0).integers(100, size=500_000))))
    recipe = "experiment=gpt", f"DATA.ROOT={text}", f"OPTIMIZER.max_iterations={steps}"

    def bare(tick, *, attaches: bool = False) -> None:
        task = hookreg.build_task(hookreg.compose(recipe))
        size = task.config["DATA"]["TRAIN"]["BATCHSIZE_PER_REPLICA"]
        with scratch_run() as run, contextlib.ExitStack() as stack:
            if attaches:
                attached = stack.enter_context(hookreg.attach(task.model, task.optimizer, run[1:]))
            for batch in itertools.islice(DataLoader(task.train_data, size, True), steps):
                loss = task.model(batch["input_ids"], labels=batch["input_ids"]).loss
                if attaches:
                    attached.step(loss)
                else:
                    task.optimizer.zero_grad()
                    loss.backward()
                    task.optimizer.step()
                tick()

    def watched(tick) -> None:
        with (
            scratch_run() as run,
            contextlib.redirect_stderr(io.StringIO()),
            hookreg.watch(run[1:]),
        ):
            bare(tick)

    def ours(tick) -> None:
        with scratch_run(*recipe) as run:
            hookreg.run(hookreg.build_task(hookreg.compose(run[1:])), [Clock(tick)])

    attached = partial(bare, attaches=True)
    return {"bare loop": bare, "hookreg": ours, "attach": attached, "watch": watched}


def show(title: str, step: dict[str, float]) -> None:
    print(f"\n{title:<46}{'us':>8}{'/ bare':>9}")
    for name, seconds in step.items():
        print(f"  {name:<44}{seconds * 1e6:8.0f}{seconds / step['bare loop']:9.3f}", flush=True)


def main(cases: list[str]) -> None:
    torch.set_num_threads(1)
    if "mlp" in cases:
        loops = classifier_loops(small_mlp(), ready_batches(400 * TURN, 32, 64, 10))
        show("MLP 64-128-10, batch 32", interleave(loops))
    if "deep" in cases:
        loops = classifier_loops(deep_net(), ready_batches(60 * TURN, 64, 128, 128))
        show("24 x (Linear 128, LayerNorm, GELU), batch 64", interleave(loops))
    if "rollouts" in cases:
        loops = {
            name: partial(rollouts, 150 * TURN, name) for name in ("bare loop", "attach", "watch")
        }
        show("The MLP, with 32 rollouts for each update", interleave(loops))
    if "gpt" in cases:
        with tempfile.TemporaryDirectory() as folder:
            show("experiment=gpt", interleave(gpt_loops(folder, 5 * TURN)))


if __name__ == "__main__":
    main(sys.argv[1:] or ["mlp", "deep", "rollouts", "gpt"])
