"""A DenseNet's `features`, which refuses a bad input before any running statistic has moved."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, fx, nn

from .layers import Chain, DenseBlock, Transition
from .stock import is_stock
from .window import window_of

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_WINDOWED = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)
_SIZE_KEEPING = (nn.BatchNorm2d, nn.ReLU, nn.Identity)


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
    if len(known) > 1 and isinstance(known[0], nn.Conv2d):
        _check_shape(x, known[0].weight.shape[1] * known[0].groups)
        _check_type(x, known[0].weight)
        _check_size(x, known)


def _known_modules(features: Features) -> Iterator[nn.Module]:
    for child in features:
        for module in child if isinstance(child, Transition) else (child,):
            known = type(module) in _WINDOWED + _SIZE_KEEPING or isinstance(module, DenseBlock)
            unusual = getattr(module, "ceil_mode", False) or isinstance(
                getattr(module, "padding", 0), str
            )
            if not known or unusual or not (is_stock(child) and is_stock(module)):
                return
            yield module


def _check_shape(x: object, channels: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"the input must be a torch.Tensor of shape (batch, {channels}, height, width), "
            f"not {type(x).__name__}"
        )
    shape = tuple(x.shape)
    if x.dim() != 4:
        hint = "; for one image use x.unsqueeze(0)" if shape[:-2] == (channels,) else ""
        raise ValueError(
            f"the input must have 4 dimensions (batch, {channels}, height, width), "
            f"but has {x.dim()}: its shape is {shape}{hint}"
        )
    if shape[1] != channels:
        if shape[3] == channels:
            hint = "if channels come last, use x.permute(0, 3, 1, 2)"
        else:
            hint = f"build the model with in_channels={shape[1]}, or convert the images"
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


def _check_size(x: Tensor, modules: Sequence[nn.Module]) -> None:
    batch, _, height, width = x.shape
    if _fits(modules, batch, (height, width)):
        return
    smallest = _smallest_side(modules, batch=2)
    if min(height, width) < smallest:
        raise ValueError(
            f"the input's size, {height}x{width}, is too small: the model's pooling leaves nothing "
            f"of it. The smallest size that works is {smallest}x{smallest}"
        )
    smallest = _smallest_side(modules, batch)
    raise ValueError(
        f"a batch of one {height}x{width} image is too small to train on: it leaves BatchNorm one "
        f"value per channel. Use a batch of 2 or more, a size of {smallest}x{smallest} or more, "
        "or model.eval()"
    )


def _smallest_side(modules: Sequence[nn.Module], batch: int) -> int:
    side = 1
    while not _fits(modules, batch, (side, side)):
        side += 1
    return side


def _fits(modules: Iterable[nn.Module], batch: int, size: tuple[int, ...]) -> bool:
    for module in modules:
        if isinstance(module, _WINDOWED):
            size = tuple(window_of(module, module.kernel_size).output_size(size))
        if min(size) < 1:
            return False
        if batch == 1 and size == (1, 1) and any(map(_uses_batch_statistics, module.modules())):
            return False
    return True


def _uses_batch_statistics(module: nn.Module) -> bool:
    return type(module) is nn.BatchNorm2d and (module.training or module.running_mean is None)
