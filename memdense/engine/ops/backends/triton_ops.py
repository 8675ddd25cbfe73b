"""The ops as Triton kernels, beside cuDNN's convolutions. Importing this imports Triton."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

import memdense_kernels as kernels

from ...._utils.geometry import Window
from .. import aten
from ..aten import Pool
from ..base import Ops
from ..batch_stats import sync_correction
from ..chunks import Chunk, chunk_elements, cut_chunks
from ..operands import DeferredGrad, Norm, NormGrads
from . import weight_casts

# The max-pooling kernels unroll their window and their stride.
_WIDEST_WINDOW = 4


def _pooling(x: Tensor, window: Window) -> kernels.Pooling | None:
    """`window` over `x`, if the kernels take it: 2-D, small, square and not dilated."""
    (side, *_), (stride, *_), (padding, *_), _ = window
    square = Window((side, side), (stride, stride), (padding, padding), (1, 1))
    if window != square or max(side, stride) > _WIDEST_WINDOW:
        return None
    _, H, W, _ = x.shape
    H_out, W_out = window.output_size((H, W))
    return kernels.Pooling(H, W, H_out, W_out, side, stride, padding)


class TritonOps(Ops):
    name = "triton"
    refusal = staticmethod(kernels.refusal)

    def local_batch_stats(
        self, norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None
    ) -> None:
        kernels.batch_stats(norm, x, known, copy)

    def copy_stats(self, norm: Norm, mean: Tensor, var: Tensor) -> None:
        kernels.copy_stats(norm, mean, var)

    def bn_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        kernels.bn_relu(x, norm, out)

    def bn_relu_backward(
        self,
        grad: Tensor,
        x: Tensor,
        norm: Norm,
        norm_grads: NormGrads,
        deferred: DeferredGrad,
        *,
        accumulate: bool,
        pool: Pool = (),
        activated: Tensor | None = None,
    ) -> None:
        kernels.bn_relu_backward(
            grad,
            x,
            norm,
            norm_grads,
            deferred,
            accumulate=accumulate,
            pool=pool,
        )

    def bn_relu_grad(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, out: Tensor
    ) -> None:
        correction = kernels.bn_relu_sums(grad, x, norm, norm_grads)
        kernels.bn_relu_grad(grad, x, norm, sync_correction(norm, correction, x), out)

    def apply_bn_correction(self, deferred: DeferredGrad, x: Tensor, out: Tensor) -> None:
        kernels.apply_bn_correction(deferred, x, out)

    def activate(self, x: Tensor, norm: Norm, dtype: torch.dtype, *, pool: Pool = ()) -> Tensor:
        if not pool:
            return super().activate(x, norm, dtype)
        images, *size, channels = x.shape
        out = x.new_empty((images, *aten.pooled_size(size, pool), channels), dtype=dtype)
        kernels.bn_relu(x, norm, out, pool=pool)
        return out

    def bn_relu_max_pool(self, x: Tensor, norm: Norm, window: Window) -> Tensor:
        if not (pooling := _pooling(x, window)):
            return super().bn_relu_max_pool(x, norm, window)
        out = x.new_empty(x.shape[0], pooling.H_out, pooling.W_out, x.shape[-1])
        kernels.bn_relu_max_pool(x, norm, pooling, out)
        return out

    def bn_relu_max_pool_grad(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, window: Window
    ) -> Tensor:
        if norm.sync or not (pooling := _pooling(x, window)):
            return super().bn_relu_max_pool_grad(grad, x, norm, norm_grads, window)
        kernels.bn_relu_max_pool_backward(grad, x, norm, norm_grads, pooling, x)
        return x

    def chunks(self, x: Tensor, conv_weight: Tensor, pool: Pool) -> list[Chunk]:
        # These kernels pool as they read, so their temporaries are smaller by the window's area.
        return cut_chunks(x, conv_weight, pool[0] if pool else 1, chunk_elements(x) * prod(pool))

    def cast_conv_weights(self, conv_weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        # cuDNN would reorder any other layout in every call.
        return weight_casts.to_channels_last(conv_weights, dtype)

    def match_wgrads(self, grads: list[Tensor], conv_weights: Sequence[Tensor]) -> None:
        grads[:] = weight_casts.match(grads, conv_weights)
        super().match_wgrads(grads, conv_weights)
