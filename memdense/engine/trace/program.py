"""A traced `forward` as a list of steps, in which each match has become a run of segments.

A program holds no module of the model, so DataParallel's replicas share their original's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from torch import fx, nn

from ..._utils.dimensions import Conv
from ..plan.container import Efficient, is_converted, options_of
from ..plan.reason import FallbackReason
from ..plan.segments import EngineOptions, Segment
from .facts import CHILD, MAPPINGS, ModuleFacts
from .likely_blocks import likely_blocks
from .matching import Match, Matcher, Part
from .nodes import CATS, concatenated, gives_tensor
from .tracer import Trace, trace
from .watcher import Pin

_NO_MATCH = FallbackReason(
    "",
    "does not compute just norms, activations and convolutions, a dropout at their end, and a "
    "concatenation with its input",
    "write it so",
)


class Slot(NamedTuple):
    """Among a step's arguments, a value that an earlier step computed. The input is slot 0."""

    number: int


class SegmentTemplate(NamedTuple):
    segment: Segment  # With no `calls`, and with a `prefix` below the traced module.
    calls: tuple[tuple[str, int | nn.Module], ...]  # An index, or the module for a function.
    block: int  # The index of a known container around it, whose options count. Or else 0.

    def indices(self) -> list[int]:
        return [index for _, index in self.calls if isinstance(index, int)]


class Step(NamedTuple):
    kind: Literal["call_function", "call_method", "call_module", "segments"]
    target: Any  # A function, a method's name, a module's index, or `SegmentTemplate`s.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    slots: tuple[int, ...]  # For its result.
    splits: bool = False  # Whether each slot takes the new maps of one of the last layers.
    frees: tuple[int, ...] = ()


class Program(NamedTuple):
    steps: tuple[Step, ...]  # With none, the module's own `forward` has to run.
    result: Any
    facts: list[ModuleFacts]
    volatile: tuple[int, ...]  # Those of `facts` that can change with no attribute being set.
    pins: list[Pin]
    guarded_pins: list[Pin]  # Those that `torch.compile` is to guard on.
    inlined: tuple[int, ...]  # The modules whose `forward` the steps stand for, besides the root.
    called: tuple[int, ...]  # The modules that run code which the trace has not seen.
    may_concatenate: bool
    # What looks like a dense block or layer, and is neither among the steps nor converted itself.
    left: tuple[tuple[str, FallbackReason], ...]

    def templates(self) -> Iterator[SegmentTemplate]:
        return (each for step in self.steps if step.kind == "segments" for each in step.target)

    def indices(self) -> Iterator[int]:
        """Of the modules that it calls, in order."""
        for step in self.steps:
            if step.kind == "call_module":
                yield step.target
            for each in step.target if step.kind == "segments" else ():
                yield from each.indices()


def fill(template: Any, leaf: Callable[[Any], Any]) -> Any:
    """`template` with `leaf` applied to all that its lists, tuples, dicts and slices hold."""
    if isinstance(template, Slot):
        return leaf(template)
    if isinstance(template, list | tuple):
        items = [fill(item, leaf) for item in template]
        return items if isinstance(template, list) else tuple(items)
    if isinstance(template, dict):
        kind = type(template) if type(template) in MAPPINGS else dict
        return kind([(key, fill(item, leaf)) for key, item in template.items()])
    if isinstance(template, slice):
        return slice(*fill((template.start, template.stop, template.step), leaf))
    return leaf(template)


def program_of(root: nn.Module) -> tuple[Program, list[nn.Module]]:
    """Trace `root` as it is now. Its modules come too, as the program's facts list them."""
    traced = trace(root)
    joins = traced.graph is None or any(node.target in CATS for node in traced.graph.nodes)
    steps, result = _steps(traced) if traced.graph else ((), None)
    if steps and traced.causes and not _outlasts_unseen_code(traced, result):
        steps, traced.causes[0] = (), "may read what a hook or a module that it calls has stored"
    volatile = tuple(n for n, each in enumerate(traced.facts) if n == 0 or each.reads_container)
    guarded = [pin for pin in traced.pins if pin.is_guardable()]
    called = tuple(index for index in traced.causes if index)
    checks = (traced.facts, volatile, traced.pins, guarded)
    program = Program(
        steps, result, *checks, tuple(traced.inlined), called, joins or bool(called), ()
    )
    return program._replace(left=tuple(_left_alone(program, traced))), traced.modules


def bind(
    step: Step, modules: Sequence[nn.Module], prefix: str, options: EngineOptions
) -> list[Segment]:
    """A step's segments, with the live `modules`."""
    segments = []
    for segment, calls, block in step.target:
        container = modules[block]
        own = options_of(container) if isinstance(container, Efficient) else options
        own.check()
        live = [(name, modules[each] if isinstance(each, int) else each) for name, each in calls]
        segments.append(segment._replace(options=own, prefix=prefix + segment.prefix, calls=live))
    return segments


