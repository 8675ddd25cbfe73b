"""What a back end is: four ops of its own, and those that are built from them.

A back end that can do one of the latter in fewer passes overrides it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..._utils.geometry import Window
from . import aten
from .aten import Pool
from .batch_stats import fill_scale_shift, sync_batch_stats
from .chunks import Chunk, chunk_elements, cut_chunks
from .operands import BnConv, DeferredGrad, Norm, NormGrads, add_wgrad, row_count


class Ops(ABC):
    name: ClassVar[str]

    @abstractmethod
    def local_batch_stats(
        self, norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None
    ) -> None:
        """Fill the stats, scale and shift of `norm`, whose channels are `known`'s, then `x`'s.

        `known` has been measured already. `x` is also written to `copy`.
        """

    @abstractmethod
    def bn_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """Fill `out`, which may be `x`, with `relu(norm(x))`."""

    @abstractmethod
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
        """Take `grad` back through `activate`, adding to `norm_grads` and `deferred`.

        `x` may be some of the batch's rows. Unless `accumulate` is set, `deferred.values` is
        overwritten, and may be `grad` itself. `activated` is what `activate` returned, if the
        caller has it and is done with it.
        """

    @abstractmethod
    def apply_bn_correction(self, deferred: DeferredGrad, x: Tensor, out: Tensor) -> None:
        """Fill `out`, which may be `deferred.values`, with the true gradient of all of `x`."""

    def batch_stats(
        self, norm: Norm, x: Tensor, known: Norm | None = None, copy: Tensor | None = None
    ) -> None:
        """`local_batch_stats`, then merged across the ranks of a SyncBatchNorm."""
        self.local_batch_stats(norm, x, known, copy)
        sync_batch_stats(norm, x, known)

    def copy_stats(self, norm: Norm, mean: Tensor, var: Tensor) -> None:
        """Fill the stats, scale and shift of `norm` from running stats."""
        norm.mean.copy_(mean)
        norm.var.copy_(var)
        fill_scale_shift(norm)

    def bn_relu_grad(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, out: Tensor
    ) -> None:
        """Fill `out`, which may be `grad`, with the gradient of an `x` that only `norm` reads."""
        deferred = DeferredGrad.over(out)
        self.bn_relu_backward(grad, x, norm, norm_grads, deferred, accumulate=False)
        self.finish_grad(deferred, x, out, norm)

    def finish_grad(self, deferred: DeferredGrad, x: Tensor, out: Tensor, reader: Norm) -> None:
        """`apply_bn_correction`, with the correction summed across a SyncBatchNorm's ranks.

        `reader` is one of the norms that read `x`: one that uses batch stats, if any does. If none
        does, there is no correction, and `x`, which may not be finite, is not read.
        """
        if not reader.use_batch_stats:
            torch.mul(deferred.values, 1 / deferred.dither, out=out)
            return
        if reader.sync:
            sums = reader.sync.share_of_sums(row_count(x), deferred.offset, deferred.slope)
            deferred = DeferredGrad(deferred.values, *sums)
        self.apply_bn_correction(deferred, x, out)

    def activate(self, x: Tensor, norm: Norm, dtype: torch.dtype, *, pool: Pool = ()) -> Tensor:
        """`relu(norm(x))` as a new tensor, averaged over any `pool`."""
        out = x.new_empty(*x.shape, dtype=dtype)
        self.bn_relu(x, norm, out)
        return aten.average_pool(out, pool) if pool else out

    def bn_relu_max_pool(self, x: Tensor, norm: Norm, window: Window) -> Tensor:
        """`max_pool(relu(norm(x)))`. `x` may be overwritten."""
        self.bn_relu(x, norm, out=x)
        return aten.max_pool(x, window)[0]

    def bn_relu_max_pool_grad(
        self, grad: Tensor, x: Tensor, norm: Norm, norm_grads: NormGrads, window: Window
    ) -> Tensor:
        """The gradient of `x`, which may be overwritten."""

        def unpooled(images: slice) -> Tensor:
            # The ReLU's output is freed before its gradient is allocated.
            positions = aten.max_pool(self.activate(x[images], norm, x.dtype), window)[1]
            return aten.max_pool_backward(grad[images], x[images], positions, window)

        groups = self.image_groups(x, x.numel())
        if len(groups) == 1:
            dx = unpooled(groups[0])
        else:
            dx = torch.empty_like(x)
            for images in groups:
                dx[images] = unpooled(images)
        self.bn_relu_grad(dx, x, norm, norm_grads, out=dx)
        return dx

    def convolve(self, x: Tensor, conv_weight: Tensor) -> Tensor:
        return aten.convolve(x, conv_weight)

    def convolve_into(
        self, x: Tensor, conv_weight: Tensor, out: Tensor, norm: Norm | None, known: Norm | None
    ) -> None:
        """Convolve into `out`, a buffer's slice, and take its `batch_stats` for any `norm`."""
        y = aten.convolve(x, conv_weight)
        if norm:
            self.batch_stats(norm, y, known, copy=out)
        else:
            out.copy_(y)

    def conv_backward(
        self, grad: Tensor, x: Tensor, conv_weight: Tensor, needs_wgrad: bool
    ) -> tuple[Tensor, Tensor | None]:
        return aten.conv_backward(grad, x, conv_weight, needs_wgrad)

    def stem_conv(
        self,
        x: Tensor,
        conv_weight: Tensor,
        window: Window,
        norm: Norm | None = None,
        *,
        lean: bool = False,
    ) -> Tensor:
        """Convolve an `x` of any type and layout, and take the `batch_stats` of any `norm`.

        `lean` says that this may be the peak, so that memory counts for more than time.
        """
        y = aten.convolve(aten.pack(x, conv_weight.dtype), conv_weight, window)
        if norm:
            self.batch_stats(norm, y)
        return y

    def stem_wgrad(self, grad: Tensor, x: Tensor, conv_weight: Tensor, window: Window) -> Tensor:
        return aten.conv_wgrad(grad, aten.pack(x, conv_weight.dtype), conv_weight, window)

    def image_groups(self, x: Tensor, elements: int) -> list[slice]:
        """How to divide a batch so that an activation of `elements` stays in cache."""
        return [slice(None)]

    def chunks(self, x: Tensor, conv_weight: Tensor, pool: Pool) -> list[Chunk]:
        return cut_chunks(x, conv_weight, pool[0] if pool else 1, chunk_elements(x))

    def bn_relu_conv(
        self, x: Tensor, norm: Norm, conv_weight: Tensor, *, pool: Pool = ()
    ) -> Tensor:
        """`conv(relu(norm(x)))`, without ever holding all of the ReLU's output.

        `pool` averages before the convolution, which for a 1x1 is the same as after it.
        """

        def convolved(chunk: Tensor) -> Tensor:
            return self.convolve(
                self.activate(chunk, norm, conv_weight.dtype, pool=pool), conv_weight
            )

        chunks = self.chunks(x, conv_weight, pool)
        if len(chunks) == 1:
            return convolved(x)
        positions = aten.pooled_size(x.shape[1:-1], pool)
        out = conv_weight.new_empty(x.shape[0], *positions, conv_weight.shape[0])
        for chunk in chunks:
            out[chunk.target] = convolved(x[chunk.source])
        return out

    def bn_relu_conv_backward(
        self,
        grad: Tensor,
        x: Tensor,
        bn_conv: BnConv,
        deferred: DeferredGrad,
        *,
        accumulate: bool = True,
        pool: Pool = (),
    ) -> Tensor | None:
        """Take `grad` back through `bn_relu_conv`, and return wgrad if it is needed."""
        norm, norm_grads, conv_weight, needs_wgrad = bn_conv

        def backward(grad: Tensor, x: Tensor, deferred: DeferredGrad) -> Tensor | None:
            activated = self.activate(x, norm, conv_weight.dtype, pool=pool)
            grad, wgrad = self.conv_backward(grad, activated, conv_weight, needs_wgrad)
            self.bn_relu_backward(
                grad,
                x,
                norm,
                norm_grads,
                deferred,
                accumulate=accumulate,
                pool=pool,
                activated=activated,
            )
            return wgrad

        chunks = self.chunks(x, conv_weight, pool)
        if len(chunks) == 1:
            return backward(grad, x, deferred)
        total = None
        for source, target in chunks:
            share = backward(grad[target], x[source], deferred.with_values(deferred.values[source]))
            total = add_wgrad(total, share)
        return total

    def bottleneck(
        self,
        x: Tensor,
        first: Norm,
        conv_weight: Tensor,
        second: Norm,
        *,
        compute_stats: bool,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`relu(second(z))` for `z = conv(relu(first(x)))`, and `z` itself if `keep` is set.

        `compute_stats` says that `second` has yet to get its batch stats from `z`.
        """
        z = self.bn_relu_conv(x, first, conv_weight)
        if compute_stats:
            self.batch_stats(second, z)
        if keep:
            return self.activate(z, second, z.dtype), z
        self.bn_relu(z, second, out=z)
        return z, None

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
        """Take a gradient back through a layer with a bottleneck, and return both wgrads.

        It is the one item of `grads`, and is taken out so that it can be freed early. `z` is the
        bottleneck's output if that was kept. `lean` says that memory counts for more than time.
        """
        dz, wgrad = self.bottleneck_grad(grads.pop(), x, z, first, last)
        return self.bn_relu_conv_backward(dz, x, first, deferred), wgrad

    def bottleneck_grad(
        self, grad: Tensor, x: Tensor, z: Tensor | None, first: BnConv, last: BnConv
    ) -> tuple[Tensor, Tensor | None]:
        """The finished gradient of the bottleneck's output `z`, and the 3x3's wgrad."""
        conv_weight = last.conv_weight
        if z is not None:
            activated = self.activate(z, last.norm, z.dtype) if last.needs_wgrad else z
            dz, wgrad = self.conv_backward(grad, activated, conv_weight, last.needs_wgrad)
            del activated
        else:
            activated, z = self.bottleneck(
                x, first.norm, first.conv_weight, last.norm, compute_stats=False, keep=True
            )
            assert z is not None
            # This is the peak of a step, so the 3x3's input is freed before dgrad is allocated.
            wgrad = aten.conv_wgrad(grad, activated, conv_weight) if last.needs_wgrad else None
            del activated
            dz = self.conv_backward(grad, z, conv_weight, needs_wgrad=False)[0]
        self.bn_relu_grad(dz, z, last.norm, last.norm_grads, out=dz)
        return dz, wgrad

    def overwrites_bottleneck(self, conv_weight: Tensor, dtype: torch.dtype) -> bool:
        """Whether `bottleneck_grad` writes over a recomputed `z`, for a 3x3 of this shape."""
        return False

    def gemm_variants(self) -> list["Ops"]:
        """For the self-check: ops that between them use every GEMM tile on a tiny input."""
        return []

    def cast_conv_weights(self, conv_weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """`conv_weights` as the convolutions of these ops take them."""
        return [w if w.dtype == dtype else w.to(dtype) for w in conv_weights]

    def match_wgrads(self, grads: list[Tensor], conv_weights: Sequence[Tensor]) -> None:
        """Replace each of `grads` by an equal tensor with the type and layout of its weight."""
        for index, (grad, like) in enumerate(zip(grads, conv_weights, strict=True)):
            if grad.dtype == like.dtype and grad.stride() == like.stride():
                continue
            if grad.dtype != like.dtype or not aten.same_layout(grad, like):
                grads[index] = torch.empty_like(like).copy_(grad)
            else:
                grads[index] = grad.as_strided(like.shape, like.stride())
