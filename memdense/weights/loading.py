"""`load_weights`, and the constructors' `weights=`."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

from torch import nn

from .._utils.arguments import require_bool, require_choice
from .._utils.strides import downsampling_of
from .channel_order import ChannelOrder
from .choosing import listing
from .files import WeightSource, checkpoint_at, read_source, source_of
from .imagenet import download_imagenet
from .matching import LoadOptions, MismatchError, WeightMatch, match

# "imagenet", or a path.
Weights: TypeAlias = str | os.PathLike[str]


class _LeftOut(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class LoadedWeights(_LeftOut):
    """What `load_weights` left out. Neither list ever has a key of the backbone.

    It unpacks into those two lists, as the result of `load_state_dict` does.
    """

    # If the names did not match: the source's key for each of the model's that was filled.
    paired_by_structure: Mapping[str, str] = {}


def load_weights(
    model: nn.Module,
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    prefix: str | None = None,
    backbone_only: bool = False,
    channel_order: ChannelOrder | None = None,
    model_channel_order: ChannelOrder | None = None,
    slice_axis: int | None = None,
) -> LoadedWeights:
    """Fill the DenseNet in `model` from a file or a dict, or raise and change nothing.

    The backbone loads whole. So does the head if it fits; if not, the model keeps its own and a
    warning says so. A one-channel model gets the stem's conv weight summed over RGB. Tensors whose
    names do not match are paired by their order, role and shape. No code from the file is run.

    Args:
        model: A DenseNet of any class, or a module that holds one.
        source: A file from `torch.save` or safetensors, the folder of a `memdense train` run, or a
            state dict or checkpoint.
        prefix: Where the network is in a source that holds several, such as "state_dict_ema".
        backbone_only: Keep the model's head and all else outside the backbone, with no warning.
        channel_order: How the source's layers concatenate: "input_first" for `cat([x, new])`, or
            "new_first". It is needed if they are named neither as torchvision's nor as the model's.
        model_channel_order: The same, of the model.
        slice_axis: Inflate 2-D weights for a 3-D model whose slices lie along this spatial axis.

    Returns:
        The model's keys that kept their values, and the unused keys of the network's state dict.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, not {type(model).__name__}")
    options = LoadOptions(prefix, backbone_only, channel_order, model_channel_order, slice_axis)
    _check(options)
    found = _match_source(model, source, options, stacklevel=3)
    if not backbone_only:
        _warn_of_what_is_left(found, stacklevel=3)
    found.apply()
    result = LoadedWeights(list(found.unfilled), found.unused)
    result.paired_by_structure = found.paired_by_structure
    return result


def load_initial_weights(
    model: nn.Module,
    weights: Weights,
    name: str,
    channel_order: ChannelOrder | None,
    slice_axis: int | None,
) -> None:
    """Load what `weights=` asks for into a new model of the class `name`."""
    options = LoadOptions(channel_order=channel_order, slice_axis=slice_axis)
    _check(options)
    if weights == "imagenet":
        # No warning: nobody who sets `num_classes` expects ImageNet's head.
        found = _match_imagenet(model, name, slice_axis)
    elif _is_path(weights):
        found = _match_source(model, weights, options, stacklevel=4)
        _warn_of_what_is_left(found, stacklevel=4)
    else:
        given = repr(weights) if isinstance(weights, str | bool) else type(weights).__name__
        raise ValueError(
            f"weights must be None, 'imagenet' or a file's path, not {given}. To load a state "
            "dict, call memdense.load_weights"
        )
    found.apply()


def _check(options: LoadOptions) -> None:
    if not isinstance(options.prefix, str | None):
        raise TypeError(f"prefix must be a string or None, not {options.prefix!r}")
    require_bool("backbone_only", options.backbone_only)
    for name in ("channel_order", "model_channel_order"):
        require_choice(name, getattr(options, name), (*get_args(ChannelOrder), None))
    if isinstance(options.slice_axis, bool | float):
        raise TypeError(f"slice_axis must be 0, 1, 2 or None, not {options.slice_axis!r}")
    require_choice("slice_axis", options.slice_axis, (0, 1, 2, None))


