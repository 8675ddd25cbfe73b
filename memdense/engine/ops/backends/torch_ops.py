"""The ops in plain torch: the fallback, the twin of each Triton kernel, and the CPU's base.

Per-channel vectors are float32 or wider, so type promotion computes 16-bit data in float32, and
`out=` rounds it once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import aten
from ..aten import Pool
from ..base import Ops
from ..batch_stats import fill_scale_shift, merge_stats
from ..chunks import even_cuts, tile_elements
from ..operands import DeferredGrad, Norm, NormGrads, as_rows, row_count

relu_backward = torch.ops.aten.threshold_backward.grad_input
# On a CPU these do two steps in one pass. Elsewhere they may not broadcast.
_squared_distance = torch.ops.aten.mse_loss.out
_twice_times_distance = torch.ops.aten.mse_loss_backward.grad_input


def row_tiles(x: Tensor, *others: Tensor) -> Sequence[Sequence[Tensor]]:
    """The same few rows of each tensor in turn, which bounds every temporary.

    Tensors that fit in one tile come back as they are, and not as matrices.
    """
    if x.numel() <= (elements := tile_elements(x)):
        return ((x, *others),)
    matrices = [as_rows(tensor) for tensor in (x, *others)]
    rows, channels = matrices[0].shape
    return [[matrix[cut] for matrix in matrices] for cut in even_cuts(rows, elements // channels)]


def _row_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(x.dim() - 1))


def _measure(x: Tensor, mean: Tensor, var: Tensor) -> None:
    """Two passes over each tile, since E[x^2] - E[x]^2 fails on a large mean."""
    tiles = row_tiles(x)
    if len(tiles) == 1:
        _measure_tile(x, mean, var)
        return
    means, variances = mean.new_empty(2, len(tiles), mean.shape[0])
    for (tile,), tile_mean, tile_var in zip(tiles, means, variances, strict=True):
        _measure_tile(tile, tile_mean, tile_var)
    # Only the last tile may be shorter than the first.
    shares = mean.new_full((len(tiles), 1), row_count(tiles[0][0]) / row_count(x))
    shares[-1].fill_(row_count(tiles[-1][0]) / row_count(x))
    merge_stats(means, variances, shares, mean, var)


def _measure_tile(tile: Tensor, mean: Tensor, var: Tensor) -> None:
    axes = _row_axes(tile)
    # Distances from the first row keep the digits that a sum of large values would lose.
    pivot = tile[(0,) * len(axes)]
    distances = tile - pivot if tile.dtype == mean.dtype else tile.to(mean.dtype).sub_(pivot)
    torch.mean(distances, axes, out=mean)
    if tile.is_cpu:
        _squared_distance(distances, mean, 0, out=distances)
    else:
        distances.sub_(mean).square_()
    torch.mean(distances, axes, out=var)
    mean += pivot


def add_sums(
    weight_sum: Tensor,
    bias_sum: Tensor,
    norm: Norm,
    norm_grads: NormGrads,
    deferred: DeferredGrad | None,
) -> None:
    """Add some rows' parameter gradients to `norm_grads`, and their correction to `deferred`."""
    norm_grads.weight.add_(weight_sum)
    norm_grads.bias.add_(bias_sum)
    if deferred and norm.use_batch_stats:
        deferred.slope.addcmul_(norm.scale, weight_sum.mul_(norm.invstd))
        deferred.offset.addcmul_(norm.scale, bias_sum.addcmul_(weight_sum, norm.mean, value=-1))


def _sums(masked_grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias. `masked_grad` is overwritten."""
    axes = _row_axes(x)
    bias_sum = masked_grad.sum(axes)
    if x.is_cpu and x.dtype == masked_grad.dtype:
        centred = (
            _twice_times_distance(masked_grad, x, norm.mean, 0, grad_input=masked_grad)
            .sum(axes)
            .mul_(0.5)
        )
    else:
        centred = masked_grad.mul_(x - norm.mean).sum(axes)
    return centred.mul_(norm.invstd), bias_sum


class TorchOps(Ops):
    name = "torch"

    def local_batch_stats(
        self, norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None
    ) -> None:
        if copy is not None:
            copy.copy_(x)
        if known:
            mean, var = norm.mean.new_empty(x.shape[-1]), norm.mean.new_empty(x.shape[-1])
            _measure(x, mean, var)
            torch.cat((known.mean, mean), out=norm.mean)
            torch.cat((known.var, var), out=norm.var)
        else:
            _measure(x, norm.mean, norm.var)
        fill_scale_shift(norm)

    def bn_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        for tile, out_tile in row_tiles(x, out):
            torch.addcmul(norm.shift, tile, norm.scale, out=out_tile).relu_()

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
        if activated is not None and activated.dtype != norm.scale.dtype:
            activated = None
        stored_scale = norm.scale if deferred.dither == 1 else norm.scale * deferred.dither
        tiles = row_tiles(x, grad, deferred.values, x if activated is None else activated)
        for tile, grad_tile, values, masked_grad in tiles:
            if activated is None:
                masked_grad = torch.addcmul(norm.shift, tile, norm.scale)
            relu_backward(grad_tile, masked_grad, 0, grad_input=masked_grad)
            if accumulate:
                values.addcmul_(masked_grad, stored_scale)
            else:
                torch.mul(masked_grad, stored_scale, out=values)
            add_sums(*_sums(masked_grad, tile, norm), norm, norm_grads, deferred)

    def apply_bn_correction(self, deferred: DeferredGrad, x: Tensor, out: Tensor) -> None:
        for tile, values, out_tile in row_tiles(x, deferred.values, out):
            correction = torch.addcmul(deferred.offset, tile, deferred.slope)
            if deferred.dither == 1:
                torch.add(values, correction, alpha=-1 / row_count(x), out=out_tile)
            else:
                out_tile.copy_(
                    correction.mul_(-1 / row_count(x)).add_(values, alpha=1 / deferred.dither)
                )
