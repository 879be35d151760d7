"""`hookreg diff`: running commands until they are recorded, and comparing the recordings."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from hookreg._internal.files import local_path, replacing_path
from hookreg._internal.log import as_plain_text
from hookreg._internal.secrets import mask_arguments, remember_environment
from hookreg.core.errors import ConfigError
from hookreg.explain.diff.recording import Recording, rank_file, read_recording
from hookreg.explain.diff.wording import Verdict, verdict_on
from hookreg.integrations.watching.command import VARIABLE, observed_environment

MAX_STEPS, MAX_FROM = 100, 10**6
_TAIL_LINES, _TAIL_BYTES = 12, 4096


def diff_command(arguments: Sequence[str]) -> None:
    """Print the verdict on two runs, and exit with 3 if they differ by more than rounding."""
    options = _parse(arguments)
    with TemporaryDirectory(prefix="hookreg-diff-") as scratch, _exiting_on_signals():
        if options.record is not None:
            _save(options.runs[0], Path(scratch, "A"), options)
            return
        word, (headline, *lines) = _verdict(Path(scratch), options)
    print(as_plain_text("\n".join([f"{word}: {headline}", *lines])))
    sys.exit(3 if word == "different" else 0)


def _verdict(scratch: Path, options: argparse.Namespace) -> Verdict:
    runs = dict(zip("AB", options.runs * 2, strict=False))
    found = {side: _stored(x, options) for side, run in runs.items() if (x := _folder(run))}
    for first, *_ in found.values():  # a command is to be recorded as the folder was
        options.first = options.first or first.updates[0].number
        options.steps = options.steps or len(first.updates)
        options.no_seed |= not first.is_seeded
    endings = {}
    for side in sorted(runs.keys() - found.keys()):
        found[side], endings[side] = _record(runs[side], scratch / side, options)
    verdict = verdict_on(found["A"], found["B"])
    last = {side: x[0].updates[-1].number for side, x in found.items()}
    for side, ending in endings.items():
        if last[side] < max(last.values()) and verdict.word != "different":
            raise ConfigError(
                f"{side} has ended after update {last[side]}, before the other run.{ending}"
            )
    return verdict


def _stored(folder: Path, options: argparse.Namespace) -> Recording:
    """Return the updates in a folder that the options ask for."""
    recording = read_recording(folder)
    numbers = [x.number for x in recording[0].updates] or [0]
    first = options.first or numbers[0]
    wanted = range(first, first + options.steps if options.steps else max(numbers[-1], first) + 1)
    if first == 0 or not set(wanted) <= set(numbers):
        raise ConfigError(f"{folder} has only the updates {numbers[0]} to {numbers[-1]}.")
    for rank in recording:
        rank.updates = [x for x in rank.updates if x.number in wanted]
    return recording


def folder_for_runner() -> str | None:
    """Return a scratch run folder if `hookreg diff` has started this process, or else None."""
    settings = json.loads(os.environ.get(VARIABLE, "{}"))
    return str(Path(settings["folder"], "run")) if settings.get("record") else None


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    about = "Finds where two runs first differ. Exit status 0: identical or rounding. 3: different."
    parser = argparse.ArgumentParser(prog="hookreg diff", description=about, allow_abbrev=False)
    about = "a command in quotes, or a recording's folder; one command is run twice"
    parser.add_argument("runs", metavar="'COMMAND'", nargs="+", help=about)
    parser.add_argument("--steps", type=int, help="how many updates to compare; by default 3")
    about = "the first of those updates, counted from 1"
    parser.add_argument("--from", dest="first", metavar="STEP", type=int, help=about)
    parser.add_argument("--no-seed", action="store_true", help="leave the random generators alone")
    parser.add_argument("--record", metavar="DIR", help="only save one command's recording there")
    options = parser.parse_intermixed_args(arguments)
    if len(options.runs) > (2 if options.record is None else 1):
        wanted = "two commands" if options.record is None else "one command with --record"
        parser.error(f"give at most {wanted}, each in quotes, as 'python train.py --lr 0.1'")
    if len(options.runs) == 1 and _folder(options.runs[0]):
        parser.error(f"{options.runs[0]} is a folder. Give a command or a second folder with it")
    if options.steps is not None and not 1 <= options.steps <= MAX_STEPS:
        parser.error(f"--steps must be from 1 to {MAX_STEPS}")
    if options.first is not None and not 0 <= options.first <= MAX_FROM:
        parser.error(f"--from must be from 1 to {MAX_FROM:,}")
    return options


def _folder(run: str) -> Path | None:
    return Path(run) if os.path.isdir(run) else None  # noqa: PTH112 (Path's raises on a long name)


def _save(command: str, scratch: Path, options: argparse.Namespace) -> None:
    folder = local_path("--record", options.record)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ConfigError(f"--record: {folder} exists already. Choose a new folder.")
    recording, _ = _record(command, scratch, options)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing_path(folder) as partial:
            partial.mkdir()
            for rank in range(len(recording)):
                shutil.copyfile(rank_file(scratch, rank), rank_file(partial, rank))
    except OSError as error:
        raise ConfigError(f"--record: {folder} cannot be written: {error.strerror}.") from error
    print(as_plain_text(f"Recorded {len(recording[0].updates)} updates in {folder}."))


def _record(command: str, folder: Path, options: argparse.Namespace) -> tuple[Recording, str]:
    """Run a command until it is recorded. Return the recording, and its last lines of output."""
    try:
        words = " ".join(mask_arguments(shlex.split(command))).split()
        shown = " ".join(mask_arguments(words))  # also those of a command inside the command
    except ValueError as error:
        raise ConfigError(f"Command {folder.name} cannot be read: {error}.") from error
    remember_environment(command)
    first, steps = options.first or 1, options.steps or 3
    settings = {"record": True, "folder": str(folder), "pid": os.getpid(), "command": shown}
    settings |= {"first": first, "last": first + steps - 1, "seeds": not options.no_seed}
    environment = {"PYTHONHASHSEED": "0"} if not options.no_seed else {}
    environment |= observed_environment(settings)
    print(as_plain_text(f"hookreg: running {folder.name}: {shown}"), file=sys.stderr, flush=True)
    folder.mkdir()
    with (folder / "output").open("w+b") as output:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            command, shell=True, env=environment, start_new_session=True, **streams
        )
        try:
            while (status := process.poll()) is None and not _is_done(folder):
                time.sleep(0.05)
        finally:
            _end_all(process, environment[VARIABLE])
        output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        tail = output.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
    name, ending = f"{folder.name} ({shown})", "".join(f"\n{line}" for line in tail)
    if status and not _is_done(folder):
        raise ConfigError(f"{name} has failed, with exit status {status}.{ending}")
    return _checked(folder, name, first, ending), ending


def _checked(folder: Path, name: str, first: int, ending: str) -> Recording:
    """Return a command's recording, or raise the reason why it has none."""
    if (refused := folder / "refused").exists():
        raise ConfigError(f"{name} cannot be recorded: {refused.read_text()}.")
    if not rank_file(folder, 0).exists():
        raise ConfigError(
            f"{name} has ended, and no step of a torch optimizer was seen in it. It must train in "
            f"a Python that has hookreg, and with rank 0 on this machine.{ending}"
        )
    recording = read_recording(folder)
    if not recording[0].updates:
        raise ConfigError(f"{name} ends after {len(recording[0].earlier)} updates, before {first}.")
    return recording


def _is_done(folder: Path) -> bool:
    done = [x.name for x in folder.glob("done*")]
    return (folder / "refused").exists() or any(x.endswith(f"-of-{len(done)}") for x in done)


def _end_all(process: subprocess.Popen[bytes], mark: str) -> None:
    """Kill a command and all that descends from it. A launcher gives its ranks new sessions."""
    found: set[psutil.Process] = set()
    with suppress(psutil.Error):
        found.update(psutil.Process(process.pid).children(recursive=True))
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    while True:
        # Orphans have no parent to show whose they are, but have inherited the variable.
        everyone = psutil.process_iter(["environ"], ad_value={})
        found.update(x for x in everyone if (x.info["environ"] or {}).get(VARIABLE) == mark)
        if not found:
            return
        for each in found:
            with suppress(psutil.Error):
                each.kill()
        found.clear()
        time.sleep(0.05)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into an exit, so that the commands are ended too."""
    numbers = signal.SIGTERM, signal.SIGHUP
    before = [signal.signal(x, lambda number, _: sys.exit(128 + number)) for x in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
