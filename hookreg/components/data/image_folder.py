"""Images on disk, in a folder for each class."""

from __future__ import annotations

import importlib.util
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch.utils.data import Dataset

from hookreg.components.data.image_listing import Listing, names, subfolders
from hookreg.components.data.image_splits import find_splits, plain
from hookreg.components.data.in_memory import Transforms, apply_transforms
from hookreg.core.errors import ConfigError, did_you_mean
from hookreg.core.registry import register_dataset


class ImageFolder(Dataset[tuple[Any, int]]):
    """A dataset of (image, label) pairs, read from one subfolder for each class.

    `classes` has the class names in label order, and `whites` the value of white for each image
    type of over 8 bits. Both are found from the folder unless they are given. `doubts` lists signs
    that the folder is not being read as the user meant.
    """

    def __init__(
        self,
        folder: Path,
        classes: Sequence[str] | None,
        size: int,
        transform: Transforms | None,
        max_value: float | None = None,
        whites: dict[str, int] | None = None,
    ) -> None:
        from hookreg.components.data.image_files import image_endings

        self.folder = folder
        self.size = size
        self.transform = transform
        listing = Listing(folder, image_endings())
        self.classes = _class_names(list(listing.images)) if classes is None else list(classes)
        self.samples: list[tuple[Path, int]] = []
        labels = _labels(self.classes)
        for name, paths in listing.images.items():
            if paths:
                label = labels.get(name, labels.get(plain(name)))
                if label is None:
                    raise ConfigError(
                        f"{folder / name} is a class that the training images lack."
                        f"{did_you_mean(name, self.classes)} Sort its images into folders named as "
                        "the training classes, move it away, or set TEST_MODEL=false."
                    )
                self.samples += [(path, label) for path in paths]
        left_out = listing.left_out()
        if not self.samples:
            problem = f"{folder} has no images. They go in a folder for each class."
            raise ConfigError(f"{problem}\n{left_out}" if left_out else problem)
        self.notices = [*filter(None, [left_out]), *self._caveats(has_own_classes=classes is None)]
        self._choose_scale(max_value, whites)

    def _choose_scale(self, max_value: float | None, whites: dict[str, int] | None) -> None:
        from hookreg.components.data.image_files import find_whites

        doubts: list[str] = []
        if whites is None and max_value is None:
            whites, doubts = find_whites([path for path, _ in self.samples])
        self.max_value, self.whites = max_value, whites or {}
        self.doubts = [f"{self.folder}: {doubt}" for doubt in doubts]

    def _caveats(self, *, has_own_classes: bool) -> Iterator[str]:
        used = {label for _, label in self.samples}
        if empty := [name for label, name in enumerate(self.classes) if label not in used]:
            yield f"{self.folder} has no images of {names(empty)}. Every class keeps its label."
        if not has_own_classes:
            return
        spellings = Counter(map(plain, self.classes))
        if alike := [name for name in self.classes if spellings[plain(name)] > 1]:
            yield f"{self.folder}: {names(alike)} look alike, and are separate classes."
        if len(self.classes) == 1 and subfolders(only := subfolders(self.folder)[0]):
            yield f"{only} is the only class. If the classes are inside it, give it as the root."

    @property
    def targets(self) -> list[int]:
        return [label for _, label in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import ImageOps

        from hookreg.components.data.image_files import Scale, read_image

        path, label = self.samples[index]
        image = read_image(path, Scale(self.max_value, self.whites))
        if self.transform is not None:
            return apply_transforms(self.transform, image), label
        pixels = np.array(ImageOps.fit(image, (self.size, self.size)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, label


class UnlabelledImages(ImageFolder):
    """A dataset of all images under a folder, in `ImageFolder`'s order, each labelled -100."""

    def __init__(
        self,
        folder: Path,
        size: int,
        transform: Transforms | None,
        max_value: float | None,
        whites: dict[str, int] | None,
    ) -> None:
        from hookreg.components.data.image_files import image_endings

        self.folder, self.size, self.transform, self.classes = folder, size, transform, []
        listing = Listing(folder, image_endings(), with_loose=True)
        self.samples = [(path, -100) for paths in listing.images.values() for path in paths]
        self.notices = list(filter(None, [listing.left_out()]))
        if not self.samples:
            raise ConfigError("\n".join([f"{folder} has no images.", *self.notices]))
        self._choose_scale(max_value, whites)


class TrainedImages(NamedTuple):
    """Holds a finished run's class names and white levels, in place of its training dataset."""

    classes: list[str]
    whites: dict[str, int] | None


def _class_names(folders: list[str]) -> list[str]:
    """Return folder names in Unicode NFC form, because macOS stores accents apart from letters."""
    composed = [unicodedata.normalize("NFC", name) for name in folders]
    return composed if len(set(composed)) == len(composed) else folders


def _labels(classes: Sequence[str]) -> dict[str, int]:
    """Map each class name to its label, and also its `plain` spelling where that is unambiguous."""
    spellings = Counter(map(plain, classes))
    loose = {plain(x): label for label, x in enumerate(classes) if spellings[plain(x)] == 1}
    return loose | {name: label for label, name in enumerate(classes)}


@register_dataset("image_folder")
def image_folder(
    split: Literal["train", "val", "test"],
    root: Path,
    size: PositiveInt = 32,
    transform: Transforms | None = None,
    max_value: PositiveFloat | None = None,
) -> ImageFolder | None:
    """Return the dataset for one split of `root`. A root with no splits is all training data."""
    if split != "train":
        return images_for_testing(None, root, size, transform, max_value, role=split)
    _need_pillow()
    splits = find_splits(root)
    if splits.train is None:
        raise ConfigError(
            f"{root} has {splits.test} but no training folder. Add a train folder, or test a "
            "trained model with TEST_ONLY=true."
        )
    images = ImageFolder(splits.train, None, size, transform, max_value)
    images.notices += splits.notices
    images.doubts += splits.doubts
    return images


def images_for_testing(
    training: object,
    root: Path,
    size: int = 32,
    transform: Transforms | None = None,
    max_value: float | None = None,
    *,
    may_be_all: bool = False,
    role: str = "test",
) -> ImageFolder | None:
    """Return the test or val split of `root`, with the same class labels as `training`.

    With `may_be_all`, a root that has no splits is used whole.
    """
    _need_pillow()
    splits = find_splits(root)
    is_whole = splits.train == root
    folder = root if is_whole and may_be_all else splits.val if role == "val" else splits.test
    if folder is None:
        return None
    if not subfolders(folder):
        raise ConfigError(
            f"{folder} has no class folders, so its images have no labels to test with. Sort them "
            "into a folder for each class, or set TEST_MODEL=false."
        )
    classes = _classes_of(training, folder)
    if splits.train is not None and not is_whole:
        if classes is None:
            classes = _class_names([path.name for path in subfolders(splits.train)])
        if training is None:
            with suppress(ConfigError):  # only its scale is needed
                training = ImageFolder(splits.train, None, size, None, max_value)
    images = ImageFolder(folder, classes, size, transform, max_value, _whites_of(training))
    images.notices += splits.test_notices * (role == "test")
    if classes is None:
        images.notices.append(
            f"No training folder gives the labels, so they follow the classes in {folder}: "
            f"{names(images.classes)}."
        )
    return images


def images_to_predict(
    training: object,
    root: Path,
    size: int = 32,
    transform: Transforms | None = None,
    max_value: float | None = None,
    *,
    may_be_all: bool,
) -> UnlabelledImages | None:
    """Return the images in the test split of `root`, whether or not they have class folders.

    With `may_be_all`, a root that has no splits is used whole.
    """
    _need_pillow()
    splits = find_splits(root)
    folder = root if splits.train == root and may_be_all else splits.unlabelled or splits.test
    if folder is None:
        return None
    return UnlabelledImages(folder, size, transform, max_value, _whites_of(training))


def _whites_of(training: object) -> dict[str, int] | None:
    return training.whites if isinstance(training, ImageFolder | TrainedImages) else None


def _classes_of(training: object, folder: Path) -> list[str] | None:
    if isinstance(training, ImageFolder | TrainedImages):
        return training.classes
    # Another dataset's names count if the folders use them: CIFAR's may be sorted into 0 to 9.
    classes = getattr(training, "classes", None)
    if not (isinstance(classes, list | tuple) and all(isinstance(x, str) for x in classes)):
        return None
    known = set(map(plain, classes))
    return list(classes) if all(plain(x.name) in known for x in subfolders(folder)) else None


def _need_pillow() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise ConfigError("DATA=image_folder needs Pillow: pip install pillow")
