"""Telling which folders under a root are splits, and which are classes."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from hookreg.components.data.image_listing import names, subfolders
from hookreg.core.errors import ConfigError

_ROLES = {
    "train": "train training",
    "test": "test testing",
    "val": "val valid validation validate validating dev eval evaluation",
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words.split()}
_FILLER = "(?:data|dataset|folder|images?|imgs?|set|split)"


@dataclass(frozen=True)
class Splits:
    """`train` is the root itself where the root has no splits."""

    train: Path | None
    test: Path | None = None
    notices: list[str] = field(default_factory=list)
    test_notices: list[str] = field(default_factory=list)


def find_splits(root: Path) -> Splits:
    if not root.is_dir():
        raise ConfigError(f"{root} is not a folder. DATA.ROOT names the folder of images.")
    folders = subfolders(root)
    roles = _by_role(folders)
    if not _are_splits(roles, folders):
        return Splits(root, notices=_doubts(root, folders))
    train, test, val = (_only(roles[role], role) for role in _ROLES)
    # Contests ship their test images without labels.
    labelled = [path for path in (test, val) if path is not None and subfolders(path)]
    chosen = next(iter(labelled), test or val)
    test_notices = []
    if test is not None and val is not None:
        test_notices.append(
            f"{val} is not used: test phases read {test}."
            if chosen == test
            else f"{test} has no class folders, so test phases read {val}."
        )
    others = [path.name for path in folders if path not in (train, test, val)]
    notices = [f"{root}: folders that are no split are left out: {names(others)}."] * bool(others)
    return Splits(_undoubled(train), _undoubled(chosen), notices, test_notices)


def _role(name: str) -> tuple[str, str] | None:
    """The split that a name such as seg_train or TestSet stands for, and the rest of the name."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]", name)]
    words = [re.sub(f"{_FILLER}$", "", word) for word in words]
    roles = [_ROLE_OF[word] for word in words if word in _ROLE_OF]
    rest = "".join(word for word in words if word not in _ROLE_OF)
    return (roles[0], rest) if len(roles) == 1 else None


def _by_role(folders: list[Path]) -> dict[str, list[Path]]:
    named = {path: role for path in folders if (role := _role(path.name))}
    # bullet_train and crash_test are classes, but train2017 and val2017 are a pair.
    trained = {rest for role, rest in named.values() if role == "train"}
    paired = trained & {rest for role, rest in named.values() if role != "train"}
    rests = {""} if "" in trained or not paired else paired
    return {
        wanted: [path for path, (role, rest) in named.items() if role == wanted and rest in rests]
        for wanted in _ROLES
    }


def _are_splits(roles: dict[str, list[Path]], folders: list[Path]) -> bool:
    """There are pictures of trains and of tests, so a name alone does not make a split."""
    trains, evaluations = roles["train"], roles["test"] + roles["val"]
    stand_alone = len(trains + evaluations) == len(folders)
    if not trains:
        return stand_alone and any(map(subfolders, evaluations))
    is_plain = any(path.name == "train" for path in trains)
    if any(map(subfolders, trains)):
        return is_plain or stand_alone or bool(evaluations)
    return bool(evaluations) and (
        stand_alone or (is_plain and any(path.name in ("test", "val") for path in evaluations))
    )


def _only(candidates: list[Path], role: str) -> Path | None:
    candidates = [path for path in candidates if path.name == role] or candidates
    if len(candidates) > 1:
        raise ConfigError(
            f"{names(candidates)} could each be the {role} split. Name one of them {role}."
        )
    return next(iter(candidates), None)


def _undoubled(folder: Path | None) -> Path | None:
    """Unpacking train.zip often gives train/train."""
    if folder is None:
        return None
    inner = folder / folder.name
    is_doubled = subfolders(folder) == [inner] and subfolders(inner)
    return inner if is_doubled else folder


def _doubts(root: Path, classes: list[Path]) -> list[str]:
    """Signs that what is read as classes was meant as splits."""
    inside = {path: _by_role(subfolders(path)) for path in classes[:3] if _can_open(path)}
    split = [path for path, x in inside.items() if x["train"] and x["test"] + x["val"]]
    if split and len(classes) == 1:
        raise ConfigError(
            f"{root} has no classes: the splits are one level down. Give {split[0]} as the root."
        )
    if split:
        return [
            f"{root}: classes such as {split[0].name} have splits inside, and all of those are "
            "read as one. To keep them apart, lay them out as train/<class> and test/<class>."
        ]
    named = [path for paths in _by_role(classes).values() for path in paths if subfolders(path)]
    return [
        f"{path} is read as a class, like the folders beside it. If it is a split, move those away."
        for path in named
    ]


def _can_open(folder: Path) -> bool:
    return os.access(folder, os.R_OK)
