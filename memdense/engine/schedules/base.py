"""What a schedule is: plain data, and functions of tensors alone that never touch a module.

As in the ops, activations have their channels last.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.base import Ops
from ..ops.operands import Norm, NormGrads


class Outline(NamedTuple):
    """An activation that may not exist yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def like(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "Outline":
        return Outline(tuple(shape), dtype or self.dtype, self.device)

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


def outline_of(x: Tensor) -> Outline:
    return Outline(tuple(x.shape), x.dtype, x.device)


class Operands(NamedTuple):
    """What forward and backward are both given. The filters are in the type to compute in."""

    filters: Sequence[Tensor]
    norms: Sequence[Norm]
    masks: Sequence[Tensor]


class Gradients(NamedTuple):
    """What a backward pass is asked for. It fills `filters`, and adds to the zeroed `norms`."""

    filters: list[Tensor | None]
    filters_wanted: Sequence[bool]
    norms: list[NormGrads]
    norms_wanted: Sequence[bool]
    input_wanted: bool

    def first_wanted(self) -> int:
        """The index of the first norm or filters that backward has to reach."""
        if self.input_wanted:
            return 0
        pairs = zip(self.norms_wanted, self.filters_wanted, strict=True)
        return [any(pair) for pair in pairs].index(True)


class Schedule(Protocol):
    @property
    def outputs(self) -> int:
        """How many of the results are differentiable. The first is the one that users see."""

    def results(self, x: Outline, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Outline]:
        """What `forward` returns when it computes in `dtype`."""

    def rows(self, x: Outline) -> int:
        """How many values each batch statistic is taken over."""

    def draw_masks(self, x: Outline) -> list[Tensor]:
        """Dropout's masks for one call."""

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        """New, contiguous results. It also fits the norms that use the batch."""

    def kept(self, x: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """What `backward` needs."""

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        """Fill `out` and return the input's gradient. `grads` and `kept` are not written to."""

    def source(self, kept: Sequence[Tensor]) -> Tensor:
        """The input of the forward pass, found again in what it kept."""

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        """The same outputs from ordinary operators, for derivatives that `backward` cannot give."""


class KeepsInput:
    """The part of a schedule that has one result and no dropout, and recomputes from its input."""

    outputs = 1

    def draw_masks(self, x: Outline) -> list[Tensor]:
        return []

    def kept(self, x: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x]

    def source(self, kept: Sequence[Tensor]) -> Tensor:
        return kept[0]


def differentiable_norm(x: Tensor, norm: Norm) -> Tensor:
    weight, bias = norm.weight.to(norm.mean.dtype), norm.bias.to(norm.mean.dtype)
    if norm.from_batch and norm.peers:
        rows = x.flatten(0, -2).to(norm.mean.dtype)
        count = norm.peers.total(rows.new_full((), len(rows)))
        centred = rows - norm.peers.total(rows.sum(0)) / count
        spread = norm.peers.total(centred.square().sum(0)) / count + norm.eps
        return (centred * spread.rsqrt() * weight + bias).to(x.dtype).view(x.shape)
    mean, var = (None, None) if norm.from_batch else (norm.mean, norm.var)
    # On a CPU the channels-last kernel is less accurate than the one the plain model would use.
    x = x.movedim(-1, 1).contiguous()
    normed = F.batch_norm(x, mean, var, weight, bias, norm.from_batch, 0.0, norm.eps)
    return normed.movedim(1, -1)
