"""A container that hands its children to the engine, and the segments that a call comes down to."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..._utils.dimensions import MaxPool
from ..._utils.hooks import PatchChecker, is_memdenses, is_unpatched_class
from ...fallback import Warned
from ..ops.backends.select import Backend
from .keep_policy import Recompute
from .reason import FallbackReason
from .segments import (
    EngineOptions,
    Graphs,
    Named,
    Segment,
    layer_segments,
    lone_segment,
    stem_segments,
)

# Typed here because TorchScript rejects a `Literal` annotation in a class body.
_DEFAULT_BACKEND: Backend = "auto"
_DEFAULT_RECOMPUTE: Recompute = "auto"
_DEFAULT_GRAPHS: Graphs = "auto"


class Efficient(nn.Module):
    """Comes before a plain container among a class's bases. Pickles store these attributes."""

    backend = _DEFAULT_BACKEND
    recompute = _DEFAULT_RECOMPUTE
    graphs = _DEFAULT_GRAPHS
    # What it holds: "block", "transition" or "features".
    _holds = "features"
    # Its name in the model, with a dot. Only messages use it.
    _prefix = ""
    _warned = Warned()


class Traced(nn.Module):
    """The same for a class that was recognised by tracing, whose attributes may have any names."""

    # `backend`, `recompute`, `graphs`, the prefix and the `Warned`. Pickles store this.
    _conversion: tuple[Backend, Recompute, Graphs, str, Warned]


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, Efficient | Traced)


def settings_of(module: nn.Module) -> tuple[EngineOptions, str, Warned]:
    """A converted module's options, its name in the model with a dot, and its warnings."""
    if isinstance(module, Efficient):
        return options_of(module), module._prefix, module._warned
    if "_conversion" in vars(module):
        backend, recompute, graphs, prefix, warned = vars(module)["_conversion"]
        return EngineOptions(backend, recompute, graphs), prefix, warned
    # A slice of a Sequential has only its children to go by.
    inner = [each for each in module.modules() if each is not module and is_converted(each)]
    options, _, warned = settings_of(inner[0] if inner else _DEFAULTS)
    return options, "", warned


_DEFAULTS = Efficient()


def _is_ours(kind: type) -> bool:
    """Whether memdense made this efficient class, which a user's subclass of one is not."""
    return issubclass(kind, Efficient | Traced) and kind.__module__.startswith("memdense.")


def plain_class(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that a module of `kind` had before it was converted."""
    if not _is_ours(kind):
        return kind
    mixin = Efficient if issubclass(kind, Efficient) else Traced
    return kind.__mro__[kind.__mro__.index(mixin) + 1]


def plain_forward(kind: type[nn.Module], entered: bool = False) -> Callable[..., Any]:
    """The `forward` of `kind`, less memdense's. If that was `entered`, any override has run too."""
    bases = [base for base in kind.__mro__ if "forward" in vars(base)]
    ours = [_is_ours(base) for base in bases]
    skipped = ours.index(True) + 1 if ours[0] or (entered and any(ours)) else 0
    forward: Callable[..., Any] = vars(bases[skipped])["forward"]
    return forward


def options_of(container: Efficient) -> EngineOptions:
    return EngineOptions(container.backend, container.recompute, container.graphs)


def configure(container: nn.Module, prefix: str, options: EngineOptions, warned: Warned) -> None:
    if not isinstance(container, Efficient):
        vars(container)["_conversion"] = (*options, prefix, warned)
        return
    container.backend, container.recompute, container.graphs = options
    container._prefix, container._warned = prefix, warned


def reason_in_class(container: Efficient, prefix: str) -> FallbackReason | None:
    if is_unpatched_class(type(container)):
        return None
    return FallbackReason(prefix.rstrip(".") or type(container).__name__, "has a replaced forward")


def segments_of(
    container: Efficient, prefix: str, after: tuple[int, ...] | None = None
) -> list[Segment]:
    """What a call of `container` runs, or what is left of that `after` a segment's `position`."""
    # If that segment was a layer, its block has been entered, even if it has been hooked since.
    entered = after[0] if after and len(after) > 1 else None
    segments = _segments(container, (), prefix, entered)
    return segments if after is None else [each for each in segments if each.position > after]


def _segments(
    container: Efficient, position: tuple[int, ...], prefix: str, entered: int | None = None
) -> list[Segment]:
    options = options_of(container)
    options.check()  # Users may set them at any time.
    if container._holds == "block":
        return layer_segments(container, position, prefix, options)
    children: list[Named] = list(container._modules.items())  # type: ignore[arg-type]
    if container._holds == "transition":
        return [Segment("transition", position, options, prefix, children)]
    length = _stem_length([module for _, module in children])
    segments = stem_segments(children[:length], prefix, options)
    for index, (name, child) in enumerate(children[length:], length):
        if isinstance(child, Efficient) and (index == entered or _can_inline(child)):
            segments += _segments(child, (index,), f"{prefix}{name}.")
        else:
            segments.append(lone_segment((name, child), (index,), prefix, options))
    return segments


def _can_inline(child: Efficient) -> bool:
    """Whether calling `child` would run its segments and nothing else, such as a hook."""
    opens = is_memdenses(child) and child._holds != "features" and len(child._modules) > 0
    return opens and PatchChecker().is_unpatched(child)


def _stem_length(children: list[nn.Module]) -> int:
    """The stem ends with the last max pooling before the first block, or else at that block."""
    length = 0
    for count, child in enumerate(children):
        if isinstance(child, Efficient | nn.ModuleDict):
            return length or count
        length = count + 1 if isinstance(child, MaxPool) else length
    return length
