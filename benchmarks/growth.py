"""What grows with the steps, the parameters, the hooks, the data and a checkpoint. For Linux."""

import itertools
import multiprocessing
import resource
import statistics
import time
from functools import partial

import torch
from timing import (
    TURN,
    bare_loop,
    deep_net,
    hookreg_loop,
    interleave,
    ready_batches,
    scratch_run,
    small_mlp,
    step_times,
)
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

import hookreg

EVERY_12 = "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=12"


class Empty(hookreg.Hook):
    def __init__(self, number: int) -> None:
        self.name = f"empty{number}"

    def on_step(self, task: hookreg.Task) -> None:
        pass


class Virtual(Dataset):
    def __len__(self) -> int:
        return 100_000_000

    def __getitem__(self, index: int):
        return torch.zeros(64), index % 10


def peak_megabytes(model, steps: int, *overrides: str, dataset=None) -> float:
    """Of a process of its own."""

    def run() -> None:
        net = model()
        data = TensorDataset(torch.randn(3200, net[0].in_features), torch.randint(10, (3200,)))
        with scratch_run(f"OPTIMIZER.max_iterations={steps}", *overrides) as given:
            cfg = hookreg.compose(given[1:])
            hookreg.run(
                hookreg.build_task(cfg, model=net, loss=F.cross_entropy, train_data=dataset or data)
            )
        results.put(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)

    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    (process := fork.Process(target=run)).start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def large_net():
    """200 MB of weights."""
    return deep_net(12, 2048)


def memory() -> None:
    short, long = (peak_megabytes(small_mlp, steps) for steps in (3_000, 30_000))
    print(f"Peak memory: {short:.1f} MB after 3,000 steps, {long:.1f} MB after 30,000")
    off = "HOOKS.CHECK_NAN=false", "OPTIMIZER.show_dominant_parameters=false"
    off += ("OPTIMIZER.detect_anomalous_params=false",)
    guarded, bare = (
        peak_megabytes(large_net, 11, "+HOOKS.checkpoint=false", *x) for x in ((), off)
    )
    print(f"With 200 MB of weights: {guarded:.0f} MB with the guards, {bare:.0f} MB without")


def large_index() -> None:
    start = time.perf_counter()
    peak = peak_megabytes(small_mlp, 1, dataset=Virtual())
    seconds = time.perf_counter() - start
    print(f"One step of 100 million samples: {seconds:.1f} s, and {peak:.0f} MB for the process")


def overhead() -> None:
    """Over a bare loop with the same optimizer, on layers so narrow that they cost little."""
    loader = ready_batches(40 * TURN, 4, 8, 8)
    for blocks in (10, 100):
        model = deep_net(blocks, 8)
        bare, ours = interleave(
            {
                "bare": partial(bare_loop, model, loader),
                "ours": lambda tick, net=model: hookreg_loop(
                    net, loader, tick, "OPTIMIZER.fused=false"
                ),
            }
        ).values()
        print(f"{4 * blocks} parameter tensors: {(ours - bare) * 1e6:.0f} us a step")
    case = small_mlp(), ready_batches(100 * TURN, 32, 64, 10)
    step = interleave(
        {n: partial(hookreg_loop, *case, hooks=map(Empty, range(n))) for n in (0, 100, 1000)}
    )
    for count in (100, 1000):
        print(f"{count} more hooks: {(step[count] - step[0]) * 1e6:.0f} us a step")


def checkpoint() -> None:
    """A hook that comes after `checkpoint` is promised the file, so it makes the run wait."""
    last = Empty(0)
    last.after = ["checkpoint"]
    loader = ready_batches(40, 4, 2048, 10)
    for how, hooks in {"in the background": [], "waited for": [last]}.items():
        times = step_times(
            lambda tick, x=hooks: hookreg_loop(large_net(), loader, tick, EVERY_12, hooks=x)
        )
        steps = [end - start for start, end in itertools.pairwise(times)]
        pause = statistics.median(steps[11::12]) - statistics.median(steps)
        print(f"A checkpoint of 400 MB, {how}: training pauses for {pause:.2f} s")
    weights = list(large_net().parameters()) * 2
    start = time.perf_counter()
    copies = [weight.detach().clone() for weight in weights]
    print(f"Copying its {len(copies)} tensors takes {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print()
    memory(), large_index(), overhead(), checkpoint()
