"""BatchNorm + ReLU alone, keeping only its input."""

from collections.abc import Sequence

from torch import Tensor

from ..ops import library
from ..ops.base import Ops
from ..ops.operands import Norm, as_rows
from .base import Forward, Gradients, NormSpec, Schedule, differentiable_norm_relu


def _addressable(x: Tensor) -> Tensor:
    """`x` where it lies if the ops can address it, as they can a buffer's slice, or else a copy."""
    if x.stride(-1) != 1:
        return library.pack(x)
    return x.reshape(-1, x.shape[-1]).view(x.shape)


class NormRelu(Schedule):
    def forward(
        self, ops: Ops, x: Tensor, filters: Sequence[Tensor], specs: Sequence[NormSpec]
    ) -> Forward:
        data = _addressable(x)
        norm = specs[0].of(data, ops)
        return Forward((ops.activate(data, norm, x.dtype),), (x,), [norm], len(as_rows(data)))

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        filters: Sequence[Tensor],
        norms: Sequence[Norm],
        out: Gradients,
    ) -> Tensor | None:
        assert grads[0] is not None
        grad, x = _addressable(grads[0]), _addressable(kept[0])
        input_grad = x.new_empty(x.shape)
        ops.norm_relu_gradient(grad, x, norms[0], out.norms[0], out=input_grad)
        return input_grad

    def source(self, kept: Sequence[Tensor]) -> Tensor:
        return kept[0]

    def differentiable(
        self, x: Tensor, kept: Sequence[Tensor], filters: Sequence[Tensor], norms: Sequence[Norm]
    ) -> tuple[Tensor, ...]:
        return (differentiable_norm_relu(x, norms[0]),)
