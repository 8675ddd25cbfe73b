"""The networks that are measured side by side, all built from one description."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torchvision
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from memdense import DenseNet
from memdense.models import ModelSpec

MEMDENSE = "memdense"
TORCHVISION = "torchvision"
MEMORY_EFFICIENT = "torchvision, memory_efficient=True"
CHECKPOINTED = "torchvision, all checkpointed"
TIMM = "timm"
KEEPING = "memdense, recompute='never'"
NO_GRAPHS = "memdense, graphs='never'"
# Of another library's model.
VERSIONS = ORIGINAL, CHECKPOINTING, CONVERTED = "Original", "Checkpointed", "Converted"
TWIN = "Twin"


class _Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor | list[Tensor]) -> Tensor:
        # A block goes on appending to the list that it hands to its layers.
        result: Tensor = checkpoint(
            self.inner, list(x) if isinstance(x, list) else x, use_reentrant=False
        )
        return result


def _shape_of(model: DenseNet) -> dict[str, Any]:
    blocks = [child for child in model.features if isinstance(child, nn.ModuleDict)]
    return {
        "growth_rate": len(blocks[0].get_parameter("denselayer1.conv2.weight")),
        "block_config": tuple(len(block) for block in blocks),
        "num_classes": model.classifier.out_features,
    }


def _timm(network: ModelSpec) -> nn.Module:
    """Only for the ImageNet networks: timm has no CIFAR stem."""
    from timm.models.densenet import DenseNet as TimmDenseNet  # Not every GPU machine has it.

    return TimmDenseNet(**_shape_of(network.build(efficient=False)))


def _torchvision(network: ModelSpec, memory_efficient: bool = False) -> nn.Module:
    """torchvision's DenseNet in the shape of `network`."""
    ours = network.build(efficient=False)
    stem = ours.get_parameter("features.conv0.weight")
    model: nn.Module = torchvision.models.DenseNet(
        **_shape_of(ours), num_init_features=len(stem), memory_efficient=memory_efficient
    )
    # The CIFAR networks differ in their stem and, with three blocks, in nothing else.
    theirs = dict(model.get_submodule("features").named_children())
    model.features = nn.Sequential(
        OrderedDict(
            (name, child if name == "conv0" else theirs[name])
            for name, child in ours.features.named_children()
        )
    )
    model.load_state_dict(ours.state_dict())
    return model


def checkpoint_by_hand(model: nn.Module) -> nn.Module:
    """Put `torch.utils.checkpoint` around the stem, every layer and every transition."""
    names, children = zip(*model.get_submodule("features").named_children(), strict=True)
    first_block = names.index("denseblock1")
    stem = nn.Sequential(*children[:first_block])
    # A lone convolution keeps only its input anyway.
    parts: list[nn.Module] = [_Checkpointed(stem) if len(stem) > 1 else stem]
    for name, child in zip(names[first_block:], children[first_block:], strict=True):
        for number, layer in list(child.named_children()) if "block" in name else ():
            child.add_module(number, _Checkpointed(layer))
        parts.append(_Checkpointed(child) if "transition" in name else child)
    model.features = nn.Sequential(*parts)
    return model


CONTENDERS: dict[str, Callable[[ModelSpec], nn.Module]] = {
    TORCHVISION: _torchvision,
    MEMORY_EFFICIENT: lambda network: _torchvision(network, memory_efficient=True),
    CHECKPOINTED: lambda network: checkpoint_by_hand(_torchvision(network)),
    TIMM: _timm,
    MEMDENSE: ModelSpec.build,
    KEEPING: lambda network: network.build(recompute="never"),
    NO_GRAPHS: lambda network: network.build(graphs="never"),
}
