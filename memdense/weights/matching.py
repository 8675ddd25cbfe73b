"""Pairing a model's tensors with their new values. Whatever can fail does so before any copy."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .adapting import from_rgb, inflated
from .channel_order import (
    ChannelOrder,
    ask_for_order,
    ask_for_other_order,
    order_by_class,
    order_by_names,
    reordered,
)
from .choosing import listing, network_of_model, network_of_source, networks_in, reread, same_keys
from .files import WeightSource, is_count
from .networks import HEAD, DenseNetKeys, own_others

_STEM = "conv0.weight"
_FIRST_LAYER = "denseblock1.denselayer1.conv1.weight"
_HEAD_TENSORS = (f"{HEAD}weight", f"{HEAD}bias")
_COUNTER = "num_batches_tracked"
_QUANTISED = (torch.int8, torch.uint8)


class MismatchError(ValueError):
    """The weights come from another backbone than the model's."""


class LoadOptions(NamedTuple):
    """The arguments of `load_weights`."""

    prefix: str | None = None
    backbone_only: bool = False
    channel_order: ChannelOrder | None = None
    model_channel_order: ChannelOrder | None = None
    slice_axis: int | None = None
    # Whether RGB weights fill a stem of any width. In a user's file that is likely a mistake.
    any_channels: bool = False


class WeightMatch(NamedTuple):
    # Each tensor of the model that is to be filled, with its new value.
    copies: list[tuple[Tensor, Tensor]]
    # The model's other keys, each with the reason.
    unfilled: dict[str, str]
    # The source's keys that are not used, and those of them that match no key of the model.
    unused: list[str]
    no_counterpart: list[str]
    # If the names did not match: the source's key for each of the model's that is filled.
    paired_by_structure: dict[str, str]
    # The orders, by their arguments' names, that only the layers' names in such a pairing suggest.
    assumed_orders: list[str]

    def apply(self) -> None:
        # Unlike `no_grad`, this also lets a tensor made in inference mode be written.
        with torch.inference_mode():
            for tensor, value in self.copies:
                tensor.copy_(value)


class _KeyedTensor(NamedTuple):
    key: str
    tensor: Tensor


_KeyedTensors = dict[str, _KeyedTensor]


def match(
    model: nn.Module, checkpoint: WeightSource, title: str, options: LoadOptions
) -> WeightMatch:
    own, source = _tensors_of(model), checkpoint.tensors
    if not options.backbone_only and (keys := same_keys(own, checkpoint, options.prefix)):
        # The same keys mean the same class, unless the caller says that the orders differ.
        given = (options.channel_order, options.model_channel_order)
        if len({order or order_by_names(own) for order in given} - {None}) < 2:
            values = _entries(keys, source)
            copies = [(t, _converted(values[key], t.dtype)) for key, t in own.items()]
            return WeightMatch(copies, {}, [], [], {}, [])

    ours, found = network_of_model(own), networks_in(source, title)
    theirs = network_of_source(checkpoint, found, title, options.prefix)
    try:
        backbone = _fitted(_entries(ours.backbone, own), _entries(theirs.backbone, source), options)
    except MismatchError as by_names:
        named = theirs
        try:
            ours, theirs = reread(ours, own, "the model"), reread(theirs, source, title)
            stored = _entries(theirs.backbone, source)
            backbone = _fitted(_entries(ours.backbone, own), stored, options)
        except ValueError:
            raise by_names from None
        found = [theirs if network is named else network for network in found]

    wanted, offered = _entries(ours.others, own), _entries(theirs.others, source)
    usable = offered
    model_is_known = bool(options.model_channel_order or order_by_class(model))
    if order := _order_to_reach(ours, theirs, title, options, model_is_known):
        backbone, usable = _reordered(backbone, offered, order)
    places = _entries(ours.backbone, own).items()
    pairs = [(into, backbone[name]) for name, into in places if _fits(into, backbone.get(name))]
    if not options.backbone_only:
        pairs += _pair_whole_parts(wanted, usable)

    # By identity, because a wrapper may hold one tensor under two keys.
    filled, used = {id(into.tensor) for into, _ in pairs}, {value.key for _, value in pairs}
    unfilled = {
        entry.key: f"{entry.key} (its channels cannot be reordered)"
        if _fits(entry, offered.get(name)) and name not in usable
        else _difference(entry, offered.get(name))
        for name, entry in wanted.items()
        if id(entry.tensor) not in filled and not name.endswith(_COUNTER)
    }
    saved = checkpoint.state_dict_with(theirs.first_key)
    unused = {
        name: key
        for name, key in own_others(theirs, found).items()
        if (key in saved or name.startswith(HEAD)) and not (key in used or name.endswith(_COUNTER))
    }
    by_structure = (ours.by_structure or theirs.by_structure) and not ours.is_named_like(theirs)
    assumed = {
        "channel_order": theirs.by_structure and not options.channel_order,
        "model_channel_order": ours.by_structure and not model_is_known,
    }
    return WeightMatch(
        [(into.tensor, _converted(value, into.tensor.dtype)) for into, value in pairs],
        unfilled,
        list(unused.values()),
        [key for name, key in unused.items() if name not in wanted],
        {into.key: value.key for into, value in pairs} if by_structure else {},
        [name for name, is_assumed in assumed.items() if by_structure and is_assumed],
    )


