"""Parse the `hookreg` command line, and run its commands."""

from __future__ import annotations

import argparse
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NoReturn

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from hookreg._internal.files import local_path, write_file
from hookreg._internal.log import as_plain_text
from hookreg._internal.secrets import MaskedStream, mask_settings
from hookreg.api import replay, run
from hookreg.checkpoint.store import refuse_overwriting
from hookreg.config.build import build_hooks, build_task
from hookreg.config.composition import check_resolvable, explained
from hookreg.config.empty_files import empty_file_notices
from hookreg.config.hook_entries import check_plan
from hookreg.config.overrides import accept, parse
from hookreg.config.recording import in_sweep
from hookreg.config.search_path import not_searching, searching
from hookreg.config.validation import Config, validate
from hookreg.config.versions import VERSION_BASE
from hookreg.core.errors import (
    ConfigError,
    RankFailed,
    TrainingAborted,
    crash_notes,
    exit_status,
    suggest,
)
from hookreg.core.hook import names_by_event
from hookreg.core.incident import KINDS, explanation
from hookreg.distributed.group import DistributedConfig, is_distributed
from hookreg.distributed.srun import refuse_copies
from hookreg.integrations.diffing.command import diff_command, folder_for_runner
from hookreg.integrations.watching import command as watching
from hookreg.runs.check import check
from hookreg.runs.commands import predicting, testing
from hookreg.runs.commands.exporting import export
from hookreg.runs.commands.forking import forked, is_fork
from hookreg.runs.commands.launcher import RanksEnded, config_of_rank, launch_ranks
from hookreg.runs.commands.resuming import config_to_resume
from hookreg.runs.commands.run import SavedRun
from hookreg.runs.commands.sweeps import FolderNote, ending_with_a_table, run_job
from hookreg.runs.folder import launches
from hookreg.runs.folder.outputs import Outputs, writing_in
from hookreg.runs.report.comparison import Comparison, runs_in
from hookreg.runs.report.latest import latest_watched_run
from hookreg_command import about


def main(argv: Sequence[str] | None = None) -> NoReturn:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if argv is None:
        # hookreg owns the process. Each full collection of torch's objects would take a second.
        gc.freeze()
        if command != "watch":  # a script's own output is not hookreg's to change
            sys.stderr = MaskedStream(sys.stderr)
    # As under `python -m hookreg`, modules in the working folder can be imported.
    if command != "watch" and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with _ending_cleanly(), launches.recording(["hookreg", command, *arguments]):
        if (text := about(command)) is not None:
            print(text, end="")
        elif command in COMMANDS:
            COMMANDS[command](arguments)
        else:
            raise ConfigError(f"There is no command {command}. {suggest(command, COMMANDS)}")
    sys.exit(0)


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    try:
        yield
    except RanksEnded as ended:  # the ranks have printed the reason already
        sys.exit(ended.args[0])
    except (ConfigError, RankFailed, TrainingAborted, KeyboardInterrupt) as error:
        if isinstance(error, ConfigError | RankFailed):
            prefix = "Error: " if isinstance(error, ConfigError) else ""
            text = "\n".join([f"{prefix}{error}", *crash_notes(error)]).replace("\n  ", "\n")
            print(as_plain_text(text), file=sys.stderr)
        sys.exit(exit_status(error))


def train(cfg: DictConfig) -> float | None:
    if (scratch := folder_for_runner()) is not None:  # so that no run is resumed or changed
        cfg.CHECKPOINT.DIR, cfg.CHECKPOINT.MIRROR = scratch, None
    if in_sweep():
        return run_job(_train, cfg)
    _train(cfg)
    return None


def _train(cfg: DictConfig) -> None:
    config = validate(cfg)
    refuse_copies(OmegaConf.to_container(cfg, resolve=True), config[DistributedConfig].NUM_NODES)
    if is_distributed() or config[DistributedConfig].ranks == 1:
        run(build_task(cfg))
        return
    check_plan(build_hooks(config), config.tree["HOOKS"])
    for notice in empty_file_notices(cfg):  # the ranks get the config, and not its files
        print(as_plain_text(f"Notice: {notice}"), file=sys.stderr)
    _launch(config)


def resume(arguments: Sequence[str]) -> None:
    parser = _saved_run_parser("resume", "with --into: where the fork begins; by default last")
    meaning = "continue in this new folder, and leave RUN_DIR as it is"
    parser.add_argument("--into", metavar="DIR", type=_path, help=meaning)
    options = parser.parse_intermixed_args(arguments)
    folder, into, choice = options.folder, options.into, options.checkpoint or "last"
    if into is None and folder_for_runner() is not None:
        raise ConfigError(f"Under hookreg diff, add --into DIR, so that {folder} stays as it is.")
    if into is None and choice != "last":
        raise ConfigError("--checkpoint needs --into DIR, so that the run's later steps are kept.")
    if into is not None and is_fork(into, folder, choice):
        folder, into, choice = into, None, "last"
    saved = SavedRun(folder, choice, options.overrides, options.config_dir)
    cfg = config_to_resume(saved, into or folder)
    with nullcontext() if into is None else forked(saved, into):
        _train(cfg)


