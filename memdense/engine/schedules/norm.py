"""A BatchNorm on its own, with or without a ReLU. It saves only its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod

import torch
from torch import Tensor

from ..ops.aten import addressable
from ..ops.base import Ops
from ..ops.operands import DeferredGrad
from .base import Gradients, Operands, SavesInput, TensorSpec, differentiable_bn


@dataclass(frozen=True)
class NormSchedule(SavesInput):
    relu: bool = True

    def results(
        self, x: TensorSpec, conv_weights: Sequence[Tensor], dtype: torch.dtype
    ) -> list[TensorSpec]:
        return [x]

    def rows(self, x: TensorSpec) -> int:
        return prod(x.shape[:-1])

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        x, (norm,) = addressable(x), operands.norms
        if norm.use_batch_stats:
            ops.batch_stats(norm, x)
        if self.relu:
            return [ops.activate(x, norm, x.dtype)]
        return [torch.addcmul(norm.shift, x, norm.scale, out=x.new_empty(x.shape))]

    def backward(
        self,
        ops: Ops,
        grads: list[Tensor | None],
        saved: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        assert grads[0] is not None
        grad, x = addressable(grads[0]), addressable(saved[0])
        dx, (norm,) = x.new_empty(x.shape), operands.norms
        if not self.relu:  # Backward reads the shift only for the ReLU's mask, so open it fully.
            norm = norm._replace(shift=torch.full_like(norm.shift, inf))
        # Not `bn_relu_grad`: on a CPU it sums rows one by one, which loses digits of a
        # gradient that global pooling has made equal across an image.
        deferred = DeferredGrad.over(dx)
        ops.bn_relu_backward(grad, x, norm, out.norms[0], deferred, accumulate=False)
        ops.finish_grad(deferred, x, dx, norm)
        return dx

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        normed = differentiable_bn(x, operands.norms[0])
        return (normed.relu() if self.relu else normed,)
