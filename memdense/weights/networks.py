"""Finding the DenseNets among a state dict's keys, and naming their tensors in one way.

A model's keys and a file's both go through this, so they translate in every direction.
"""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

HEAD = "classifier."

# DataParallel, DDP and torch.compile each add a level to the keys of what they wrap.
_WRAPPERS = ("module", "_orig_mod")
_WRAPPER = rf"(?:{'|'.join(_WRAPPERS)})\."
_RESPELLINGS = (
    (rf"(?<=\.){_WRAPPER}", ""),
    (r"dense_(block|layer)", r"dense\1"),
    (r"(denselayer\d+\.)layers\.", r"\1"),  # MONAI
    (r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)", r"\1\2"),  # Before torch 0.4
)
_BLOCK = re.compile(r"dense_?block\d+\.")
# It ends at the tensor's name, so that an optimiser's `...conv1.weight.exp_avg` is no network.
_LAYER_TENSOR = re.compile(r"denseblock\d+\.denselayer\d+\.\w+\.(weight|bias|running_\w+)")
_BACKBONE_PART = re.compile(r"(conv|norm|relu|pool|denseblock|transition)\d+\.")


class Network(NamedTuple):
    """One DenseNet's keys, each under a name that is the same in every library."""

    # What comes before the network's own keys: "module" in "module.features.conv0.weight".
    prefix: str
    # What comes before the blocks: "module.features." there. Users also rename `features`.
    start: str
    # Named as inside torchvision's `features`.
    backbone: dict[str, str]
    # The head, and all else by its place from the network: "../fc.weight" is a wrapper's.
    others: dict[str, str]

    @property
    def head(self) -> dict[str, str]:
        return {name: key for name, key in self.others.items() if name.startswith(HEAD)}

    @property
    def first_key(self) -> str:
        return next(iter(self.backbone.values()))


def find_networks(keys: Iterable[str]) -> list[Network]:
    keys = list(keys)
    starts = (
        key[: block.start()]
        for key in keys
        if (block := _BLOCK.search(key)) and _LAYER_TENSOR.fullmatch(_respell(key[block.start() :]))
    )
    return [_network_at(start, keys) for start in dict.fromkeys(starts)]


def own_others(network: Network, networks: list[Network]) -> dict[str, str]:
    """Its `others`, less those that lie nearer to another of `networks`."""

    def nearness(key: str, to: Network) -> int:
        if key in cores[to.start]:
            return len(key)
        levels = zip(key.split("."), to.start.split("."), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], levels)))

    cores = {other.start: {*other.backbone.values(), *other.head.values()} for other in networks}
    return {
        name: key
        for name, key in network.others.items()
        if all(nearness(key, other) <= nearness(key, network) for other in networks)
    }


def unwrapped(keys: list[str]) -> list[str]:
    """Less the levels that wrappers around the whole model add."""
    while keys and any(all(key.startswith(f"{name}.") for key in keys) for name in _WRAPPERS):
        keys = [key.partition(".")[2] for key in keys]
    return keys


def _network_at(start: str, keys: list[str]) -> Network:
    *holder, stub = start.split(".")
    if not stub:  # With timm's `features_only` it is "features_", and the blocks have no holder.
        while holder and holder[-1] in _WRAPPERS:
            holder.pop()
        holder = holder[:-1]

    backbone: dict[str, str] = {}
    places: dict[str, str] = {}
    for key in keys:
        name = _respell(key.removeprefix(start))
        if key.startswith(start) and (start.endswith("features.") or _BACKBONE_PART.match(name)):
            if backbone.setdefault(name, key) != key:
                raise ValueError(f"{backbone[name]} and {key} are two values for one tensor")
        else:
            places[key] = _place_from(holder, key)
    # Levels named like wrappers are not counted, so keys can share a place. Those go by their keys.
    claims = Counter(places.values())
    others = {place if claims[place] == 1 else f"/{key}": key for key, place in places.items()}
    return Network(".".join(holder), start, backbone, _with_plain_head(others))


def _respell(name: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name


def _place_from(holder: list[str], key: str) -> str:
    levels, parts = list(holder), key.split(".")
    while levels and parts and levels[0] == parts[0]:
        del levels[0], parts[0]
    steps_up = max(1, sum(level not in _WRAPPERS for level in levels)) if levels else 0
    return "../" * steps_up + re.sub(r"^class_layers\.", HEAD, _respell(".".join(parts)))


def _with_plain_head(others: dict[str, str]) -> dict[str, str]:
    """A head of one layer is the same head as `classifier`, `classifier.0` or `classifier.out`."""
    layers = {name.rpartition(".")[0] for name in others if name.startswith(HEAD)}
    if len(layers) != 1:
        return others
    layer = re.escape(f"{layers.pop()}.")
    return {re.sub(f"^{layer}", HEAD, name): key for name, key in others.items()}
