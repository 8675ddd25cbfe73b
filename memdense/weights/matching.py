"""Working out each tensor's new value. Everything that can fail does so here, before any copy."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .choosing import listing, network_of_model, network_of_source, same_keys
from .files import Checkpoint
from .networks import HEAD, find_networks, own_others

_STEM = "conv0.weight"
_COUNTER = "num_batches_tracked"
_QUANTISED = (torch.int8, torch.uint8)


class MismatchError(ValueError):
    """The weights come from another backbone than the model's."""


class Match(NamedTuple):
    # Each tensor of the model that is to be filled, with its new value.
    copies: list[tuple[Tensor, Tensor]]
    # The model's other keys, each with the reason.
    unfilled: dict[str, str]
    # The keys of the network's state dict that are not used, and those that have no place at all.
    unused: list[str]
    placeless: list[str]

    def apply(self) -> None:
        # Unlike `no_grad`, this also lets a tensor made in inference mode be written.
        with torch.inference_mode():
            for tensor, value in self.copies:
                tensor.copy_(value)


class _Entry(NamedTuple):
    key: str
    tensor: Tensor


_Entries = dict[str, _Entry]


def match(
    model: nn.Module,
    checkpoint: Checkpoint,
    title: str,
    prefix: str | None = None,
    backbone_only: bool = False,
) -> Match:
    own, source = _tensors_of(model), checkpoint.tensors
    if not backbone_only and (keys := same_keys(own, checkpoint, prefix)):
        values = _entries(keys, source)
        return Match([(t, _converted(values[key], t.dtype)) for key, t in own.items()], {}, [], [])

    ours, theirs = network_of_model(own), network_of_source(checkpoint, title, prefix)
    pairs = _pair_backbones(_entries(ours.backbone, own), _entries(theirs.backbone, source))
    wanted, offered = _entries(ours.others, own), _entries(theirs.others, source)
    if not backbone_only:
        pairs += _pair_whole_parts(wanted, offered)

    # By identity, because a wrapper may hold one tensor under two keys.
    filled, used = {id(into.tensor) for into, _ in pairs}, {value.key for _, value in pairs}
    unfilled = {
        entry.key: _difference(entry, offered.get(name))
        for name, entry in wanted.items()
        if id(entry.tensor) not in filled and not name.endswith(_COUNTER)
    }
    saved = checkpoint.state_dict_with(theirs.first_key)
    unused = {
        name: key
        for name, key in own_others(theirs, find_networks(source)).items()
        if (key in saved or name.startswith(HEAD)) and not (key in used or name.endswith(_COUNTER))
    }
    return Match(
        [(into.tensor, _converted(value, into.tensor.dtype)) for into, value in pairs],
        unfilled,
        list(unused.values()),
        [key for name, key in unused.items() if name not in wanted],
    )


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    # A copy into one of these would be lost without an error, or fail half-way through the model.
    hollow = [key for key, t in tensors.items() if id(t) not in live or not _is_writable(t)]
    if hollow:
        raise ValueError(
            f"the model does not hold {listing(hollow)} as ordinary tensors. Load weights before "
            "sharding or quantising, after to_empty() on the meta device, and after a lazy "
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


def _entries(keys: dict[str, str], tensors: Mapping[str, Tensor]) -> _Entries:
    return {name: _Entry(key, tensors[key]) for name, key in keys.items()}


def _pair_backbones(ours: _Entries, theirs: _Entries) -> list[tuple[_Entry, _Entry]]:
    if _STEM in ours and _STEM in theirs:
        theirs = theirs | {_STEM: _stem_for(ours[_STEM], theirs[_STEM])}
    # Old files and frozen norms have no counters, and nothing else depends on them.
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
    return [(into, theirs[name]) for name, into in ours.items() if _fits(into, theirs.get(name))]


def _stem_for(ours: _Entry, theirs: _Entry) -> _Entry:
    """The sum of RGB filters treats a grey image as they treat three copies of it."""
    if ours.tensor.ndim != theirs.tensor.ndim:
        raise MismatchError(
            f"the weights are for {theirs.tensor.ndim - 2}-D input and the model is for "
            f"{ours.tensor.ndim - 2}-D: {_difference(ours, theirs)}"
        )
    filters, channels, *kernel = ours.tensor.shape
    if channels == 1 and theirs.tensor.shape == (filters, 3, *kernel):
        return _Entry(theirs.key, _converted(theirs, torch.float64).sum(1, keepdim=True))
    return theirs


def _pair_whole_parts(ours: _Entries, theirs: _Entries) -> list[tuple[_Entry, _Entry]]:
    """The head, and each module of a wrapper, is filled entirely or not at all."""

    def part(name: str) -> str:
        return HEAD if name.startswith(HEAD) else re.sub(r"\.\w+$", "", name)

    fitting = [name for name in ours if _fits(ours[name], theirs.get(name))]
    spoilt = {part(name) for name in ours.keys() - fitting if not name.endswith(_COUNTER)}
    return [(ours[name], theirs[name]) for name in fitting if part(name) not in spoilt]


def _fits(ours: _Entry, theirs: _Entry | None) -> bool:
    return theirs is not None and ours.tensor.shape == theirs.tensor.shape


def _difference(ours: _Entry, theirs: _Entry | None) -> str:
    if theirs is None:
        return f"{ours.key} (not in the weights)"
    if _fits(ours, theirs):
        return ours.key
    here, there = tuple(ours.tensor.shape), tuple(theirs.tensor.shape)
    return f"{ours.key} ({here} in the model, {there} in the weights)"


def _converted(entry: _Entry, dtype: torch.dtype) -> Tensor:
    value = entry.tensor.detach()
    try:
        if value.is_floating_point() and not dtype.is_floating_point:
            value = value.nan_to_num()  # In float16, a long run's counter is infinite.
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