def _steps(traced: Trace) -> tuple[tuple[Step, ...], Any]:
    graph = traced.graph
    assert graph is not None
    result = fill(traced.result, lambda each: each.node if isinstance(each, fx.Proxy) else each)
    graph.output(result)
    for node in reversed(graph.nodes):
        if concatenated(node) and not node.users:
            graph.erase_node(node)
    nodes = list(graph.nodes)
    matcher = Matcher(nodes, traced.modules, traced.causes)
    matches = {match.start: match for match in matcher.matches()}
    if not matches:
        return (), None
    slots = {node: number for number, node in enumerate(nodes)}
    last_reads: dict[int, int] = {}
    steps: list[Step] = []

    def slot_of(value: object) -> object:
        if not isinstance(value, fx.Node):
            return value
        last_reads[slots[value]] = len(steps)
        return Slot(slots[value])

    at = 1
    while at < len(nodes) - 1:
        node, match = nodes[at], matches.get(at)
        if match:
            made = tuple(slots[each] for each in match.pieces) or (match.stop - 1,)
            templates = tuple(_templates(match, len(steps), matcher, traced))
            step = Step(
                "segments", templates, (slot_of(match.input),), {}, made, bool(match.pieces)
            )
        else:
            target = int(node.target) if node.op == "call_module" else node.target
            step = Step(
                node.op, target, fill(node.args, slot_of), fill(node.kwargs, slot_of), (at,)
            )
        last_reads |= dict.fromkeys(step.slots, len(steps))
        steps.append(step)
        at = match.stop if match else at + 1
    result = fill(result, slot_of)
    for slot, index in last_reads.items():
        if index < len(steps):
            steps[index] = steps[index]._replace(frees=(*steps[index].frees, slot))
    return tuple(steps), result


def _templates(
    match: Match, step: int, matcher: Matcher, traced: Trace
) -> Iterator[SegmentTemplate]:
    by_path = {path: index for index, path in enumerate(traced.paths)}
    known = [
        path for path, index in by_path.items() if isinstance(traced.modules[index], Efficient)
    ]
    names = defaultdict(list)
    for each, path in zip(traced.facts, traced.paths, strict=True):
        names[each.first].append(path)
    for number, part in enumerate(match.parts):
        indices = {n: int(str(n.target)) for n in part.nodes if n.op == "call_module"}
        # A module that several layers share, such as a ReLU, goes by its name in this one.
        home = traced.paths[max(indices.values(), default=0)].rpartition(".")[0] + "."
        paths = {
            node: max(names[index], key=lambda path: path.startswith(home))
            for node, index in indices.items()
        }
        levels = zip(*(path.split(".")[:-1] for path in paths.values()), strict=False)
        shared = takewhile(lambda level: len(set(level)) == 1, levels)
        prefix = "".join(f"{level[0]}." for level in shared)
        calls = tuple(
            (paths[node].removeprefix(prefix), indices[node])
            if node in indices
            else (getattr(node.target, "__name__", str(node.target)), matcher.modules[node])
            for node in part.nodes
        )
        around = max((path for path in known if prefix.startswith(f"{path}.")), key=len, default="")
        yield SegmentTemplate(_segment(part, (step, number), prefix), calls, by_path[around])


def _segment(part: Part, position: tuple[int, int], prefix: str) -> Segment:
    fields = part._asdict()
    del fields["nodes"]
    options = EngineOptions("auto", "auto", "auto")
    return Segment(position=position, options=options, prefix=prefix, calls=None, **fields)


def _outlasts_unseen_code(traced: Trace, result: Any) -> bool:
    """Whether the steps are safe beside a hook, which may store results for `forward` to pick up.

    A block is. A model with more to do runs its own `forward`, and its blocks still fuse.
    """
    assert traced.graph is not None
    functions = (node for node in traced.graph.nodes if node.op in ("call_function", "call_method"))
    only_calls = all(map(gives_tensor, functions))
    stores = any(
        _could_store(value) or (value is None and each.parent < 0)
        for each in traced.facts
        for _, value in each.attributes
    )
    return only_calls and isinstance(result, Slot) and not stores


def _could_store(frozen: Any) -> bool:
    """Whether a `frozen` attribute is a list or a dict, other than a list of children."""
    if not (isinstance(frozen, tuple) and frozen[0] in (list, *MAPPINGS)):
        return False
    return not (frozen[1] and all(type(item) is tuple and item[0] == CHILD for item in frozen[1]))


def _left_alone(program: Program, traced: Trace) -> Iterator[tuple[str, FallbackReason]]:
    modules, paths = traced.modules, traced.paths
    fused = {
        modules[index]
        for template in program.templates()
        if template.segment.role == "layer"
        for index in template.indices()
    }
    delegated = traced.causes if program.steps else range(len(modules))
    for index in delegated:
        inner = [each for each in modules[index].modules() if index and is_converted(each)]
        fused |= {conv for each in inner for conv in each.modules() if isinstance(conv, Conv)}
    # The innermost cause first.
    causes = sorted(((paths[i], cause) for i, cause in traced.causes.items()), reverse=True)
    nodes = traced.graph.nodes if traced.graph else ()
    called = [*traced.causes, *(int(node.target) for node in nodes if node.op == "call_module")]
    unfused = {each for index in called for each in modules[index].modules()} - fused
    for block, layers in likely_blocks(modules[0]):
        left = [name for name, conv in layers.items() if conv in unfused]
        if len(left) == len(layers):
            yield block, _blame(left[0], block, causes)
        else:
            yield from ((name, _blame(name, block, causes)) for name in left)


def _blame(layer: str, block: str, causes: Sequence[tuple[str, str]]) -> FallbackReason:
    def within(path: str, outer: str) -> bool:
        return not outer or f"{path}.".startswith(f"{outer}.")

    found = [
        *(each for each in causes if within(each[0], layer)),
        *(each for each in causes if within(each[0], block)),
        *(each for each in causes if within(layer, each[0])),
    ]
    return FallbackReason(*found[0]) if found else _NO_MATCH._replace(name=layer)
