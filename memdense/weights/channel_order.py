"""Networks that concatenate `[x, new]` and `[new, x]`, whose weights differ only in their order."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

from torch import Tensor, nn

from .._utils.channels import reversed_runs
from ..engine.plan.known import BLOCKS, full_name
from .choosing import listing
from .networks import HEAD

ChannelOrder = Literal["input_first", "new_first"]

_LAYER = re.compile(r"dense_?layer\d+\.")
_TORCHVISIONS_LAYER = re.compile(rf"{_LAYER.pattern}(layers\.)?(norm|relu|conv)\.?[12]\.")
_CONV = re.compile(r"denseblock(\d+)\.denselayer(\d+)\.conv[12]\.weight")
_USUAL_PART = re.compile(
    r"(denseblock\d+\.denselayer\d+\.(norm|relu|conv)[12]|transition\d+\.(norm|relu|conv)"
    r"|(conv|norm|relu)0|(norm|relu)5)\.\w+"
)


class UnknownOrderError(ValueError):
    """Neither the names nor the caller say in which order a network concatenates."""


def order_by_names(keys: Iterable[str]) -> ChannelOrder | None:
    """Layers that are named as torchvision's concatenate as they do."""
    layers = [key for key in keys if _LAYER.search(key)]
    return "input_first" if layers and all(map(_TORCHVISIONS_LAYER.search, layers)) else None


def order_by_class(model: nn.Module) -> ChannelOrder | None:
    """Every library's block puts its input first. `convert` leaves subclasses of them."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return "input_first" if any(full_name(kind) in BLOCKS for kind in kinds) else None


def ask_for_other_order(given: str, missing: str) -> UnknownOrderError:
    return UnknownOrderError(
        f"{given}='new_first' is not enough: the weights and the model have the same names, and "
        f"may come from one class. If they do, also pass {missing}='new_first'. If the other one "
        f"has torch.cat([x, new], 1), as torchvision does, pass {missing}='input_first'"
    )


def ask_for_order(owner: str, argument: str, key: str) -> UnknownOrderError:
    return UnknownOrderError(
        f"{owner} has names of its own, such as {key}, and they cannot show in which order its "
        f"layers concatenate. If its code has torch.cat([x, new], 1), pass {argument}="
        f"'input_first', and for torch.cat([new, x], 1) pass {argument}='new_first'. Or load the "
        "weights into the class that they come from, and call memdense.convert on that"
    )


def reordered(tensors: Mapping[str, Tensor], to: ChannelOrder) -> dict[str, Tensor]:
    """A backbone and any head of one layer, by torchvision's names, from the other order.

    A head that does not read the pooled maps is left out.
    """
    if unusual := [n for n in tensors if not (_USUAL_PART.fullmatch(n) or n.startswith(HEAD))]:
        raise ValueError(
            f"the channels of {listing(unusual)} cannot be reordered, as they are no part of a "
            "usual DenseNet. Call memdense.convert on the weights' own class instead"
        )
    indices = {module: _index(widths, to) for module, widths in _readers(tensors).items()}
    result = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        index = indices.get(module)
        is_vector = "norm" in module or "relu" in module
        if index is None or tensor.ndim == 0 or not (is_vector or leaf == "weight"):
            result[name] = tensor
        elif tensor.shape[axis := 0 if is_vector else 1] == len(index):
            result[name] = tensor.index_select(axis, index.to(tensor.device))
        elif tensor.numel() == 1:  # A PReLU's one slope.
            result[name] = tensor
        elif not name.startswith(HEAD):
            raise ValueError(f"{name} does not read a whole block, and cannot be reordered")
    return result


def _readers(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """For each module that reads a concatenation, the widths of the maps in it, oldest first."""
    growth: dict[int, dict[int, int]] = defaultdict(dict)
    for name in sorted(tensors):  # `conv2`, if there is one, overwrites `conv1`.
        if found := _CONV.fullmatch(name):
            growth[int(found[1])][int(found[2])] = len(tensors[name])
    readers: dict[str, list[int]] = {}
    for block, layers in growth.items():
        prefix = f"denseblock{block}.denselayer"
        widths = [tensors[f"{prefix}{min(layers)}.conv1.weight"].shape[1]]
        for number in sorted(layers):
            readers |= {f"{prefix}{number}.{part}1": widths for part in ("norm", "relu", "conv")}
            widths = [*widths, layers[number]]
        readers |= {f"transition{block}.{part}": widths for part in ("norm", "relu", "conv")}
        if block == max(growth) and f"transition{block}.conv.weight" not in tensors:
            readers |= dict.fromkeys(("norm5", "relu5", HEAD.rstrip(".")), widths)
    return readers


def _index(widths: list[int], to: ChannelOrder) -> Tensor:
    """For each channel in the order `to`, where it is in the other."""
    return reversed_runs(widths[::-1] if to == "input_first" else widths)