def _launch(config: Config, command: Sequence[str] = ()) -> None:
    if status := launch_ranks(config, command):
        raise RanksEnded(status) if status < 128 else SystemExit(status)


def run_as_rank(config_file: str, command: Sequence[str]) -> None:
    """Run one of the ranks that the launcher has started."""
    sys.stderr = MaskedStream(sys.stderr)
    if command:
        main(command)
    with _ending_cleanly():
        run(build_task(config_of_rank(config_file)))


def check_task(cfg: DictConfig) -> None:
    if check(build_task(cfg)):
        sys.exit(3)


def watch(arguments: Sequence[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"usage: {watching.USAGE}")
    else:
        watching.watch_command(arguments)


def print_hooks(cfg: DictConfig) -> None:
    config = validate(cfg)
    hooks = build_hooks(config)
    check_plan(hooks, config.tree["HOOKS"])
    for event, names in names_by_event(hooks).items():
        print(as_plain_text(f"{event:<19}{', '.join(names) or '-'}"))
    print()
    width = max(len(entry.name) for entry in config.hooks) + 2
    for entry in sorted(config.hooks, key=lambda entry: not entry.enabled):
        state = "on " if entry.enabled else "off"
        print(as_plain_text(f"{entry.name:<{width}}{state}  {entry.reason}"))
    for notice in config.notices:
        print(as_plain_text(f"Notice: {notice}"), file=sys.stderr)


def explain(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hookreg explain", description="Documents an incident.")
    parser.add_argument("kind", metavar="KIND", nargs="?", help="such as loss_wiring")
    if (name := parser.parse_args(arguments).kind) is None:
        print("\n".join(f"{name:<24} {kind.meaning}" for name, kind in sorted(KINDS.items())))
    elif name in KINDS:
        print(explanation(name))
    else:
        raise ConfigError(f"There is no kind of incident {name}. {suggest(name, KINDS)}")


def replay_incident(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hookreg replay", description="Exits 0 if it reproduces.")
    parser.add_argument("incident_dir", metavar="INCIDENT_DIR", help="a folder in RUN/incidents")
    parser.add_argument("--debug", action="store_true", help="open a debugger at the bad module")
    options = parser.parse_args(arguments)
    incident = replay(_path(options.incident_dir), debug=options.debug)
    if incident is None:
        print("Not reproduced: the step is clean this time.")
        sys.exit(1)
    print(as_plain_text(f"Reproduced {incident.kind}: {incident.message}"))


def report(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="hookreg report", description="Writes an HTML page.")
    meaning = "runs, or a sweep; by default the latest watched run"
    parser.add_argument("folders", metavar="RUN_DIR", nargs="*", type=_path, help=meaning)
    parser.add_argument("--out", metavar="FILE", type=_path, help="by default report.html there")
    options = parser.parse_intermixed_args(arguments)
    try:
        from hookreg.runs.report.comparison_page import comparison_page
        from hookreg.runs.report.page import report_page
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error}. A report needs: pip install jinja2 matplotlib orjson"
        ) from error
    options.folders = options.folders or [latest_watched_run(Path())]
    first, *others = options.folders
    # A shell's sweep/* also matches the files beside the runs.
    runs = [run for x in options.folders if not (others and x.is_file()) for run in runs_in(x)]
    path = options.out or first / "report.html"
    if runs == [first] or not runs:
        page, home = report_page(runs_in(first)[0]), first
    else:
        page, home = comparison_page(Comparison(runs)), runs[0] if others else first
        path = options.out or (Path("comparison.html") if others else path)
    outputs = Outputs(home, "report", [str(x.resolve()) for x in options.folders if others])
    refuse_overwriting(path)
    outputs.check_place(path)
    with writing_in(path.parent, path) as scratch:
        write_file(scratch / "page", page)
        outputs.publish({path: scratch / "page"}, refuses=options.out is not None)
    print(as_plain_text(str(path)))


def _saved_run_parser(command: str, about_checkpoint: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"hookreg {command}", allow_abbrev=False)
    parser.add_argument("folder", metavar="RUN_DIR", type=_path, help="a run's CHECKPOINT.DIR")
    parser.add_argument(
        "overrides", metavar="OVERRIDES", nargs="*", default=[], help="of its config"
    )
    parser.add_argument("--checkpoint", metavar="best|last|PATH", help=about_checkpoint)
    parser.add_argument("--config-dir", metavar="DIR", type=_path, help="for groups of your own")
    return parser


def use_saved_run(command: str, arguments: Sequence[str]) -> None:
    parser = _saved_run_parser(command, "by default best, if any")
    if command != "test":
        meaning = "the averaged weights; by default, if the best metric measured those"
        parser.add_argument("--ema", action=argparse.BooleanOptionalAction, help=meaning)
    if command == "export":
        meaning = "a .safetensors or .pt file, or a folder for the model's save_pretrained"
        parser.add_argument("--out", metavar="PATH", type=_path, required=True, help=meaning)
    if command == "predict":
        meaning = "a .pt file, a .csv file, or a folder for both; by default RUN_DIR"
        parser.add_argument("--out", metavar="PATH", type=_path, help=meaning)
    options = parser.parse_intermixed_args(arguments)
    saved = SavedRun(options.folder, options.checkpoint, options.overrides, options.config_dir)
    if command == "export":
        export(saved, options.out, ema=saved.uses_ema(options.ema))
        return
    saved.require(testing.PARTS if command == "test" else predicting.PARTS, command)
    config = validate(cfg := saved.config(keeps_ranks=command == "test"))
    if not is_distributed() and config[DistributedConfig].ranks > 1:
        _launch(config, [command, *arguments])
    elif command == "test":
        testing.test(saved, cfg)
    else:
        predicting.predict(saved, cfg, options.out, ema=saved.uses_ema(options.ema))


def _path(text: str) -> Path:
    return local_path("The command line", text)


def under_hydra(job: Callable[[DictConfig], object], arguments: Sequence[str]) -> None:
    """Hand the arguments to Hydra, so that all its flags, launchers and sweepers work."""
    parser = argparse.ArgumentParser(prog="hookreg", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=_path)
    parser.add_argument("--config-path", "-cp", type=lambda path: str(_path(path).absolute()))
    parser.add_argument("--config-name", "-cn", default="hookreg")
    own, rest = parser.parse_known_args(arguments)
    flags, overrides = [], []
    for previous, argument in zip(["", *rest], rest, strict=False):
        takes_value = previous in ("--cfg", "-c", "--package", "-p", "--info", "-i")
        if argument.startswith("-") or (takes_value and "=" not in argument):
            flags.append(argument)
        else:
            overrides.append(accept(argument))

    # Hydra makes these folders before hookreg sees the config.
    for override in filter(None, map(parse, overrides)):
        if override.key_or_group in ("CHECKPOINT.DIR", "hydra.run.dir", "hydra.sweep.dir"):
            value = (override.input_line or "").split("=", 1)[-1].lstrip("'\"")
            local_path(override.key_or_group, value)
    shows_config = any(re.match(r"-[chi]|--(cfg|help|info)", flag) for flag in flags)
    is_sweep = job is train and bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & {*rest})

    @hydra.main(own.config_path, own.config_name, **VERSION_BASE)
    def application(cfg: DictConfig) -> object:
        # In a sweep, Hydra names the job that failed and runs the others first.
        with not_searching(), nullcontext() if in_sweep() else _ending_cleanly():
            return job(cfg)

    with (
        searching(own.config_dir),
        explained(own.config_name, overrides),
        _as_hydra_process([*overrides, *[FolderNote.OVERRIDE] * is_sweep, *flags]),
        ending_with_a_table(),
        redirect_stdout(MaskedStream(sys.stdout, mask_settings)) if shows_config else nullcontext(),
    ):
        if "--resolve" in flags and own.config_path is None:
            check_resolvable(own.config_name, overrides)
        try:
            application()
        except InterpolationResolutionError as error:  # hydra.sweep.dir refers to CHECKPOINT.DIR
            raise cause if isinstance(cause := error.__context__, ConfigError) else error from None


@contextmanager
def _as_hydra_process(arguments: Sequence[str]) -> Iterator[None]:
    """Set sys.argv for Hydra, and HYDRA_FULL_ERROR so that errors keep their exit status."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["hookreg", *arguments], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = argv, full_error or ""


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": partial(under_hydra, train),
    "resume": resume,
    "watch": watch,
    "diff": diff_command,
    "check": partial(under_hydra, check_task),
    "hooks": partial(under_hydra, print_hooks),
    "test": partial(use_saved_run, "test"),
    "predict": partial(use_saved_run, "predict"),
    "export": partial(use_saved_run, "export"),
    "replay": replay_incident,
    "explain": explain,
    "report": report,
}
