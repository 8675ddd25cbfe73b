"""Finding the DenseNets in a state dict whose names are not torchvision's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from .chain import AmbiguousChainError, ModuleChain, StoredModule, find_chain
from .networks import HEAD, DenseNetKeys, holder_of, network_in

_CONVS = ("1x1", "spatial")


def find_by_structure(tensors: Mapping[str, Tensor], title: str) -> list[DenseNetKeys]:
    """`title` is what an error calls the tensors' owner."""
    by_module: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    # safetensors stores each type apart, so the counters say nothing of the order.
    for key in sorted(tensors, key=lambda key: not tensors[key].is_floating_point()):
        *path, leaf = key.split(".")
        by_module[tuple(path)][leaf] = key
    keys = {
        _module(path, {leaf: tensors[key] for leaf, key in leaves.items()}): leaves
        for path, leaves in by_module.items()
    }
    try:
        return [_network(*found, keys) for found in _chains_under((), list(keys))]
    except AmbiguousChainError as error:
        raise ValueError(
            f"the modules of {title} fit a DenseNet in more than one way: {error}. Load the "
            "weights into the class that they come from, and call memdense.convert on that"
        ) from None


def _module(path: tuple[str, ...], tensors: dict[str, Tensor]) -> StoredModule:
    shapes = {leaf: tuple(tensor.shape) for leaf, tensor in tensors.items()}
    weight = shapes.get("weight", ())
    if len(weight) == 2:
        return StoredModule(path, "linear", weight[1], weight[0])
    if len(weight) > 2 and all(weight):
        return StoredModule(
            path, "1x1" if max(weight[2:]) == 1 else "spatial", weight[1], weight[0]
        )
    # PReLU has a weight and no bias.
    vector = shapes.get("running_mean", weight if "bias" in shapes else ())
    if len(vector) == 1 and vector[0]:
        return StoredModule(path, "norm", vector[0], vector[0])
    return StoredModule(path, "other", 0, 0)


def _chains_under(
    root: tuple[str, ...], modules: list[StoredModule]
) -> Iterator[tuple[tuple[str, ...], ModuleChain, list[StoredModule]]]:
    """Each DenseNet, with the innermost container that holds it and that one's other modules."""
    if sum(module.role == "spatial" for module in modules) < 2:  # A stem and a layer.
        return
    children: dict[tuple[str, ...], list[StoredModule]] = defaultdict(list)
    for module in modules:
        if len(module.path) > len(root):
            children[module.path[: len(root) + 1]].append(module)
    for child, inside in children.items():
        if found := list(_chains_under(child, inside)):
            yield from found
            modules = [module for module in modules if module.path[: len(child)] != child]
    linear = {module.out_channels for module in modules if module.role == "linear"}

    def is_heads(module: StoredModule) -> bool:
        return module.role == "norm" and module.in_channels in linear

    if chain := find_chain([m for m in modules if m.role in ("norm", *_CONVS)], is_heads):
        chained = set(chain.values())
        yield root, chain, [module for module in modules if module not in chained]


def _network(
    root: tuple[str, ...],
    chain: ModuleChain,
    rest: list[StoredModule],
    keys: dict[StoredModule, dict[str, str]],
) -> DenseNetKeys:
    start = "".join(f"{level}." for level in root)
    backbone = {
        f"{name}.{leaf}": key
        for name, module in chain.items()
        for leaf, key in keys[module].items()
    }
    head = _head_among(rest, chain["norm5"].out_channels)
    # Any other layer makes it another network, which must not load as if it were this one.
    stages = {module.path[: len(root) + 1] for module in chain.values() if module.role in _CONVS}
    for module in rest:
        in_stage = module.path[: len(root) + 1] in stages
        if in_stage or ("weight" in keys[module] and module not in head):
            backbone |= {key.removeprefix(start): key for key in keys[module].values()}

    holder = list(root) if head else holder_of(list(root))
    network = network_in(holder, start, backbone, [k for m in keys.values() for k in m.values()])
    used = set(backbone.values())
    layers = [
        module
        for module, leaves in keys.items()
        if list(module.path[: len(holder)]) == holder
        and "weight" in leaves
        and leaves["weight"] not in used
    ]
    if [module.role for module in layers] == ["linear"]:
        renamed = {key: HEAD + leaf for leaf, key in keys[layers[0]].items()}
        others = {renamed.get(key, name): key for name, key in network.others.items()}
        network = network._replace(others=others)
    return network._replace(by_structure=True)


def _head_among(modules: list[StoredModule], width: int) -> list[StoredModule]:
    """The linear layers that read the last maps, pooled or flattened, and what follows them."""
    head = [m for m in modules if m.role == "linear" and m.in_channels % width == 0]
    for layer in head:  # It grows meanwhile.
        head += [
            module
            for module in modules
            if module.in_channels == layer.out_channels and module not in head
        ]
    return head
