import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import SHORT, lines

import hookreg


def build(*overrides):
    return hookreg.build_task(hookreg.compose(overrides))


def test_digits_are_split_with_nothing_shared():
    task = build()
    train_rows, test_rows = (
        {row.numpy().tobytes() for row in data.tensors[0]}
        for data in (task.train_data, task.test_data)
    )
    assert (len(task.train_data), len(task.test_data)) == (1438, 359)
    assert not train_rows & test_rows
    assert task.train_data[0][0].shape == (1, 8, 8) and task.train_data.tensors[0].max() == 1


def test_a_transform_is_any_target():
    task = build("+DATA.TRAIN.DATASET.transform=[{_target_:torch.nn.ZeroPad2d,padding:1}]")
    assert task.train_data[0][0].shape == (1, 10, 10)
    with pytest.raises(hookreg.ConfigError, match=r"mean DATA\.TRAIN\.DATASET\.transform\.padding"):
        build("+DATA.TRAIN.DATASET.transform={_target_:torch.nn.ZeroPad2d,pading:1}")


IMAGES = (np.arange(20 * 6 * 6) % 256).astype(np.uint8).reshape(20, 6, 6)
LABELS = (np.arange(20) % 10).astype(np.uint8)


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(ending=""):
    Path("data").mkdir()
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", IMAGES), ("labels-idx1", LABELS)):
            content = gzip.compress(idx(array)) if ending else idx(array)
            Path(f"data/{split}-{name}-ubyte{ending}").write_bytes(content)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_idx_files_are_read_gzipped_or_not(command, ending):
    write_idx(ending)
    images, labels = build("DATA=fashion_mnist", "DATA.ROOT=data").test_data.tensors
    assert torch.equal(images[:, 0], torch.tensor(IMAGES) / 255) and labels.tolist() == list(LABELS)
    assert command("train", "experiment=fashion_mnist", "DATA.ROOT=data", *SHORT).status == 0


@pytest.mark.parametrize(
    ("ending", "content", "cause"),
    [
        ("", None, "missing"),
        ("", b"", "truncated"),
        ("", idx(IMAGES)[:-1], "truncated"),
        ("", idx(LABELS), "not an IDX file"),
        ("", idx(IMAGES[:7]), "has 7 images"),
        (".gz", gzip.compress(idx(IMAGES))[:-30], "truncated"),
        (".gz", b"<html>Not found</html>", "unreadable"),
    ],
    ids=range(7),
)
def test_a_bad_idx_file_is_named(command, ending, content, cause):
    write_idx(ending)
    path = Path(f"data/t10k-images-idx3-ubyte{ending}")
    path.unlink() if content is None else path.write_bytes(content)
    status, _, err = command("train", "DATA=fashion_mnist", "DATA.ROOT=data")
    assert status == 2 and str(path) in err and cause in err


def write_images(folder, classes=("blue", "red")):
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for index, (mode, ending) in enumerate([("RGB", "JPG"), ("RGBA", "png"), ("P", "gif")]):
            image = Image.new("RGB", (20 + index, 40), name).convert(mode)
            image.save(Path(folder, name, f"{index} é.{ending}"))
        Path(folder, name, "._0.jpg").write_text("left by a Mac")
        Path(folder, name, "Thumbs.db").write_text("left by Windows")
    Path(folder, ".ipynb_checkpoints").mkdir()


IMAGE_RUN = ("train", "DATA=image_folder", "DATA.ROOT=data", "CHECKPOINT.DIR=run")


def test_an_image_folder_is_learnt_with_labels_from_the_training_classes(command):
    write_images("data/train")
    write_images("data/val", ["red"])
    assert command(*IMAGE_RUN, "DATA.TRAIN.DATASET.size=8").status == 0
    last = lines("run/metrics.jsonl")[-1]
    assert (last["phase"], last["samples"], last["top1"]) == ("test", 3, 1)
    assert build(*IMAGE_RUN[1:]).test_data[0][1] == 1


def test_an_image_folder_with_no_split_says_that_it_has_no_tests(command):
    write_images("data")
    status, _, err = command(*IMAGE_RUN, SHORT[0])
    assert status == 0 and "no test phases" in err


def test_sixteen_bit_images_keep_their_brightness():
    Path("data/a").mkdir(parents=True)
    Image.fromarray(np.full((4, 4), 0x4040, np.uint16)).save("data/a/0.png")
    assert build(*IMAGE_RUN[1:]).train_data[0][0].unique().tolist() == pytest.approx([0x40 / 255])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_image_is_named(command, workers):
    write_images("data/train")
    path = Path("data/train/red/0 é.JPG")
    path.write_bytes(path.read_bytes()[:200])
    status, _, err = command(*IMAGE_RUN, f"DATA.NUM_DATALOADER_WORKERS={workers}")
    assert status == 2 and f"{path} is truncated" in err and "Traceback" not in err
