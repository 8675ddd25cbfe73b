"""The checkpoint's format. It holds only tensors and plain values, so reading it runs no code."""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ..images import Preprocessing
from .settings import Settings

FORMAT_VERSION = 1
FILE_NAME = "checkpoint.pt"


class Checkpoint(NamedTuple):
    model: dict[str, Tensor]
    optimiser: dict[str, Any]
    scaler: dict[str, Any]
    settings: Settings
    classes: list[str]
    preprocessing: Preprocessing
    checksums: dict[str, int]
    metrics: list[dict[str, float]]  # One for each finished epoch.
    curve: list[tuple[float, float]]  # Epochs done, and the training loss just before.

    def write(self, file: BinaryIO) -> None:
        plain = {"settings": self.settings._asdict(), "preprocessing": self.preprocessing._asdict()}
        torch.save({"format_version": FORMAT_VERSION} | self._asdict() | plain, file)


def checkpoint_at(path: Path) -> Path:
    """A run's folder stands for its checkpoint."""
    return path / FILE_NAME if path.is_dir() else path


def read_checkpoint(path: Path) -> Checkpoint:
    foreign = f"{path} is damaged, or was not written by memdense train"
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
            version = stored.pop("format_version")
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(foreign) from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this memdense reads only version "
            f"{FORMAT_VERSION}. Use the release that wrote it, or a later one"
        )
    try:
        stored["settings"] = Settings(**stored["settings"])
        stored["preprocessing"] = Preprocessing(**stored["preprocessing"])
        return Checkpoint(**stored)
    except (KeyError, TypeError) as error:
        raise ValueError(foreign) from error
