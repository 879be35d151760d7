"""Which files are images, and each as the 8-bit RGB picture that a viewer shows."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from hookreg.core.errors import ConfigError

# Pillow opens these too, but they are films, or documents that Ghostscript has to draw.
_NOT_STILL_IMAGES = {"EPS", "FLI", "MPEG"}
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def image_endings() -> set[str]:
    """Asked anew each time, because an import such as pillow_heif's adds to them."""
    endings = Image.registered_extensions()
    # Pillow only recognises the formats that have a stub. Its JPEG reader opens MPO.
    stubs = {stub.format for stub in ImageFile.StubImageFile.__subclasses__()}
    formats = {*Image.OPEN, "MPO"} - stubs - _NOT_STILL_IMAGES
    return {ending for ending, name in endings.items() if name in formats}


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # convert() would clip them to black or white
                is_16_bit = image.mode == "I" and file.format in ("PNG", "PPM")
                image = _as_8_bit(path, image, is_16_bit or image.mode.startswith("I;16"))
            return _flattened(image) if image.has_transparency_data else image.convert("RGB")
    except _UNREADABLE as error:
        raise ConfigError(f"{path} is truncated or unreadable: {error}") from error


def _as_8_bit(path: Path, image: Image.Image, is_16_bit: bool) -> Image.Image:
    """32-bit files do not say what white is, so it is told from their values."""
    pixels = np.asarray(image)
    low, high = pixels.min(), pixels.max()
    if is_16_bit or (image.mode == "I" and low >= 0 and 255 < high < 2**16):
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    # Resampling overshoots a little.
    if image.mode == "F" and low >= -0.25 and high <= 1.25:
        return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))
    # Small fractions above 1, such as depths in metres, would come out black.
    if low >= 0 and high <= 255 and (high >= 32 or (pixels == pixels.round()).all()):
        return image.convert("L")
    scales = "0 to 1, or 0 to 255" if image.mode == "F" else "0 to 255, or 0 to 65535"
    raise ConfigError(
        f"{path} holds values from {low:g} to {high:g}, so it is not known which are black and "
        f"white. Scale them to {scales}, or read the files with a dataset of your own."
    )


def _flattened(image: Image.Image) -> Image.Image:
    """On white, unless all that it shows is white: under clear pixels the colour is arbitrary."""
    image = image.convert("RGBA")
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")
        for colour in ("white", "black")
    )
    is_lost = on_white.getextrema() == ((255, 255),) * 3 and on_black.getbbox() is not None
    return on_black if is_lost else on_white


def peak_of_16_bit(path: Path) -> int | None:
    """None for any other image, of which only the header is read."""
    try:
        with Image.open(path) as file:
            return int(np.asarray(file).max()) if file.mode.startswith("I;16") else None
    except _UNREADABLE:  # it is reported when its turn comes
        return None
