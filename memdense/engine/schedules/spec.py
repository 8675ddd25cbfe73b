"""A schedule with its settings, as a forward and a backward function of flat lists of tensors.

`params` is the conv weights, any conv biases, the BatchNorm weights and the BatchNorm biases.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ops.backends.select import Backend, select_ops
from ..ops.base import Ops
from ..ops.chunks import small_tiles
from ..ops.operands import NormGrads
from ..ops.sync_group import SyncGroup
from .base import Gradients, Operands, Schedule, TensorSpec, spec_of
from .block import BlockSchedule
from .norm import NormSchedule
from .stats import NormSpec, fill_from_running, norms_over, split_norms, stats_spec
from .stem import StemSchedule
from .transition import TransitionSchedule
from .variant import Variant

T = TypeVar("T")

# By the names under which they enter a compiled graph.
SCHEDULES: dict[str, type[Schedule]] = {
    kind.__name__: kind for kind in (BlockSchedule, NormSchedule, StemSchedule, TransitionSchedule)
}


class Saved(NamedTuple):
    """All the tensors that a backward pass is given."""

    activations: Sequence[Tensor]
    stats: Tensor
    params: Sequence[Tensor]
    masks: Sequence[Tensor]


class GroupSpec(NamedTuple):
    """All that a fused group is besides its tensors."""

    schedule: Schedule
    norms: tuple[NormSpec, ...]
    dtype: torch.dtype  # That of its convolutions.
    backend: Backend
    sync: SyncGroup | None
    variant: Variant = Variant()

    def ops(self, device: torch.device) -> Ops:
        return select_ops(self.backend, device, self.dtype)

    def split(self, params: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The conv weights, the BatchNorm weights and the BatchNorm biases."""
        count = len(self.norms)
        conv_weights = params[: -2 * count - len(self.variant.biases)]
        return conv_weights, params[-2 * count : -count], params[-count:]

    def conv_biases(self, params: Sequence[T]) -> Sequence[T]:
        stop = -2 * len(self.norms)
        return params[stop - len(self.variant.biases) : stop]

    def results(
        self, x: TensorSpec, params: Sequence[Tensor], needs_backward: bool
    ) -> list[TensorSpec]:
        """What `forward` returns."""
        results = self.schedule.results(x, self.split(params)[0], self.dtype)
        return [
            *(results if needs_backward else results[:1]),
            stats_spec(self.norms, self.dtype, x.device),
        ]

    def operands(self, saved: Saved, ops: Ops | None = None, inference: bool = False) -> Operands:
        """Without `ops` to cast the conv weights, autograd can follow their cast."""
        conv_weights, bn_weights, bn_biases = self.variant.arranged(*self.split(saved.params))
        stats, conv_biases = saved.stats.contiguous(), self.conv_biases(saved.params)
        norms = norms_over(stats, bn_weights, bn_biases, self.norms, inference, self.sync)
        if ops:
            conv_weights = ops.cast_conv_weights(conv_weights, self.dtype)
        else:
            conv_weights = [weight.to(self.dtype) for weight in conv_weights]
            norms = self.variant.with_bias_terms(norms, conv_biases)
        return Operands(conv_weights, norms, saved.masks, self.variant.added(conv_biases))

    def forward(
        self,
        ops: Ops,
        x: Tensor,
        params: Sequence[Tensor],
        running: Sequence[Tensor],
        masks: Sequence[Tensor],
        needs_backward: bool,
    ) -> list[Tensor]:
        """The schedule's results, and then the stats. It writes to none of its arguments.

        Unless it `needs_backward`, only the first result is made.
        `running` holds a mean and a variance for each norm in eval mode.
        """
        inference = not (needs_backward or any(norm.use_batch_stats for norm in self.norms))
        with torch.autocast(x.device.type, enabled=False):
            stats = stats_spec(self.norms, self.dtype, x.device).empty().zero_()
            operands = self.operands(Saved((), stats, params, masks), ops, inference)
            running = self.variant.arranged_running(self.norms, running, self.conv_biases(params))
            fill_from_running(ops, stats, operands.norms, running)
            if needs_backward:
                return [*self.schedule.forward(ops, x, operands), stats]
            if inference:
                return [self._infer(ops, x, operands), stats]
            with small_tiles():
                return [self.schedule.forward(ops, x, operands)[0], stats]

    def _infer(self, ops: Ops, x: Tensor, operands: Operands) -> Tensor:
        """In eval mode a few images at a time can go through all the layers, and stay in cache."""
        whole, groups = spec_of(x), [slice(None)]
        if not operands.masks:
            widest = max(norm.channels for norm in self.norms)
            groups = ops.image_groups(x, self.schedule.rows(whole) * widest)
        if len(groups) == 1:
            return self.schedule.forward(ops, x, operands)[0]
        output = self.schedule.results(whole, operands.conv_weights, self.dtype)[0].empty()
        for images in groups:
            output[images] = self.schedule.forward(ops, x[images], operands)[0]
        return output

    def backward(
        self, ops: Ops, grads: list[Tensor | None], saved: Saved, needed: Sequence[bool]
    ) -> list[Tensor]:
        """The `needed` ones among the gradients of the input and of `params`.

        A wgrad has its conv weight's type and layout. The norms' gradients have the stats' type,
        and are views of one tensor. `grads` may be emptied.
        """
        conv_weights = self.split(saved.params)[0]
        needs_wgrad, needs_dweight, needs_dbias = self.split(needed[1:])
        dweights, dbiases = (
            split_norms(row, self.norms) for row in saved.stats.new_zeros(2, saved.stats.shape[1])
        )
        needs_norm_grads = [any(pair) for pair in zip(needs_dweight, needs_dbias, strict=True)]
        needs_conv_bias = self.conv_biases(needed[1:])
        for conv, _ in compress(self.variant.biases, needs_conv_bias):
            needs_norm_grads[conv] = True  # So that backward goes as far as this convolution.
        out = Gradients(
            [None] * len(conv_weights),
            needs_wgrad,
            list(map(NormGrads, dweights, dbiases)),
            needs_norm_grads,
            needs_dx=needed[0],
            conv_biases={},
        )
        with torch.autocast(saved.stats.device.type, enabled=False):
            operands = self.operands(saved, ops)
            dx = self.schedule.backward(ops, grads, saved.activations, operands, out)
        conv_bias_grads = []
        for number, bias in compress(enumerate(self.conv_biases(saved.params)), needs_conv_bias):
            grad = self.variant.bias_grad(number, operands.norms, out.norms, out.conv_biases)
            conv_bias_grads.append(torch.zeros_like(bias) if grad is None else grad.to(bias.dtype))
        del operands
        self.variant.restore_grads(out.wgrads, out.norms)
        # No gradient reaches a transition's conv weight if only its block's buffer was used.
        wgrads = [
            torch.zeros_like(weight) if wgrad is None else wgrad
            for weight, wgrad, need in zip(conv_weights, out.wgrads, needs_wgrad, strict=True)
            if need
        ]
        del out
        ops.match_wgrads(wgrads, list(compress(conv_weights, needs_wgrad)))
        return [
            *([] if dx is None or not needed[0] else [dx]),
            *wgrads,
            *conv_bias_grads,
            *compress(dweights, needs_dweight),
            *compress(dbiases, needs_dbias),
        ]
