"""A transition that is called on its own. It keeps its input, which its caller often holds too."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from ..ops import library
from ..ops.base import Ops
from ..ops.operands import Pending, Unit
from .base import Gradients, KeepsInput, Operands, Outline, differentiable_norm


@dataclass(frozen=True)
class Transition(KeepsInput):
    def results(self, x: Outline, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Outline]:
        images, *size, _ = x.shape
        return [x.like([images, *library.pooled_size(size), filters[-1].shape[0]], dtype)]

    def rows(self, x: Outline) -> int:
        return prod(x.shape[:-1])

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        (filters,), (norm,), _ = operands
        x = library.pack(x)
        if norm.from_batch:
            ops.fit_to_batch(norm, x)
        return [ops.norm_relu_conv(x, norm, filters, pooled=True)]

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        assert grads[0] is not None
        (filters,), (norm,), _ = operands
        x, unit = library.pack(kept[0]), Unit(norm, out.norms[0], filters, out.filters_wanted[0])
        pending = Pending.over(torch.empty_like(x))
        out.filters[0] = ops.norm_relu_conv_backward(
            library.pack(grads[0]), x, unit, pending, accumulate=False, pooled=True
        )
        if not out.input_wanted:
            return None
        ops.finish_gradient(pending, x, pending.values, norm)
        return pending.values

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        filters, active = operands.filters[-1], differentiable_norm(x, operands.norms[-1]).relu()
        return (library.average_pool(library.convolve(active.to(filters.dtype), filters)),)
