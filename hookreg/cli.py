"""The command line."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NoReturn

import hydra
from omegaconf import DictConfig, OmegaConf

from hookreg.api import replay, run
from hookreg.checking import check
from hookreg.config.build import build_hooks, build_task
from hookreg.config.composition import check_resolvable, explained
from hookreg.config.empty_files import empty_file_notices
from hookreg.config.hook_entries import check_plan
from hookreg.config.overrides import accept
from hookreg.config.search_path import not_searching, searching
from hookreg.config.settings import in_sweep
from hookreg.config.validation import validate
from hookreg.config.versions import VERSION_BASE
from hookreg.core.errors import ConfigError, RankFailed, TrainingAborted, exit_status, suggest
from hookreg.core.hook import names_by_event
from hookreg.core.log import as_plain_text
from hookreg.engine.parallel.group import DistributedConfig, world_size
from hookreg.launcher import RanksEnded, launch_ranks
from hookreg.sweeps import run_job

USAGE = """\
usage: hookreg COMMAND [ARGUMENTS]

  train [OVERRIDES]   Train, or resume CHECKPOINT.DIR. --help lists the config groups.
  check [OVERRIDES]   Probe the model, loss and data for faults. Exit 3 if it finds any.
  hooks [OVERRIDES]   Print the hooks in firing order, and the key that turned each on or off.
  replay INCIDENT_DIR Run a failed step again and print where it breaks. --debug stops there.
  report RUN_DIR      Write report.html there: the outcome, curves and incidents, on one page.
"""


def main(argv: Sequence[str] | None = None) -> NoReturn:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if argv is None:
        # The process is ours. Searching all of torch for garbage takes a second, also at exit.
        gc.freeze()
    # As under `python -m hookreg`, modules in the working folder can be imported.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with _ending_cleanly():
        if command in ("-h", "--help"):
            print(USAGE, end="")
        elif command in COMMANDS:
            COMMANDS[command](arguments)
        else:
            raise ConfigError(f"There is no command {command}. {suggest(command, COMMANDS)}")
    sys.exit(0)


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    try:
        yield
    except RanksEnded as ended:  # they have said why, as has a run that a guard stops
        sys.exit(ended.args[0])
    except (ConfigError, RankFailed, TrainingAborted, KeyboardInterrupt) as error:
        if isinstance(error, ConfigError | RankFailed):
            prefix = "Error: " if isinstance(error, ConfigError) else ""
            notes = [x for x in getattr(error, "__notes__", ()) if x.startswith("Crashed at")]
            text = "\n".join([f"{prefix}{error}", *notes]).replace("\n  ", "\n")
            print(as_plain_text(text), file=sys.stderr)
        sys.exit(exit_status(error))


def train(cfg: DictConfig) -> float | None:
    if in_sweep():
        return run_job(_train, cfg)
    _train(cfg)
    return None


def _train(cfg: DictConfig) -> None:
    config = validate(cfg)
    if world_size() > 1 or config[DistributedConfig].ranks == 1:
        run(build_task(cfg))
        return
    check_plan(build_hooks(config), config.tree["HOOKS"])
    for notice in empty_file_notices(cfg):  # the ranks get the config, and not its files
        print(as_plain_text(f"Notice: {notice}"), file=sys.stderr)
    if status := launch_ranks(config):
        raise RanksEnded(status) if status < 128 else SystemExit(status)


def train_as_rank(config_file: str) -> None:
    """What the launcher starts."""
    with _ending_cleanly():
        run(build_task(DictConfig(OmegaConf.load(config_file))))


def check_task(cfg: DictConfig) -> None:
    if check(build_task(cfg)):
        sys.exit(3)


def print_hooks(cfg: DictConfig) -> None:
    config = validate(cfg)
    hooks = build_hooks(config)
    check_plan(hooks, config.tree["HOOKS"])
    for event, names in names_by_event(hooks).items():
        print(as_plain_text(f"{event:<19}{', '.join(names) or '-'}"))
    print()
    width = max(len(entry.name) for entry in config.hooks) + 2
    for entry in sorted(config.hooks, key=lambda entry: not entry.enabled):
        print(
            as_plain_text(
                f"{entry.name:<{width}}{'on ' if entry.enabled else 'off'}  {entry.reason}"
            )
        )
    for notice in config.notices:
        print(as_plain_text(f"Notice: {notice}"), file=sys.stderr)


def replay_incident(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hookreg replay", description="Exits 0 if it reproduces.")
    parser.add_argument("incident_dir", metavar="INCIDENT_DIR", help="a folder in RUN/incidents")
    parser.add_argument("--debug", action="store_true", help="open a debugger at the bad module")
    options = parser.parse_args(arguments)
    incident = replay(options.incident_dir, debug=options.debug)
    if incident is None:
        print("Not reproduced: the step is clean this time.")
        sys.exit(1)
    print(as_plain_text(f"Reproduced {incident.kind}: {incident.message}"))


def report(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hookreg report", description="Writes report.html.")
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path, help="a run's CHECKPOINT.DIR")
    folder = parser.parse_args(arguments).run_dir.expanduser()
    try:
        from hookreg.report.page import write_report
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error}. A report needs: pip install jinja2 matplotlib orjson"
        ) from error
    print(as_plain_text(str(write_report(folder))))


def under_hydra(job: Callable[[DictConfig], object], arguments: Sequence[str]) -> None:
    """Hand the arguments to Hydra, so that all its flags, launchers and sweepers work."""
    parser = argparse.ArgumentParser(prog="hookreg", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp", type=lambda path: str(Path(path).absolute()))
    parser.add_argument("--config-name", "-cn", default="hookreg")
    own, rest = parser.parse_known_args(arguments)
    flags, overrides = [], []
    for previous, argument in zip(["", *rest], rest, strict=False):
        takes_value = previous in ("--cfg", "-c", "--package", "-p", "--info", "-i")
        if argument.startswith("-") or (takes_value and "=" not in argument):
            flags.append(argument)
        else:
            overrides.append(accept(argument))

    @hydra.main(own.config_path, own.config_name, **VERSION_BASE)
    def application(cfg: DictConfig) -> object:
        # In a sweep, Hydra names the job that failed and runs the others first.
        with not_searching(), nullcontext() if in_sweep() else _ending_cleanly():
            return job(cfg)

    with (
        searching(own.config_dir),
        explained(own.config_name, overrides),
        _as_hydra_process([*overrides, *flags]),
    ):
        if "--resolve" in flags and own.config_path is None:
            check_resolvable(own.config_name, overrides)
        application()


@contextmanager
def _as_hydra_process(arguments: Sequence[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and turns every error into exit 1 unless this variable is set."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["hookreg", *arguments], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = argv, full_error or ""


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": lambda arguments: under_hydra(train, arguments),
    "check": lambda arguments: under_hydra(check_task, arguments),
    "hooks": lambda arguments: under_hydra(print_hooks, arguments),
    "replay": replay_incident,
    "report": report,
}
