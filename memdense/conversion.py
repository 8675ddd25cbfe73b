"""Making the DenseNets inside any model efficient, by changing the classes of their containers."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from torch import nn
from torch.nn.parameter import is_lazy

from .efficient import EfficientBlock, EfficientFeatures, EfficientTransition
from .engine.ops.backends.select import Backend
from .engine.plan.container import Efficient, configure, is_converted, settings_of
from .engine.plan.keep_policy import Recompute
from .engine.plan.known import BLOCKS, TRANSITIONS, full_name
from .engine.plan.reason import FallbackReason
from .engine.plan.segments import EngineOptions, Graphs
from .engine.recognition import Recogniser
from .engine.run.containers import EfficientDict, EfficientSequence
from .engine.run.traced import TracedModule, forget_programs, traced_forward
from .fallback import FallbackWarning, Warned
from .features import Features
from .layers import Chain, DenseBlock, Transition

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_OWN = {DenseBlock: EfficientBlock, Transition: EfficientTransition, Features: EfficientFeatures}
_LOOKED_FOR = "memdense looked for layers whose result is concatenated with their input"
_RUN_ONCE = "Its lazy modules have no sizes yet, so call it on an input first"


def convert(
    model: ModuleT,
    *,
    backend: Backend | None = None,
    recompute: Recompute | None = None,
    graphs: Graphs | None = None,
) -> ModuleT:
    """Make every DenseNet inside `model` memory-efficient, in place, and return `model`.

    It recognises a dense block by what it computes, whatever its class, and warns of any that it
    leaves alone. Parameters, buffers, `state_dict` keys, modes, hooks and attributes stay as they
    are. `backend`, `recompute` and `graphs` are those of `DenseNet`; left out, they are "auto", or
    stay as they were set.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    EngineOptions(
        "auto" if backend is None else backend,
        "auto" if recompute is None else recompute,
        "auto" if graphs is None else graphs,
    ).check()
    if any(map(_is_block, model.modules())):
        for module in model.modules():
            if holds := _holds(module):
                module.__class__ = _efficient_class(cast(Any, type(module)), holds)
    recogniser = Recogniser(model)
    for module in recogniser.choose():
        module.__class__ = _efficient_class(cast(Any, type(module)), "traced")
        forget_programs(cast(TracedModule, module))
    left = _in_words(recogniser.left_alone())
    if not any(map(is_converted, model.modules())):
        hint = _RUN_ONCE if any(map(is_lazy, model.parameters())) else left or _LOOKED_FOR
        raise ValueError(f"{type(model).__name__} holds no dense block to convert. {hint}")
    warned = Warned()
    for name, module in model.named_modules():
        if is_converted(module):
            old = settings_of(module)[0]
            options = EngineOptions(
                backend or old.backend, recompute or old.recompute, graphs or old.graphs
            )
            configure(module, name and f"{name}.", options, warned)
    if left:
        warnings.warn(left, FallbackWarning, stacklevel=2)
    return model


def _in_words(left_alone: Iterable[tuple[str, FallbackReason | None]]) -> str:
    """A sentence for each cause, which names the blocks that it keeps from being converted."""
    by_cause: dict[str, list[tuple[str, FallbackReason]]] = defaultdict(list)
    for block, reason in left_alone:
        if reason:
            by_cause[reason.cause].append((block or "the model", reason))
    return " ".join(
        f"memdense leaves all or part of {', '.join(block for block, _ in blocks)} as it is, at "
        f"the plain model's memory, because {blocks[0][1].name or 'the model'} {cause}."
        for cause, blocks in by_cause.items()
    )


def _is_block(module: nn.Module) -> bool:
    if isinstance(module, Efficient):
        return module._holds == "block"
    return full_name(type(module)) in BLOCKS


def _holds(module: nn.Module) -> str | None:
    """What a container that has yet to be converted holds."""
    name = full_name(type(module))
    if name in BLOCKS or name in TRANSITIONS:
        return "block" if name in BLOCKS else "transition"
    chain = type(module) in (nn.Sequential, Features)
    return "features" if chain and any(map(_is_block, module.children())) else None


@functools.cache
def _efficient_class(plain: Any, holds: str) -> type[nn.Module]:
    """A subclass of `plain` under the same name, so that code which looks for either finds it."""
    if plain in _OWN:
        return _OWN[plain]

    def reduce(module: nn.Module, protocol: int) -> object:
        if type(module) is not efficient:  # A user's subclass.
            return object.__reduce_ex__(module, protocol)
        # No import can find this class, so a pickle says how to make it.
        return _blank, (plain, holds), module.__getstate__()

    members: dict[str, object] = {"__module__": __name__, "__reduce_ex__": reduce}
    mixin: type[nn.Module]
    if holds == "traced":
        mixin, members["forward"] = TracedModule, traced_forward(plain)
        ignored = getattr(plain, "__jit_ignored_attributes__", [])
        members["__jit_ignored_attributes__"] = [*ignored, "_conversion", "_programs"]
    else:
        listed = issubclass(plain, nn.ModuleDict)
        mixin, like = (EfficientDict, DenseBlock) if listed else (EfficientSequence, Chain)
        members |= {"_holds": holds, "_call_children": like._call_children}
    efficient = type(plain.__name__, (mixin, plain), members)
    return efficient


def _blank(plain: Any, holds: str) -> nn.Module:
    """Stored pickles call this by name."""
    return object.__new__(_efficient_class(plain, holds))
