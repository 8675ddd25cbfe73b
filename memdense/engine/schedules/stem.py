"""The stem: convolution, BatchNorm, ReLU and max pooling, keeping only its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from ...window import Window
from ..ops import library
from ..ops.base import Ops
from ..ops.slabs import even_cuts
from .base import Gradients, KeepsInput, Operands, Outline, differentiable_norm

# Up to this many times the stem's output, the convolution's stays below the first block's peak.
_LARGEST_CONVOLVED = 4


def _joined(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


@dataclass(frozen=True)
class Stem(KeepsInput):
    conv: Window
    pool: Window

    def results(self, x: Outline, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Outline]:
        size = self.pool.output_size(self.conv.output_size(x.shape[1:-1]))
        return [x.like([x.shape[0], *size, filters[0].shape[0]], dtype)]

    def rows(self, x: Outline) -> int:
        return x.shape[0] * prod(self.conv.output_size(x.shape[1:-1]))

    def _groups(self, width: int) -> list[slice]:
        """Channels are independent here. The input's size has no say, since peers' may differ."""
        return even_cuts(width, width * _LARGEST_CONVOLVED // prod(self.pool.stride))

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        (filters,), (norm,), _ = operands

        def pooled(group: slice) -> Tensor:
            y = library.convolve(library.pack(x, filters.dtype), filters[group], self.conv)
            own = norm.channels(group)
            if own.from_batch:
                ops.fit_to_batch(own, y)
            return ops.norm_relu_max_pool(y, own, self.pool)

        return [_joined([pooled(group) for group in self._groups(norm.width)], -1)]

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
        filter_grads, input_grad = [], None
        for group in self._groups(norm.width):
            grad = ops.norm_relu_max_pool_gradient(
                library.pack(grads[0][..., group]),
                library.convolve(x, filters[group], self.conv),
                norm.channels(group),
                out.norms[0].channels(group),
                self.pool,
            )
            if out.filters_wanted[0]:
                filter_grads.append(library.filter_gradient(grad, x, filters[group], self.conv))
            if out.input_wanted:
                share = library.gradients(grad, x, filters[group], False, self.conv)[0]
                input_grad = share if input_grad is None else share.add_(input_grad)
            del grad
        if filter_grads:
            out.filters[0] = _joined(filter_grads, 0)
        return input_grad

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        (filters,), (norm,), _ = operands
        y = library.convolve(library.pack(x, filters.dtype), filters, self.conv)
        return (library.max_pool(differentiable_norm(y, norm).relu(), self.pool)[0],)
