"""A step's time over a bare loop's: hookreg with its default hooks and guards, and its peers."""

import sys
import time

import torch
from peers import ignite_loop, lightning_loop
from timing import (
    SGD,
    Loop,
    bare_loop,
    compare,
    deep_net,
    hookreg_loop,
    ready_batches,
    scratch_run,
    small_mlp,
)
from torch.nn import functional as F

import hookreg

GUARDS = {
    "check_nan": "HOOKS.CHECK_NAN=false",
    "anomalous_params": "OPTIMIZER.detect_anomalous_params=false",
    "dominant_params": "OPTIMIZER.show_dominant_parameters=false",
}


def attached_loop(model, loader) -> list[float]:
    optimizer, times = torch.optim.SGD(model.parameters(), **SGD, fused=True), []
    with scratch_run() as run, hookreg.attach(model, optimizer, run[1:]) as attached:
        for inputs, targets in loader:
            attached.step(F.cross_entropy(model(inputs), targets))
            times.append(time.perf_counter())
    return times


def loops(make_model, loader) -> dict[str, Loop]:
    def ours(*overrides: str) -> Loop:
        return lambda: hookreg_loop(make_model(), loader, *overrides)

    def only(guard: str) -> Loop:
        return ours(*(off for other, off in GUARDS.items() if other != guard))

    return {
        "bare loop": lambda: bare_loop(make_model(), loader),
        "bare loop, fused SGD": lambda: bare_loop(make_model(), loader, fused=True),
        "hookreg": ours(),
        "hookreg, SGD not fused": ours("OPTIMIZER.fused=false"),
        "hookreg, no guards": ours(*GUARDS.values()),
        **{f"hookreg, only {guard}": only(guard) for guard in GUARDS},
        "attach, fused SGD": lambda: attached_loop(make_model(), loader),
        "Ignite": lambda: ignite_loop(make_model(), loader),
        "Lightning": lambda: lightning_loop(make_model(), loader),
    }


def main(rounds: int = 12) -> None:
    torch.set_num_threads(1)
    cases = {
        "MLP 64-128-10, batch 32": (small_mlp, ready_batches(310, 32, 64, 10)),
        "24 x (Linear 128, LayerNorm, GELU), batch 64": (deep_net, ready_batches(40, 64, 128, 128)),
    }
    for title, case in cases.items():
        step = compare(loops(*case), rounds)
        print(f"\n{title:<46}{'us':>8}{'/ bare':>9}{'/ fused':>9}")
        for name, seconds in step.items():
            ratios = (seconds / step[base] for base in ("bare loop", "bare loop, fused SGD"))
            print(f"  {name:<44}{seconds * 1e6:8.0f}" + "".join(f"{x:9.2f}" for x in ratios))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
