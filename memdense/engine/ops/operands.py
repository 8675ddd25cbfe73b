"""What the ops take and fill, other than plain tensors."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .sync_group import SyncGroup

# A 16-bit gradient already lies on the grid it would be rounded to, and BatchNorm's correction is
# usually under half a step of that grid, so rounding would drop the correction from every element.
# Stored times this factor and divided by it later, the gradient falls between grid points, and the
# correction survives on average.
_DITHER = 0.618034


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that statistics and sums over data of `dtype` are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_rows(x: Tensor) -> Tensor:
    """View `x` as `[rows, channels]`. Never copies, so writes reach `x`."""
    return x.view(-1, x.shape[-1])


def row_count(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def add_wgrad(total: Tensor | None, share: Tensor | None) -> Tensor | None:
    """Add a chunk's wgrad, if it has one, to those of the chunks before it."""
    if share is None:
        return None
    return share.to(accumulator_dtype(share.dtype)) if total is None else total.add_(share)


def zero_vectors(like: Tensor) -> tuple[Tensor, Tensor]:
    """Two accumulators with an element for each channel of `like`."""
    dtype, channels = accumulator_dtype(like.dtype), like.shape[-1]
    # Padded so that both start on a 16-byte boundary: Triton compiles once per alignment.
    both = like.new_zeros(2, channels + -channels % 4, dtype=dtype)
    return both[0, :channels], both[1, :channels]


class Norm(NamedTuple):
    """A BatchNorm in one call, which computes `scale * x + shift`.

    If it uses batch stats, the vectors from `mean` on are filled by `Ops.batch_stats`.
    """

    weight: Tensor
    bias: Tensor
    eps: float
    use_batch_stats: bool
    mean: Tensor
    var: Tensor  # The biased one.
    invstd: Tensor
    scale: Tensor
    shift: Tensor
    sync: SyncGroup | None = None  # The ranks of a SyncBatchNorm.

    @property
    def channels(self) -> int:
        return self.weight.shape[0]

    def sliced(self, index: slice) -> "Norm":
        return Norm._make(field[index] if isinstance(field, Tensor) else field for field in self)


class NormGrads(NamedTuple):
    """Accumulators for the gradients of a BatchNorm's parameters."""

    weight: Tensor
    bias: Tensor

    def sliced(self, index: slice) -> "NormGrads":
        return NormGrads(self.weight[index], self.bias[index])


class BnConv(NamedTuple):
    """A norm, a ReLU and a convolution, in a backward pass."""

    norm: Norm
    norm_grads: NormGrads
    conv_weight: Tensor
    needs_wgrad: bool


class DeferredGrad(NamedTuple):
    """The gradient of some `x`, before BatchNorm's correction for its batch stats is applied.

    The true gradient is `values / dither - (offset + slope * x) / rows`. That is linear in all
    three fields, so every norm that reads `x` adds to the same ones.
    """

    values: Tensor
    offset: Tensor
    slope: Tensor

    @classmethod
    def over(cls, values: Tensor) -> Self:
        """Use `values` for storage, with a correction of zero."""
        return cls(values, *zero_vectors(values))

    @property
    def dither(self) -> float:
        return _DITHER if self.values.element_size() == 2 else 1.0

    def sliced(self, index: slice) -> "DeferredGrad":
        return DeferredGrad(self.values[..., index], self.offset[index], self.slope[index])

    def with_values(self, values: Tensor) -> "DeferredGrad":
        return DeferredGrad(values, self.offset, self.slope)
