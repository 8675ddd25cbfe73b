"""The stem's convolution over a folded input, since cuDNN is slow on an image's few channels.

Folding moves the positions within one stride into the channels, which leaves a smaller window with
stride 1 and no padding. In 2-D that has a kernel of its own. In 3-D it goes to cuDNN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import memdense_kernels as kernels

from ...._utils.geometry import Window
from .. import aten
from ..operands import accumulator_dtype

_MOST_CHANNELS = 4
_SIDE = 7
# A grey volume has only 8 channels when folded, so its last axis may take in the whole window.
# On an H100 that made cuDNN's forward pass four times as fast, and its wgrad slower. It also makes
# the folded input four times as large.
_UNROLLED = 8


class FoldedStem(NamedTuple):
    """How the input and the conv weight are folded."""

    input: kernels.Folding
    weight: kernels.Folding

    @classmethod
    def of(
        cls, card: kernels.Card, x: Tensor, conv_weight: Tensor, window: Window, *, unroll: bool
    ) -> "FoldedStem | None":
        """None unless this is a usual stem, of a size that the kernels can index."""
        if not card.convolves(conv_weight.dtype):
            return None
        *_, channels = x.shape
        axes = len(window.size)
        usual = window.size == (_SIDE,) * axes and window.dilation == (1,) * axes
        strided = window.stride == (2, 2) or (axes == 3 and set(window.stride) <= {1, 2})
        indexable = max(x.numel() // channels, *x.stride()) < kernels.MOST_INT32_ROWS
        if not (usual and strided and indexable and channels <= _MOST_CHANNELS):
            return None
        unroll = unroll and (axes, channels) == (3, 1)
        span = (*window.stride[:-1], _UNROLLED) if unroll else window.stride
        taps = tuple(-(-_SIDE // each) for each in span)
        sides = zip(window.output_size(x.shape[1:-1]), taps, strict=True)
        size = tuple(side + reach - 1 for side, reach in sides)
        return cls(
            kernels.Folding(size, span, window.stride, window.padding),
            kernels.Folding(taps, span, span, (0,) * axes),
        )

    @property
    def is_2d(self) -> bool:
        return len(self.weight.size) == 2

    @property
    def _window(self) -> Window:
        ones = (1,) * len(self.weight.size)
        return Window(self.weight.size, ones, self.weight.padding, ones)

    def convolve(
        self, card: kernels.Card, x: Tensor, conv_weight: Tensor, norm: kernels.NormLike | None
    ) -> Tensor:
        """The convolution. In 2-D it also fills the local stats of any `norm`."""
        folded = kernels.fold(x, self.input, conv_weight.dtype)
        weight = kernels.fold(conv_weight.movedim(1, -1), self.weight, conv_weight.dtype)
        if not self.is_2d:
            return aten.convolve(folded, weight.movedim(-1, 1), self._window)
        size = self._window.output_size(self.input.size)
        y = folded.new_empty(x.shape[0], *size, weight.shape[0])
        kernels.stem_conv(card, folded, weight, y, norm)
        return y

    def wgrad(self, card: kernels.Card, grad: Tensor, x: Tensor) -> Tensor:
        folded = kernels.fold(x, self.input, grad.dtype)
        shape = (grad.shape[-1], *self.weight.size, folded.shape[-1])
        if self.is_2d:
            wgrad = grad.new_empty(shape, dtype=accumulator_dtype(grad.dtype))
            kernels.stem_wgrad(card, folded, grad, wgrad)
        else:  # cuDNN reads only the conv weight's shape and layout.
            like = grad.new_empty(shape).movedim(-1, 1)
            wgrad = aten.conv_wgrad(grad, folded, like, self._window).movedim(1, -1)
        return self._unfold(wgrad, x.shape[-1])

    def _unfold(self, wgrad: Tensor, channels: int) -> Tensor:
        """From `[out, *taps, span * padded channels]` to `[out, channels, 7, ...]`."""
        taps, span, *_ = self.weight
        axes = len(taps)
        interleaved = [axis for tap in range(1, axes + 1) for axis in (tap, tap + axes)]
        spread = torch.unflatten(wgrad, -1, (*span, -1))[..., :channels].permute(
            0, -1, *interleaved
        )
        sides = [each * count for each, count in zip(span, taps, strict=True)]
        whole = spread.reshape(-1, channels, *sides)
        return whole[(slice(None),) * 2 + (slice(_SIDE),) * axes].contiguous()
