"""Resizes and normalises an image for a model."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from statistics import median_high
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from .reading import read_image

Size = int | tuple[int, int]  # A square's side, or a height and a width.
Resize = Literal["pad", "crop", "stretch"]
Pixels = NDArray[Any]  # [channels, H, W]: uint8, or float32 for a deep image.

# How far a deep image's brightest value may lie from the others' before it is on another scale.
# 12 bits and 16 differ by 16 times.
_BRIGHTER, _DARKER = 4, 8


def brightest_in(image: Image.Image) -> float:
    return float(np.abs(np.asarray(image)).max())


def height_and_width(size: Size) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, Sequence) else (size, size)


def usual_white(brightest: Sequence[float]) -> float | None:
    """From each deep image's brightest value. A hot pixel must not darken all the other images."""
    most = _BRIGHTER * median_high([value for value in brightest if value] or [0])
    return max((value for value in brightest if value <= most), default=0) or None


class Preprocessing(NamedTuple):
    """Makes a model's input from what `read_image` returns. The defaults are ImageNet's."""

    size: Size
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    # The value in a deep image that stands for 255 in an 8-bit one. X-rays seldom fill their 16
    # bits, so where it is not known each image is scaled by its own range.
    deep_white: float | None = None
    border: float = 0  # When cropping, the share of the image that is first cut from each edge.
    resize: Resize = "crop"
    draft: bool = False  # Whether `read` decodes a large JPEG at a fraction of its size.

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def draft_side(self) -> int | None:
        """For `read_image`. The longer side counts, since the file may lie on its side."""
        longer = max(height_and_width(self.size))
        return ceil(longer / (1 - 2 * self.border)) if self.draft else None

    def is_off_scale(self, brightest: float) -> bool:
        """Whether a deep image seems to have another number of bits than the training images."""
        white = self.deep_white
        return white is not None and not white / _DARKER <= brightest <= white * _BRIGHTER

    def read(self, path: Path) -> Image.Image:
        return read_image(path, self.draft_side)

    def resized_shape(self, image: Image.Image) -> tuple[int, int]:
        """The height and the width before padding."""
        height, width = height_and_width(self.size)
        if self.resize != "pad":
            return height, width
        scale = min(height / image.height, width / image.width)
        return max(1, round(image.height * scale)), max(1, round(image.width * scale))

    def window(self, height: int, width: int) -> tuple[slice, slice]:
        """The rows and the columns of the input that a resized image fills."""
        top, left = np.subtract(height_and_width(self.size), (height, width)) // 2
        return slice(top, top + height), slice(left, left + width)

    def resized(self, image: Image.Image) -> Pixels:
        """With the image's own values, and not yet padded."""
        if image.mode == "RGB" and self.channels == 1:
            image = image.convert("L")
        size = self.resized_shape(image)[::-1]
        if self.resize != "crop":
            image = image.resize(size, Image.Resampling.BILINEAR)
        elif self.border or image.size != size:
            image = ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=self.border)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def scaled(self, pixels: Pixels) -> NDArray[np.float32]:
        """White becomes 1."""
        values = pixels.astype(np.float32)
        if pixels.dtype == np.uint8:
            values /= 255
        elif self.deep_white:
            values /= self.deep_white
        else:
            values -= values.min()
            values /= values.max() or 1
        return values

    def __call__(self, image: Image.Image) -> Tensor:
        values = self.scaled(self.resized(image))
        mean, std = np.array([self.mean, self.std], dtype=np.float32)[..., None, None]
        # The padding is zero after normalising, so it has the mean colour.
        padded = np.zeros((self.channels, *height_and_width(self.size)), np.float32)
        padded[:, *self.window(*values.shape[1:])] = (values - mean) / std
        return torch.from_numpy(padded)


def load_image(path: Path, size: Size) -> Tensor:
    """The image's centre, upright and normalised as for ImageNet, as `[3, height, width]`."""
    return Preprocessing(size)(read_image(path))
