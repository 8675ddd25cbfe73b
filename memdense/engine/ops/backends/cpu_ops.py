"""The torch ops as a CPU runs them fastest."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._utils.torch_private import onednn_linear
from .. import aten
from ..aten import Pool
from ..chunks import bottleneck_groups, even_cuts, tile_elements
from ..operands import BnConv, DeferredGrad, Norm, NormGrads, add_wgrad, as_rows, row_count
from .torch_ops import TorchOps, add_sums, relu_backward, row_tiles

_batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default
# With AVX-512, oneDNN is up to twice as fast as `mm`. Up to here its cost per call undoes that.
_FEW_ROWS = 64
# Up to here its GEMM beats its convolution, which reorders the conv weight. Each shape of that GEMM
# keeps half a megabyte of code for good, so it is not used beyond.
_MOST_ONEDNN_GEMM_ROWS = 256
# Up to here `mm` is quicker with the conv weight on the left.
_FEWEST_ROWS = 16
# Up to here the calls cost more than the arithmetic.
_SMALL_ROWS = 4096


Gemm = Literal["convolution", "mm", "onednn"]
_ROUTES: dict[str, Gemm] = {"AVX2": "mm", "AVX512": "onednn"}


def gemm_route(dtype: torch.dtype) -> Gemm:
    """The fastest way to run a 1x1 that is as exact as the plain model's convolution."""
    mkldnn: Any = torch.backends.mkldnn
    exact = {mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision} <= {"none", "ieee"}
    if not (dtype == torch.float32 and exact and mkldnn.is_available() and mkldnn.enabled):
        return "convolution"
    return _ROUTES.get(torch.backends.cpu.get_cpu_capability(), "convolution")