def _order_to_reach(
    ours: DenseNetKeys, theirs: DenseNetKeys, title: str, options: LoadOptions, model_is_known: bool
) -> ChannelOrder | None:
    """The model's channel order, if the source has the other."""

    def by_names(network: DenseNetKeys) -> ChannelOrder | None:
        return order_by_names(network.backbone.values()) if network.by_structure else "input_first"

    wanted = options.model_channel_order or by_names(ours)
    stored = options.channel_order or by_names(theirs)
    alike = ours.is_named_like(theirs)
    if wanted and stored and wanted != stored:
        # Names that hide one side's order say nothing of the other's either.
        if alike and not options.channel_order:
            raise ask_for_other_order("model_channel_order", "channel_order")
        if alike and not model_is_known:
            raise ask_for_other_order("channel_order", "model_channel_order")
        return wanted
    if alike or (wanted and stored):
        return None
    if not stored:
        raise ask_for_order(title, "channel_order", theirs.backbone[_FIRST_LAYER])
    raise ask_for_order("the model", "model_channel_order", ours.backbone[_FIRST_LAYER])


def _reordered(
    backbone: _KeyedTensors, others: _KeyedTensors, to: ChannelOrder
) -> tuple[_KeyedTensors, _KeyedTensors]:
    """Of the others, only a head of one layer remains: the rest may read channels in any way."""
    head = {name: entry for name, entry in others.items() if name in _HEAD_TENSORS}
    both = backbone | head
    tensors = reordered({name: _converted(e, torch.float64) for name, e in both.items()}, to)
    moved = {name: _KeyedTensor(both[name].key, tensor) for name, tensor in tensors.items()}
    return {name: moved[name] for name in backbone}, {n: moved[n] for n in head if n in moved}


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    tensors = {
        key: value
        for key, value in state.items()
        if isinstance(value, Tensor) and not is_count(key)
    }
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    # A copy into one of these would be lost without an error, or fail half-way through the model.
    unwritable = [key for key, t in tensors.items() if id(t) not in live or not _is_writable(t)]
    if unwritable:
        raise ValueError(
            f"the model does not hold {listing(unwritable)} as ordinary tensors. Load weights "
            "before sharding or quantising, after to_empty() on the meta device, and after a lazy "
            "module's first call. If these are a wrapper's, pass the DenseNet inside it"
        )
    return tensors


