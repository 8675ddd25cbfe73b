"""Choosing, by tracing, the modules of a model to convert, and confirming each on a tiny input."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.dimensions import Conv
from .._utils.hooks import is_memdenses
from .._utils.torch_private import has_own_call, tree_leaves
from ..fallback import Warned
from .plan.container import Efficient, Traced, is_converted, plain_class, plain_forward
from .plan.reason import FallbackReason
from .run.traced import BoundProgram, run_program
from .trace.facts import MAPPINGS, SEQUENCES, listed_modules, modules_if_unchanged
from .trace.likely_blocks import likely_blocks
from .trace.program import Program, program_of
from .trace.stand_ins import BOOKKEEPING, blank_copy
from .trace.tracer import is_leaf

# A module with a head of its own takes only some sizes.
_SIDES = (4, 8, 16, 28, 32, 64, 224)
_MOST_POSITIONS = 224**2
_TOLERANCE = 1e-9
_UNCONFIRMED = FallbackReason(
    "", "could not be confirmed on a small float64 input", "make each block a module of its own"
)
_UNFUSED = FallbackReason("the confirmation", "compares dropout's masks too")


class Recogniser:
    """It works on copies without hooks, one in training mode and one in eval mode."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._twins: dict[bool, dict[nn.Module, nn.Module]] = {True: {}, False: {}}
        self._programs: dict[nn.Module, list[Program]] = {}
        self._layers: dict[nn.Module, nn.Module] = {}  # Of a traced layer's modules, the first.
        self._confirmed: set[nn.Module] = set()  # All the modules inside a confirmed one.
        self._unconfirmed: set[nn.Module] = set()
        self._chosen: list[nn.Module] = []
        self._transitions: list[nn.Module] = []

    def choose(self) -> list[nn.Module]:
        """The modules that fuse something which none of their descendants can.

        Blocks and transitions are among them even where their parent is, for when it cannot run
        its trace, as under a hook.
        """
        self._visit(self._model)
        dense = self._chosen or any(map(is_converted, self._model.modules()))
        return self._chosen + self._transitions if dense else []

    def _visit(self, module: nn.Module) -> None:
        if _is_known(module) or isinstance(module, Traced):
            self._confirmed.update(module.modules())
        if _is_known(module) or not _convs(module) or self._is_within_a_layer(module):
            return
        new = _is_candidate(module)
        runs = self._runs(module) if new or isinstance(module, Traced) else []
        if new and all(map(_is_transition, self._programs_of(module))):
            self._transitions.append(module)
            return
        for child in module.children():
            self._visit(child)
        if not (new and runs):
            return
        program = self._programs_of(module)[0]
        modules = listed_modules(module, program.facts)
        inlined = (modules[index] for index in program.inlined)
        inner = [set(m.modules()) for m in inlined if m in self._chosen or is_converted(m)]
        if any(not any(run <= each for each in inner) for run in runs):
            if self._confirm(module):
                self._chosen.append(module)
            else:
                self._unconfirmed.update(module.modules())

    def _is_within_a_layer(self, module: nn.Module) -> bool:
        first, *others = {self._layers.get(conv) for conv in _convs(module)}
        return first is not None and not others

    def _programs_of(self, module: nn.Module) -> list[Program]:
        if module not in self._programs:
            twins = [_twin(module, training, memo) for training, memo in self._twins.items()]
            first = program_of(twins[0])[0]
            same = modules_if_unchanged(twins[1], first.facts)  # If it never read `training`.
            self._programs[module] = [first, first if same else program_of(twins[1])[0]]
        return self._programs[module]

    def _runs(self, module: nn.Module) -> list[set[nn.Module]]:
        """The modules of each step with dense layers, if both modes have the same layers."""
        training, evaluating = self._programs_of(module)
        if _layer_indices(training) != _layer_indices(evaluating):
            return []
        modules, runs = listed_modules(module, training.facts), []
        for step in training.steps:
            templates = step.target if step.kind == "segments" else ()
            parts = [(t.segment.role, [modules[i] for i in t.indices()]) for t in templates]
            if layers := [own for role, own in parts if role == "layer"]:
                runs.append({each for _, own in parts for each in own})
                self._layers |= {each: own[0] for own in layers for each in own}
        return runs

    def _confirm(self, module: nn.Module) -> bool:
        """Whether its layers have all been confirmed, in blocks inside it or else now."""
        programs = self._programs_of(module)
        modules = listed_modules(module, programs[0].facts)
        layers = {modules[index] for index in _layer_indices(programs[0])}
        if layers <= self._confirmed:
            return True
        if not any(program.called for program in programs):
            candidates = [module]
        else:  # Code that the trace has not seen must not run, so each layer is confirmed alone.
            candidates = [each for each in module.modules() if _is_candidate(each)]
        for each in candidates:
            own = self._programs_of(each)
            if all(p.steps and not p.called for p in own) and _agrees(each, own):
                self._confirmed.update(each.modules())
        return layers <= self._confirmed

    def left_alone(self) -> Iterator[tuple[str, FallbackReason | None]]:
        """What looks like a dense block and is not all converted, and why.

        There is no reason where converting is all that it takes.
        """
        named = dict(self._model.named_modules())
        for block, layers in likely_blocks(self._model):
            lineage = [block]
            while lineage[-1]:
                lineage.append(lineage[-1].rpartition(".")[0])
            if any(_is_known(named[path]) for path in lineage):
                continue
            owners = [path for path in lineage if _has_forward(named[path])]
            if not owners:
                yield block, FallbackReason(block or "the model", "has no forward", "give it one")
                continue
            owner = next((path for path in owners if not self._is_list(named[path])), owners[0])
            prefix = owner and f"{owner}."
            left = [
                reason.under(prefix)
                for program in self._programs_of(named[owner])
                for name, reason in program.left
                if (prefix + name).rstrip(".") in (block, *layers)
            ]
            if left:
                yield block, left[0]
            elif not any(is_converted(named[path]) for path in [*lineage, *layers]):
                yield (
                    block,
                    _UNCONFIRMED.under(prefix) if named[block] in self._unconfirmed else None,
                )

    def _is_list(self, module: nn.Module) -> bool:
        """Whether it is a Sequential whose layers are concatenated by the module around it."""
        chains = plain_forward(type(module)) is nn.Sequential.forward
        return chains and not self._programs_of(module)[0].may_concatenate


