"""Convolutions and pooling on channels-last tensors, through torch's own operators."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...window import Window

_aten = torch.ops.aten

# Side and stride of a transition's average pooling.
POOL = 2


def _steps(filters: Tensor, window: Window | None) -> Sequence[Sequence[int]]:
    """Stride, padding and dilation. Without a window, those that keep the input's size."""
    if window:
        return window[1:]
    _, _, lines, columns = filters.shape
    return (1, 1), (lines // 2, columns // 2), (1, 1)


def pooled_size(sides: Sequence[int]) -> list[int]:
    return [side // POOL for side in sides]


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Whether tensors of one shape order their elements alike. An axis of length 1 has no say."""
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def pack(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x` with no gaps in memory, copied only if it has some or is of another type."""
    packed = x.to(dtype or x.dtype, memory_format=torch.contiguous_format).contiguous()
    # An axis of length 1 may carry any stride, and torch would take a one-channel image
    # for channels-first. Going through a flat view resets the strides.
    return packed.view(-1).view(x.shape)


def addressable(x: Tensor) -> Tensor:
    """`x` where it lies if the ops can address it, as they can a buffer's slice, or else a copy."""
    if x.stride(-1) != 1:
        return pack(x)
    return x.reshape(-1, x.shape[-1]).view(x.shape)


def _first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def convolve(x: Tensor, filters: Tensor, window: Window | None = None) -> Tensor:
    # A 1x1 is a matrix product, but as a convolution it follows the plain model's TF32 switch.
    stride, padding, dilation = _steps(filters, window)
    return _last(
        torch.convolution(_first(x), filters, None, stride, padding, dilation, False, (0,), 1)
    )


def _convolve_backward(
    grad: Tensor, x: Tensor, filters: Tensor, window: Window | None, wanted: tuple[bool, bool]
) -> tuple[Tensor, ...]:
    steps = _steps(filters, window)
    results: tuple[Tensor, ...] = _aten.convolution_backward.default(
        _first(grad), _first(x), filters, None, *steps, False, (0,), 1, (*wanted, False)
    )
    return results


def gradients(
    grad: Tensor, x: Tensor, filters: Tensor, filters_wanted: bool, window: Window | None = None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of a convolution's input and filters. The first needs only the shape of `x`."""
    input_grad, filter_grad, _ = _convolve_backward(
        grad, x, filters, window, (True, filters_wanted)
    )
    return _last(input_grad), filter_grad if filters_wanted else None


def filter_gradient(
    grad: Tensor, x: Tensor, filters: Tensor, window: Window | None = None
) -> Tensor:
    return _convolve_backward(grad, x, filters, window, (False, True))[1]


def average_pool(x: Tensor) -> Tensor:
    return _last(F.avg_pool2d(_first(x), POOL))


def average_pool_backward(grad: Tensor, shape: Sequence[int]) -> Tensor:
    size, like = [POOL, POOL], grad.new_empty(shape)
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
