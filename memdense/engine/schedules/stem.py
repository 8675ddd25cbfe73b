"""The stem: convolution, BatchNorm, ReLU and max pooling, keeping only its input."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...window import Window
from ..ops import library
from ..ops.base import Ops
from .base import Gradients, KeepsInput, Operands, Outline, differentiable_norm_relu


@dataclass(frozen=True)
class Stem(KeepsInput):
    conv: Window
    pool: Window

    def results(self, x: Outline, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Outline]:
        size = self.pool.output_size(self.conv.output_size(x.shape[1:-1]))
        return [x.like([x.shape[0], *size, filters[0].shape[0]], dtype)]

    def rows(self, x: Outline) -> int:
        lines, columns = self.conv.output_size(x.shape[1:-1])
        return x.shape[0] * lines * columns

    def _convolve(self, x: Tensor, filters: Tensor) -> Tensor:
        return library.convolve(library.pack(x, filters.dtype), filters, self.conv)

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        (filters,), (norm,), _ = operands
        y = self._convolve(x, filters)
        if norm.from_batch:
            ops.fit_norm(norm, y)
        return [ops.norm_relu_max_pool(y, norm, self.pool)]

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
        x = library.pack(kept[0], filters.dtype)
        grad = ops.norm_relu_max_pool_gradient(
            library.pack(grads[0]), self._convolve(x, filters), norm, out.norms[0], self.pool
        )
        if out.filters_wanted[0]:
            out.filters[0] = library.filter_gradient(grad, x, filters, self.conv)
        return (
            library.gradients(grad, x, filters, False, self.conv)[0] if out.input_wanted else None
        )

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        (filters,), (norm,), _ = operands
        active = differentiable_norm_relu(self._convolve(x, filters), norm)
        return (library.max_pool(active, self.pool)[0],)
