"""Boxes in COCO's format: ROOT/<split>.json, with the images in ROOT/<split>/."""

import json
from pathlib import Path

import torch
from torchvision.io import decode_image
from torchvision.ops import box_convert

import hookreg


@hookreg.register_dataset("coco_folder")
class CocoFolder:
    """Labels count the categories from 1, since 0 is the background."""

    def __init__(self, root: Path, split: str):
        index = json.loads((root / f"{split}.json").read_text(encoding="utf-8-sig"))
        categories = sorted(category["id"] for category in index["categories"])
        self.label_of = {category: label for label, category in enumerate(categories, 1)}
        self.files = [root / split / image["file_name"] for image in index["images"]]
        objects = {image["id"]: [] for image in index["images"]}
        for each in index["annotations"]:
            if min(each["bbox"][2:]) > 0 and not each.get("iscrowd"):
                objects[each["image_id"]].append(each)
        self.objects = list(objects.values())

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        objects = self.objects[index]
        boxes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float32)
        labels = [self.label_of[each["category_id"]] for each in objects]
        target = {
            "boxes": box_convert(boxes.reshape(-1, 4), "xywh", "xyxy"),
            "labels": torch.tensor(labels, dtype=torch.int64),
        }
        return decode_image(self.files[index], mode="RGB") / 255, target