def _is_path(weights: object) -> bool:
    """A bare word such as torchvision's "DEFAULT" is a mistaken name, not a missing file."""
    if isinstance(weights, str):
        return os.path.exists(weights) or any(sign in weights for sign in (".", "/", os.sep))
    return isinstance(weights, os.PathLike)


def _match_imagenet(model: nn.Module, name: str, slice_axis: int | None) -> WeightMatch:
    axis = _least_strided_axis(model) if slice_axis is None else slice_axis
    options = LoadOptions(slice_axis=axis, any_channels=True)
    try:
        return match(model, read_source(download_imagenet(name)), "the ImageNet file", options)
    except MismatchError as error:
        raise ValueError(
            f"no ImageNet weights exist for this variant of {name}: {error}. Change only "
            "num_classes, drop_rate, in_channels, strides or spatial_dims (2 or 3), or pass "
            "weights=None"
        ) from None


def _least_strided_axis(model: nn.Module) -> int:
    """That is where a thin volume's slices lie. Among equals it is the last, as in MONAI."""
    downsampling = downsampling_of(model.get_submodule("features"))
    assert downsampling is not None
    factors = downsampling.factors()
    return min(reversed(range(len(factors))), key=factors.__getitem__)


def _match_source(
    model: nn.Module, source: object, options: LoadOptions, *, stacklevel: int
) -> WeightMatch:
    title, checkpoint = _read(source)
    try:
        found = match(model, checkpoint, title, options)
    except MismatchError as error:
        raise ValueError(
            f"{title} does not fit the model: {error}. Build the model with the depth, widths, "
            "in_channels and spatial_dims that the weights were trained with, or use a complete "
            "file of this model's weights. If they have layers that the model cannot have, load "
            "them into their own class and call memdense.convert on that"
        ) from None
    if checkpoint.has_model and options.prefix is None:
        warnings.warn(
            f"{title} also holds a whole model, such as an average of the weights, which is not "
            "read. To load that one, pass its .state_dict(). If the state dict is the one you "
            "want, call memdense.load_weights with its prefix",
            stacklevel=stacklevel,
        )
    # Whoever gives an order knows that the names differ, but not that the other one was assumed.
    is_unasked = not (options.channel_order or options.model_channel_order)
    if found.assumed_orders or (found.paired_by_structure and is_unasked):
        confirmation = " and ".join(
            f"{name}='input_first'" for name in found.assumed_orders or ["channel_order"]
        )
        pairs = found.paired_by_structure.items()
        moved = [f"{theirs} into {ours}" for ours, theirs in pairs if not theirs.endswith(ours)]
        warnings.warn(
            f"the names in {title} are not the model's, so tensors were paired by their order, "
            f"role and shape: {listing(moved, 2)}. Layers named as torchvision's are taken to "
            f"concatenate as they do. To confirm that, pass {confirmation}",
            stacklevel=stacklevel,
        )
    return found


def _read(source: object) -> tuple[str, WeightSource]:
    """What to call the source in messages, and its contents."""
    if isinstance(source, str | os.PathLike):
        return str(source), read_source(checkpoint_at(Path(source).expanduser()))
    if isinstance(source, Mapping):
        return "the dict", source_of(source)
    raise TypeError(
        f"source must be a path, or a dict such as a state_dict(), not {type(source).__name__}"
    )


def _warn_of_what_is_left(found: WeightMatch, stacklevel: int) -> None:
    """Call this before the copy: if warnings are errors, the model then stays unchanged."""
    left = {"keeps its own": found.unfilled.values(), "has no place for": found.no_counterpart}
    if faults := " and ".join(f"{fault} {listing(keys)}" for fault, keys in left.items() if keys):
        warnings.warn(
            f"the backbone is loaded, but the model {faults}. To load a head, give the model one "
            "of the same shape (num_classes). If you want only the backbone, call "
            "memdense.load_weights with backbone_only=True",
            stacklevel=stacklevel,
        )
