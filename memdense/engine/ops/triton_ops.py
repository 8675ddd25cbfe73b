"""The ops as Triton kernels, beside library convolutions. Importing this imports Triton."""

from collections.abc import Sequence

import torch
from torch import Tensor

import memdense_kernels as kernels

from ...window import Window
from . import batched, library
from .base import Ops
from .operands import Norm, NormGrads, Pending, as_rows
from .slabs import Slab, cut_slabs, slab_elements

# The max-pooling kernels unroll their window.
_WIDEST_WINDOW = 4


def pending_rows(pending: Pending) -> Pending:
    return pending.with_values(as_rows(pending.values))


def _pooling(x: Tensor, window: Window) -> kernels.Pooling | None:
    """`window` over `x`, if the kernels take it: 2-D, small, square and not dilated."""
    (side, *_), (stride, *_), (padding, *_), _ = window
    square = Window((side, side), (stride, stride), (padding, padding), (1, 1))
    if window != square or side > _WIDEST_WINDOW:
        return None
    _, lines, columns, _ = x.shape
    pooled_lines, pooled_columns = window.output_size((lines, columns))
    return kernels.Pooling(lines, columns, pooled_lines, pooled_columns, side, stride, padding)


class TritonOps(Ops):
    name = "triton"
    refusal = staticmethod(kernels.refusal)

    def fit_norm(
        self, norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None
    ) -> None:
        kernels.fit_norm(norm, as_rows(x), known, None if copy is None else as_rows(copy))

    def norm_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        kernels.norm_relu(as_rows(x), norm, as_rows(out))

    def norm_relu_backward(
        self,
        grad: Tensor,
        x: Tensor,
        norm: Norm,
        norm_grads: NormGrads,
        pending: Pending,
        *,
        accumulate: bool,
        pooled: bool = False,
        active: Tensor | None = None,
    ) -> None:
        kernels.norm_relu_backward(
            as_rows(grad),
            as_rows(x),
            norm,
            norm_grads,
            pending_rows(pending),
            accumulate=accumulate,
            pooled_from=x.shape[1:-1] if pooled else None,
        )

    def settle_gradient(self, pending: Pending, x: Tensor, out: Tensor) -> None:
        kernels.settle_gradient(pending_rows(pending), as_rows(x), as_rows(out))

    def activate(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, *, pooled: bool = False
    ) -> Tensor:
        if not pooled:
            return super().activate(x, norm, dtype)
        images, *size, channels = x.shape
        out = x.new_empty((images, *library.pooled_size(size), channels), dtype=dtype)
        kernels.norm_relu(as_rows(x), norm, as_rows(out), pooled_from=tuple(size))
        return out

    def norm_relu_max_pool(self, x: Tensor, norm: Norm, window: Window) -> Tensor:
        if not (pooling := _pooling(x, window)):
            return super().norm_relu_max_pool(x, norm, window)
        out = x.new_empty(x.shape[0], pooling.pooled_lines, pooling.pooled_columns, x.shape[-1])
        kernels.norm_relu_max_pool(as_rows(x), norm, pooling, as_rows(out))
        return out

    def norm_relu_max_pool_gradient(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, window: Window
    ) -> Tensor:
        if norm.peers or not (pooling := _pooling(x, window)):
            return super().norm_relu_max_pool_gradient(grad, x, norm, norm_grads, window)
        rows = as_rows(x)
        kernels.norm_relu_max_pool_backward(as_rows(grad), rows, norm, norm_grads, pooling, rows)
        return x

    def slabs(self, x: Tensor, filters: Tensor, *, pooled: bool) -> list[Slab]:
        # These kernels pool as they read, so their temporaries are smaller by the window's area.
        pool = library.POOL if pooled else 1
        return cut_slabs(x, filters, pool, slab_elements(x) * pool ** (x.dim() - 2))

    def cast_filters(self, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        # cuDNN would reorder any other layout in every call.
        return batched.to_channels_last(filters, dtype)

    def match_gradients(self, grads: list[Tensor], filters: Sequence[Tensor]) -> None:
        grads[:] = batched.match(grads, filters)
        super().match_gradients(grads, filters)
