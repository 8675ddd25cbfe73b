"""The stem: convolution, BatchNorm, ReLU and any max pooling, which saves only its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from ..._utils.geometry import Window
from ..ops import aten
from ..ops.base import Ops
from ..ops.chunks import even_cuts
from .base import Gradients, Operands, SavesInput, TensorSpec, differentiable_bn

# The convolution's output may be this many times the stem's and stay below the first block's peak.
_LARGEST_CONVOLVED = 4


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


@dataclass(frozen=True)
class StemSchedule(SavesInput):
    conv: Window
    pool: Window | None  # None where the ReLU's result is wanted, as a U-Net's skip map.

    @classmethod
    def from_json(cls, *fields: Any) -> Self:
        return cls(*(window and Window(*map(tuple, window)) for window in fields))

    def results(
        self, x: TensorSpec, conv_weights: Sequence[Tensor], dtype: torch.dtype
    ) -> list[TensorSpec]:
        size = self.conv.output_size(x.shape[1:-1])
        size = self.pool.output_size(size) if self.pool else size
        return [x.like([x.shape[0], *size, conv_weights[0].shape[0]], dtype)]

    def rows(self, x: TensorSpec) -> int:
        return x.shape[0] * prod(self.conv.output_size(x.shape[1:-1]))

    def _groups(self, channels: int) -> list[slice]:
        """Output channels to run at a time. Not by the input's size, which may differ by rank."""
        if self.pool is None:
            return [slice(None)]
        return even_cuts(channels, channels * _LARGEST_CONVOLVED // prod(self.pool.stride))

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        (conv_weight,), (norm,), *_ = operands

        def pooled(group: slice) -> Tensor:
            own = norm.sliced(group)
            measured = own if own.use_batch_stats else None
            y = ops.stem_conv(x, conv_weight[group], self.conv, measured, lean=not measured)
            if self.pool:
                return ops.bn_relu_max_pool(y, own, self.pool)
            ops.bn_relu(y, own, out=y)
            return y

        return [_joined([pooled(group) for group in self._groups(norm.channels)], -1)]

    def backward(
        self,
        ops: Ops,
        grads: list[Tensor | None],
        saved: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        assert grads[0] is not None
        (conv_weight,), (norm,), *_ = operands
        (x,) = saved
        wgrads, dx = [], None
        for group in self._groups(norm.channels):
            own, own_grads = norm.sliced(group), out.norms[0].sliced(group)
            if self.pool:
                grad = ops.bn_relu_max_pool_grad(
                    aten.pack(grads[0][..., group]),
                    ops.stem_conv(x, conv_weight[group], self.conv),
                    own,
                    own_grads,
                    self.pool,
                )
            else:
                grad = grads[0].new_empty(grads[0].shape).copy_(grads[0])
                ops.bn_relu_grad(
                    grad, ops.stem_conv(x, conv_weight, self.conv), own, own_grads, grad
                )
            if out.needs_wgrad[0]:
                wgrads.append(ops.stem_wgrad(grad, x, conv_weight[group], self.conv))
            if out.needs_dx:
                like = grad.new_empty(x.shape)
                share = aten.conv_backward(grad, like, conv_weight[group], False, self.conv)[0]
                del like
                dx = share if dx is None else share.add_(dx)
            del grad
        if wgrads:
            out.wgrads[0] = _joined(wgrads, 0)
        return dx

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        (conv_weight,), (norm,), *_ = operands
        y = aten.convolve(aten.pack(x, conv_weight.dtype), conv_weight, self.conv)
        y = differentiable_bn(y, norm).relu()
        return (aten.max_pool(y, self.pool)[0] if self.pool else y,)
