"""Measure DenseNets that `convert` recognises by tracing, beside their twins, on a CPU."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import segmentation_models_pytorch as smp
import timm
import torch
from pytorchcv.model_provider import get_model
from torch import Tensor, nn

import memdense
from memdense.measure.machine import describe_machine
from memdense.measure.meters import peak_bytes, silence_profiler

from .contenders import CONVERTED, ORIGINAL, TWIN
from .results import store
from .styles import FeaturesNet, OwnForwardNet, Tiramisu
from .uses import backward, mean_of

_CPU = torch.device("cpu")
_OF_TWIN, _OF_PLAIN = 1.25, 0.5
_MOST_SECONDS = 3
_BC_100, _121, _201 = (16, 16, 16), (6, 12, 24, 16), (6, 12, 48, 32)
_CIFAR, _ENCODER_INPUT = (8, 3, 32, 32), (2, 3, 256, 256)


class Style(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    twin: Callable[[], nn.Module] | None = None  # The same shape in memdense.
    build_201: Callable[[], nn.Module] | None = None  # For timing `convert`.
    share: float | None = _OF_TWIN  # The target, as a share of the twin's peak or else of plain's.
    holds_output: bool = False


def _encoder(name: str = "densenet121") -> nn.Module:
    encoder: nn.Module = smp.encoders.get_encoder(name)
    return encoder


def _timm(name: str) -> nn.Module:
    return timm.create_model(name, features_only=True)


_bc_100, _twin_121 = (
    partial(memdense.DenseNetBC, 100),
    partial(memdense.DenseNet121, num_classes=10),
)
STYLES = [
    Style(
        "gpleiss's style, BC-100",
        partial(FeaturesNet, _BC_100, 12, lists=True),
        _CIFAR,
        _bc_100,
        partial(FeaturesNet, _201, 32, lists=True, large=True, drop_rate=0.2),
    ),
    Style(
        "bamos's style, BC-100",
        partial(OwnForwardNet, _BC_100, 12),
        _CIFAR,
        _bc_100,
        partial(OwnForwardNet, _201, 32),
    ),
    Style(
        "kuangliu's style, 121",
        partial(OwnForwardNet, _121, 32, new_first=True),
        _CIFAR,
        partial(memdense.DenseNet, num_classes=10, stem="cifar"),
        partial(OwnForwardNet, _201, 32, new_first=True),
    ),
    Style(
        "pytorchcv, 121",
        partial(get_model, "densenet121"),
        (2, 3, 224, 224),
        memdense.DenseNet121,
        partial(get_model, "densenet201"),
    ),
    Style(
        "torchreid's style, 121",
        partial(FeaturesNet, _121, 32, lists=False, large=True),
        (2, 3, 256, 128),
        _twin_121,
        partial(FeaturesNet, _201, 32, lists=False, large=True),
    ),
    Style("FC-DenseNet-103", Tiramisu, (2, 3, 96, 96), share=_OF_PLAIN),
    Style(
        "smp's encoder, 121",
        _encoder,
        _ENCODER_INPUT,
        memdense.DenseNet121,
        partial(_encoder, "densenet201"),
    ),
    Style(
        "smp's encoder, 121, with its maps held",
        _encoder,
        _ENCODER_INPUT,
        memdense.DenseNet121,
        share=None,
        holds_output=True,
    ),
    Style(
        "smp's U-Net, 121",
        partial(smp.Unet, "densenet121", encoder_weights=None),
        (8, 3, 224, 224),
        share=None,
    ),
    Style(
        "timm's `features_only`, 121",
        partial(_timm, "densenet121"),
        _ENCODER_INPUT,
        memdense.DenseNet121,
        partial(_timm, "densenet201"),
        share=None,
    ),
]


def _peak_mb(model: nn.Module, x: Tensor, holds_output: bool) -> float:
    if holds_output:
        peak = memdense.peak_memory(model, x, optimiser=None, loss=mean_of, weights_and_input=False)
    else:
        peak = peak_bytes(partial(backward, model, x), _CPU)
    return round(peak / 1e6, 1)


def _seconds_to_convert(model: nn.Module) -> float:
    """CPU time on one thread: threads that wait for each other on a busy machine would count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    start = time.process_time()
    memdense.convert(model)
    seconds = time.process_time() - start
    torch.set_num_threads(threads)
    return round(seconds, 1)


def measure(style: Style) -> dict[str, Any]:
    builders: dict[str, Callable[[], nn.Module]]
    builders = {ORIGINAL: style.build, CONVERTED: lambda: memdense.convert(style.build())}
    builders |= {TWIN: style.twin} if style.twin else {}
    x, (batch, _, height, width) = torch.randn(style.shape), style.shape
    peaks = {name: _peak_mb(build(), x, style.holds_output) for name, build in builders.items()}
    return {
        "label": f"{style.name}, {height}x{width}, batch {batch}",
        "peak_mb": peaks,
        "target_mb": style.share and round(style.share * peaks.get(TWIN, peaks[ORIGINAL]), 1),
        "convert_201_s": style.build_201 and _seconds_to_convert(style.build_201()),
    }


def main() -> None:
    silence_profiler()
    torch.manual_seed(0)
    rows, missed = [], []
    for style in STYLES:
        rows.append(row := measure(style))
        print(row, flush=True)
        if row["target_mb"] and row["peak_mb"][CONVERTED] > row["target_mb"]:
            missed.append(f"Missed: {row['label']} peaks above {row['target_mb']} MB")
        if (row["convert_201_s"] or 0) >= _MOST_SECONDS:
            missed.append(f"Missed: {style.name} takes {row['convert_201_s']} s to convert at 201")
    store("recognised", describe_machine(_CPU) | {"rows": rows})
    print(*missed or ["Every target is met."], sep="\n")


if __name__ == "__main__":
    main()
