"""A transition that is called on its own. It saves only its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from ..ops import aten
from ..ops.base import Ops
from ..ops.operands import DeferredGrad
from .base import Gradients, Operands, SavesInput, TensorSpec, differentiable_bn


@dataclass(frozen=True)
class TransitionSchedule(SavesInput):
    pool: aten.Pool

    @classmethod
    def from_json(cls, *fields: Any) -> Self:
        return cls(*map(tuple, fields))

    def results(
        self, x: TensorSpec, conv_weights: Sequence[Tensor], dtype: torch.dtype
    ) -> list[TensorSpec]:
        images, *size, _ = x.shape
        return [
            x.like([images, *aten.pooled_size(size, self.pool), conv_weights[-1].shape[0]], dtype)
        ]

    def rows(self, x: TensorSpec) -> int:
        return prod(x.shape[:-1])

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        (conv_weight,), (norm,), *_ = operands
        x = aten.pack(x)
        if norm.use_batch_stats:
            ops.batch_stats(norm, x)
        return [operands.add_bias(ops.bn_relu_conv(x, norm, conv_weight, pool=self.pool), 0)]

    def backward(
        self,
        ops: Ops,
        grads: list[Tensor | None],
        saved: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        assert grads[0] is not None
        x, (bn_conv,) = aten.pack(saved[0]), out.bn_convs(operands)
        out.sum_for_bias(grads[0], 0, operands)
        deferred = DeferredGrad.over(torch.empty_like(x))
        out.wgrads[0] = ops.bn_relu_conv_backward(
            aten.pack(grads[0]), x, bn_conv, deferred, accumulate=False, pool=self.pool
        )
        if not out.needs_dx:
            return None
        ops.finish_grad(deferred, x, deferred.values, bn_conv.norm)
        return deferred.values

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        conv_weight = operands.conv_weights[-1]
        activated = differentiable_bn(x, operands.norms[-1]).relu().to(conv_weight.dtype)
        pooled = aten.average_pool(aten.convolve(activated, conv_weight), self.pool)
        return (operands.add_bias(pooled, len(operands.conv_weights) - 1),)
