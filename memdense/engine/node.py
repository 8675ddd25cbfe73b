"""Running a schedule as one node of the autograd graph."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

from .ops.base import Ops
from .ops.operands import Moments, Norm, NormGrads, accumulator_dtype
from .schedules.base import Forward, Gradients, NormSpec, Schedule


class Job(NamedTuple):
    """What to run, on which ops, and the type that its convolutions compute in."""

    schedule: Schedule
    ops: Ops
    dtype: torch.dtype


def run(job: Job, x: Tensor, filters: Sequence[Tensor], specs: Sequence[NormSpec]) -> Forward:
    """The forward pass of `job`, with outputs that autograd can differentiate."""
    parameters = _parameters(filters, specs)
    recording = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *parameters))
    # A later training pass may move the running statistics before this one's backward.
    specs = [_with_running(spec, accumulator_dtype(job.dtype), copy=recording) for spec in specs]
    if not recording:
        return _forward(job, x, filters, specs)
    *outputs, result = _Node.apply(job, (filters, specs), x, *parameters)
    return Forward(tuple(outputs), *result[1:])


def _parameters(filters: Sequence[Tensor], norms: Sequence[NormSpec | Norm]) -> list[Tensor]:
    return [*filters, *(vector for norm in norms for vector in (norm.weight, norm.bias))]


def _with_running(spec: NormSpec, dtype: torch.dtype, *, copy: bool) -> NormSpec:
    if spec.running is None:
        return spec
    return spec._replace(running=Moments(*(vector.to(dtype, copy=copy) for vector in spec.running)))


def _forward(job: Job, x: Tensor, filters: Sequence[Tensor], specs: Sequence[NormSpec]) -> Forward:
    return job.schedule.forward(job.ops, x, [f.to(job.dtype) for f in filters], specs)


class _Node(torch.autograd.Function):
    """Every tensor goes through `save_for_backward`, so autograd checks it and frees it."""

    @staticmethod
    def forward(
        ctx: Any,
        job: Job,
        weights: tuple[Sequence[Tensor], Sequence[NormSpec]],
        x: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor | Forward, ...]:
        filters, specs = weights
        result = _forward(job, x, filters, specs)
        ctx.set_materialize_grads(False)
        ctx.job, ctx.filter_count = job, len(filters)
        ctx.norm_settings = [(norm.eps, norm.from_batch) for norm in result.norms]
        vectors = (vector for norm in result.norms for vector in norm[:4])
        ctx.save_for_backward(*filters, *vectors, *result.kept)
        # Autograd forbids editing a view that was made in here, and `detach` hides that it is one.
        return (*(y.detach() if y._is_view() else y for y in result.outputs), result)

    @staticmethod
    @torch._disable_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = grads[:-1]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        saved: Iterator[Tensor] = iter(ctx.saved_tensors)
        filters = list(islice(saved, ctx.filter_count))
        norms = [Norm._make((*islice(saved, 4), *settings)) for settings in ctx.norm_settings]
        kept, wanted = list(saved), ctx.needs_input_grad[2:]

        # Grad mode is on here only under `create_graph=True`.
        by_autograd = torch.is_grad_enabled() or any(map(_is_batched, given))
        route = _autograd_backward if by_autograd else _lean_backward
        with torch.autocast(given[0].device.type, enabled=False):
            return (None, None, *route(ctx.job, grads, kept, filters, norms, wanted))


def _is_batched(grad: Tensor) -> bool:
    return _functorch.is_batchedtensor(grad) or _functorch.is_legacy_batchedtensor(grad)


def _lean_backward(
    job: Job,
    grads: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    filters: Sequence[Tensor],
    norms: Sequence[Norm],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Gradients of the input and of `_parameters`. Autograd casts them to the owners' types."""
    dtype = accumulator_dtype(job.dtype)
    filters_wanted, vectors_wanted = wanted[1 : 1 + len(filters)], wanted[1 + len(filters) :]
    filter_grads = [
        torch.empty_like(f, dtype=dtype) if want else None
        for f, want in zip(filters, filters_wanted, strict=True)
    ]
    vector_grads = [torch.empty_like(vector, dtype=dtype) for vector in _parameters((), norms)]
    torch._foreach_zero_([grad for grad in (*filter_grads, *vector_grads) if grad is not None])
    pairs = range(0, len(vector_grads), 2)
    out = Gradients(
        filter_grads,
        norms=[NormGrads(*vector_grads[at : at + 2]) for at in pairs],
        norms_wanted=[any(vectors_wanted[at : at + 2]) for at in pairs],
        input_wanted=wanted[0],
    )
    cast = [f.to(job.dtype) for f in filters]
    results = (
        job.schedule.backward(job.ops, grads, kept, cast, norms, out),
        *filter_grads,
        *vector_grads,
    )
    return [grad if want else None for grad, want in zip(results, wanted, strict=True)]


def _autograd_backward(
    job: Job,
    grads: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    filters: Sequence[Tensor],
    norms: Sequence[Norm],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The same gradients from a graph of ordinary operators, at the plain model's memory."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views stop the search here. The parameters themselves are also reachable through
        # the kept tensors, and so through this very node.
        x = _alias(job.schedule.source(kept))
        filters = [_alias(f) for f in filters]
        norms = [n._replace(weight=_alias(n.weight), bias=_alias(n.bias)) for n in norms]
        outputs = job.schedule.differentiable(x, kept, [f.to(job.dtype) for f in filters], norms)
    pairs = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None]
    inputs = [t for t, want in zip((x, *_parameters(filters, norms)), wanted, strict=True) if want]
    results = iter(
        torch.autograd.grad(
            [y for y, _ in pairs],
            inputs,
            [g for _, g in pairs],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(results) if want else None for want in wanted]


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)
