"""A DenseNet's `features`, which refuses a bad input before any running statistic has moved."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import get_args

import torch
from torch import Tensor, fx, nn

from ._utils.dimensions import AvgPool, BatchNorm, Conv, MaxPool
from ._utils.geometry import spelt, window_of
from ._utils.hooks import PatchChecker, is_memdenses
from ._utils.strides import downsampling_of, int_if_uniform
from .layers import Chain, DenseBlock, Transition

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LEAVES = (*get_args(Conv | MaxPool | AvgPool | BatchNorm), nn.ReLU, nn.Identity)
# By the number of spatial dimensions.
_AXES = {1: "length", 2: "height, width", 3: "height, width, depth"}
_SAMPLES = {1: "signal", 2: "image", 3: "volume"}


class Features(Chain):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            check_input(self, input)
        return self._call_children(input)


def check_input(features: Features, x: Tensor) -> None:
    """Raise if `features`, as it is now, cannot take `x`.

    Checks go only as far as modules whose behaviour is known: one that a user put in or hooked
    may accept anything.
    """
    if isinstance(x, fx.Proxy) or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return
    known = list(_known_modules(features))
    # A slice that holds only the convolution takes single images too.
    if len(known) > 1 and isinstance(known[0], Conv):
        weight = known[0].weight
        _check_shape(x, weight.shape[1] * known[0].groups, weight.dim() - 2)
        _check_type(x, weight)
        _check_size(x, features, known)


def _known_modules(features: Features) -> Iterator[nn.Module]:
    checker = PatchChecker()
    for child in features:
        if not (is_memdenses(child) or type(child) in _LEAVES) or not checker.is_unpatched(child):
            return
        for module in child if isinstance(child, Transition) else (child,):
            known = type(module) in _LEAVES or (module is child and isinstance(child, DenseBlock))
            state = vars(module)
            unusual = state.get("ceil_mode") or isinstance(state.get("padding"), str)
            if not known or unusual or not checker.is_unpatched(module):
                return
            yield module


def _check_shape(x: object, channels: int, axes: int) -> None:
    wanted = f"(batch, {channels}, {_AXES[axes]})"
    if not isinstance(x, Tensor):
        raise TypeError(
            f"the input must be a torch.Tensor of shape {wanted}, not {type(x).__name__}"
        )
    shape = tuple(x.shape)
    if x.dim() != axes + 2:
        hint = ""
        if shape[:-axes] == (channels,):
            hint = f"; for one {_SAMPLES[axes]} use x.unsqueeze(0)"
        elif x.dim() - 2 in _AXES and shape[1] == channels:
            hint = f"; for {_SAMPLES[x.dim() - 2]}s build the model with spatial_dims={x.dim() - 2}"
        raise ValueError(
            f"the input must have {axes + 2} dimensions {wanted}, "
            f"but has {x.dim()}: its shape is {shape}{hint}"
        )
    if shape[1] != channels:
        if shape[-1] == channels:
            hint = f"if channels come last, use x.permute{(0, axes + 1, *range(1, axes + 1))}"
        else:
            hint = f"build the model with in_channels={shape[1]}, or convert the {_SAMPLES[axes]}s"
        raise ValueError(
            f"the input must have {channels} channels in dimension 1, but has {shape[1]}: "
            f"its shape is {shape}; {hint}"
        )


def _check_type(x: Tensor, weight: Tensor) -> None:
    if x.device != weight.device:
        raise ValueError(
            f"the input is on {x.device} and the model on {weight.device}; "
            f"use x.to('{weight.device}') or model.to('{x.device}')"
        )
    if x.dtype == weight.dtype:
        return
    device = x.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not (autocast and x.dtype in _AUTOCAST_DTYPES and weight.dtype in _AUTOCAST_DTYPES):
        hint = "" if x.is_floating_point() else ", and normalise the pixel values"
        raise TypeError(
            f"the input's dtype is {x.dtype} and the model's is {weight.dtype}; "
            f"use x.to({weight.dtype}){hint}"
        )


def _check_size(x: Tensor, features: Features, modules: Sequence[nn.Module]) -> None:
    batch, _, *size = x.shape
    if _fits(modules, batch, size):
        return
    smallest = [_shortest_side(modules, axis, len(size)) for axis in range(len(size))]
    if not _fits(modules, 2, size):
        raise ValueError(
            f"the input's size, {spelt(size)}, is too small: the model's pooling leaves nothing "
            f"of it. The smallest size that works is {spelt(smallest)}"
            f"{_strides_hint(features, size)}"
        )
    larger = ([max(side, least) for least in smallest] for side in count(1))
    raise ValueError(
        f"a batch of one {spelt(size)} {_SAMPLES[len(size)]} is too small to train on: it leaves "
        "BatchNorm one value per channel. Use a batch of 2 or more, a size of "
        f"{spelt(next(each for each in larger if _fits(modules, 1, each)))} or more, or "
        "model.eval()"
    )


def _shortest_side(modules: Sequence[nn.Module], axis: int, axes: int) -> int:
    def size(side: int) -> list[int]:
        return [side if other == axis else 2**31 for other in range(axes)]

    return next(side for side in count(1) if _fits(modules, 2, size(side)))


def _strides_hint(features: Features, size: Sequence[int]) -> str:
    downsampling = downsampling_of(features)
    if not downsampling or min(size) < 1:
        return ""
    strides = downsampling.strides_for(size)
    if strides == downsampling.strides:  # An edit has made the input too small.
        return ""
    # A flat list could be read as one number for each axis.
    shown = strides if len(strides) == len(size) else list(map(int_if_uniform, strides))
    return f". For this size, build the model with strides={shown}"


def _fits(modules: Iterable[nn.Module], batch: int, size: list[int]) -> bool:
    for module in modules:
        if isinstance(module, Conv | MaxPool | AvgPool):
            size = window_of(module, module.kernel_size, len(size)).output_size(size)
        if min(size) < 1:
            return False
        if batch == max(size) == 1 and any(map(_uses_batch_statistics, module.modules())):
            return False
    return True


def _uses_batch_statistics(module: nn.Module) -> bool:
    return type(module) in get_args(BatchNorm) and (module.training or module.running_mean is None)
