"""The `forward` of a module that was recognised by tracing, which runs the steps of its program."""

import functools
from collections.abc import Callable, Sequence
from itertools import count
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..._utils.compiler import assume_constant_result
from ..._utils.dimensions import Conv
from ..._utils.torch_private import has_global_hooks
from ...fallback import Warned
from ..plan.container import Traced, settings_of
from ..plan.guards import is_transformed, reason_in_call
from ..plan.reason import FallbackReason
from ..plan.segments import Segment
from ..trace.facts import modules_if_unchanged
from ..trace.program import Program, Slot, bind, fill, program_of
from .containers import KeepsPlans, declines
from .loop import run_segments
from .observer import observations
from .plan_cache import PlanCache, cache_for

# Training and evaluation, each with a few choices of flags or hooks.
_MOST_PROGRAMS = 6
_GLOBAL_HOOK = FallbackReason("the model", "has a hook on every module", "remove the hook")

# Compiled code can hand only constants to a function that runs while it is traced, and get only
# constants back. So modules and programs are passed by name.
_BY_KEY: "WeakValueDictionary[str, TracedModule]" = WeakValueDictionary()
_COMPILED, _NUMBERS = SimpleNamespace(), count()


class _Programs:
    """One module's, from the newest. DataParallel's replicas share them."""

    def __init__(self, module: "TracedModule") -> None:
        self.known: list[Program] = []
        self.key = str(next(_NUMBERS))
        _BY_KEY[self.key] = module


class TracedModule(KeepsPlans, Traced):
    _programs: _Programs

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_programs", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        forget_programs(self)


def forget_programs(module: TracedModule) -> None:
    vars(module)["_programs"] = _Programs(module)


def traced_forward(plain: type[nn.Module]) -> Callable[..., Any]:
    """The `forward` for a subclass of `plain`. To TorchScript and FX it is `plain`'s own."""
    _memdense_enter, _memdense_plain = _enter, plain

    def forward(self: TracedModule, *args: Any, **kwargs: Any) -> Any:
        return _memdense_enter(self, _memdense_plain.forward, args, kwargs)

    # TorchScript compiles the wrapped source, and looks its names up in this function's globals.
    home = getattr(plain.forward, "__globals__", globals())
    return functools.wraps(plain.forward)(
        FunctionType(forward.__code__, home, closure=forward.__closure__)
    )


class BoundProgram(NamedTuple):
    program: Program
    modules: list[nn.Module]  # As `program.facts` lists them, but without the root: it holds this.
    segments: dict[int, list[Segment]]  # By the index of their step.

    @classmethod
    def of(cls, program: Program, modules: list[nn.Module]) -> "BoundProgram":
        options, prefix, _ = settings_of(modules[0])
        segments = {
            index: bind(step, modules, prefix, options)
            for index, step in enumerate(program.steps)
            if step.kind == "segments"
        }
        return cls(program, [_NO_ROOT, *modules[1:]], segments)

    def holds_beyond_snapshot(self, root: nn.Module) -> bool:
        """A snapshot sees neither the root's own attributes, nor into lists, nor globals."""
        facts = self.program.facts
        return all(pin.holds() for pin in self.program.pins) and all(
            facts[index].holds(self.modules[index] if index else root)
            for index in self.program.volatile
        )


_NO_ROOT = nn.Module()


def bound_program(module: TracedModule) -> BoundProgram:
    """For the modules as they are now. It traces only if no earlier program holds."""
    if "_programs" not in vars(module):  # A slice of a Sequential.
        forget_programs(module)
    programs = module._programs
    for program in programs.known:
        pinned = all(pin.holds() for pin in program.pins)
        if pinned and (modules := modules_if_unchanged(module, program.facts)):
            return BoundProgram.of(program, modules)
    program, modules = program_of(module)
    programs.known = [program, *programs.known][:_MOST_PROGRAMS]
    return BoundProgram.of(program, modules)


@assume_constant_result
def _program_name(key: str) -> str:
    program = bound_program(_BY_KEY[key]).program
    name = f"program_{id(program)}"
    setattr(_COMPILED, name, program)
    return name


