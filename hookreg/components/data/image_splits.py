"""Telling which folders under a root are splits, and which are classes."""

from __future__ import annotations

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from hookreg.components.data.image_listing import is_litter, names, subfolders
from hookreg.core.errors import ConfigError

_ROLES = {
    "train": "train training",
    "test": "test testing holdout heldout",
    "val": "val valid validation validate validating dev eval evaluation",
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words.split()}
_TRAINVAL = r"(?i:train(?:ing)?[\W_]*(?:and[\W_]*)?(val|dev)[a-z]*)"
_JOINED = rf"(?i)(?<![a-z])(hold|held)[\W_]out|{_TRAINVAL}"
_FILLER = "(?:data|dataset|folder|images?|imgs?|set|split)"


@dataclass(frozen=True)
class Splits:
    """Holds the split folders found under a root. With no splits, `train` is the root itself."""

    train: Path | None
    test: Path | None = None
    notices: list[str] = field(default_factory=list)
    test_notices: list[str] = field(default_factory=list)
    val: Path | None = None  # also used as `test`, if no test folder has labels
    unlabelled: Path | None = None  # a test folder that has no labels
    doubts: list[str] = field(default_factory=list)  # signs that splits would be mixed


def plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()


def find_splits(root: Path) -> Splits:
    if not root.is_dir():
        raise ConfigError(f"{root} is not a folder. DATA.ROOT names the folder of images.")
    folders = subfolders(root)
    roles = _by_role(folders)
    if not (roles["train"] and roles["test"] + roles["val"]):
        roles = _by_shared_classes(folders) or roles
    if not _are_splits(roles, folders):
        doubts = _hidden_splits(root, folders)
        return Splits(root, notices=[] if doubts else _ambiguities(root, folders), doubts=doubts)
    train, test, val = (_only(roles[role], role) for role in _ROLES)
    labelled = [path for path in (test, val) if path is not None and _has_labels(path, train)]
    chosen = next(iter(labelled), test or val)
    test_notices = []
    if test is not None and val is not None and labelled != [test, val]:
        lacked = "folder of a training class" if subfolders(test) else "class folders"
        test_notices.append(
            f"{val} has no labels, and is not used: test phases read {test}."
            if chosen == test
            else f"{test} has no {lacked}, so test phases read {val}."
        )
    others = [path.name for path in folders if path not in (train, test, val)]
    notices = [f"{root}: folders that are no split are left out: {names(others)}."] * bool(others)
    doubts = []
    if train and val in labelled and re.search(_TRAINVAL, train.name):
        doubts.append(
            f"By its name, {train} includes the images of {val}. Move {val} away, or if the two "
            "have no image in common, name the first one train."
        )
    train, chosen, val = (
        x and _unwrapped(x) for x in (train, chosen, val if val in labelled else None)
    )
    unlabelled = None if test in labelled else test
    return Splits(train, chosen, notices, test_notices, val, unlabelled, doubts)


def _role(name: str) -> tuple[str, str] | None:
    """Return the split that a name such as seg_train or TestSet means, and the name's remainder."""
    # hold_out is one word, and trainval is for training, if there is no plain train.
    name = re.sub(_JOINED, lambda found: "holdout" if found[1] else "train_all", name)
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


def _by_shared_classes(folders: list[Path]) -> dict[str, list[Path]] | None:
    """Group folders by split if they hold the same classes, or return None.

    This finds splits whose names do not form a pair, such as train_10k and test_2k.
    """
    named = {path: role[0] for path in folders if (role := _role(path.name))}
    classes = {x for path, role in named.items() if role == "train" for x in _classes(path)}
    if len(classes) < 2:
        return None
    sharing = [path for path in folders if _classes(path) & classes]
    if not all(path in named for path in sharing):
        return None
    # If all are named as splits, then one with no labels is a split too.
    splits = folders if len(named) == len(folders) else sharing
    roles = {wanted: [path for path in splits if named[path] == wanted] for wanted in _ROLES}
    return roles if roles["test"] + roles["val"] else None


def _classes(folder: Path) -> set[str]:
    """Return the class names that the folder would have if it were read as a split."""
    return {plain(x.name) for x in subfolders(_unwrapped(folder))} if _can_open(folder) else set()


def _has_labels(folder: Path, train: Path | None) -> bool:
    """Return whether a test or val folder is sorted into class folders.

    Contests ship their test images loose, or in one folder such as `unknown`.
    """
    classes = _classes(folder)
    return len(classes) > 1 or bool(classes if train is None else classes & _classes(train))


