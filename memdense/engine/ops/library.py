"""Convolutions and pooling on channels-last tensors, which every back end leaves to torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten

# Side and stride of a transition's average pooling.
POOL = 2


class Window(NamedTuple):
    """How a convolution or a pooling steps over its input, per axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def keeping_size(cls, filters: Tensor) -> "Window":
        size = tuple(filters.shape[2:])
        ones = (1,) * len(size)
        return cls(size, ones, tuple(side // 2 for side in size), ones)


def pack(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x` with no gaps in memory, copied only if it has some or is of another type."""
    packed = x.to(dtype or x.dtype, memory_format=torch.contiguous_format).contiguous()
    # An axis of length 1 may carry any stride, and torch would take a one-channel image
    # for channels-first. Going through a flat view resets the strides.
    return packed.view(-1).view(x.shape)


def _first(x: Tensor) -> Tensor:
    return x.movedim(-1, 1)


def _last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def convolve(x: Tensor, filters: Tensor, window: Window | None = None) -> Tensor:
    # A 1x1 is a matrix product, but as a convolution it follows the same TF32 switch as the plain
    # model, and on AMD processors oneDNN is much faster than MKL's `mm`.
    _, *steps = window or Window.keeping_size(filters)
    return _last(_aten.convolution(_first(x), filters, None, *steps, False, [0], 1))


def _convolve_backward(
    grad: Tensor, x: Tensor, filters: Tensor, window: Window | None, which: int
) -> Tensor:
    _, *steps = window or Window.keeping_size(filters)
    wanted = [index == which for index in range(3)]
    gradients: tuple[Tensor, ...] = _aten.convolution_backward(
        _first(grad), _first(x), filters, None, *steps, False, [0], 1, wanted
    )
    return gradients[which]


def input_gradient(
    grad: Tensor, like: Tensor, filters: Tensor, window: Window | None = None
) -> Tensor:
    """The gradient of a convolution's input. Only the shape of that input, `like`, matters."""
    return _last(_convolve_backward(grad, like, filters, window, 0))


def filter_gradient(
    grad: Tensor, x: Tensor, filters: Tensor, window: Window | None = None
) -> Tensor:
    return _convolve_backward(grad, x, filters, window, 1)


def average_pool(x: Tensor) -> Tensor:
    return _last(F.avg_pool2d(_first(x), POOL))


def average_pool_backward(grad: Tensor, like: Tensor) -> Tensor:
    size = [POOL, POOL]
    return _last(
        _aten.avg_pool2d_backward(_first(grad), _first(like), size, size, [0, 0], False, True, None)
    )


def max_pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The maxima, and their positions in the form that `max_pool_backward` takes."""
    maxima, positions = _aten.max_pool2d_with_indices(_first(x), *window)
    return _last(maxima), positions


def max_pool_backward(grad: Tensor, like: Tensor, positions: Tensor, window: Window) -> Tensor:
    return _last(
        _aten.max_pool2d_with_indices_backward(
            _first(grad), _first(like), *window, False, positions
        )
    )