def _compiled_program(module: TracedModule) -> BoundProgram | None:
    if "_programs" not in vars(module):
        return None
    program: Program = getattr(_COMPILED, _program_name(module._programs.key))
    # The compiler guards on what these checks read.
    modules = modules_if_unchanged(module, program.facts)
    unchanged = all([pin.holds_when_compiled() for pin in program.guarded_pins])  # noqa: C419
    return BoundProgram.of(program, modules) if modules and unchanged else None


def _current_program(module: TracedModule, cache: PlanCache | None) -> BoundProgram | None:
    if torch.compiler.is_compiling():
        return _compiled_program(module)
    if cache is None:
        return bound_program(module)
    if not (cache.program and cache.program.holds_beyond_snapshot(module)):
        cache.start_over(bound := bound_program(module), runs=len(bound.segments))
    current: BoundProgram = cache.program
    return current


def reason_against_tracing() -> FallbackReason | None:
    return _GLOBAL_HOOK if has_global_hooks() else None


def _enter(module: TracedModule, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    if x is None or is_transformed(x) or not x.is_floating_point():
        return plain(module, *args, **kwargs)
    cache = cache_for(module, x.device)
    if seen := observations():
        seen.entered.add(module)
    reason = reason_against_tracing() or reason_in_call(x)
    if declines(module, x, cache, reason) or not (bound := _current_program(module, cache)):
        return plain(module, x)
    _, prefix, warned = settings_of(module)
    for part, left in bound.program.left if torch.is_grad_enabled() else ():
        if any(param.requires_grad for param in module.get_submodule(part).parameters()):
            warned.report(*left.under(prefix), "ordinary")
    if not bound.program.steps:
        return plain(module, x)
    return run_program(bound, module, x, cache, warned)


def run_program(
    bound: BoundProgram, root: nn.Module, x: Tensor, cache: PlanCache | None, warned: Warned
) -> Any:
    values: dict[int, Any] = {0: x}

    def value_of(argument: object) -> Any:
        return values[argument.number] if isinstance(argument, Slot) else argument

    for index, step in enumerate(bound.program.steps):
        args, kwargs = fill(step.args, value_of), fill(step.kwargs, value_of)
        if step.kind == "segments":
            result = run_segments(root, bound.segments[index], args[0], cache, warned)
        elif step.kind == "call_module":
            result = bound.modules[step.target](*args, **kwargs)
        elif step.kind == "call_method":
            result = getattr(args[0], step.target)(*args[1:], **kwargs)
        else:
            result = step.target(*args, **kwargs)
        if step.splits:
            pieces = _new_maps(result, bound.segments[index][-len(step.slots) :])
            values.update(zip(step.slots, pieces, strict=True))
            del pieces
        else:
            values[step.slots[0]] = result
        del args, kwargs, result
        for slot in step.frees:
            del values[slot]
        # A hook may have edited the modules that are still to come.
        if cache and bound.program.called and not cache.holds(root):
            cache = None
    return fill(bound.program.result, value_of)


def _new_maps(output: Tensor, layers: Sequence[Segment]) -> Sequence[Tensor]:
    """What each of `layers` added to a block's `output`."""
    lasts = [layer.modules()[-1] for layer in layers]
    convs = [[m for m in layer.modules() if isinstance(m, Conv)][-1] for layer in layers]
    # Pruning by hand may leave `out_channels` as it was, and a parametrisation may keep state.
    weights = [conv._parameters.get("weight") for conv in convs]
    widths = [c.out_channels if w is None else len(w) for c, w in zip(convs, weights, strict=True)]
    widths.insert(0, output.shape[1] - sum(widths))
    order = slice(None, None, -1 if layers[0].prepends else 1)
    pieces = output.split_with_sizes(widths[order], 1)[order][1:]
    if output.dtype != torch.float32 or not torch.is_autocast_enabled(output.device.type):
        return pieces
    # The block's input has widened them.
    narrow = torch.get_autocast_dtype(output.device.type)
    pairs = zip(pieces, lasts, strict=True)
    return [piece.to(narrow) if isinstance(last, Conv) else piece for piece, last in pairs]
