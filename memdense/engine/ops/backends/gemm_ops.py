"""The Triton ops with the convolutions fused in as GEMMs, for cards from sm_80 on."""

from dataclasses import dataclass

import torch
from torch import Tensor

import memdense_kernels as kernels

from ...._utils.geometry import Window
from ..aten import Pool
from ..base import Ops
from ..batch_stats import sync_batch_stats, sync_correction
from ..operands import BnConv, DeferredGrad, Norm, accumulator_dtype
from .folded_stem import FoldedStem
from .triton_ops import TritonOps


def _is_gemm(x: Tensor, conv_weight: Tensor) -> bool:
    # A float32 buffer under autocast would need twice the tiles' room.
    return conv_weight.shape[2:].numel() == 1 and x.dtype == conv_weight.dtype


def _empty_wgrad(bn_conv: BnConv) -> Tensor | None:
    if not bn_conv.needs_wgrad:
        return None
    conv_weight = bn_conv.conv_weight
    return torch.empty_like(conv_weight, dtype=accumulator_dtype(conv_weight.dtype))


@dataclass(frozen=True)
class GemmOps(TritonOps):
    card: kernels.Card
    card_of = staticmethod(kernels.card_of)

    def gemm_variants(self) -> list[Ops]:
        return [self, GemmOps(self.card._replace(num_sms=1))]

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
        if not _is_gemm(x, conv_weight):
            return super().bottleneck(
                x, first, conv_weight, second, compute_stats=compute_stats, keep=keep
            )
        out_channels, channels, *_ = conv_weight.shape
        operands = (self.card, x, first, conv_weight, second)
        activated = x.new_empty(*x.shape[:-1], out_channels)
        z = torch.empty_like(activated) if keep else None
        # For a narrow `x`, a second GEMM moves fewer bytes than storing `z` and reading it back.
        stores_z = compute_stats and (keep or 2 * channels > 3 * out_channels)
        stored = None if not stores_z else activated if z is None else z
        if compute_stats:
            kernels.bn_relu_gemm_stats(*operands, stored)
            sync_batch_stats(second, x)
        if stored is None:
            kernels.bn_relu_gemm(*operands, z=z, activated=activated)
        else:
            kernels.bn_relu(stored, second, activated)
        return activated, z

    def convolve_into(
        self, x: Tensor, conv_weight: Tensor, out: Tensor, norm: Norm | None, known: Norm | None
    ) -> None:
        if not (out.dtype == x.dtype and kernels.has_conv(self.card, x, conv_weight)):
            return super().convolve_into(x, conv_weight, out, norm, known)
        kernels.conv(self.card, x, conv_weight, out, norm, known)
        if norm:
            sync_batch_stats(norm, out, known)

    def overwrites_bottleneck(self, conv_weight: Tensor, dtype: torch.dtype) -> bool:
        return kernels.suits_conv_backward(self.card, conv_weight, dtype)

    def bottleneck_grad(
        self, grad: Tensor, x: Tensor, z: Tensor | None, first: BnConv, last: BnConv
    ) -> tuple[Tensor, Tensor | None]:
        norm, norm_grads, conv_weight, _ = last
        fused = kernels.has_conv_backward(self.card, grad, conv_weight)
        if not (fused and _is_gemm(x, first.conv_weight)):
            return super().bottleneck_grad(grad, x, z, first, last)
        dz, wgrad = grad.new_empty(*grad.shape[:-1], conv_weight.shape[1]), _empty_wgrad(last)
        if z is None:  # Its gradient takes its place, so the peak holds one tensor of this size.
            kernels.bn_relu_gemm(self.card, x, first.norm, first.conv_weight, norm, z=(z := dz))
        correction = kernels.bn_relu_conv_wgrad(
            self.card, grad, z, norm, norm_grads, conv_weight, wgrad
        )
        correction = sync_correction(norm, correction, z)
        kernels.bn_relu_conv_dgrad(grad, z, norm, correction, conv_weight, out=dz)
        return dz, wgrad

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
        norm, norm_grads, conv_weight, _ = bn_conv
        fused = accumulate and not pool and _is_gemm(x, conv_weight)
        if not (fused and kernels.has_gemm_backward(self.card, x, conv_weight.shape[0])):
            return super().bn_relu_conv_backward(
                grad, x, bn_conv, deferred, accumulate=accumulate, pool=pool
            )
        wgrad = _empty_wgrad(bn_conv)
        kernels.bn_relu_gemm_backward(
            self.card, grad, x, norm, norm_grads, conv_weight, deferred=deferred, wgrad=wgrad
        )
        return wgrad

    def stem_conv(
        self,
        x: Tensor,
        conv_weight: Tensor,
        window: Window,
        norm: Norm | None = None,
        *,
        lean: bool = False,
    ) -> Tensor:
        if not (stem := FoldedStem.of(self.card, x, conv_weight, window, unroll=not lean)):
            return super().stem_conv(x, conv_weight, window, norm)
        y = stem.convolve(self.card, x, conv_weight, norm)
        if norm:
            (sync_batch_stats if stem.is_2d else self.batch_stats)(norm, y)
        return y

    def stem_wgrad(self, grad: Tensor, x: Tensor, conv_weight: Tensor, window: Window) -> Tensor:
        if not (stem := FoldedStem.of(self.card, x, conv_weight, window, unroll=False)):
            return super().stem_wgrad(grad, x, conv_weight, window)
        return stem.wgrad(self.card, grad, x)