@dataclass(frozen=True)
class CpuOps(TorchOps):
    """16-bit data goes through torch's BatchNorm kernels, which widen as they read.

    Type promotion would make a float32 copy of every operand.
    """

    gemm: Gemm

    def image_groups(self, x: Tensor, elements: int) -> list[slice]:
        return even_cuts(x.shape[0], tile_elements(x) * x.shape[0] // elements)

    def _takes_mm(self, x: Tensor, conv_weight: Tensor) -> bool:
        few = self.gemm == "onednn" and row_count(x) <= _FEW_ROWS
        return (few or self.gemm == "mm") and _is_matrix(conv_weight)

    def convolve(self, x: Tensor, conv_weight: Tensor) -> Tensor:
        if self._takes_mm(x, conv_weight):
            return _mm(x, conv_weight.flatten(1))
        small = self.gemm == "onednn" and row_count(x) <= _MOST_ONEDNN_GEMM_ROWS
        if small and _is_matrix(conv_weight):
            return onednn_linear(x, conv_weight.flatten(1))
        return aten.convolve(x, conv_weight)

    def conv_backward(
        self, grad: Tensor, x: Tensor, conv_weight: Tensor, needs_wgrad: bool
    ) -> tuple[Tensor, Tensor | None]:
        if not self._takes_mm(x, conv_weight):
            return super().conv_backward(grad, x, conv_weight, needs_wgrad)
        wgrad = None
        if needs_wgrad:
            wgrad = torch.mm(grad.flatten(0, -2).t(), x.flatten(0, -2)).view(conv_weight.shape)
        return _mm(grad, conv_weight.flatten(1).t()), wgrad

    def layer_backward(
        self,
        grads: list[Tensor],
        x: Tensor,
        z: Tensor | None,
        first: BnConv,
        last: BnConv,
        deferred: DeferredGrad,
        *,
        lean: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        """If `lean`, only the gradient of `z` exists whole, and `z` is recomputed twice.

        The second norm's sums need all images before any image's gradient can be finished.
        """
        shape = (*x.shape[:-1], first.conv_weight.shape[0])
        groups = bottleneck_groups(shape[0], prod(shape)) if lean else []
        if not groups or last.norm.sync:
            return super().layer_backward(grads, x, z, first, last, deferred, lean=lean)

        def bottleneck(images: slice) -> Tensor:
            if z is not None:
                return z[images]
            return self.bn_relu_conv(x[images], first.norm, first.conv_weight)

        grad, dz = grads.pop(), DeferredGrad.over(first.conv_weight.new_empty(shape))
        first_wgrad = last_wgrad = None
        for images in groups:
            own = dz.with_values(dz.values[images])
            share = self.bn_relu_conv_backward(
                grad[images], bottleneck(images), last, own, accumulate=False
            )
            last_wgrad = add_wgrad(last_wgrad, share)
        del grad
        for images in groups:
            # The correction is divided by the rows that it is applied to.
            values, part = dz.values[images], (images.stop - images.start) / shape[0]
            own = DeferredGrad(values, dz.offset * part, dz.slope * part)
            unread = not last.norm.use_batch_stats
            self.finish_grad(own, values if unread else bottleneck(images), values, last.norm)
            own = deferred.with_values(deferred.values[images])
            share = self.bn_relu_conv_backward(values, x[images], first, own)
            first_wgrad = add_wgrad(first_wgrad, share)
        return first_wgrad, last_wgrad

    def activate(self, x: Tensor, norm: Norm, dtype: torch.dtype, *, pool: Pool = ()) -> Tensor:
        if pool or not x.dtype == dtype == norm.scale.dtype or x.numel() > tile_elements(x):
            return super().activate(x, norm, dtype, pool=pool)
        return torch.addcmul(norm.shift, x, norm.scale).relu_()

    def bn_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        if x.element_size() > 2:
            return super().bn_relu(x, norm, out)
        mean, var = torch.zeros_like(norm.scale), torch.ones_like(norm.scale)
        for tile, out_tile in row_tiles(x, out):
            rows = as_rows(out_tile.copy_(tile))
            results = (rows, mean.new_empty(0), mean.new_empty(0))
            torch.native_batch_norm(
                rows, norm.scale, norm.shift, mean, var, False, 0, 0, out=results
            )
            rows.relu_()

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
        if pool:
            grad, activated = aten.average_pool_backward(grad, x.shape, pool), None
        if x.element_size() > 2:
            return super().bn_relu_backward(
                grad, x, norm, norm_grads, deferred, accumulate=accumulate, activated=activated
            )
        settings = (norm.weight.float() * deferred.dither, norm.mean, norm.var, None, None, False)
        tiles = row_tiles(x, grad, deferred.values, x if activated is None else activated)
        for tile, grad_tile, values, masked_grad in tiles:
            if activated is None:
                masked_grad = self.activate(tile, norm, x.dtype)
            relu_backward(grad_tile, masked_grad, 0, grad_input=masked_grad)
            operands = (as_rows(masked_grad), as_rows(tile).contiguous())
            direct, *sums = _batch_norm_backward(*operands, *settings, norm.eps, (True,) * 3)
            (as_rows(values).add_ if accumulate else as_rows(values).copy_)(direct)
            add_sums(sums[0], sums[1], norm, norm_grads, deferred)

    def bn_relu_grad(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, out: Tensor
    ) -> None:
        rows = row_count(x)
        small = rows <= _SMALL_ROWS and x.numel() <= tile_elements(x) // 8
        if norm.sync or not norm.use_batch_stats or (x.element_size() == 2 and not small):
            return super().bn_relu_grad(grad, x, norm, norm_grads, out)
        weight = norm.weight if x.element_size() > 2 else norm.weight.float()
        # On a small `x` torch's kernel does it all. On tiles it can only take the two sums.
        wanted = (small, True, True)
        settings = (weight, None, None, norm.mean, norm.invstd, True, norm.eps, wanted)
        deferred = None if small else DeferredGrad.over(out)
        for tile, grad_tile, masked_grad in row_tiles(as_rows(x), as_rows(grad), as_rows(out)):
            normed = (
                self.activate(tile, norm, x.dtype)
                if x.element_size() == 2
                else torch.addcmul(norm.shift, tile, norm.scale)
            )
            relu_backward(grad_tile, normed, 0, grad_input=masked_grad)
            del normed
            result, weight_sum, bias_sum = _batch_norm_backward(
                masked_grad.contiguous(), tile.contiguous(), *settings
            )
            add_sums(weight_sum, bias_sum, norm, norm_grads, deferred)
        if deferred is None:
            masked_grad.copy_(result)
            return
        offset, slope = deferred.offset / -rows, deferred.slope / -rows
        for tile, masked_grad in row_tiles(x, out):
            torch.addcmul(
                torch.addcmul(offset, tile, slope), masked_grad, norm.scale, out=masked_grad
            )


def _is_matrix(conv_weight: Tensor) -> bool:
    return conv_weight.shape[2:].numel() == 1 and conv_weight.is_contiguous()


def _mm(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T`."""
    rows = row_count(x)
    if rows > _FEWEST_ROWS or not matrix.is_contiguous():
        return F.linear(x, matrix)
    return torch.mm(matrix, x.reshape(rows, -1).t()).t().contiguous().view(*x.shape[:-1], -1)
