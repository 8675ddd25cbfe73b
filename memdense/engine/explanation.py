"""How each part of a model will run, from the planner that runs it, or how it did run."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._utils.dimensions import Conv
from ..fallback import muted
from .graphs.policy import NOT_REPEATED, TURNED_OFF
from .graphs.pool import GraphPool
from .plan.container import Efficient, is_converted, reason_in_class, segments_of, settings_of
from .plan.guards import reason_in_context
from .plan.known import BLOCKS, full_name
from .plan.planner import plan_group
from .plan.reason import FallbackReason
from .plan.segments import Segment
from .plan.snapshot import reason_against_snapshot
from .recognition import Recogniser
from .run.containers import EfficientDict, EfficientSequence
from .run.loop import CachedPlan, unfused_route
from .run.model_state import state_preserved
from .run.observer import Observations, Outcome, Route, observing
from .run.plan_cache import stored_plans
from .run.traced import TracedModule, bound_program, reason_against_tracing
from .schedules.base import TensorSpec
from .trace.program import bind

# A stand-in for the input. Whether a segment is fused does not depend on a large enough size.
_BATCH, _SIDE = 2, 1024
_PLAIN = "it is a plain block: call memdense.convert(model)"
_BYPASSED = FallbackReason(
    "the call",
    "did not go through the module that fuses it",
    "call that module whole, or convert the model that calls its parts",
)


class Row(NamedTuple):
    part: str
    route: Route
    backend: str | None = None  # "torch" or "triton", where it is fused.
    reason: str | None = None  # Where it is not.


class Explanation(tuple[Row, ...]):
    """A row for each part. It prints as a table."""

    graphs: str  # "in use", with their memory, or "not in use", with the reason.

    def __repr__(self) -> str:
        lines = [("Part", "Runs", "Back end, or why it is not fused")]
        lines += [(row.part, row.route, row.backend or row.reason or "") for row in self]
        width = max(len(part) for part, _, _ in lines)
        table = "\n".join(f"{part:{width}}  {route:10}  {why}" for part, route, why in lines)
        return f"{table}\nCUDA graphs are {self.graphs}."


def explain(model: nn.Module, example: Tensor | tuple[Any, ...] | None = None) -> Explanation:
    """For the stem, each block and each transition: whether it is fused, and if not, why.

    It reads the model as it is now, with its hooks, modes, device and any autocast that is on.
    Given an `example` input, or a tuple of arguments, it runs one forward pass and reports what
    happened there. That leaves the model and the random state as they were. Without one it runs
    nothing, so it takes each converted module to be called.

    Print the result, or read its rows. Its `graphs` says whether calls so far have led to CUDA
    graphs, and if not, why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(example, Tensor | tuple | None):
        raise TypeError(
            "example must be a torch.Tensor, or a tuple of the model's arguments, "
            f"not {type(example).__name__}"
        )
    seen = None if example is None else _observe(model, example)
    rows = Explanation(_Walk(model, seen).rows_within(model, ""))
    if not rows:
        raise ValueError(f"{type(model).__name__} holds no dense block that memdense knows")
    rows.graphs = _graphs_within(model)
    return rows


def _observe(model: nn.Module, example: Tensor | tuple[Any, ...]) -> Observations:
    arguments = example if isinstance(example, tuple) else (example,)
    copies = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
    device = next(model.parameters(), torch.empty(0)).device
    with (
        state_preserved(model, device),
        muted(),
        torch.compiler.set_stance("force_eager"),
        observing() as seen,
    ):
        model(*copies)
    return seen


def _graphs_within(model: nn.Module) -> str:
    containers = [module for module in model.modules() if is_converted(module)]
    if not containers:
        return "not in use, because nothing is fused"
    stored = [plans for plans in map(stored_plans, containers) if plans]
    held = [
        entry.replayer.run.held_bytes
        for plans in stored
        for state in plans.states
        for entry in list(state.entries.values())
        if isinstance(entry, CachedPlan) and entry.replayer and entry.replayer.run
    ]
    if any(held):
        return f"in use, and hold {sum(held) / 1e6:,.1f} MB"
    device = next(model.parameters(), torch.empty(0)).device
    reason = (
        (TURNED_OFF if all(settings_of(m)[0].graphs == "never" for m in containers) else None)
        or GraphPool.refusal(device)
        or reason_against_snapshot(containers[0])
        or next((plans.history.reason for plans in stored), NOT_REPEATED)
    )
    return f"not in use, because {reason}"


