"""Finding dense blocks, transitions and stems in a traced graph.

A match is a span of consecutive nodes, so fusing it moves nothing past anything else. Only its
dataflow is matched here: the planner goes on to check each module, as it does in a known class.
"""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import fx, nn

from ..._utils.dimensions import AvgPool, Conv, MaxPool
from ..plan.known import NORMS, RECOMPUTABLE, full_name
from ..plan.segments import DropoutSpec, Role
from .nodes import as_module, concatenated, dropout_of, sole_input
from .tracer import is_leaf

Nodes = tuple[fx.Node, ...]

# Patterns over `Matcher._run`'s letters. A layer starts with a module that leaves its input alone.
_LAYER = re.compile("(n[na]*)?c[nac]*")
# Each with the role that has to come just before it. Where a U-Net takes a skip map, a stem or a
# transition is cut in two, so that the map stays on the gradient's path.
_PATTERNS: list[tuple[Role, Role | None, re.Pattern[str]]] = [
    ("transition", None, re.compile("na?(c[pm]|pc)")),
    ("stem", None, re.compile(r"cna?(m|(?=\|m))")),
    ("norm", "layer", re.compile("na?")),
    ("pooling", "stem", re.compile("m")),
    ("pooling", "norm", re.compile("cp")),
]


class Part(NamedTuple):
    """The nodes that a segment's `calls` come from, and its other fields."""

    role: Role
    nodes: Nodes
    dropout: DropoutSpec = DropoutSpec()
    opens_block: bool = False
    prepends: bool = False
    reads_copy: bool = False


class Match(NamedTuple):
    """`parts` compute the nodes from `start` to `stop`, of which only the last is used later."""

    start: int
    stop: int
    input: fx.Node
    parts: tuple[Part, ...]
    # Or else a block's layers' results, which later concatenations use one by one.
    pieces: Nodes = ()


