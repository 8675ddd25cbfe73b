"""Image files as the tensors that models expect."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

_SUFFIXES = (
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def find_files(folder: Path) -> list[Path]:
    """The files in `folder` and below it, in order of name. Hidden files are left out."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    return sorted(
        path
        for path in folder.rglob("*")
        if not path.is_dir() and not any(map(is_hidden, path.relative_to(folder).parts))
    )


def find_images(folder: Path) -> list[Path]:
    """The images among `find_files(folder)`. There must be some."""
    paths = list(filter(is_image, find_files(folder)))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no images ({', '.join(_SUFFIXES)})")
    return paths


def read_image(path: Path) -> Image.Image:
    """The image, upright, in mode L, RGB or F. F is grey of more than 8 bits, with its values."""
    try:
        with Image.open(path) as file:
            sixteen_bits = bool(re.search(r";16[BLN]", str(file.tile)))
            image = ImageOps.exif_transpose(file)
        if not image.mode.startswith(("I", "F")):
            return _in_eight_bits(image, sixteen_bits)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"{path} cannot be read as an image: {error}") from error
    values = np.asarray(image, dtype=np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{path} holds pixels that are NaN or infinite")
    return Image.fromarray(values)


def _in_eight_bits(image: Image.Image, sixteen_bits: bool) -> Image.Image:
    grey = image.mode in ("1", "L", "LA")
    # Pillow warns if a palette with transparency goes straight to RGB.
    image = (image.convert("RGBA") if image.mode == "P" else image).convert("L" if grey else "RGB")
    if sixteen_bits and 0 < np.asarray(image).max() < 16:
        raise ValueError(
            "it holds 12 bits or fewer in 16-bit colour, of which Pillow reads only the top 8. "
            "Save it as 16-bit grey, or scale it to the full range"
        )
    return image


def central_square(image: Image.Image, size: int, border: float = 0) -> NDArray[np.float32]:
    """The values as `[channels, size, size]`, less a share `border` of the image at each edge."""
    if border or image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR, bleed=border)
    return np.atleast_3d(np.array(image, dtype=np.float32)).transpose(2, 0, 1)


class Preprocessing(NamedTuple):
    """Makes a model's input from what `read_image` returns. The defaults are ImageNet's."""

    size: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    # The value in a deep image that stands for 255 in an 8-bit one. X-rays seldom fill their 16
    # bits, so where it is not known each image is scaled by its own range.
    deep_white: float | None = None
    border: float = 0

    @property
    def channels(self) -> int:
        return len(self.mean)

    def __call__(self, image: Image.Image) -> Tensor:
        if image.mode == "RGB" and self.channels == 1:
            image = image.convert("L")
        pixels = central_square(image, self.size, self.border)
        if image.mode != "F":
            pixels /= 255
        elif self.deep_white:
            pixels /= self.deep_white
        else:
            pixels -= pixels.min()
            pixels /= pixels.max() or 1
        mean, std = np.array([self.mean, self.std], dtype=np.float32)[..., None, None]
        return torch.from_numpy((pixels - mean) / std)


def load_image(path: Path, size: int) -> Tensor:
    """The image's central square, upright and normalised as for ImageNet, as `[3, size, size]`."""
    return Preprocessing(size)(read_image(path))
