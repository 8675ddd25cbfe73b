"""The ops as Triton kernels. Importing this module imports Triton."""

from torch import Tensor

import memdense_kernels as kernels

from .base import Ops
from .operands import Moments, Norm, NormGrads, Pending, as_rows


class TritonOps(Ops):
    name = "triton"
    refusal = staticmethod(kernels.refusal)

    def measure_moments(self, x: Tensor, out: Moments) -> None:
        kernels.measure_moments(as_rows(x), out.mean, out.var)

    def norm_relu(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        kernels.norm_relu(as_rows(x), norm, as_rows(out))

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
        kernels.norm_relu_backward(
            as_rows(grad),
            as_rows(x),
            norm,
            pending.with_values(as_rows(pending.values)),
            grad_weight=norm_grads.weight,
            grad_bias=norm_grads.bias,
            from_batch=norm.from_batch,
            accumulate=accumulate,
        )

    def settle_gradient(self, pending: Pending, x: Tensor, mean: Tensor, out: Tensor) -> None:
        pending = pending.with_values(as_rows(pending.values))
        kernels.settle_gradient(pending, as_rows(x), mean, as_rows(out))
