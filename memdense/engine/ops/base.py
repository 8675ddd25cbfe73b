"""What a back end is: four ops of its own, and those that are built from them."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from . import library
from .operands import Moments, Norm, NormGrads, Pending
from .slabs import cut_slabs


class Ops(ABC):
    name: ClassVar[str]

    @abstractmethod
    def measure_moments(self, x: Tensor, out: Moments) -> None:
        """Fill `out` with the mean and biased variance of each channel of `x`."""

    @abstractmethod
    def norm_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """Fill `out`, which may be `x`, with `relu(norm(x))`."""

    @abstractmethod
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
        """Take `grad` back through `norm_relu`, adding to `norm_grads` and `pending`.

        `x` may be some of the batch's rows. Unless `accumulate` is set, `pending.values` is
        overwritten, and may be `grad` itself.
        """

    @abstractmethod
    def settle_gradient(self, pending: Pending, x: Tensor, mean: Tensor, out: Tensor) -> None:
        """Fill `out`, which may be `pending.values`, with the true gradient of all of `x`."""

    def norm_relu_gradient(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, out: Tensor
    ) -> None:
        """Fill `out`, which may be `grad`, with the gradient of an `x` that only `norm` reads."""
        pending = Pending.over(out)
        self.norm_relu_backward(grad, x, norm, norm_grads, pending, accumulate=False)
        self.settle_gradient(pending, x, norm.mean, out)

    def activate(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        """`relu(norm(x))` as a new tensor."""
        out = x.new_empty(x.shape, dtype=dtype)
        self.norm_relu(x, norm, out)
        return out

    def norm_relu_conv(
        self, x: Tensor, norm: Norm, filters: Tensor, *, pooled: bool = False
    ) -> Tensor:
        """`conv(relu(norm(x)))`, without ever holding all of the ReLU's output.

        `pooled` averages before the convolution, which for a 1x1 is the same as after it.
        """

        def convolved(piece: Tensor) -> Tensor:
            active = self.activate(piece, norm, filters.dtype)
            return library.convolve(library.average_pool(active) if pooled else active, filters)

        pool = library.POOL if pooled else 1
        slabs = cut_slabs(x, filters, pool)
        if len(slabs) == 1:
            return convolved(x)
        positions = (side // pool for side in x.shape[1:-1])
        out = filters.new_empty(x.shape[0], *positions, filters.shape[0])
        for slab in slabs:
            out[slab.target] = convolved(x[slab.source])
        return out

    def norm_relu_conv_backward(
        self,
        grad: Tensor,
        x: Tensor,
        norm: Norm,
        filters: Tensor,
        *,
        norm_grads: NormGrads,
        filter_grad: Tensor | None,
        pending: Pending,
        pooled: bool = False,
    ) -> None:
        """Take `grad` back through `norm_relu_conv`, adding to the three accumulators."""
        for slab in cut_slabs(x, filters, library.POOL if pooled else 1):
            piece, piece_grad = x[slab.source], grad[slab.target]
            active = self.activate(piece, norm, filters.dtype)
            conv_input = library.average_pool(active) if pooled else active
            if filter_grad is not None:
                filter_grad += library.filter_gradient(piece_grad, conv_input, filters)
            piece_grad = library.input_gradient(piece_grad, conv_input, filters)
            if pooled:
                piece_grad = library.average_pool_backward(piece_grad, active)
            del active, conv_input
            piece_pending = pending.with_values(pending.values[slab.source])
            self.norm_relu_backward(
                piece_grad, piece, norm, norm_grads, piece_pending, accumulate=True
            )
