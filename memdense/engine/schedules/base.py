"""What a schedule is: a function of tensors alone, which never touches a module.

As in the ops, activations have their channels last.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from ..ops.base import Ops
from ..ops.operands import Moments, Norm, NormGrads, zero_vectors


class NormSpec(NamedTuple):
    """A BatchNorm before its input is known. Without `running` it uses the batch's moments."""

    weight: Tensor
    bias: Tensor
    eps: float
    running: Moments | None

    def using(self, moments: Moments) -> Norm:
        return Norm(self.weight, self.bias, *moments, self.eps, from_batch=self.running is None)

    def of(self, x: Tensor, ops: Ops) -> Norm:
        """This norm as it applies to `x`."""
        if self.running:
            return self.using(self.running)
        moments = Moments(*zero_vectors(x))
        ops.measure_moments(x, moments)
        return self.using(moments)


class Forward(NamedTuple):
    """The result of a forward pass, and all that its backward pass will be given."""

    outputs: tuple[Tensor, ...]  # The first is the one that users see.
    kept: tuple[Tensor, ...]
    norms: list[Norm]
    rows: int  # How many values each batch statistic was taken over.


class Gradients(NamedTuple):
    """Zeroed accumulators for a backward pass. A frozen filter has none."""

    filters: list[Tensor | None]
    norms: list[NormGrads]
    norms_wanted: list[bool]
    input_wanted: bool

    def wanted_up_to(self, index: int) -> bool:
        """Whether the input, or a norm or filter at or before `index`, is being trained."""
        return (
            self.input_wanted
            or any(self.norms_wanted[: index + 1])
            or any(grad is not None for grad in self.filters[: index + 1])
        )


class Schedule(Protocol):
    def forward(
        self, ops: Ops, x: Tensor, filters: Sequence[Tensor], specs: Sequence[NormSpec]
    ) -> Forward: ...

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        filters: Sequence[Tensor],
        norms: Sequence[Norm],
        out: Gradients,
    ) -> Tensor | None:
        """Add to `out` and return the input's gradient. `grads` and `kept` are not written to."""

    def source(self, kept: Sequence[Tensor]) -> Tensor:
        """The input of the forward pass, found again in what it kept."""

    def differentiable(
        self, x: Tensor, kept: Sequence[Tensor], filters: Sequence[Tensor], norms: Sequence[Norm]
    ) -> tuple[Tensor, ...]:
        """The same outputs from ordinary operators, for derivatives that `backward` cannot give."""


def differentiable_norm_relu(x: Tensor, norm: Norm) -> Tensor:
    mean, var = (None, None) if norm.from_batch else (norm.mean, norm.var)
    weight, bias = norm.weight.to(norm.mean.dtype), norm.bias.to(norm.mean.dtype)
    # On a CPU the channels-last kernel is less accurate than the one the plain model would use.
    x = x.movedim(-1, 1).contiguous()
    normed = F.batch_norm(x, mean, var, weight, bias, norm.from_batch, 0.0, norm.eps)
    return normed.relu().movedim(1, -1)
