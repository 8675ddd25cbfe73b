"""What a back end is: four ops of its own, and those that are built from them.

A back end that can do one of the latter in fewer passes overrides it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ...window import Window
from . import library
from .moments import fit_to_peers
from .operands import Norm, NormGrads, Pending, Unit, accumulator_dtype, row_count
from .slabs import Slab, cut_slabs, slab_elements


class Ops(ABC):
    name: ClassVar[str]

    @abstractmethod
    def fit_norm(
        self, norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None
    ) -> None:
        """Fill the vectors of `norm`, which reads the channels of `known` and then those of `x`.

        `x` is also written to `copy`.
        """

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
        pooled: bool = False,
        active: Tensor | None = None,
    ) -> None:
        """Take `grad` back through `activate`, adding to `norm_grads` and `pending`.

        `x` may be some of the batch's rows. Unless `accumulate` is set, `pending.values` is
        overwritten, and may be `grad` itself. `active` is what `activate` returned, if the caller
        has it and is done with it.
        """

    @abstractmethod
    def settle_gradient(self, pending: Pending, x: Tensor, out: Tensor) -> None:
        """Fill `out`, which may be `pending.values`, with the true gradient of all of `x`."""

    def fit_to_batch(
        self, norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None
    ) -> None:
        """`fit_norm` over the whole batch, of which `x` is this process's share."""
        self.fit_norm(norm, x, known, copy)
        fit_to_peers(norm, row_count(x), known.width if known else 0)

    def norm_relu_gradient(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, out: Tensor
    ) -> None:
        """Fill `out`, which may be `grad`, with the gradient of an `x` that only `norm` reads."""
        pending = Pending.over(out)
        self.norm_relu_backward(grad, x, norm, norm_grads, pending, accumulate=False)
        self.finish_gradient(pending, x, out, norm)

    def finish_gradient(self, pending: Pending, x: Tensor, out: Tensor, reader: Norm) -> None:
        """`settle_gradient` over the whole batch. `reader` uses the batch if any norm of `x` does.

        Where none does, this spares `x`, which may not be finite.
        """
        if not reader.from_batch:
            torch.mul(pending.values, 1 / pending.dither, out=out)
            return
        if reader.peers:
            sums = reader.peers.share_of_sums(row_count(x), pending.offset, pending.slope)
            pending = Pending(pending.values, *sums)
        self.settle_gradient(pending, x, out)

    def activate(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, *, pooled: bool = False
    ) -> Tensor:
        """`relu(norm(x))` as a new tensor, or if `pooled`, with every side halved."""
        out = x.new_empty(x.shape, dtype=dtype)
        self.norm_relu(x, norm, out)
        return library.average_pool(out) if pooled else out

    def norm_relu_max_pool(self, x: Tensor, norm: Norm, window: Window) -> Tensor:
        """`max_pool(relu(norm(x)))`. `x` may be overwritten."""
        self.norm_relu(x, norm, out=x)
        return library.max_pool(x, window)[0]

    def norm_relu_max_pool_gradient(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, window: Window
    ) -> Tensor:
        """The gradient of `x`, which may be overwritten."""
        # Ordered so that no more than two tensors of the size of `x` exist at a time.
        positions = library.max_pool(self.activate(x, norm, x.dtype), window)[1]
        grad = library.max_pool_backward(grad, x, positions, window)
        del positions
        self.norm_relu_gradient(grad, x, norm, norm_grads, out=grad)
        return grad

    def convolve(self, x: Tensor, filters: Tensor) -> Tensor:
        return library.convolve(x, filters)

    def conv_gradients(
        self, grad: Tensor, x: Tensor, filters: Tensor, filters_wanted: bool
    ) -> tuple[Tensor, Tensor | None]:
        return library.gradients(grad, x, filters, filters_wanted)

    def image_groups(self, x: Tensor, elements: int) -> list[slice]:
        """How to divide independent images, whose largest activation has `elements` in all."""
        return [slice(None)]

    def slabs(self, x: Tensor, filters: Tensor, *, pooled: bool) -> list[Slab]:
        return cut_slabs(x, filters, library.POOL if pooled else 1, slab_elements(x))

    def norm_relu_conv(
        self, x: Tensor, norm: Norm, filters: Tensor, *, pooled: bool = False
    ) -> Tensor:
        """`conv(relu(norm(x)))`, without ever holding all of the ReLU's output.

        `pooled` averages before the convolution, which for a 1x1 is the same as after it.
        """

        def convolved(piece: Tensor) -> Tensor:
            return self.convolve(self.activate(piece, norm, filters.dtype, pooled=pooled), filters)

        slabs = self.slabs(x, filters, pooled=pooled)
        if len(slabs) == 1:
            return convolved(x)
        positions = library.pooled_size(x.shape[1:-1]) if pooled else x.shape[1:-1]
        out = filters.new_empty(x.shape[0], *positions, filters.shape[0])
        for slab in slabs:
            out[slab.target] = convolved(x[slab.source])
        return out

    def norm_relu_conv_backward(
        self,
        grad: Tensor,
        x: Tensor,
        unit: Unit,
        pending: Pending,
        *,
        accumulate: bool = True,
        pooled: bool = False,
    ) -> Tensor | None:
        """Take `grad` back through `norm_relu_conv`, and return the filters' gradient if wanted."""
        norm, norm_grads, filters, filters_wanted = unit

        def backward(grad: Tensor, x: Tensor, pending: Pending) -> Tensor | None:
            active = self.activate(x, norm, filters.dtype, pooled=pooled)
            grad, filter_grad = self.conv_gradients(grad, active, filters, filters_wanted)
            self.norm_relu_backward(
                grad,
                x,
                norm,
                norm_grads,
                pending,
                accumulate=accumulate,
                pooled=pooled,
                active=active,
            )
            return filter_grad

        slabs = self.slabs(x, filters, pooled=pooled)
        if len(slabs) == 1:
            return backward(grad, x, pending)
        total = None
        for source, target in slabs:
            share = backward(grad[target], x[source], pending.with_values(pending.values[source]))
            if share is not None:
                total = (
                    share.to(accumulator_dtype(share.dtype)) if total is None else total.add_(share)
                )
        return total

    def bottleneck(
        self, x: Tensor, first: Norm, filters: Tensor, second: Norm, *, fit: bool, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`relu(second(z))` for `z = conv(relu(first(x)))`, and `z` itself if `keep` is set.

        `fit` says that `second` has yet to be fitted to `z`.
        """
        z = self.norm_relu_conv(x, first, filters)
        if fit:
            self.fit_to_batch(second, z)
        if keep:
            return self.activate(z, second, z.dtype), z
        self.norm_relu(z, second, out=z)
        return z, None

    def bottleneck_backward(
        self, grad: Tensor, z: Tensor, second: Unit, x: Tensor, first: Unit, pending: Pending
    ) -> Tensor | None:
        """Take `grad` back through `bottleneck`, and return the gradient of the first filters.

        `grad` may be overwritten. A caller that holds no reference to `z` lets it be freed early.
        """
        self.norm_relu_gradient(grad, z, second.norm, second.norm_grads, out=grad)
        del z
        return self.norm_relu_conv_backward(grad, x, first, pending)

    def product_variants(self) -> list["Ops"]:
        """If the 1x1 convolutions are kernels: ops that on a tiny input use each of their tiles."""
        return []

    def cast_filters(self, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """`filters` as the convolutions of these ops take them."""
        return [f if f.dtype == dtype else f.to(dtype) for f in filters]

    def match_gradients(self, grads: list[Tensor], filters: Sequence[Tensor]) -> None:
        """Replace each of `grads` by an equal tensor with the type and layout of its filters."""
        for index, (grad, like) in enumerate(zip(grads, filters, strict=True)):
            if grad.dtype != like.dtype or not library.same_layout(grad, like):
                grads[index] = torch.empty_like(like).copy_(grad)
            elif grad.stride() != like.stride():
                grads[index] = grad.as_strided(like.shape, like.stride())
