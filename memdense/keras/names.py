"""The layer names of `keras.applications`, which people use to pick layers out of a DenseNet."""

import re

_NAMES = {
    "features.conv0": "conv1_conv",
    "features.norm0": "conv1_bn",
    "features.pool0": "pool1",
    "features.norm5": "bn",
    "classifier": "predictions",
    "class_layers.out": "predictions",
}
_IN_LAYER = {"norm1": "0_bn", "conv1": "1_conv", "norm2": "1_bn", "conv2": "2_conv"}
_IN_TRANSITION = {"norm": "bn"}
# MONAI keeps a layer's modules one level down.
_LAYER = re.compile(r"features\.denseblock(\d+)\.denselayer(\d+)\.(?:layers\.)?(\w+)")
_TRANSITION = re.compile(r"features\.transition(\d+)\.(\w+)")


def layer_name(path: str) -> str:
    """The name for the module at `path`. Keras counts the stem as stage 1."""
    if found := _LAYER.fullmatch(path):
        block, layer, leaf = found.groups()
        return f"conv{int(block) + 1}_block{layer}_{_IN_LAYER.get(leaf, leaf)}"
    if found := _TRANSITION.fullmatch(path):
        transition, leaf = found.groups()
        return f"pool{int(transition) + 1}_{_IN_TRANSITION.get(leaf, leaf)}"
    return _NAMES.get(path, path.replace(".", "_"))


def relu_name(norm_name: str) -> str:
    return norm_name.removesuffix("bn") + "relu"


def concat_name(branch_name: str) -> str:
    return re.sub(r"(_block\d+)_.*", r"\1", branch_name) + "_concat"
