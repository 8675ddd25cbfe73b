"""A schedule with its settings, as a forward and a backward function of flat lists of tensors.

`parameters` are the filters, then the norms' weights, then their biases.
"""

from collections.abc import Sequence
from itertools import compress, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .ops.backends import Backend, select_ops
from .ops.base import Ops
from .ops.operands import NormGrads
from .ops.peers import Peers
from .ops.slabs import small_pieces
from .schedules.base import Gradients, Operands, Outline, Schedule, outline_of
from .statistics import NormSettings, fill_from_running, norms_over, statistics_outline

T = TypeVar("T")


class Saved(NamedTuple):
    """All the tensors that a backward pass is given."""

    kept: Sequence[Tensor]
    statistics: Tensor
    parameters: Sequence[Tensor]
    masks: Sequence[Tensor]


class Job(NamedTuple):
    schedule: Schedule
    norms: tuple[NormSettings, ...]
    dtype: torch.dtype  # That of its convolutions.
    backend: Backend
    recording: bool  # Whether a backward pass may follow.
    peers: Peers | None

    @property
    def infers(self) -> bool:
        """Whether it is a forward pass alone, with every norm in eval mode."""
        return not (self.recording or any(norm.from_batch for norm in self.norms))

    def ops(self, device: torch.device) -> Ops:
        return select_ops(self.backend, device, self.dtype)

    def split(self, parameters: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        count = len(self.norms)
        return parameters[: -2 * count], parameters[-2 * count : -count], parameters[-count:]

    def results(self, x: Outline, parameters: Sequence[Tensor]) -> list[Outline]:
        """What `forward` returns."""
        filters, weights, _ = self.split(parameters)
        results = self.schedule.results(x, filters, self.dtype)
        return [
            *(results if self.recording else results[:1]),
            statistics_outline(weights, self.dtype),
        ]

    def operands(self, saved: Saved, ops: Ops | None = None) -> Operands:
        """Without `ops` to prepare the filters, autograd can follow their cast."""
        filters, weights, biases = self.split(saved.parameters)
        statistics = saved.statistics.contiguous()
        norms = norms_over(statistics, weights, biases, self.norms, self.infers, self.peers)
        cast = ops.cast_filters(filters, self.dtype) if ops else [f.to(self.dtype) for f in filters]
        return Operands(cast, norms, saved.masks)

    def forward(
        self,
        ops: Ops,
        x: Tensor,
        parameters: Sequence[Tensor],
        running: Sequence[Tensor],
        masks: Sequence[Tensor],
    ) -> list[Tensor]:
        """The schedule's results, only the first unless `recording`, and then the statistics.

        It writes to none of its arguments.
        """
        with torch.autocast(x.device.type, enabled=False):
            statistics = statistics_outline(self.split(parameters)[1], self.dtype).empty().zero_()
            operands = self.operands(Saved((), statistics, parameters, masks), ops)
            fill_from_running(statistics, operands.norms, running)
            if self.recording:
                return [*self.schedule.forward(ops, x, operands), statistics]
            if self.infers:
                return [self._infer(ops, x, operands), statistics]
            with small_pieces():
                return [self.schedule.forward(ops, x, operands)[0], statistics]

    def _infer(self, ops: Ops, x: Tensor, operands: Operands) -> Tensor:
        """In eval mode a few images at a time can go through all the layers, and stay in cache."""
        outline, groups = outline_of(x), [slice(None)]
        if not operands.masks:
            widest = max(norm.width for norm in operands.norms)
            groups = ops.image_groups(x, self.schedule.rows(outline) * widest)
        if len(groups) == 1:
            return self.schedule.forward(ops, x, operands)[0]
        output = self.schedule.results(outline, operands.filters, self.dtype)[0].empty()
        for images in groups:
            output[images] = self.schedule.forward(ops, x[images], operands)[0]
        return output

    def backward(
        self, ops: Ops, grads: Sequence[Tensor | None], saved: Saved, wanted: Sequence[bool]
    ) -> list[Tensor]:
        """The `wanted` ones among the gradients of the input and of the parameters.

        The filters' have the types and layouts of their owners. The norms' have the statistics'.
        """
        filters, weights, biases = self.split(saved.parameters)
        filters_wanted, weights_wanted, biases_wanted = self.split(wanted[1:])
        dtype = saved.statistics.dtype
        vector_grads = [torch.empty_like(vector, dtype=dtype) for vector in (*weights, *biases)]
        torch._foreach_zero_(vector_grads)
        out = Gradients(
            [None] * len(filters),
            filters_wanted,
            list(map(NormGrads, *self.split(vector_grads)[1:])),
            [any(pair) for pair in zip(weights_wanted, biases_wanted, strict=True)],
            input_wanted=wanted[0],
        )
        with torch.autocast(saved.statistics.device.type, enabled=False):
            operands = self.operands(saved, ops)
            input_grad = self.schedule.backward(ops, grads, saved.kept, operands, out)
        # Filters that no gradient reached, as a transition's when only its buffer is used.
        filter_grads = [
            torch.zeros_like(f) if grad is None else grad
            for f, grad, want in zip(filters, out.filters, filters_wanted, strict=True)
            if want
        ]
        del operands, out
        ops.match_gradients(filter_grads, list(compress(filters, filters_wanted)))
        return [
            *([] if input_grad is None or not wanted[0] else [input_grad]),
            *filter_grads,
            *compress(vector_grads, [*weights_wanted, *biases_wanted]),
        ]


def save(ctx: Any, job: Job, saved: Saved) -> None:
    """Leave `job` and `saved` on an autograd context."""
    ctx.set_materialize_grads(False)
    ctx.job, ctx.counts = job, (len(saved.kept), len(saved.parameters))
    ctx.save_for_backward(saved.statistics, *saved.kept, *saved.parameters, *saved.masks)


def load_saved(ctx: Any) -> Saved:
    tensors = iter(ctx.saved_tensors)
    statistics = next(tensors)
    kept, parameters = (list(islice(tensors, count)) for count in ctx.counts)
    return Saved(kept, statistics, parameters, list(tensors))


def spread(items: Sequence[T], wanted: Sequence[bool]) -> list[T | None]:
    """`items` at the places that are `wanted`, and None at the others."""
    remaining = iter(items)
    return [next(remaining) if want else None for want in wanted]
