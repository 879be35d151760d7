"""A step's time over a bare loop's: hookreg with its default hooks and guards, and its peers."""

from functools import partial

import torch
from peers import ignite_loop, lightning_loop
from timing import (
    SGD,
    TURN,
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

import hookreg
from hookreg.core.direct_sgd import stepper
from hookreg.core.registry import REGISTERED
from hookreg.diagnose.detector import Detector

GUARDS = {
    "check_nan": "HOOKS.CHECK_NAN=false",
    "anomalous_params": "OPTIMIZER.detect_anomalous_params=false",
    "dominant_params": "OPTIMIZER.show_dominant_parameters=false",
}

NO_DETECTORS = [f"+HOOKS.{n}=false" for n, x in REGISTERED.items() if issubclass(x, Detector)]


def attached_loop(model, loader, tick) -> None:
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    with scratch_run() as run, hookreg.attach(model, optimizer, run[1:]) as attached:
        for inputs, targets in loader:
            attached.step(F.cross_entropy(model(inputs), targets))
            tick()


def leanest_loop(model, loader, tick) -> None:
    """A bare loop with every saving that hookreg makes on the optimizer."""
    parameters = list(model.parameters())
    step = stepper(torch.optim.SGD(parameters, **SGD, fused=True))
    for inputs, targets in loader:
        for parameter in parameters:
            parameter.grad = None
        F.cross_entropy(model(inputs), targets).backward()
        step()
        tick()


def loops(model, loader) -> dict[str, Loop]:
    def ours(*overrides: str) -> Loop:
        return lambda tick: hookreg_loop(model, loader, tick, *overrides)

    def only(guard: str) -> Loop:
        return ours(*(off for other, off in GUARDS.items() if other != guard), *NO_DETECTORS)

    return {
        "bare loop": partial(bare_loop, model, loader),
        "bare loop again, to show the noise": partial(bare_loop, model, loader),
        "bare loop, fused SGD": partial(bare_loop, model, loader, fused=True),
        "bare loop, fused SGD stepped as hookreg does": partial(leanest_loop, model, loader),
        "hookreg": ours(),
        "hookreg, SGD not fused": ours("OPTIMIZER.fused=false"),
        "hookreg, no detectors": ours(*NO_DETECTORS),
        "hookreg, no guards": ours(*GUARDS.values(), *NO_DETECTORS),
        **{f"hookreg, only {guard}": only(guard) for guard in GUARDS},
        "attach, fused SGD": partial(attached_loop, model, loader),
        "Ignite": partial(ignite_loop, model, loader),
        "Lightning": partial(lightning_loop, model, loader),
    }


def main() -> None:
    torch.set_num_threads(1)
    small, deep = ready_batches(200 * TURN, 32, 64, 10), ready_batches(40 * TURN, 64, 128, 128)
    cases = {
        "MLP 64-128-10, batch 32": (small_mlp(), small),
        "24 x (Linear 128, LayerNorm, GELU), batch 64": (deep_net(), deep),
    }
    for title, case in cases.items():
        step = interleave(loops(*case))
        print(f"\n{title:<46}{'us':>8}{'/ bare':>9}{'/ fused':>9}")
        for name, seconds in step.items():
            ratios = (seconds / step[base] for base in ("bare loop", "bare loop, fused SGD"))
            print(f"  {name:<44}{seconds * 1e6:8.0f}" + "".join(f"{x:9.2f}" for x in ratios))


if __name__ == "__main__":
    main()
