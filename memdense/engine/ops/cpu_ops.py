"""The torch ops as a CPU runs them fastest."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import library
from .operands import Norm, NormGrads, Pending, as_rows, row_count
from .slabs import even_cuts, tile_elements
from .torch_ops import TorchOps, add_sums, row_tiles, through_relu

_batch_norm_backward = torch.ops.aten.native_batch_norm_backward.default
# Up to here oneDNN's fixed cost per call outweighs what it gains on `mm`.
_FEW_ROWS = 64
# Up to here the calls cost more than the arithmetic.
_SMALL_ROWS = 4096


def has_exact_onednn() -> bool:
    """Whether oneDNN's float32 matrix product is there, and is as exact as its convolution."""
    mkldnn: Any = torch.backends.mkldnn
    exact = {mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision} <= {"none", "ieee"}
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return bool(exact and x86 and mkldnn.is_available() and mkldnn.enabled)


@dataclass(frozen=True)
class CpuOps(TorchOps):
    """16-bit data goes through torch's BatchNorm kernels, which widen as they read.

    Type promotion would make a float32 copy of every operand.
    """

    # Whether a 1x1 runs as oneDNN's matrix product, which spares reordering the filters.
    matrices: bool

    def image_groups(self, x: Tensor, elements: int) -> list[slice]:
        return even_cuts(x.shape[0], tile_elements(x) * x.shape[0] // elements)

    def convolve(self, x: Tensor, filters: Tensor) -> Tensor:
        if self.matrices and _is_matrix(filters):
            return _linear(x, filters.flatten(1))
        return library.convolve(x, filters)

    def conv_gradients(
        self, grad: Tensor, x: Tensor, filters: Tensor, filters_wanted: bool
    ) -> tuple[Tensor, Tensor | None]:
        if not (self.matrices and _is_matrix(filters)):
            return super().conv_gradients(grad, x, filters, filters_wanted)
        filter_grad = None
        if filters_wanted and row_count(x) <= _FEW_ROWS:
            filter_grad = torch.mm(grad.flatten(0, -2).t(), x.flatten(0, -2)).view(filters.shape)
        elif filters_wanted:
            filter_grad = library.filter_gradient(grad, x, filters)
        return _linear(grad, filters.flatten(1).t()), filter_grad

    def activate(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, *, pooled: bool = False
    ) -> Tensor:
        if pooled or not x.dtype == dtype == norm.scale.dtype or x.numel() > tile_elements(x):
            return super().activate(x, norm, dtype, pooled=pooled)
        return torch.addcmul(norm.shift, x, norm.scale).relu_()

    def norm_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        if x.element_size() > 2:
            return super().norm_relu(x, norm, out)
        mean, var = torch.zeros_like(norm.scale), torch.ones_like(norm.scale)
        for tile, out_tile in row_tiles(x, out):
            rows = as_rows(out_tile.copy_(tile))
            results = (rows, mean.new_empty(0), mean.new_empty(0))
            torch.native_batch_norm(
                rows, norm.scale, norm.shift, mean, var, False, 0, 0, out=results
            )
            rows.relu_()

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
        if pooled:
            grad, active = library.average_pool_backward(grad, x.shape), None
        if x.element_size() > 2:
            return super().norm_relu_backward(
                grad, x, norm, norm_grads, pending, accumulate=accumulate, active=active
            )
        settings = (norm.weight.float() * pending.dither, norm.mean, norm.var, None, None, False)
        tiles = row_tiles(x, grad, pending.values, x if active is None else active)
        for tile, grad_tile, values, passed in tiles:
            if active is None:
                passed = self.activate(tile, norm, x.dtype)
            through_relu(grad_tile, passed, 0, grad_input=passed)
            operands = (as_rows(passed), as_rows(tile).contiguous())
            direct, *sums = _batch_norm_backward(*operands, *settings, norm.eps, (True,) * 3)
            (as_rows(values).add_ if accumulate else as_rows(values).copy_)(direct)
            add_sums(sums[0], sums[1], norm, norm_grads, pending)

    def norm_relu_gradient(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, out: Tensor
    ) -> None:
        rows = row_count(x)
        small = rows <= _SMALL_ROWS and x.numel() <= tile_elements(x) // 8
        if norm.peers or not norm.from_batch or (x.element_size() == 2 and not small):
            return super().norm_relu_gradient(grad, x, norm, norm_grads, out)
        weight = norm.weight if x.element_size() > 2 else norm.weight.float()
        # On a small `x` torch's kernel does it all. On tiles it can only take the two sums.
        wanted = (small, True, True)
        settings = (weight, None, None, norm.mean, norm.inverse_std, True, norm.eps, wanted)
        pending = None if small else Pending.over(out)
        for tile, grad_tile, passed in row_tiles(as_rows(x), as_rows(grad), as_rows(out)):
            normed = (
                self.activate(tile, norm, x.dtype)
                if x.element_size() == 2
                else torch.addcmul(norm.shift, tile, norm.scale)
            )
            through_relu(grad_tile, normed, 0, grad_input=passed)
            del normed
            result, weight_sum, bias_sum = _batch_norm_backward(
                passed.contiguous(), tile.contiguous(), *settings
            )
            add_sums(weight_sum, bias_sum, norm, norm_grads, pending)
        if pending is None:
            passed.copy_(result)
            return
        offset, slope = pending.offset / -rows, pending.slope / -rows
        for tile, passed in row_tiles(x, out):
            torch.addcmul(torch.addcmul(offset, tile, slope), passed, norm.scale, out=passed)


def _is_matrix(filters: Tensor) -> bool:
    return filters.shape[2:].numel() == 1 and filters.is_contiguous()


def _linear(x: Tensor, matrix: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, matrix, None, "none", [], "")
    return result
