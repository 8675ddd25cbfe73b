"""How each part of a model will run, from the planner that runs it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .dimensions import Conv
from .efficient import Efficient, EfficientDict, EfficientSequence, obstacle_to_class, pieces_of
from .engine.guards import obstacle_to_any_call
from .engine.known import BLOCKS, full_name
from .engine.obstacle import Obstacle
from .engine.ops.backends import select_ops
from .engine.pieces import Piece
from .engine.plan import plan_leading
from .engine.runner import Route, unfused_route
from .engine.schedules.base import Outline

# No plan depends on the size of an input that is large enough.
_BATCH, _SIDE = 2, 1024


class Row(NamedTuple):
    part: str
    route: Route
    backend: str | None = None  # "torch" or "triton", where it is fused.
    reason: str | None = None  # Where it is not.


class Explanation(tuple[Row, ...]):
    """A row for each part. It prints as a table."""

    def __repr__(self) -> str:
        lines = [("Part", "Runs", "Back end, or why it is not fused")]
        lines += [(row.part, row.route, row.backend or row.reason or "") for row in self]
        width = max(len(part) for part, _, _ in lines)
        return "\n".join(f"{part:{width}}  {route:10}  {why}" for part, route, why in lines)


def explain(model: nn.Module) -> Explanation:
    """For the stem, each block and each transition: whether it is fused, and if not, why.

    It reads the model as it is now, with its hooks, modes, device and any autocast that is on,
    and runs nothing, so it takes each container to be called. Print the result, or read its rows.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    rows = Explanation(_rows_within(model, ""))
    if not rows:
        raise ValueError(f"{type(model).__name__} holds no dense block that memdense knows")
    return rows


def _rows_within(module: nn.Module, prefix: str) -> Iterator[Row]:
    name = prefix.rstrip(".") or type(module).__name__
    if isinstance(module, Efficient):
        obstacle = obstacle_to_class(module, prefix) or obstacle_to_any_call()
        if obstacle is None and _has_memdenses_forward(module):
            yield from _rows_of(pieces_of(module, prefix))
            return
        own = "it has a forward of your own, and is fused only if that calls the original"
        yield Row(name, "ordinary", reason=_reason(obstacle) if obstacle else own)
    elif full_name(type(module)) in BLOCKS:
        yield Row(name, "ordinary", reason="it is a plain block: call memdense.convert(model)")
    for child_name, child in module.named_children():
        yield from _rows_within(child, f"{prefix}{child_name}.")


def _has_memdenses_forward(container: Efficient) -> bool:
    function = getattr(container.forward, "__func__", None)
    return function in (EfficientDict.forward, EfficientSequence.forward)


def _reason(obstacle: Obstacle) -> str:
    return f"{obstacle.name} {obstacle.complaint}; to fuse it, {obstacle.remedy}"


class _Outcome(NamedTuple):
    piece: Piece
    backend: str | None  # If it is fused.
    obstacle: Obstacle | None  # With neither, it is a module that is simply called.

    def likeness(self) -> tuple[object, ...]:
        """Neighbours share a row if this is equal."""
        cause = self.obstacle and (self.obstacle.complaint, unfused_route(self.piece))
        return _owner(self.piece), self.backend, cause


def _rows_of(pieces: Sequence[Piece]) -> Iterator[Row]:
    for _, group in groupby(_outcomes(pieces), _Outcome.likeness):
        (first, backend, obstacle), *others = group
        run = [first, *(other.piece for other in others)]
        whole = len(run) == sum(_owner(piece) == _owner(first) for piece in pieces)
        name = _owner(first) if whole else _span(run)
        if backend:
            yield Row(name, "fused", backend)
            continue
        if obstacle:
            yield Row(name, unfused_route(first), reason=_reason(obstacle))
        for child, module in (first.calls or ()) if first.layer is None else ():
            yield from _rows_within(module, f"{first.prefix}{child}.")


def _outcomes(pieces: Sequence[Piece]) -> Iterator[_Outcome]:
    axes = next((len(conv.kernel_size) for piece in pieces for conv in _convolutions(piece)), 2)
    while pieces:
        part, length, obstacle = plan_leading(pieces, _likely_input(pieces[0], axes))
        if part:
            backend = select_ops(part.backend, part.input.device, part.dtype).name
            yield from (_Outcome(piece, backend, None) for piece in pieces[:length])
        if obstacle or not part:
            yield _Outcome(pieces[length], None, obstacle)
            length += 1
        pieces = pieces[length:]


def _convolutions(piece: Piece) -> Iterator[Conv]:
    return (each for top in piece.modules() for each in top.modules() if isinstance(each, Conv))


def _likely_input(piece: Piece, axes: int) -> Outline:
    """What the piece's first convolution, or else its norm, would take."""
    conv = next(_convolutions(piece), None)
    # Not `conv.weight`: a parametrisation would compute it, and may keep state.
    owners = piece.modules() if conv is None else [conv]
    tensors = (t for module in owners for t in (*module.parameters(), *module.buffers()))
    like = next((t for t in tensors if not is_lazy(t)), torch.empty(0))
    channels = like.numel()
    if conv is not None:  # Pruning by hand may leave `in_channels` as it was.
        owns_filters = like is conv._parameters.get("weight")
        channels = like.shape[1] * conv.groups if owns_filters else conv.in_channels
    return Outline((_BATCH, *[_SIDE] * axes, channels), like.dtype, like.device)


def _owner(piece: Piece) -> str:
    """The name of a layer's block, of a transition, or of the modules of another piece."""
    if piece.role == "layer":
        return piece.prefix.rstrip(".").rpartition(".")[0] or "the block"
    if piece.role == "transition":
        return piece.prefix.rstrip(".") or "the transition"
    return _from_to(piece.prefix, [name for name, _ in piece.calls or ()])


def _span(layers: Sequence[Piece]) -> str:
    names = [piece.prefix.rstrip(".").rpartition(".") for piece in layers]
    return _from_to("".join(names[0][:2]), [name for _, _, name in names])


def _from_to(prefix: str, names: Sequence[str]) -> str:
    return prefix + (names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}")
