"""Convolutions and pooling on channels-last tensors, through ATen (so cuDNN or oneDNN)."""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._utils.geometry import Window
from .operands import accumulator_dtype

_aten = torch.ops.aten

# The side, which is also the stride, of a transition's average pooling along each axis. Empty
# where there is no pooling.
Pool = tuple[int, ...]


def pooled_size(sides: Sequence[int], pool: Pool) -> list[int]:
    return [side // step for side, step in zip(sides, pool, strict=True)] if pool else list(sides)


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


def _channels_first(x: Tensor) -> Tensor:
    """A signal becomes an image of height 1: torch would copy it otherwise."""
    return _as_image(x.movedim(-1, 1))


def _as_image(x: Tensor) -> Tensor:
    return x.unsqueeze(2) if x.dim() == 3 else x


def _channels_last(y: Tensor, like: Tensor) -> Tensor:
    return (y.squeeze(2) if like.dim() == 3 else y).movedim(1, -1).contiguous()


def _over_images(window: Window) -> Window:
    if len(window.size) > 1:
        return window
    return Window(
        (1, *window.size), (1, *window.stride), (0, *window.padding), (1, *window.dilation)
    )


def _steps(conv_weight: Tensor, window: Window | None) -> Sequence[Sequence[int]]:
    """Stride, padding and dilation. Without a window, those that keep the input's size."""
    if window:
        return _over_images(window)[1:]
    return (1,), [side // 2 for side in conv_weight.shape[2:]], (1,)


def convolve(x: Tensor, conv_weight: Tensor, window: Window | None = None) -> Tensor:
    # A 1x1 is a GEMM, but as a convolution it follows the plain model's TF32 switch.
    conv_weight = _as_image(conv_weight)
    stride, padding, dilation = _steps(conv_weight, window)
    return _channels_last(
        torch.convolution(
            _channels_first(x), conv_weight, None, stride, padding, dilation, False, (0,), 1
        ),
        x,
    )


def _convolve_backward(
    grad: Tensor, x: Tensor, conv_weight: Tensor, window: Window | None, wanted: tuple[bool, bool]
) -> tuple[Tensor, Tensor]:
    conv_weight = _as_image(conv_weight)
    steps = _steps(conv_weight, window)
    dgrad, wgrad, _ = _aten.convolution_backward.default(
        _channels_first(grad),
        _channels_first(x),
        conv_weight,
        None,
        *steps,
        False,
        (0,),
        1,
        (*wanted, False),
    )
    return dgrad, wgrad.squeeze(2) if wanted[1] and x.dim() == 3 else wgrad


def conv_backward(
    grad: Tensor, x: Tensor, conv_weight: Tensor, needs_wgrad: bool, window: Window | None = None
) -> tuple[Tensor, Tensor | None]:
    """dgrad, and wgrad if it is needed. dgrad needs only the shape of `x`."""
    dgrad, wgrad = _convolve_backward(grad, x, conv_weight, window, (True, needs_wgrad))
    return _channels_last(dgrad, x), wgrad if needs_wgrad else None


def conv_wgrad(
    grad: Tensor, x: Tensor, conv_weight: Tensor, window: Window | None = None
) -> Tensor:
    return _convolve_backward(grad, x, conv_weight, window, (False, True))[1]


def _taps(x: Tensor, pool: Pool) -> list[Tensor]:
    """A view for each place in the pooling's window. An odd side loses its last position."""
    pairs = zip(pooled_size(x.shape[1:-1], pool), pool, strict=True)
    axes = [[slice(start, side * step, step) for start in range(step)] for side, step in pairs]
    return [x[:, *tap] for tap in product(*axes)]


def average_pool(x: Tensor, pool: Pool) -> Tensor:
    if x.dim() == 4:
        return _channels_last(F.avg_pool2d(_channels_first(x), pool), x)
    # torch's 3-D pooling would copy the channels to the front, and takes no 16-bit CPU tensors.
    taps = _taps(x, pool)
    total = x.new_zeros(taps[0].shape, dtype=accumulator_dtype(x.dtype))
    for tap in taps:
        total.add_(tap, alpha=1 / len(taps))
    return total.to(x.dtype)


def average_pool_backward(grad: Tensor, shape: Sequence[int], pool: Pool) -> Tensor:
    out = grad.new_empty(shape)
    if out.dim() == 4:
        steps = (pool, pool, [0, 0], False, True, None)
        return _channels_last(
            _aten.avg_pool2d_backward(_channels_first(grad), _channels_first(out), *steps), out
        )
    taps = _taps(out.zero_(), pool)
    for tap in taps:
        torch.div(grad, len(taps), out=tap)
    return out


def max_pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The maxima, and their positions in the form that `max_pool_backward` takes."""
    pool = _aten.max_pool3d_with_indices if x.dim() == 5 else _aten.max_pool2d_with_indices
    maxima, positions = pool(_channels_first(x), *_over_images(window))
    return _channels_last(maxima, x), positions


def max_pool_backward(grad: Tensor, like: Tensor, positions: Tensor, window: Window) -> Tensor:
    backward = _aten.max_pool2d_with_indices_backward
    if like.dim() == 5:
        backward = _aten.max_pool3d_with_indices_backward
    spread = backward(
        _channels_first(grad), _channels_first(like), *_over_images(window), False, positions
    )
    return _channels_last(spread, like)