def _is_writable(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    expanded = any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return not (tensor.is_meta or expanded)


def _entries(keys: dict[str, str], tensors: Mapping[str, Tensor]) -> _KeyedTensors:
    return {name: _KeyedTensor(key, tensors[key]) for name, key in keys.items()}


def _fitted(ours: _KeyedTensors, theirs: _KeyedTensors, options: LoadOptions) -> _KeyedTensors:
    """The source's backbone, with the shape of the model's."""
    if options.slice_axis is not None:
        theirs = {n: _inflated(e, ours.get(n), options.slice_axis) for n, e in theirs.items()}
    if _STEM in ours and _STEM in theirs:
        theirs = theirs | {_STEM: _stem_for(ours[_STEM], theirs[_STEM], options.any_channels)}
    # Old files and frozen norms lack `num_batches_tracked`, and load without it.
    needed = [name for name in ours if not name.endswith(_COUNTER)]
    faults = {
        "the weights lack": [ours[name].key for name in needed if name not in theirs],
        "the model has no place for": [
            entry.key
            for name, entry in theirs.items()
            if name not in ours and not name.endswith(_COUNTER)
        ],
        "shapes differ:": [
            _difference(ours[name], theirs[name])
            for name in needed
            if name in theirs and not _fits(ours[name], theirs[name])
        ],
    }
    if any(faults.values()):
        found = (f"{fault} {listing(keys)}" for fault, keys in faults.items() if keys)
        raise MismatchError("; ".join(found))
    return theirs


def _inflated(theirs: _KeyedTensor, ours: _KeyedTensor | None, axis: int) -> _KeyedTensor:
    if ours is None or (theirs.tensor.ndim, ours.tensor.ndim) != (4, 5):
        return theirs
    weight = _converted(theirs, torch.float64)
    return _KeyedTensor(theirs.key, inflated(weight, axis, ours.tensor.shape[2 + axis]))


def _stem_for(ours: _KeyedTensor, theirs: _KeyedTensor, any_channels: bool) -> _KeyedTensor:
    stored, wanted = theirs.tensor.ndim - 2, ours.tensor.ndim - 2
    if stored != wanted:
        hint = " (to inflate them, pass slice_axis)" if (stored, wanted) == (2, 3) else ""
        raise MismatchError(
            f"the weights are for {stored}-D input and the model is for {wanted}-D{hint}: "
            f"{_difference(ours, theirs)}"
        )
    out_channels, in_channels, *kernel = ours.tensor.shape
    if (any_channels or in_channels == 1) and theirs.tensor.shape == (out_channels, 3, *kernel):
        return _KeyedTensor(theirs.key, from_rgb(_converted(theirs, torch.float64), in_channels))
    return theirs


def _pair_whole_parts(
    ours: _KeyedTensors, theirs: _KeyedTensors
) -> list[tuple[_KeyedTensor, _KeyedTensor]]:
    """The head, and each module of a wrapper, is filled entirely or not at all."""

    def part(name: str) -> str:
        return HEAD if name.startswith(HEAD) else re.sub(r"\.\w+$", "", name)

    fitting = [name for name in ours if _fits(ours[name], theirs.get(name))]
    incomplete = {part(name) for name in ours.keys() - fitting if not name.endswith(_COUNTER)}
    return [(ours[name], theirs[name]) for name in fitting if part(name) not in incomplete]


def _fits(ours: _KeyedTensor, theirs: _KeyedTensor | None) -> bool:
    return theirs is not None and ours.tensor.shape == theirs.tensor.shape


def _difference(ours: _KeyedTensor, theirs: _KeyedTensor | None) -> str:
    if theirs is None:
        return f"{ours.key} (not in the weights)"
    if _fits(ours, theirs):
        return ours.key
    here, there = tuple(ours.tensor.shape), tuple(theirs.tensor.shape)
    return f"{ours.key} ({here} in the model, {there} in the weights)"


def _converted(entry: _KeyedTensor, dtype: torch.dtype) -> Tensor:
    value = entry.tensor.detach()
    try:
        if value.is_floating_point() and not dtype.is_floating_point:
            value = value.nan_to_num()  # `num_batches_tracked` may have overflowed float16.
        result = torch.empty(value.shape, dtype=dtype, device="cpu").copy_(value)
    except RuntimeError as error:
        raise ValueError(f"{entry.key} has no plain values to load: {error}") from error
    if dtype.is_floating_point and value.dtype in _QUANTISED:
        raise ValueError(
            f"{entry.key} holds {value.dtype} values, which mean nothing without their scale. "
            "Load the weights from before they were quantised"
        )
    if result.isinf().any() and result.isinf().sum() > value.double().isinf().sum().cpu():
        raise ValueError(
            f"{entry.key} has values too large for {dtype}. Keep the model in float32, and use "
            "torch.autocast"
        )
    return result
