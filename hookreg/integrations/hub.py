"""Keeping run folders, which hold raw batches and the command line, off the Hugging Face Hub.

The Trainer uploads all of `output_dir`, except the names at its top that match `_*` or
`checkpoint-*`. Under two of its strategies it also uploads each checkpoint whole.
"""

from __future__ import annotations

import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

from hookreg._internal.files import supersede
from hookreg._internal.log import log
from hookreg.core.errors import ConfigError

FOLDER = "_hookreg"
STATE_FILE = "hookreg.pt"
_MARK = "hooks.json"  # every run folder has one
_DEFAULT_FOLDERS = "[0-9][0-9][0-9][0-9]-??-??_??-??-??*"


def is_uploaded(path: Path, output_dir: str) -> bool:
    """Tell whether a Trainer's upload of `output_dir` includes `path`."""
    parts = _parts_below(path, output_dir)
    return parts is not None and not (parts and parts[0].startswith(("_", "checkpoint-")))


def _parts_below(path: Path, output_dir: str) -> tuple[str, ...] | None:
    path, top = (Path(os.path.realpath(Path(x).expanduser())) for x in (path, output_dir))
    return path.relative_to(top).parts if path.is_relative_to(top) else None


def refuse_upload(asked: Path | None, output_dir: str) -> None:
    """Raise ConfigError if a Trainer's upload includes this run folder, or an earlier one."""
    found = (path.parent for path in Path(output_dir).rglob(_MARK))
    uploaded = (x for x in found if _is_run_folder(x) and is_uploaded(x, output_dir))
    earlier = [x for x in uploaded if not _leave_out(x.absolute())]
    for folder in [*([asked] if asked else []), *earlier]:
        if is_uploaded(folder, output_dir):
            raise ConfigError(
                f"The Trainer would upload the run folder {folder} to the Hub, with its raw "
                "batches and the command line. Move it, and any CHECKPOINT.DIR, to "
                f"{Path(output_dir, FOLDER)} or out of {output_dir}."
            )


def _is_run_folder(path: Path) -> bool:
    mark, *others = (os.access(path / x, os.F_OK) for x in (_MARK, "log.txt", "config.yaml"))
    return mark and any(others)


def hide_old_folder(output_dir: str) -> None:
    """Rename the run folder `hookreg`, which an earlier release made, so that no upload has it."""
    old, new = Path(output_dir, "hookreg"), Path(output_dir, FOLDER)
    if _is_run_folder(old):
        new = supersede(old.rename(new / old.name)) if new.exists() else old.rename(new)
        log.warning("Notice: %s is now %s, which the Trainer does not upload.", old, new)


def state_files(checkpoint: Path) -> list[Path]:
    """List the places where the hook state of a Trainer's checkpoint may be."""
    checkpoint = checkpoint.resolve()
    tops = checkpoint.parents[:2]  # a trial's checkpoints are one level further down
    beside = (top / FOLDER / "states" / checkpoint.relative_to(top) for top in tops)
    return [folder / STATE_FILE for folder in (checkpoint, *beside)]


def state_file(checkpoint: Path, args: Any) -> Path:
    """Return where to save hook state: inside the checkpoint, unless that would be uploaded."""
    depth = len(_parts_below(checkpoint, args.output_dir) or ())
    is_pushed = args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints")
    return state_files(checkpoint)[depth if depth == 2 or (depth == 1 and is_pushed) else 0]


def remove_orphaned_states(output_dir: str) -> None:
    """Delete the hook state of each checkpoint that the Trainer has deleted."""
    states = Path(output_dir, FOLDER, "states")
    for path in list(states.rglob(STATE_FILE)):
        if not Path(output_dir, path.parent.relative_to(states)).exists():
            shutil.rmtree(path.parent, ignore_errors=True)


def calling_trainers_arguments() -> Any:
    """Return the `TrainingArguments` of the Trainer that has led to this call, or None."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "train" and isinstance(
            trainer := frame.f_locals.get("self"), module.Trainer
        ):
            return trainer.args
    return None


def leave_out_of_uploads(outputs: Path) -> None:
    """Make the Hub's client, if it is loaded, pass over the default run folders in `outputs`."""
    for folder in filter(_is_run_folder, outputs.glob(_DEFAULT_FOLDERS)):
        _leave_out(folder)


def _leave_out(folder: Path) -> bool:
    """Make the Hub's client ignore a default run folder or subfolder. Return True if it will.

    Such a folder's name is a time to the second, so the patterns match nothing of the user's.
    """
    holders = (x for x in (folder, folder.parent) if x.match(f"outputs/{_DEFAULT_FOLDERS}"))
    holder = next(holders, None)
    return holder is not None and leave_out_name(holder.name)


def leave_out_name(name: str) -> bool:
    """Make the Hub's client pass over every folder of this name. Return False if it cannot."""
    ignored = getattr(sys.modules.get("huggingface_hub.utils"), "DEFAULT_IGNORE_PATTERNS", None)
    if not isinstance(ignored, list):
        return False
    ignored += {f"{name}/*", f"*/{name}/*"}.difference(ignored)
    return True
