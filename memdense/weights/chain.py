"""Ordering convolutions and norms as a DenseNet calls them, from their shapes and not their names.

Many have equal shapes, and a file's keys may be sorted or declared in any order. So the modules
are put in queues, one for each pattern of name (`block#.layer.#.bn#`), in the order of their
numbers. A chain is a way to empty the queues such that each module reads the last one's channels.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

Role = Literal["norm", "1x1", "spatial", "linear", "other"]
Part = dict[str, Role]

# Each part's modules, under torchvision's names.
_STEMS: tuple[Part, ...] = ({"conv0": "spatial"}, {"conv0": "spatial", "norm0": "norm"})
_LAYERS: tuple[Part, ...] = (
    {"norm1": "norm", "conv1": "1x1", "norm2": "norm", "conv2": "spatial"},
    {"norm1": "norm", "conv1": "spatial"},
)
_TRANSITION: Part = {"norm": "norm", "conv": "1x1"}
_LAST: Part = {"norm5": "norm"}
_FIRST_LAYER = "denseblock1.denselayer1."
# Names that say nothing leave a factorial number of chains to try.
_MOST_TRIES_PER_MODULE = 50


class StoredModule(NamedTuple):
    path: tuple[str, ...]
    role: Role
    in_channels: int
    out_channels: int

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def pattern(self) -> str:
        return re.sub(r"\d+", "#", self.name)


# By torchvision's names, such as "denseblock1.denselayer2.conv1".
ModuleChain = dict[str, StoredModule]


class AmbiguousChainError(ValueError):
    """The modules can be chained in more than one way."""


def find_chain(
    modules: list[StoredModule], is_spare: Callable[[StoredModule], bool]
) -> ModuleChain | None:
    """The one DenseNet that `modules`, which come as they were stored, make.

    Those that are spare may be left over.
    """
    queues: dict[str, list[StoredModule]] = defaultdict(list)
    for module in sorted(modules, key=lambda m: list(map(int, re.findall(r"\d+", m.name)))):
        queues[module.pattern].append(module)
    names = [module.name for module in modules]
    # Layers that are all named alike come first, and the stored order last.
    searches = [_ChainSearch(list(queues.values()), is_spare, alike) for alike in (True, False)]
    if names != sorted(names):
        searches.append(_ChainSearch([modules], is_spare, alike=False))
    ambiguity = None
    for search in searches:
        try:
            if chain := search.only_chain():
                return chain
        except AmbiguousChainError as error:
            ambiguity = error
    if ambiguity:
        raise ambiguity
    return None


class _PartialChain(NamedTuple):
    chain: ModuleChain
    taken: tuple[int, ...]  # From each queue.
    width: int | None  # The channels that the next module reads.
    block: int = 1
    layers: int = 0  # In this block so far.


class _ChainSearch:
    def __init__(
        self,
        queues: list[list[StoredModule]],
        is_spare: Callable[[StoredModule], bool],
        alike: bool,
    ) -> None:
        """`alike` asks that every layer has the first one's patterns of name."""
        self._queues, self._is_spare, self._alike = queues, is_spare, alike
        self._modules = [module for queue in queues for module in queue]
        # The norms, and the convolutions, that each container holds.
        self._held = Counter(
            (module.path[:depth], module.role == "norm")
            for module in self._modules
            for depth in range(len(module.path))
        )

    def only_chain(self) -> ModuleChain | None:
        chains = self._chains()
        first, second = next(chains, None), next(chains, None)
        if first and second:
            one, other = next(
                pair
                for pair in zip(first.values(), second.values(), strict=False)
                if pair[0] != pair[1]
            )
            raise AmbiguousChainError(f"{one.name} and {other.name} could be in each other's place")
        return first

    def _chains(self) -> Iterator[ModuleChain]:
        empty = _PartialChain({}, (0,) * len(self._queues), None)
        tries = _MOST_TRIES_PER_MODULE * len(self._modules)
        for layer in _LAYERS:
            stack = [each for stem in _STEMS for each in self._extended(empty, "", stem)]
            while stack:
                partial, before = stack.pop(), len(stack)
                stack += self._continuations(partial, layer)
                if (tries := tries - (len(stack) - before)) < 0:
                    raise AmbiguousChainError("their names do not say which come first")
                for whole in self._extended(partial, "", _LAST) if partial.layers else ():
                    left = (q[taken:] for q, taken in zip(self._queues, whole.taken, strict=True))
                    if all(self._is_spare(module) for queue in left for module in queue):
                        yield whole.chain

    def _continuations(self, partial: _PartialChain, layer: Part) -> Iterator[_PartialChain]:
        block, number = partial.block, partial.layers + 1
        prefix = f"denseblock{block}.denselayer{number}."
        for each in self._extended(partial, prefix, layer):
            assert partial.width and each.width
            if not self._alike or all(
                each.chain[prefix + name].pattern == each.chain[_FIRST_LAYER + name].pattern
                for name in layer
            ):
                yield each._replace(width=partial.width + each.width, layers=number)
        if partial.layers:
            for each in self._extended(partial, f"transition{block}.", _TRANSITION):
                yield each._replace(block=block + 1, layers=0)

    def _extended(self, partial: _PartialChain, prefix: str, part: Part) -> Iterator[_PartialChain]:
        for run, taken in self._runs(list(part.values()), partial.taken, partial.width):
            if not prefix or self._belong_together(run):
                named = {prefix + name: module for name, module in zip(part, run, strict=True)}
                chain = partial.chain | named
                yield partial._replace(chain=chain, taken=taken, width=run[-1].out_channels)

    def _runs(
        self, roles: list[Role], taken: tuple[int, ...], width: int | None
    ) -> Iterator[tuple[list[StoredModule], tuple[int, ...]]]:
        """Each way to take modules of these roles next."""
        if not roles:
            yield [], taken
            return
        for at, queue in enumerate(self._queues):
            for module in queue[taken[at] : taken[at] + 1]:
                if module.role == roles[0] and width in (None, module.in_channels):
                    after = (*taken[:at], taken[at] + 1, *taken[at + 1 :])
                    for rest, end in self._runs(roles[1:], after, module.out_channels):
                        yield [module, *rest], end

    def _belong_together(self, run: Sequence[StoredModule]) -> bool:
        """A norm lies with the convolution that it feeds, and a layer's two such pairs together."""
        for first, second in pairwise(run):
            pairs = 1 if first.role == "norm" else 2
            if self._container(first, pairs) != self._container(second, pairs):
                return False
        return True

    def _container(self, module: StoredModule, pairs: int) -> tuple[str, ...]:
        """The innermost one around `module` that holds this many norms and convolutions."""
        path = module.path
        while path and min(self._held[path, True], self._held[path, False]) < pairs:
            path = path[:-1]
        return path