def _convs(module: nn.Module) -> list[Conv]:
    return [each for each in module.modules() if isinstance(each, Conv)]


def _is_transition(program: Program) -> bool:
    roles = [each.segment.role for each in program.templates()]
    return len(program.steps) == 1 and roles == ["transition"]


def _is_known(module: nn.Module) -> bool:
    return isinstance(module, Efficient) and module._holds != "features"


def _is_candidate(module: nn.Module) -> bool:
    foreign = not (is_leaf(module) or is_converted(module) or is_memdenses(module))
    return foreign and _has_forward(module) and not has_own_call(type(module))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _layer_indices(program: Program) -> set[int]:
    layers = (each for each in program.templates() if each.segment.role == "layer")
    return {index for each in layers for index in each.indices()}


def _twin(
    module: nn.Module,
    training: bool,
    memo: dict[nn.Module, nn.Module],
    replace: Callable[[Tensor], Tensor] | None = None,
) -> nn.Module:
    """A copy with no hooks. With `replace` it has other tensors too, and the plain classes."""
    if isinstance(module, torch.jit.ScriptModule):  # It cannot be copied so, and is never run.
        return module
    if module not in memo:

        def copied(table: dict[str, Any]) -> dict[str, Any]:
            pairs = table.items()
            return {k: replace(v) if replace and isinstance(v, Tensor) else v for k, v in pairs}

        memo[module] = twin = blank_copy(plain_class(type(module)) if replace else type(module))
        vars(twin).update(vars(nn.Module()))  # `__init__` would go through its class's properties.
        skipped = {*BOOKKEEPING, "_compiled_call_impl", "_plans", "_programs"}
        vars(twin).update(copied({k: v for k, v in vars(module).items() if k not in skipped}))
        # A SyncBatchNorm would wait for other processes.
        vars(twin)["training"] = training and not (replace and isinstance(twin, nn.SyncBatchNorm))
        twin._parameters.update(copied(module._parameters))
        twin._buffers.update(copied(module._buffers))
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else _twin(child, training, memo, replace)
        for name in vars(twin).keys() - skipped:
            vars(twin)[name] = _with_twins(vars(twin)[name], memo)
    return memo[module]


