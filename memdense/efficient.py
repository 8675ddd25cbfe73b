"""Containers with a `forward` that hands what it can to the engine.

Whatever the planner declines runs as ordinary modules, so hooks and edits always take effect.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .arguments import require_choice
from .dimensions import MaxPool
from .engine.guards import is_transformed
from .engine.ops.backends import Backend
from .engine.pieces import Named, Piece, Settings, layer_pieces, lone_piece, stem_pieces
from .engine.recompute import RECOMPUTE_MODES, Recompute
from .engine.runner import run_pieces
from .engine.sync import disagreement, groups_within
from .fallback import Warned
from .features import Features, check_input
from .layers import DenseBlock, Transition
from .stock import Inspector, is_stock_class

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
    if is_transformed(x) or not is_stock_class(type(container)) or not container._modules:
        return plain(x)
    report = container._warned.reporter()
    groups = groups_within(container)
    obstacle = disagreement(container, x, groups) if groups else None
    if obstacle and x.numel() > 0 and torch.is_grad_enabled():
        report(obstacle, "ordinary")
    if obstacle or (x.numel() == 0 and not groups):
        return plain(x)
    return run_pieces(pieces_of(container, container._prefix), x, report)


def pieces_of(container: Efficient, prefix: str) -> list[Piece]:
    """What a call of `container` comes down to. Those inside it are opened if no one can tell."""
    # Users may set it at any time.
    require_choice("recompute", container.recompute, RECOMPUTE_MODES)
    settings = Settings(container.backend, container.recompute)
    if container._holds == "block":
        return layer_pieces(container, prefix, settings)
    children: list[Named] = list(container._modules.items())  # type: ignore[arg-type]
    if container._holds == "transition":
        return [Piece("transition", settings, prefix, children)]
    length = _stem_length([module for _, module in children])
    pieces = stem_pieces(children[:length], prefix, settings)
    for name, child in children[length:]:
        if isinstance(child, Efficient) and _is_transparent(child):
            pieces += pieces_of(child, f"{prefix}{name}.")
        else:
            pieces.append(lone_piece((name, child), prefix, settings))
    return pieces


def _is_transparent(child: Efficient) -> bool:
    """Whether calling `child` would run its pieces and nothing else, unlike a user's subclass."""
    own = type(child).__module__.startswith("memdense.")
    opens = own and child._holds != "features" and len(child._modules) > 0
    return opens and Inspector().is_stock(child)


def _stem_length(children: list[nn.Module]) -> int:
    """The stem is all that comes before the first block, or with none, up to a max pooling."""
    length = 0
    for count, child in enumerate(children):
        if isinstance(child, Efficient | nn.ModuleDict):
            return count
        length = count + 1 if isinstance(child, MaxPool) else length
    return length
