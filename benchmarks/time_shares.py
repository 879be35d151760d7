"""The summary's shares of the time beside py-spy's, for one watched command. It needs py-spy.

python benchmarks/time_shares.py EVALUATION_FUNCTION COMMAND...
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

SECTIONS = ("data", "forward", "backward", "optimizer", "evaluation", "other")


def section_of(stack: list[dict], evaluation: str) -> str:
    """Return the section of one of py-spy's stacks, outermost frame first."""
    files, names = [x["file"] for x in stack], [x["name"] for x in stack]
    if evaluation in names:
        return "evaluation"
    if any(x.endswith("watching/watch.py") for x in files):
        return "other"
    for section, marks in {
        "data": ["utils/data/dataloader.py"],
        "backward": ["autograd/__init__.py"],
        "optimizer": ["optim/optimizer.py"] * ("zero_grad" not in names),
        "forward": ["nn/functional.py", "observer/loss_code.py"],
    }.items():
        if any(file.endswith(mark) for file in files for mark in marks):
            return section
    return "forward" if "_call_impl" in names else "other"


def main(evaluation: str, *command: str) -> None:
    with TemporaryDirectory() as folder:
        spy = "py-spy", "record", "--idle", "--full-filenames", "-r", "100"
        watch = sys.executable, "-m", "hookreg", "watch", f"CHECKPOINT.DIR={folder}/run", "--"
        output = "-f", "speedscope", "-o", f"{folder}/spy.json"
        subprocess.run([*watch, *spy, *output, "--", *command], capture_output=True)
        profile = json.loads(Path(folder, "spy.json").read_text())
        lines = json.loads(Path(folder, "run/summary.json").read_text())["lines"]
    thread = max(profile["profiles"], key=lambda x: len(x["samples"]))  # the main one is the oldest
    frames = [x | {"name": x["name"].rpartition(".")[2]} for x in profile["shared"]["frames"]]
    stacks = [[frames[n] for n in x] for x in thread["samples"]]
    # The summary leaves out the start, up to the steps in which hookreg opens its run.
    names = [{x["name"] for x in stack} for stack in stacks]
    start = max(n for n, own in enumerate(names) if "_open_for" in own)
    end = max(n for n, own in enumerate(names) if "<module>" in own) + 1  # the script's last line
    theirs = Counter(section_of(x, evaluation) for x in stacks[start:end])
    ours = next(x for x in lines if x["topic"] == "Time")["shares"]
    for name in SECTIONS:
        own, other = ours.get(name, 0), theirs[name] / theirs.total()
        print(f"  {name:<11}{own:6.1%}  py-spy {other:6.1%}  {100 * (own - other):+5.1f} points")


if __name__ == "__main__":
    main(*sys.argv[1:])
