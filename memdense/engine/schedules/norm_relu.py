"""BatchNorm + ReLU alone, keeping only its input."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ..ops.base import Ops
from ..ops.library import addressable
from .base import Gradients, KeepsInput, Operands, Outline, differentiable_norm_relu


class NormRelu(KeepsInput):
    def results(self, x: Outline, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Outline]:
        return [x]

    def rows(self, x: Outline) -> int:
        return prod(x.shape[:-1])

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        x, (norm,) = addressable(x), operands.norms
        if norm.from_batch:
            ops.fit_norm(norm, x)
        return [ops.activate(x, norm, x.dtype)]

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        assert grads[0] is not None
        grad, x = addressable(grads[0]), addressable(kept[0])
        input_grad = x.new_empty(x.shape)
        ops.norm_relu_gradient(grad, x, operands.norms[0], out.norms[0], out=input_grad)
        return input_grad

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        return (differentiable_norm_relu(x, operands.norms[0]),)
