"""The Triton ops with the 1x1 convolutions fused in too, for cards from sm_80 on."""

from dataclasses import dataclass

import torch
from torch import Tensor

import memdense_kernels as kernels

from .base import Ops
from .moments import fit_to_peers
from .operands import Norm, NormGrads, Pending, Unit, accumulator_dtype, as_rows, row_count
from .triton_ops import TritonOps, pending_rows


def _is_product(x: Tensor, filters: Tensor) -> bool:
    # A float32 buffer under autocast would need twice the tiles' room.
    return filters.shape[2:].numel() == 1 and x.dtype == filters.dtype


@dataclass(frozen=True)
class ProductOps(TritonOps):
    card: kernels.Card
    card_of = staticmethod(kernels.card_of)

    def product_variants(self) -> list[Ops]:
        return [self, ProductOps(self.card._replace(processors=1))]

    def bottleneck(
        self, x: Tensor, first: Norm, filters: Tensor, second: Norm, *, fit: bool, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        if not _is_product(x, filters):
            return super().bottleneck(x, first, filters, second, fit=fit, keep=keep)
        width, channels = filters.shape[:2]
        operands = (self.card, as_rows(x), first, filters.view(width, channels), second)
        active = x.new_empty(*x.shape[:-1], width)
        z = torch.empty_like(active) if keep else None
        z_rows, active_rows = None if z is None else as_rows(z), as_rows(active)
        # A narrow `x` is read twice for less than `z` is written and read.
        if fit and (keep or 2 * channels > 3 * width):
            z_rows = active_rows if z_rows is None else z_rows
            kernels.norm_relu_product(*operands, z=z_rows)
            fit_to_peers(second, row_count(x))
            kernels.norm_relu(z_rows, second, active_rows)
            return active, z
        if fit:
            kernels.norm_relu_product(*operands)
            fit_to_peers(second, row_count(x))
        kernels.norm_relu_product(*operands, z=z_rows, active=active_rows)
        return active, z

    def bottleneck_backward(
        self, grad: Tensor, z: Tensor, second: Unit, x: Tensor, first: Unit, pending: Pending
    ) -> Tensor | None:
        filters = first.filters
        width, channels = filters.shape[:2]
        if not (
            _is_product(x, filters) and kernels.product_backward_tile(self.card, as_rows(x), width)
        ):
            # Not through `super()`: this frame would keep `z` alive.
            self.norm_relu_gradient(grad, z, second.norm, second.norm_grads, out=grad)
            del z
            return self.norm_relu_conv_backward(grad, x, first, pending)
        filter_grad = None
        if first.filters_wanted:
            filter_grad = torch.empty_like(filters, dtype=accumulator_dtype(filters.dtype))
        grad, z = as_rows(grad), as_rows(z)
        kernels.norm_relu_backward(grad, z, second.norm, second.norm_grads)
        sums, peers = second.norm_grads, second.norm.peers
        if peers and second.norm.from_batch:
            sums = NormGrads(*peers.share_of_sums(row_count(z), *sums))
        kernels.norm_relu_product_backward(
            self.card,
            grad,
            z,
            (second.norm, sums),
            as_rows(x),
            (first.norm, first.norm_grads),
            filters.view(width, channels),
            pending=pending_rows(pending),
            filter_grad=filter_grad,
        )
        return filter_grad