class Matcher:
    def __init__(
        self, nodes: Sequence[fx.Node], modules: Sequence[nn.Module], watched: Container[int]
    ) -> None:
        """`watched` has the indices of the modules whose inputs a hook can see."""
        self._nodes = nodes
        self._watched = {
            n for n in nodes if n.op == "call_module" and int(str(n.target)) in watched
        }
        self._order = {node: index for index, node in enumerate(nodes)}
        self.modules: dict[fx.Node, nn.Module] = {}  # For nodes that take one tensor to another.
        for node in nodes:
            if node.op != "call_module":
                module = as_module(node)
            elif sole_input(node) and len(node.args) == 1 and not node.kwargs:
                module = modules[int(str(node.target))]
            else:
                continue
            if module is not None and is_leaf(module):
                self.modules[node] = module
        self._letters = "".join(_letter(self.modules.get(node)) for node in nodes)

    def matches(self) -> list[Match]:
        """In order. Those that hand one tensor straight on are joined."""
        found: list[Match] = []
        start = 0
        while start < len(self._nodes):
            before = found[-1] if found and found[-1].stop == start else None
            match = self._block(start) or self._between_blocks(start, before)
            if match is None:
                start += 1
                continue
            if before and self._feeds(before, match):
                found.pop()
                parts = before.parts + match.parts
                match = match._replace(start=before.start, input=before.input, parts=parts)
            found.append(match)
            start = match.stop
        return found

    def _feeds(self, before: Match, match: Match) -> bool:
        last = self._nodes[before.stop - 1]
        return not before.pieces and match.input is last and self._used_before(last, match.stop)

    def _used_before(self, node: fx.Node, stop: int) -> bool:
        return all(self._order[user] < stop for user in node.users)

    def _run(self, start: int) -> str:
        """The letters of the modules from `start` on that each take the one before's result.

        A `|` follows a result that is used elsewhere too.
        """
        letters, nodes = "", self._nodes
        for index in range(start, len(nodes)):
            if self._letters[index] == "?":
                break
            if index > start:
                if nodes[index].args[0] is not nodes[index - 1]:
                    break
                letters += "|" if len(nodes[index - 1].users) > 1 else ""
            letters += self._letters[index]
        return letters

    def _between_blocks(self, start: int, before: Match | None) -> Match | None:
        run = self._run(start)
        source = self._nodes[start].args[0] if run else None
        after = before.parts[-1].role if before and source is self._nodes[start - 1] else None
        for role, previous, pattern in _PATTERNS:
            found = pattern.match(run)
            if found and previous in (None, after):
                stop = start + len(found[0])
                if role == "stem" and not self._block(stop + ("m" not in found[0])):
                    continue
                assert isinstance(source, fx.Node)
                return Match(start, stop, source, (Part(role, tuple(self._nodes[start:stop])),))
        return None

    def _block(self, start: int) -> Match | None:
        """The longest run of layers that each read the concatenation of all that came before."""
        nodes, at = self._nodes, start
        # The parts of each concatenation so far, through any nested ones.
        joined: dict[fx.Node, Nodes] = {}
        if start >= len(nodes):
            return None
        if len(copied := concatenated(nodes[start]) or ()) == 1:
            source, joined[nodes[start]], at = copied[0], copied, start + 1
        elif nodes[start] in self.modules:
            source = nodes[start].all_input_nodes[0]
            if source is nodes[start - 1] and (parts := concatenated(source)):
                joined[source] = parts
        else:
            return None

        def flat(*parts: fx.Node) -> Nodes:
            return tuple(each for part in parts for each in joined.get(part, (part,)))

        maps, layers, results, options = flat(source), list[Part](), list[fx.Node](), list[Match]()
        while (layer := self._layer(at)) and flat(read := nodes[at].all_input_nodes[0]) == maps:
            end = at + len(layer.nodes) + (layer.dropout.rate > 0)
            new, following = nodes[end - 1], concatenated(nodes[end]) or ()
            prepends = flat(*following) == (new, *maps)
            joins = prepends or flat(*following) == (*maps, new)
            if not joins and layers:  # The last layer of a block that returns only its new maps.
                prepends = layers[0].prepends
            if not (joins or layers) or (layers and prepends != layers[0].prepends):
                break
            copy = read in joined and read not in following and read is not source
            layers.append(
                layer._replace(opens_block=not layers, prepends=prepends, reads_copy=copy)
            )
            results.append(new)
            options.append(Match(start, end, source, tuple(layers), tuple(results)))
            if not joins:
                break
            maps = joined[nodes[end]] = flat(*following)
            options.append(Match(start, at := end + 1, source, tuple(layers)))
        for match in reversed(options):
            # One convolution beside its input is common outside DenseNets.
            dense = len(match.parts) > 1 or _letter(self.modules[match.parts[0].nodes[0]]) == "n"
            if dense and self._is_closed(match):
                return match
        return None

    def _layer(self, start: int) -> Part | None:
        found = _LAYER.match(self._run(start))
        if not found:
            return None
        stop = start + len(found[0])
        last, after = self._nodes[stop - 1 : stop + 1]
        dropout = dropout_of(after.target, after.args, after.kwargs)
        if not (dropout and after.args[0] is last and len(last.users) == 1):
            dropout = DropoutSpec()
        return Part("layer", tuple(self._nodes[start:stop]), dropout)

    def _is_closed(self, match: Match) -> bool:
        """Whether later nodes need only what the block gives. Concatenating copies its parts."""
        inner = self._nodes[match.start : match.stop - (not match.pieces)]
        # Taken from the block's output, the pieces' gradients would pass through a hook's input.
        if match.pieces and not self._watched.isdisjoint(inner):
            return False
        return all(
            self._order[user] < match.stop or (node in match.pieces and concatenated(user))
            for node in inner
            for user in node.users
        )


def _letter(module: nn.Module | None) -> str:
    """Convolution, norm, activation, max pooling, average pooling, or anything else."""
    if isinstance(module, Conv):
        return "c"
    if isinstance(module, MaxPool | AvgPool):
        return "m" if isinstance(module, MaxPool) else "p"
    name = full_name(type(module))
    if name in NORMS or (name in RECOMPUTABLE and "Norm" in name):
        return "n"
    return "a" if name.startswith("torch.nn.modules.activation.") or name in RECOMPUTABLE else "?"