def _has_images(folder: Path, *, loose: bool = False) -> bool:
    """Return whether the folder has an image at any depth, or with `loose`, directly inside it."""
    from hookreg.components.data.image_files import image_endings

    endings = image_endings()
    for _, inner, files in os.walk(folder):
        if any(Path(x).suffix.lower() in endings and not is_litter(x) for x in files):
            return True
        inner[:] = [] if loose else [x for x in inner if not is_litter(x)]
    return False


def _is_lone_split(train: Path, folders: list[Path]) -> bool:
    """Return whether `train` is a split, when there is no test folder to confirm that.

    It is taken for a class if it looks like the folders beside it.
    """
    beside = [path for path in folders if path != train and _has_images(path)]
    if not beside:
        return True
    classes = _classes(train)
    flat = [path for path in beside if _has_images(path, loose=True)]
    if len(classes) < 2 or (flat and _has_images(train, loose=True)):
        return False
    is_plain = train.name == "train"
    is_like_all = len(beside) > 1 and not flat
    if is_like_all if is_plain else any(_classes(path) & classes for path in beside):
        raise ConfigError(
            f"{train} could be the training split, or a class like "
            f"{names(path.name for path in beside)}. If it is a split, name the folder to test on "
            "test, or move the others away. If these are classes, move them all into a new "
            "folder named train."
        )
    return is_plain


def _are_splits(roles: dict[str, list[Path]], folders: list[Path]) -> bool:
    """Return whether the folders in `roles` are splits rather than classes.

    A name alone does not decide, because a dataset may have pictures of trains or of tests.
    """
    trains, evaluations = roles["train"], roles["test"] + roles["val"]
    stand_alone = len(trains + evaluations) == len(folders)
    if not trains:
        return stand_alone and any(map(subfolders, evaluations))
    is_plain = any(path.name == "train" for path in trains)
    if any(map(subfolders, trains)):
        likeliest = min(trains, key=lambda path: path.name != "train")
        return stand_alone or bool(evaluations) or _is_lone_split(likeliest, folders)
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


def _unwrapped(folder: Path) -> Path:
    """Return the inner folder of train/train or train/images, as unzipping gives, or `folder`."""
    inner = subfolders(folder)
    if len(inner) != 1:
        return folder
    is_wrapper = inner[0].name == folder.name or re.fullmatch(_FILLER, inner[0].name.lower())
    return inner[0] if is_wrapper and subfolders(inner[0]) else folder


def _hidden_splits(root: Path, classes: list[Path]) -> list[str]:
    """Return the signs that reading these folders as classes would train on test images."""
    inside = {path: _by_role(subfolders(path)) for path in classes[:3] if _can_open(path)}
    split = [path for path, x in inside.items() if x["train"] and x["test"] + x["val"]]
    if split and len(classes) == 1:
        raise ConfigError(
            f"{root} has no classes: the splits are one level down. Give {split[0]} as the root."
        )
    if split:
        return [
            f"{root}: classes such as {split[0].name} have splits inside, which would be read as "
            "one. Lay them out as train/<class> and test/<class>. To train on them all, move the "
            "classes into a new folder named train."
        ]
    roles = _by_role(classes)
    for path in roles["test"] + roles["val"]:
        others = [other for other in classes if other != path]
        known = {plain(other.name) for other in others}
        if plain(path.name) != "valid":  # which is a likely class, beside invalid
            known.update(*map(_classes, others))
        if len(shared := _classes(path) & known) > 1:
            return [
                f"{path} would be read as a class, but it holds {names(sorted(shared))}, as a "
                "split would. Move the training classes into a new folder named train, and "
                f"{path.name} too if it is a class."
            ]
    return []


def _ambiguities(root: Path, classes: list[Path]) -> list[str]:
    """Return the weaker signs that what is read as classes was meant as splits."""
    named = [path for paths in _by_role(classes).values() for path in paths if subfolders(path)]
    if not named and len(classes) > 1 and len(shared := _classes(classes[0])) > 1:
        is_repeated = all(_classes(path) == shared for path in classes[1:])
        return [
            f"{root}: {names(path.name for path in classes)} are read as classes, and each holds "
            f"{names(sorted(shared))}. If those are the classes, name the splits train and test."
        ] * is_repeated
    return [
        f"{path} is read as a class, like the folders beside it. If it is a split, move those away."
        for path in named
    ]


def _can_open(folder: Path) -> bool:
    return os.access(folder, os.R_OK)