class _Walk:
    """Goes down a model. What a run has `seen` overrides what the planner expects."""

    def __init__(self, model: nn.Module, seen: Observations | None) -> None:
        self._left_alone = dict(Recogniser(model).left_alone())
        self._seen = seen
        # A segment that ran more than once counts as fused only if it always was.
        outcomes = sorted(seen.outcomes if seen else [], key=lambda each: each.route != "fused")
        self._outcomes = {_identity(each.segment): each for each in outcomes}

    def rows_within(self, module: nn.Module, prefix: str) -> Iterator[Row]:
        name = prefix.rstrip(".") or type(module).__name__
        if isinstance(module, Efficient):
            reason = reason_in_class(module, prefix) or reason_in_context()
            if reason is None and (self._seen or _has_memdenses_forward(module)):
                yield from self._rows_of(module, segments_of(module, prefix))
                return
            own = "it has a forward of your own, and is fused only if that calls the original"
            yield Row(name, "ordinary", reason=_in_words(reason) if reason else own)
        elif isinstance(module, TracedModule):
            if reason := reason_against_tracing() or reason_in_context():
                yield Row(name, "ordinary", reason=_in_words(reason))
            else:
                yield from self._traced_rows(module, prefix)
            return
        elif full_name(type(module)) in BLOCKS:
            yield Row(name, "ordinary", reason=_PLAIN)
            return
        elif prefix.rstrip(".") in self._left_alone:
            reason = self._left_alone[prefix.rstrip(".")]
            yield Row(name, "ordinary", reason=_in_words(reason) if reason else _PLAIN)
        yield from self._rows_of_children(module, prefix)

    def _rows_of_children(self, module: nn.Module, prefix: str) -> Iterator[Row]:
        for name, child in module.named_children():
            yield from self.rows_within(child, f"{prefix}{name}.")

    def _traced_rows(self, module: TracedModule, prefix: str) -> Iterator[Row]:
        program, modules, _ = bound_program(module)
        # Its own trace knows better, since that sees the hooks too.
        within = [block for block in self._left_alone if f"{block}.".startswith(prefix)]
        for block in within:
            del self._left_alone[block]
        skipped = self._seen and module not in self._seen.entered
        if not program.steps or (skipped and any(map(is_converted, modules[1:]))):
            yield from self._rows_of_children(module, prefix)
        else:
            paths = {each: path for path, each in module.named_modules()}
            for step in program.steps:
                if step.kind == "segments":
                    segments = bind(step, modules, prefix, settings_of(module)[0])
                    yield from self._rows_of(module, segments)
                elif step.kind == "call_module":
                    called = modules[step.target]
                    yield from self.rows_within(called, f"{prefix}{paths[called]}.")
        for part, reason in program.left:
            name = (prefix + part).rstrip(".") or type(module).__name__
            yield Row(name, "ordinary", reason=_in_words(reason.under(prefix)))

    def _rows_of(self, container: nn.Module, segments: Sequence[Segment]) -> Iterator[Row]:
        outcomes = (self._as_seen(container, each) for each in _expected(segments))
        for _, neighbours in groupby(outcomes, _row_key):
            (first, route, backend, reason), *others = neighbours
            run = [first, *(other.segment for other in others)]
            whole = len(run) == sum(_owner(segment) == _owner(first) for segment in segments)
            name = _owner(first) if whole else _span(run)
            if backend or reason:
                yield Row(name, route, backend, reason and _in_words(reason))
            for child, module in (
                (first.calls or ()) if first.role != "layer" and not backend else ()
            ):
                yield from self.rows_within(module, f"{first.prefix}{child}.")

    def _as_seen(self, container: nn.Module, expected: Outcome) -> Outcome:
        segment = expected.segment
        if self._seen is None or not (expected.backend or expected.reason):
            return expected
        if seen := self._outcomes.get(_identity(segment)):
            return seen._replace(segment=segment)
        reason = self._seen.refusals.get(container, _BYPASSED)
        return Outcome(segment, "ordinary", reason=reason)


def _identity(segment: Segment) -> Hashable:
    """The same for a segment in a slice of its container, or in a trace of an outer module."""
    leaves = (module for _, module in segment.calls or ())
    return segment.role, next(leaves, segment.layer)


def _has_memdenses_forward(container: Efficient) -> bool:
    function = getattr(container.forward, "__func__", None)
    return function in (EfficientDict.forward, EfficientSequence.forward)


def _in_words(reason: FallbackReason) -> str:
    return f"{reason.name or 'the model'} {reason.cause}; to fuse it, {reason.remedy}"


def _row_key(outcome: Outcome) -> tuple[object, ...]:
    """Neighbours share a row if this is equal."""
    segment, route, backend, reason = outcome
    return _owner(segment), route, backend, reason and reason.cause


def _expected(segments: Sequence[Segment]) -> Iterator[Outcome]:
    axes = next(
        (len(conv.kernel_size) for segment in segments for conv in _convolutions(segment)), 2
    )
    while segments:
        group, length, reason = plan_group(segments, _likely_input(segments[0], axes))
        if group:
            backend = group.spec.ops(group.input.device).name
            yield from (Outcome(segment, "fused", backend) for segment in segments[:length])
        if reason or not group:
            yield Outcome(segments[length], unfused_route(segments[length]), reason=reason)
            length += 1
        segments = segments[length:]


def _convolutions(segment: Segment) -> Iterator[Conv]:
    return (each for top in segment.modules() for each in top.modules() if isinstance(each, Conv))


def _likely_input(segment: Segment, axes: int) -> TensorSpec:
    """What the segment's first convolution, or else its norm, would take."""
    conv = next(_convolutions(segment), None)
    # Not `conv.weight`: a parametrisation would compute it, and may keep state.
    owners = segment.modules() if conv is None else [conv]
    tensors = (t for module in owners for t in (*module.parameters(), *module.buffers()))
    like = next((t for t in tensors if not is_lazy(t)), torch.empty(0))
    channels = like.numel()
    if conv is not None:  # Pruning by hand may leave `in_channels` as it was.
        owns_weight = like is conv._parameters.get("weight")
        channels = like.shape[1] * conv.groups if owns_weight else conv.in_channels
    return TensorSpec((_BATCH, *[_SIDE] * axes, channels), like.dtype, like.device)


def _owner(segment: Segment) -> str:
    """The name of a layer's block, of a transition, or of the modules of another segment."""
    if segment.role == "layer":
        return segment.prefix.rstrip(".").rpartition(".")[0] or "the block"
    if segment.role == "transition":
        return segment.prefix.rstrip(".") or "the transition"
    return _from_to(segment.prefix, [name for name, _ in segment.calls or ()])


def _span(layers: Sequence[Segment]) -> str:
    names = [segment.prefix.rstrip(".").rpartition(".") for segment in layers]
    return _from_to("".join(names[0][:2]), [name for _, _, name in names])


def _from_to(prefix: str, names: Sequence[str]) -> str:
    return prefix + (names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}")
