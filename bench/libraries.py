"""Other libraries' DenseNets, each beside the best that its library or a user can do for memory."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import timm
import torchvision
from monai.networks.nets.densenet import DenseNet121 as MonaiDenseNet121
from torch import nn

from .contenders import checkpoint_by_hand

with warnings.catch_warnings():  # It silences every warning as it is imported.
    from torchxrayvision.models import DenseNet as XrayDenseNet


class Library(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    checkpoint: Callable[[Any], object] | None  # It changes the model.
    target_mb: float | None = None
    target_ratio: float | None = None  # Of the converted model's time to the original's.

    @property
    def label(self) -> str:
        batch, _, *size = self.shape
        return f"{self.name}, {'x'.join(map(str, size))}, batch {batch}"


def _memory_efficient(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "memory_efficient"):
            module.memory_efficient = True  # type: ignore[assignment]


def _timms_checkpointing(model: Any) -> None:
    model.set_grad_checkpointing()


def _monai(dims: int, **options: Any) -> Callable[[], nn.Module]:
    return partial(MonaiDenseNet121, spatial_dims=dims, in_channels=1, out_channels=2, **options)


_RGB, _GREY = (16, 3, 224, 224), (16, 1, 224, 224)
# A quarter of the peak of torchvision's `memory_efficient=True` on as many images.
_QUARTER = 254

LIBRARIES = [
    Library("torchvision", torchvision.models.densenet121, _RGB, _memory_efficient, _QUARTER),
    Library(
        "timm", partial(timm.create_model, "densenet121"), _RGB, _timms_checkpointing, _QUARTER
    ),
    Library("MONAI", _monai(2), _GREY, checkpoint_by_hand, _QUARTER),
    Library("torchxrayvision", XrayDenseNet, _GREY, checkpoint_by_hand, _QUARTER),
    Library("MONAI", _monai(3), (8, 1, 96, 96, 96), checkpoint_by_hand, 450, 1.1),
    Library("MONAI", _monai(3), (1, 1, 72, 200, 168), checkpoint_by_hand),
    Library("MONAI", _monai(3), (2, 1, 32, 32, 32), checkpoint_by_hand),
    *(
        Library("MONAI, InstanceNorm", _monai(3, norm="instance"), shape, checkpoint_by_hand)
        for shape in ((1, 1, 96, 96, 96), (2, 1, 96, 96, 96))
    ),
    Library("MONAI", _monai(1), (32, 1, 5000), checkpoint_by_hand),
    Library(
        "timm, deep stem and blur pool",
        partial(timm.create_model, "densenetblur121d"),
        _RGB,
        _timms_checkpointing,
    ),
]
