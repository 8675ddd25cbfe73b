"""Finding the DenseNets among a state dict's keys, and giving their tensors canonical names.

A model's keys and a file's both get these names, so weights load from any library into any other.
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
_KEY_REWRITES = (
    (rf"(?<=\.){_WRAPPER}", ""),
    (r"dense_(block|layer)", r"dense\1"),
    (r"(denselayer\d+\.)layers\.", r"\1"),  # MONAI
    (r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)", r"\1\2"),  # Before torch 0.4
)
_BLOCK = re.compile(r"dense_?block\d+\.")
# It ends at the tensor's name, so that an optimiser's `...conv1.weight.exp_avg` is no network.
_LAYER_TENSOR = re.compile(r"denseblock\d+\.denselayer\d+\.\w+\.(weight|bias|running_\w+)")
_BACKBONE_PART = re.compile(r"(conv|norm|relu|pool|denseblock|transition)\d+\.|norm_final\.")


class DenseNetKeys(NamedTuple):
    """One DenseNet's keys, each under a name that is the same in every library."""

    # What comes before the network's own keys: "module" in "module.features.conv0.weight".
    prefix: str
    # What comes before the blocks: "module.features." there. Users also rename `features`.
    start: str
    # Named as inside torchvision's `features`.
    backbone: dict[str, str]
    # The head and all other keys, by relative path: "../fc.weight" is a wrapper's.
    others: dict[str, str]
    # Whether the tensors' shapes and order gave them these names, as their own could not.
    by_structure: bool = False

    @property
    def head(self) -> dict[str, str]:
        return {name: key for name, key in self.others.items() if name.startswith(HEAD)}

    @property
    def first_key(self) -> str:
        return next(iter(self.backbone.values()))

    def is_named_like(self, other: "DenseNetKeys") -> bool:
        """Whether the tensors that both have seem to come from one class."""
        return all(
            _canonical(f".{key.removeprefix(self.start)}")
            == _canonical(f".{other.backbone[name].removeprefix(other.start)}")
            for name, key in self.backbone.items()
            if name in other.backbone
        )


def find_networks(keys: Iterable[str]) -> list[DenseNetKeys]:
    keys = list(keys)
    starts = (
        key[: block.start()]
        for key in keys
        if (block := _BLOCK.search(key))
        and _LAYER_TENSOR.fullmatch(_canonical(key[block.start() :]))
    )
    return [_network_at(start, keys) for start in dict.fromkeys(starts)]


def own_others(network: DenseNetKeys, networks: list[DenseNetKeys]) -> dict[str, str]:
    """`network.others`, without the keys whose path is closer to another of `networks`."""

    def shared_depth(key: str, to: DenseNetKeys) -> int:
        if key in own_keys[to.start]:
            return len(key)
        levels = zip(key.split("."), to.start.split("."), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], levels)))

    own_keys = {other.start: {*other.backbone.values(), *other.head.values()} for other in networks}
    return {
        name: key
        for name, key in network.others.items()
        if all(shared_depth(key, other) <= shared_depth(key, network) for other in networks)
    }


def unwrapped(keys: list[str]) -> list[str]:
    """The keys without the prefixes that wrappers around the whole model add."""
    while keys and any(all(key.startswith(f"{name}.") for key in keys) for name in _WRAPPERS):
        keys = [key.partition(".")[2] for key in keys]
    return keys


def holder_of(features: list[str]) -> list[str]:
    """The path of the module that holds the one at the path `features`."""
    while features and features[-1] in _WRAPPERS:
        features = features[:-1]
    return features[:-1]


def network_in(
    holder: list[str], start: str, backbone: dict[str, str], keys: list[str]
) -> DenseNetKeys:
    """The network with this backbone. The rest of `keys` are named by their path from `holder`."""
    used = set(backbone.values())
    relative = {key: _relative_key(holder, key) for key in keys if key not in used}
    # Relative paths omit "module" and "_orig_mod", so two keys may share one. Then use the keys.
    counts = Counter(relative.values())
    others = {place if counts[place] == 1 else f"/{key}": key for key, place in relative.items()}
    return DenseNetKeys(".".join(holder), start, backbone, _with_plain_head(others))


def _network_at(start: str, keys: list[str]) -> DenseNetKeys:
    backbone: dict[str, str] = {}
    for key in keys:
        name = _canonical(key.removeprefix(start))
        inside = start.endswith("features.") or _BACKBONE_PART.match(name)
        if key.startswith(start) and inside and backbone.setdefault(name, key) != key:
            raise ValueError(f"{backbone[name]} and {key} are two values for one tensor")
    if not any(name.startswith("norm5.") for name in backbone):
        backbone = {re.sub(r"^norm_final\.", "norm5.", name): key for name, key in backbone.items()}
    # With timm's `features_only`, `stub` is "features_", and no module holds the blocks.
    *path, stub = start.split(".")
    return network_in(path if stub else holder_of(path), start, backbone, keys)


def _canonical(name: str) -> str:
    for pattern, replacement in _KEY_REWRITES:
        name = re.sub(pattern, replacement, name)
    return name


def _relative_key(holder: list[str], key: str) -> str:
    levels, parts = list(holder), key.split(".")
    while levels and parts and levels[0] == parts[0]:
        del levels[0], parts[0]
    steps_up = max(1, sum(level not in _WRAPPERS for level in levels)) if levels else 0
    return "../" * steps_up + re.sub(r"^class_layers\.", HEAD, _canonical(".".join(parts)))


def _with_plain_head(others: dict[str, str]) -> dict[str, str]:
    """A head of one layer is the same head as `classifier`, `classifier.0` or `classifier.out`."""
    layers = {name.rpartition(".")[0] for name in others if name.startswith(HEAD)}
    if len(layers) != 1:
        return others
    layer = re.escape(f"{layers.pop()}.")
    return {re.sub(f"^{layer}", HEAD, name): key for name, key in others.items()}
