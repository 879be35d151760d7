"""A page's pictures: the samples that an incident blames, and what hooks have logged."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hookreg._internal.batch_parts import is_uniform, parts
from hookreg._internal.jsonl import read_lines
from hookreg._internal.trees import tensors_in
from hookreg.checkpoint.tensor_files import CorruptFile, read_tensors
from hookreg.core.errors import ConfigError
from hookreg.runs.folder.ranking import is_own

MAX_PICTURES = 8
MAX_MEDIA = 24
_LONGEST_SIDE = 96
_NOT_FINITE = (255, 0, 200)


@dataclass(frozen=True)
class Picture:
    """Holds a sample's caption, and its image as a data URL in `source`."""

    caption: str
    source: str


def pictures_of(run_folder: Path, incident: Mapping[str, Any]) -> list[Picture]:
    """Return pictures of the samples that an incident blames.

    The list is empty if the samples are not images, or if the incident's folder is gone.
    """
    rows, samples = incident.get("rows") or [], incident.get("samples")
    path = run_folder / "incidents" / Path(incident.get("path", "")).name / "step.pt"
    if not (rows and path.is_file()):
        return []
    try:
        batches = read_tensors(path)["batches"]
    except (ConfigError, CorruptFile):
        return []
    batch = batches[incident.get("details", {}).get("batch", -1)]["sample"]
    listed = (x for x in parts(batch) if is_uniform(x) and len(x) > max(rows))
    images: Any = next((x for x in tensors_in(batch) if _are_images(x, max(rows))), None)
    if images is None:
        images = next((x for x in listed if all(map(_is_image, x))), None)
    if images is None:
        return []
    captions = [f"sample {n}" for n in samples] if samples else [f"row {n}" for n in rows]
    shown = list(zip(captions, rows, strict=False))[:MAX_PICTURES]
    return [Picture(caption, _as_png(images[row])) for caption, row in shown]


def _is_image(item: object) -> bool:
    return isinstance(item, Tensor) and item.ndim == 3 and _are_images(item[None], 0)


def _are_images(tensor: Tensor, last_row: int) -> bool:
    is_real = tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_nested)
    has_channels = (
        is_real and tensor.ndim == 4 and bool({tensor.shape[1], tensor.shape[3]} & {1, 3})
    )
    return has_channels and len(tensor) > last_row and tensor.numel() > 0


def _as_png(image: Tensor) -> str:
    """Return the image as a PNG data URL, scaled to its own range, with NaN and inf in magenta."""
    pixels = (image.permute(1, 2, 0) if len(image) in (1, 3) else image).double().expand(-1, -1, 3)
    finite = pixels[pixels.isfinite()]
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
    levels = (255 * (pixels - low) / ((high - low) or 1)).nan_to_num(0, 0, 0).byte()
    picture = Image.fromarray(levels.contiguous().numpy())
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    # Pooled and not resampled, so that one bad pixel of a large image still shows.
    is_bad = (~pixels.isfinite()).any(2)[None].float()
    marks = torch.nn.functional.adaptive_max_pool2d(is_bad, picture.size[::-1])[0].bool()
    picture.paste(_NOT_FINITE, mask=Image.fromarray(marks.numpy()))
    return _as_url(picture)


def logged_media(run_folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Return the first and last few media entries of each name, with any image as `source`."""
    by_name: dict[str, list[dict[str, Any]]] = {}
    for line in read_lines(run_folder / "media.jsonl"):
        title = str(line.get("name")) + ", in a separate evaluation" * (not is_own(line))
        by_name.setdefault(title, []).append(line)
    shown = {name: x[:1] + x[1:][-3:] for name, x in list(by_name.items())[:MAX_MEDIA]}
    for line in (line for lines in shown.values() for line in lines if "image" in line):
        with (
            suppress(OSError),
            Image.open(run_folder / "media" / Path(line["image"]).name) as image,
        ):
            image.thumbnail((512, 512))
            line["source"] = _as_url(image)
    return shown


def _as_url(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
