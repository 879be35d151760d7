"""How v1's attach, ema, two_ranks and lightning were written. It overwrites nothing.

With release 1 extracted to RELEASE, and Lightning installed for the last:
PYTHONPATH=RELEASE:tests python tests/formats/write_v1.py attach ema two_ranks lightning

`command` is, less its log, from release 1's
hookreg train MODEL.NET.hidden=[4] OPTIMIZER.max_iterations=3 CHECKPOINT.BEST_METRIC=top1
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from scenarios import Counter, OwnLoop, forked, interrupt, lightning_fit, runner_task, summary

import hookreg


def attach():
    loop = OwnLoop("whole")
    with loop.run:
        loop.train(until=5)
        parts = {name: getattr(loop, name) for name in ("model", "optimizer", "scheduler", "run")}
        torch.save({name: part.state_dict() for name, part in parts.items()}, "state_dicts.pt")
        torch.save(summary(loop.run.task, loop.counter), "at_5.pt")
        loop.train(until=12)
    torch.save(summary(loop.run.task, loop.counter), "final.pt")

    loop = OwnLoop("run")
    with loop.run:
        loop.train(until=8)
    torch.save(summary(loop.run.task, loop.counter), "at_8.pt")


def runner(ranks):
    def whole(rank):
        hookreg.run(task := runner_task("whole", ranks), [counter := Counter()])
        torch.save(summary(task, counter), f"final_rank{rank}.pt")

    def interrupted(rank):
        with contextlib.suppress(SystemExit):
            hookreg.run(runner_task("run", ranks), [Counter(), interrupt(8)])

    assert forked(ranks, whole) == forked(ranks, interrupted) == [0] * ranks
    shutil.copy("whole/metrics.jsonl", "final_metrics.jsonl")


def lightning():
    _, task, counter = lightning_fit(2)
    torch.save(summary(task, counter), "final.pt")
    shutil.rmtree("run")
    trainer, task, counter = lightning_fit(1)
    torch.save(summary(task, counter), "at_6.pt")
    trainer.save_checkpoint("lightning.ckpt")


WRITERS = {
    "attach": attach,
    "ema": lambda: runner(1),
    "two_ranks": lambda: runner(2),
    "lightning": lightning,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        target = Path(__file__).resolve().parent / "v1" / name
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            WRITERS[name]()
            shutil.copytree(".", target, ignore=shutil.ignore_patterns("whole", "log*.txt", ".*"))
        target.chmod(0o755)
