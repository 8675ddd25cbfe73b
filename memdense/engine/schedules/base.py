"""What a schedule is: a frozen dataclass of settings, with functions that touch no module.

Activations have their channels last, `[batch, *positions, channels]`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.base import Ops
from ..ops.operands import BnConv, Norm, NormGrads, accumulator_dtype


class TensorSpec(NamedTuple):
    """The shape, type and device of an activation that may not exist yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def like(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "TensorSpec":
        return TensorSpec(tuple(shape), dtype or self.dtype, self.device)

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


def spec_of(x: Tensor) -> TensorSpec:
    return TensorSpec(tuple(x.shape), x.dtype, x.device)


class Operands(NamedTuple):
    """What forward and backward are both given. The conv weights are in the type to compute in."""

    conv_weights: Sequence[Tensor]
    norms: Sequence[Norm]
    masks: Sequence[Tensor]  # Dropout's.
    conv_biases: Mapping[int, Tensor]  # Those that the schedule adds, by their convolutions.

    def add_bias(self, y: Tensor, conv: int) -> Tensor:
        """In place, to the result of that convolution."""
        return y.add_(self.conv_biases[conv]) if conv in self.conv_biases else y


class Gradients(NamedTuple):
    """What a backward pass is asked for. It fills `wgrads`, and adds to the zeroed `norms`."""

    wgrads: list[Tensor | None]
    needs_wgrad: Sequence[bool]
    norms: list[NormGrads]
    needs_norm_grads: Sequence[bool]
    needs_dx: bool
    conv_biases: dict[int, Tensor]  # It fills this too.

    def sum_for_bias(self, grad: Tensor, conv: int, operands: Operands) -> None:
        """`grad` is that of the convolution's result."""
        if conv in operands.conv_biases:
            axes = tuple(range(grad.dim() - 1))
            self.conv_biases[conv] = grad.sum(axes, dtype=accumulator_dtype(grad.dtype))

    def bn_convs(self, operands: Operands) -> list[BnConv]:
        return list(
            map(BnConv, operands.norms, self.norms, operands.conv_weights, self.needs_wgrad)
        )

    def first_needed(self) -> int:
        """The index of the first norm or convolution that backward has to reach."""
        if self.needs_dx:
            return 0
        pairs = zip(self.needs_norm_grads, self.needs_wgrad, strict=True)
        return [any(pair) for pair in pairs].index(True)


class Schedule(Protocol):
    @classmethod
    def from_json(cls, *fields: Any) -> Self:
        """Build it from its fields in order, with lists where they held tuples."""

    @property
    def outputs(self) -> int:
        """How many of the results are differentiable. The first is the one that users see."""

    def results(
        self, x: TensorSpec, conv_weights: Sequence[Tensor], dtype: torch.dtype
    ) -> list[TensorSpec]:
        """What `forward` returns when it computes in `dtype`."""

    def rows(self, x: TensorSpec) -> int:
        """How many values each channel's batch stats are taken over."""

    def empty_masks(self, x: TensorSpec) -> list[Tensor]:
        """Room for dropout's masks."""

    def draw_masks(self, masks: list[Tensor]) -> list[Tensor]:
        """Fill `masks` for one call, and return them."""

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        """New, contiguous results. It also fills in the norms' batch stats."""

    def to_save(self, x: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """The activations that `backward` needs."""

    def backward(
        self,
        ops: Ops,
        grads: list[Tensor | None],
        saved: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        """Fill `out` and return the input's gradient.

        No tensor of `grads` or `saved` is written to, unless a block `owns_grad`, but `grads` may
        be emptied to free memory.
        """

    def saved_input(self, saved: Sequence[Tensor]) -> Tensor:
        """The input of the forward pass, found again among the saved activations."""

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        """The same outputs from ordinary operators, for derivatives that `backward` cannot give."""


class SavesInput:
    """A base for schedules with one result and no dropout, which recompute from their input."""

    outputs = 1

    @classmethod
    def from_json(cls, *fields: Any) -> Self:
        return cls(*fields)

    def empty_masks(self, x: TensorSpec) -> list[Tensor]:
        return []

    def draw_masks(self, masks: list[Tensor]) -> list[Tensor]:
        return masks

    def to_save(self, x: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x]

    def saved_input(self, saved: Sequence[Tensor]) -> Tensor:
        return saved[0]


def differentiable_bn(x: Tensor, norm: Norm) -> Tensor:
    weight, bias = norm.weight.to(norm.mean.dtype), norm.bias.to(norm.mean.dtype)
    if norm.use_batch_stats and norm.sync:
        rows = x.flatten(0, -2).to(norm.mean.dtype)
        count = norm.sync.total(rows.new_full((), len(rows)))
        centred = rows - norm.sync.total(rows.sum(0)) / count
        batch_var = norm.sync.total(centred.square().sum(0)) / count
        return (centred * (batch_var + norm.eps).rsqrt() * weight + bias).to(x.dtype).view(x.shape)
    mean, var = (None, None) if norm.use_batch_stats else (norm.mean, norm.var)
    # On a CPU the channels-last kernel is less accurate than the one the plain model would use.
    x = x.movedim(-1, 1).contiguous()
    normed = F.batch_norm(x, mean, var, weight, bias, norm.use_batch_stats, 0.0, norm.eps)
    return normed.movedim(1, -1)
