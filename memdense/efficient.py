"""Containers with a `forward` that hands what it can to the engine.

Whatever the planner declines runs as ordinary modules, so hooks and edits always take effect.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._jit_internal import _copy_to_script_wrapper

from .arguments import require_choice
from .dimensions import MaxPool
from .engine.guards import is_transformed, obstacle_to
from .engine.obstacle import Obstacle
from .engine.ops.backends import Backend
from .engine.pieces import Named, Piece, Settings, layer_pieces, lone_piece, stem_pieces
from .engine.recompute import RECOMPUTE_MODES, Recompute
from .engine.runner import run_pieces
from .engine.sync import disagreement, groups_within
from .fallback import Warned
from .features import Features, check_input
from .layers import DenseBlock, Transition
from .stock import Inspector, is_memdenses, is_stock_class

# Typed here because TorchScript rejects a `Literal` annotation in a class body.
_DEFAULT_BACKEND: Backend = "auto"
_DEFAULT_RECOMPUTE: Recompute = "auto"


class Efficient(nn.Module):
    """Comes before a plain container among a class's bases."""

    backend = _DEFAULT_BACKEND
    recompute = _DEFAULT_RECOMPUTE
    # What it holds: "block", "transition" or "features".
    _holds = "features"
    # Its name in the model, with a dot. Only messages use it.
    _prefix = ""
    _warned = Warned()

    if TYPE_CHECKING:

        def _call_children(self, x: Tensor) -> Tensor:
            """The plain `forward`, for TorchScript, which has no `super()`."""


class EfficientDict(Efficient):
    def forward(self, init_features: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _run(self, init_features)
        return self._call_children(init_features)


class EfficientSequence(Efficient):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _run(self, input)
        return self._call_children(input)

    @_copy_to_script_wrapper
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)  # type: ignore[misc]
        if isinstance(index, slice):
            adopt(item, self._prefix, Settings(self.backend, self.recompute), self._warned)
        return item


class EfficientBlock(EfficientDict, DenseBlock):
    _holds = "block"


class EfficientTransition(EfficientSequence, Transition):
    _holds = "transition"


class EfficientFeatures(EfficientSequence, Features):
    """Fuses the stem, and each block with its transition, and calls the other children."""


def adopt(container: Efficient, prefix: str, settings: Settings, warned: Warned) -> None:
    container.backend, container.recompute = settings
    container._prefix, container._warned = prefix, warned


def _run(container: Efficient, x: Tensor) -> Tensor:
    plain: Callable[[Tensor], Tensor] = super(Efficient, container).forward
    if isinstance(container, Features):
        check_input(container, x)
        plain = container._call_children
    if is_transformed(x) or not container._modules:
        return plain(x)
    prefix, report = container._prefix, container._warned.report
    obstacle = obstacle_to_class(container, prefix)
    if groups := groups_within(container):
        obstacle = disagreement(container, x, obstacle or obstacle_to(x), groups) or obstacle
    if obstacle and x.numel() > 0 and torch.is_grad_enabled():
        report(obstacle, "ordinary")
    if obstacle or (x.numel() == 0 and not groups):
        return plain(x)
    return run_pieces(lambda after: pieces_of(container, prefix, after), x, report)


def obstacle_to_class(container: Efficient, prefix: str) -> Obstacle | None:
    if is_stock_class(type(container)):
        return None
    return Obstacle(prefix.rstrip(".") or type(container).__name__, "has a replaced forward")


def pieces_of(
    container: Efficient, prefix: str, after: tuple[int, ...] | None = None
) -> list[Piece]:
    """What a call of `container` comes down to, or what is left of it `after` a piece's place."""
    # The child that a piece was inside has been entered already.
    entered = after[0] if after and len(after) > 1 else None
    pieces = _pieces(container, (), prefix, entered)
    return pieces if after is None else [piece for piece in pieces if piece.place > after]


def _pieces(
    container: Efficient, place: tuple[int, ...], prefix: str, entered: int | None = None
) -> list[Piece]:
    # Users may set it at any time.
    require_choice("recompute", container.recompute, RECOMPUTE_MODES)
    settings = Settings(container.backend, container.recompute)
    if container._holds == "block":
        return layer_pieces(container, place, prefix, settings)
    children: list[Named] = list(container._modules.items())  # type: ignore[arg-type]
    if container._holds == "transition":
        return [Piece("transition", place, settings, prefix, children)]
    length = _stem_length([module for _, module in children])
    pieces = stem_pieces(children[:length], prefix, settings)
    for index, (name, child) in enumerate(children[length:], length):
        if isinstance(child, Efficient) and (index == entered or _is_transparent(child)):
            pieces += _pieces(child, (index,), f"{prefix}{name}.")
        else:
            pieces.append(lone_piece((name, child), (index,), prefix, settings))
    return pieces


def _is_transparent(child: Efficient) -> bool:
    """Whether calling `child` would run its pieces and nothing else, so that it need not be."""
    opens = is_memdenses(child) and child._holds != "features" and len(child._modules) > 0
    return opens and Inspector().is_stock(child)


def _stem_length(children: list[nn.Module]) -> int:
    """The stem ends with the last max pooling before the first block, or else at that block."""
    length = 0
    for count, child in enumerate(children):
        if isinstance(child, Efficient | nn.ModuleDict):
            return length or count
        length = count + 1 if isinstance(child, MaxPool) else length
    return length
