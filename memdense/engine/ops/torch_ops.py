"""The ops in plain torch: the CPU path, the fallback, and the twin of each Triton kernel.

Per-channel vectors are float32 or wider, so type promotion computes 16-bit data in float32, and
`out=` rounds it once.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .base import Ops
from .operands import Moments, Norm, NormGrads, Pending, as_rows, zero_vectors
from .slabs import even_cuts, tile_elements


def _row_tiles(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The same few rows of each tensor in turn, which bounds every temporary."""
    matrices = [as_rows(tensor) for tensor in tensors]
    rows, channels = matrices[0].shape
    for cut in even_cuts(rows, tile_elements(matrices[0]) // channels):
        yield [matrix[cut] for matrix in matrices]


def _affine(norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """`inverse_std`, and the `scale` and `shift` with which `norm(x) = scale * x + shift`."""
    inverse_std = (norm.var + norm.eps).rsqrt_()
    scale = norm.weight * inverse_std
    return inverse_std, scale, torch.addcmul(norm.bias, norm.mean, scale, value=-1)


def _scale_and_shift_in_place(x: Tensor, scale: Tensor, shift: Tensor) -> None:
    mean, var = torch.zeros_like(scale), torch.ones_like(scale)
    out = (x, scale.new_empty(0), scale.new_empty(0))
    torch.native_batch_norm(x, scale, shift, mean, var, False, 0.0, 0.0, out=out)


class TorchOps(Ops):
    name = "torch"

    def measure_moments(self, x: Tensor, out: Moments) -> None:
        # Sums are taken around the mean of a sample, since E[x^2] - E[x]^2 fails on a large mean.
        matrix = as_rows(x)
        rows = len(matrix)
        guess = matrix[:: 1 + matrix.numel() // tile_elements(x)].mean(0, dtype=out.mean.dtype)
        total, squares = zero_vectors(x)
        for (tile,) in _row_tiles(x):
            distance = tile - guess
            total += distance.sum(0)
            squares += distance.mul_(distance).sum(0)
        miss = total.div_(rows)
        torch.add(guess, miss, out=out.mean)
        torch.addcmul(squares.div_(rows), miss, miss, value=-1, out=out.var).clamp_min_(0)

    def norm_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        # A CPU promotes by making float32 copies. Its BatchNorm kernel widens as it reads.
        native = x.is_cpu and x.element_size() == 2
        _, scale, shift = _affine(norm)
        for tile, out_tile in _row_tiles(x, out):
            if native:
                _scale_and_shift_in_place(out_tile.copy_(tile), scale, shift)
            else:
                torch.addcmul(shift, tile, scale, out=out_tile)
            out_tile.relu_()

    def norm_relu_backward(
        self,
        grad: Tensor,
        x: Tensor,
        norm: Norm,
        norm_grads: NormGrads,
        pending: Pending,
        *,
        accumulate: bool,
    ) -> None:
        inverse_std, scale, shift = _affine(norm)
        stored_scale = scale * pending.dither
        bias_sum, weight_sum = zero_vectors(x)
        for tile, grad_tile, values in _row_tiles(x, grad, pending.values):
            passed = torch.addcmul(shift, tile, scale)
            torch.ops.aten.threshold_backward.grad_input(grad_tile, passed, 0, grad_input=passed)
            if accumulate:
                values.addcmul_(passed, stored_scale)
            else:
                torch.mul(passed, stored_scale, out=values)
            bias_sum += passed.sum(0)
            weight_sum += passed.mul_(tile - norm.mean).sum(0)
        weight_sum *= inverse_std
        norm_grads.bias.add_(bias_sum)
        norm_grads.weight.add_(weight_sum)
        if norm.from_batch:
            pending.offset.addcmul_(scale, bias_sum)
            pending.slope.addcmul_(scale * inverse_std, weight_sum)

    def settle_gradient(self, pending: Pending, x: Tensor, mean: Tensor, out: Tensor) -> None:
        rows = len(as_rows(x))
        offset, slope = pending.offset / -rows, pending.slope / -rows
        for tile, values, out_tile in _row_tiles(x, pending.values, out):
            correction = tile - mean
            torch.addcmul(offset, correction, slope, out=correction)
            torch.add(correction, values, alpha=1 / pending.dither, out=out_tile)
