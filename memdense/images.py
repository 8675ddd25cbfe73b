"""Image files as the tensors that ImageNet models expect."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def find_images(folder: Path) -> list[Path]:
    """The images in `folder` and below it, in order of name. Hidden files are left out."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not paths:
        raise FileNotFoundError(f"{folder} holds no images ({', '.join(_SUFFIXES)})")
    return paths


def load_image(path: Path, size: int) -> Tensor:
    """The image's central square, upright and normalised, as `[3, size, size]`."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"{path} cannot be read as an image: {error}") from error

    # Converting deep grey to RGB would clip it at 255. X-rays seldom fill their 16 bits, so each
    # is scaled by its own range.
    deep = image.mode.startswith(("I", "F"))
    image = image.convert("F") if deep else image.convert("RGBA").convert("RGB")
    fitted = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(fitted, dtype=np.float32))
    if not pixels.isfinite().all():
        raise ValueError(f"{path} holds pixels that are NaN or infinite")
    if deep:
        pixels -= pixels.min()
        pixels = (pixels / (pixels.max() or 1))[..., None]
    else:
        pixels /= 255
    return ((pixels - torch.tensor(_IMAGENET_MEAN)) / torch.tensor(_IMAGENET_STD)).movedim(-1, 0)