def _with_twins(value: Any, memo: dict[nn.Module, nn.Module]) -> object:
    """For a plain list or dict through which a module reaches those that it has registered."""

    def twin_of(item: object) -> object:
        return memo.get(item, item) if isinstance(item, nn.Module) else item

    if type(value) in SEQUENCES:
        return type(value)(map(twin_of, value))
    if type(value) in MAPPINGS:
        return type(value)({key: twin_of(item) for key, item in value.items()})
    return value


def _agrees(module: nn.Module, programs: list[Program]) -> bool:
    """Whether each mode's program equals the module's own `forward`, on random weights."""
    generator, made = torch.Generator().manual_seed(0), dict[Tensor, Tensor]()

    def random(shape: tuple[int, ...], low: float, high: float) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(low, high, generator=generator).double()

    def replace(tensor: Tensor) -> Tensor:
        if tensor not in made:
            if not tensor.is_floating_point():
                made[tensor] = torch.zeros_like(tensor, device="cpu")
            elif tensor.dim() > 1:
                bound = (len(tensor) / tensor.numel()) ** 0.5
                made[tensor] = random(tensor.shape, -bound, bound)
            else:
                made[tensor] = random(tensor.shape, 0.2, 1)
        return made[tensor]

    # Whatever torch raises here, for a lazy module or a size that does not fit, confirms nothing.
    with suppress(Exception), torch.no_grad():
        twins = [_twin(module, training, {}, replace) for training in (True, False)]
        modules = listed_modules(twins[0], programs[0].facts)
        conv: Any = next(modules[i] for i in programs[0].indices() if isinstance(modules[i], Conv))
        channels, axes = conv.weight.shape[1] * conv.groups, len(conv.kernel_size)
        for side in (side for side in _SIDES if side**axes <= _MOST_POSITIONS):
            x = random((2, channels, *[side] * axes), -1, 2)
            with suppress(RuntimeError, ValueError):
                pairs = zip(twins, programs, strict=True)
                return all(_same_result(twin, program, x) for twin, program in pairs)
    return False


def _same_result(twin: nn.Module, program: Program, x: Tensor) -> bool:
    bound = BoundProgram.of(program, listed_modules(twin, program.facts))
    if any(each.segment.dropout.rate for each in program.templates()):
        # The engine draws other masks from a seed than torch's dropout does.
        for segments in bound.segments.values():
            segments[:] = [segment.blocked_by(_UNFUSED) for segment in segments]
    with torch.random.fork_rng(devices=[]):
        expected = tree_leaves(plain_forward(type(twin))(twin, x.clone()))
    with torch.random.fork_rng(devices=[]):
        results = tree_leaves(run_program(bound, twin, x.clone(), None, Warned()))
    return len(results) == len(expected) and all(map(_same, results, expected))


def _same(result: object, expected: object) -> bool:
    if not (isinstance(result, Tensor) and isinstance(expected, Tensor)):
        return type(result) is type(expected) and result == expected
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return False
    error = (result.double() - expected.double()).norm()
    return bool(error <= _TOLERANCE * expected.double().norm())
