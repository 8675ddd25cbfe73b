"""Choosing the one DenseNet of a model, and the one of a checkpoint."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from .networks import HEAD, Network, find_networks


def network_of_model(tensors: Mapping[str, Tensor]) -> Network:
    networks = find_networks(tensors)
    if not networks:
        raise ValueError(f"the model has no DenseNet in it: its keys are {listing(tensors)}")
    backbones = {frozenset(id(tensors[key]) for key in n.backbone.values()) for n in networks}
    if len(backbones) > 1:
        raise ValueError(
            f"the model has {len(backbones)} DenseNets in it, at {_first_keys(networks)}. "
            "Pass the submodule that you want to fill"
        )
    # After `self.features = self.net.features`, the outermost head is the one in use.
    return min(networks, key=lambda network: (not _head(network), len(network.prefix)))


def network_of_source(tensors: Mapping[str, Tensor], title: str, prefix: str | None) -> Network:
    found = find_networks(tensors)
    if not found:
        raise ValueError(
            f"{title} holds no DenseNet: no key is like features.denseblock1.denselayer1.conv1."
            f"weight. Its tensors are {listing(tensors)}"
        )
    networks = _distinct(found if prefix is None else _under(prefix, found), tensors)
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


def _prefixes(networks: list[Network]) -> list[str]:
    """Two bare backbones may share a holder, and then only their own names tell them apart."""
    prefixes = [network.prefix for network in networks]
    if len(set(prefixes)) == len(prefixes):
        return prefixes
    return [network.start.rstrip(".") for network in networks]


def _under(prefix: str, networks: list[Network]) -> list[Network]:
    prefix = prefix.rstrip(".")
    exact = [network for network in networks if network.prefix == prefix]
    return exact or [network for network in networks if network.start.startswith(f"{prefix}.")]


def _distinct(networks: list[Network], tensors: Mapping[str, Tensor]) -> list[Network]:
    """Less those that repeat another, as `self.features = self.net.features` makes them."""

    def own_tensors(network: Network) -> dict[str, Tensor]:
        return {name: tensors[key] for name, key in (network.backbone | _head(network)).items()}

    def repeats(part: dict[str, Tensor], whole: dict[str, Tensor]) -> bool:
        return all(name in whole and _equal(tensor, whole[name]) for name, tensor in part.items())

    kept: list[Network] = []
    for network in sorted(networks, key=lambda network: -len(own_tensors(network))):
        if not any(repeats(own_tensors(network), own_tensors(other)) for other in kept):
            kept.append(network)
    return kept


def _head(network: Network) -> dict[str, str]:
    return {name: key for name, key in network.others.items() if name.startswith(HEAD)}


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.cpu(), second.cpu())


def _first_keys(networks: list[Network]) -> str:
    return " and ".join(next(iter(network.backbone.values())) for network in networks)
