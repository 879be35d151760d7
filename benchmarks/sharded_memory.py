"""A rank's peak memory for a model of 200 MB on two ranks, sharded and under DDP."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "MODEL.NET.layers=16", "MODEL.NET.width=512", "MODEL.NET.heads=8"
RUN = (
    *("experiment=gpt", "OPTIMIZER=adamw", "OPTIMIZER.max_iterations=4", "TEST_MODEL=false"),
    *("DATA.TRAIN.BATCHSIZE_PER_REPLICA=1", "DATA.TRAIN.DATASET.length=32"),
    f"DATA.ROOT={Path(__file__).parents[1] / 'README.md'}",
)


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def rank_main(folder: str, strategy: str) -> None:
    import hookreg

    before = peak()
    cfg = hookreg.compose([*RUN, *MODEL, f"FSDP={strategy}", f"CHECKPOINT.DIR={folder}/{strategy}"])
    task = hookreg.build_task(cfg)
    built, stepped = peak(), []
    note = type("Note", (hookreg.Hook,), {"on_step": lambda *_: stepped.append(peak())})
    hookreg.run(task, [note()])
    size = sum(4 * p.numel() for p in task.base_model.parameters()) / 2**20
    figures = max(task.dist.gather_objects((peak(), stepped[-1], built, before, size)))
    Path(folder, f"{strategy}.txt").write_text(" ".join(map(str, figures)))


def main() -> None:
    # Or glibc keeps what FSDP frees, and the figure is the allocator's.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072", "OMP_NUM_THREADS": "1"}
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for strategy in ("none", "full"):
            command = sys.executable, *launch, "--nproc-per-node=2", __file__, folder, strategy
            subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
            *own, before, size = map(float, Path(folder, f"{strategy}.txt").read_text().split())
            peaks[strategy] = [x - before for x in own]
    print(f"Peak MB above the {before:.0f} of the imports, for {size:.0f} MB of weights:")
    stages = "with a checkpoint", "training", "building"
    for stage, ddp, fsdp in zip(stages, *peaks.values(), strict=True):
        print(f"  {stage:<20}DDP {ddp:5.0f}   FSDP {fsdp:5.0f}   FSDP / DDP = {fsdp / ddp:.2f}")


if __name__ == "__main__":
    rank_main(*sys.argv[1:]) if sys.argv[1:] else main()
