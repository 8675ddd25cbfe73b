"""Choosing which DenseNet of a model to fill, and which one of a checkpoint to read."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from .files import WeightSource, is_conv_weight
from .networks import HEAD, DenseNetKeys, find_networks, own_others, unwrapped
from .structure import find_by_structure


def same_keys(
    own: Mapping[str, Tensor], source: WeightSource, prefix: str | None
) -> dict[str, str]:
    """The source's key for each of the model's, if it was saved from a model built the same way."""
    saved = _only_state_dict(source, prefix)
    if not (saved and own):
        return {}
    names = unwrapped(list(own))
    root = min(saved).removesuffix(min(names))
    keys = {key: root + name for key, name in zip(own, names, strict=True)}
    if set(keys.values()) != saved:
        return {}
    values: dict[int, Tensor] = {}
    for key, tensor in own.items():
        value = source.tensors[keys[key]]
        # A tied tensor must get the same value under each of its keys.
        first = values.setdefault(id(tensor), value)
        if value.shape != tensor.shape or not (first is value or _equal(first, value)):
            return {}
    return keys


def _only_state_dict(source: WeightSource, prefix: str | None) -> set[str]:
    """The keys of the state dict that `prefix` chooses, if it chooses a whole one and no more."""
    if found := find_networks(source.tensors):
        marks = [network.first_key for network in found]
        chosen = [n.first_key for n in (found if prefix is None else _under(prefix, found))]
    else:  # Under other names, each conv weight stands for its network.
        marks = [key for key, t in source.tensors.items() if is_conv_weight(key, t)]
        start = f"{prefix.rstrip('.')}." if prefix else ""
        chosen = [key for key in marks if key.startswith(start)]
    saved = source.state_dict_with(chosen[0]) if chosen else set()
    return saved if set(chosen) == saved.intersection(marks) else set()


def networks_in(tensors: Mapping[str, Tensor], title: str) -> list[DenseNetKeys]:
    return find_networks(tensors) or find_by_structure(tensors, title)


def reread(network: DenseNetKeys, tensors: Mapping[str, Tensor], title: str) -> DenseNetKeys:
    """By structure, for a network that has only some of torchvision's names."""
    for other in find_by_structure(tensors, title):
        whole = set(network.backbone.values()) <= {*other.backbone.values(), *other.head.values()}
        if whole and other.backbone != network.backbone:
            return other
    return network


def network_of_model(tensors: Mapping[str, Tensor]) -> DenseNetKeys:
    networks = networks_in(tensors, "the model")
    if not networks:
        raise ValueError(f"the model has no DenseNet in it: its keys are {listing(tensors)}")
    held = {n.start: frozenset(id(tensors[key]) for key in n.backbone.values()) for n in networks}
    # A slice of `features` shares its tensors, and does not count as a second network.
    networks = [n for n in networks if not any(held[n.start] < ids for ids in held.values())]
    backbones = {held[network.start] for network in networks}
    if len(backbones) > 1:
        raise ValueError(
            f"the model has {len(backbones)} DenseNets in it, at {_first_keys(networks)}. "
            "Pass the submodule that you want to fill"
        )
    # After `self.features = self.net.features`, the outermost head is the one in use.
    return min(networks, key=lambda network: (not network.head, len(network.prefix)))


def network_of_source(
    source: WeightSource, found: list[DenseNetKeys], title: str, prefix: str | None
) -> DenseNetKeys:
    tensors = source.tensors
    if not found and source.has_model:
        raise ValueError(
            f"{title} holds a module, not its weights. Pass the module's .state_dict()"
        )
    if not found:
        raise ValueError(
            f"{title} holds no DenseNet: no key is like features.denseblock1.denselayer1.conv1."
            "weight, and the shapes do not make a stem, dense blocks with transitions and a last "
            f"norm. Its tensors are {listing(tensors)}. For a network of another design, load "
            "them into its own class and call memdense.convert on that"
        )
    networks = _distinct(found if prefix is None else _under(prefix, found), found, tensors)
    if len(networks) == 1:
        return networks[0]
    choices = " or ".join(f"prefix={prefix!r}" for prefix in _prefixes(networks or found))
    if not networks:
        raise ValueError(f"{title} holds no DenseNet under prefix={prefix!r}. Pass {choices}")
    raise ValueError(
        f"{title} holds {len(networks)} networks, at {_first_keys(networks)}. "
        f"To choose one, call memdense.load_weights with {choices}"
    )


def listing(items: Collection[str], shown: int = 4) -> str:
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(list(items)[:shown]) + rest or "none"


def _prefixes(networks: list[DenseNetKeys]) -> list[str]:
    """Two backbones in one module have the same `prefix`, so their own names are used."""
    prefixes = [network.prefix for network in networks]
    if len(set(prefixes)) == len(prefixes):
        return prefixes
    return [network.start.rstrip(".") for network in networks]


def _under(prefix: str, networks: list[DenseNetKeys]) -> list[DenseNetKeys]:
    prefix = prefix.rstrip(".")
    exact = [network for network in networks if network.prefix == prefix]
    return exact or [network for network in networks if network.start.startswith(f"{prefix}.")]


def _distinct(
    networks: list[DenseNetKeys], found: list[DenseNetKeys], tensors: Mapping[str, Tensor]
) -> list[DenseNetKeys]:
    """`networks` without aliases, such as `self.features = self.net.features` makes."""
    own = {network.start: network.backbone | own_others(network, found) for network in networks}

    def repeats(part: dict[str, str], whole: dict[str, str]) -> bool:
        # Both list a wrapper's layers, under different names. A different head is no alias.
        shared = set(whole.values())
        return all(
            (key in shared and not name.startswith(HEAD))
            or (name in whole and _equal(tensors[key], tensors[whole[name]]))
            for name, key in part.items()
        )

    kept: list[DenseNetKeys] = []
    for network in sorted(networks, key=lambda n: (not n.head, -len(own[n.start]))):
        if not any(repeats(own[network.start], own[other.start]) for other in kept):
            kept.append(network)
    return kept


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.cpu(), second.cpu())


def _first_keys(networks: list[DenseNetKeys]) -> str:
    return " and ".join(network.first_key for network in networks)
