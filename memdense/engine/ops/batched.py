"""Converting all the filters of a part in a few launches, however many there are.

`_foreach_copy_` is one launch for tensors of one layout and one pair of types. To change the
layout, filters that differ only in number are joined, reordered as one, and split again.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

# By the filters' rank. torch has no such layout for 1-D.
_CHANNELS_LAST = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(filters: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    dtypes = [dtype] * len(filters)
    result, _ = _reorder(filters, dtypes, [_CHANNELS_LAST[f.dim()] for f in filters])
    return _copy(result, dtypes, also=set())


def match(grads: Sequence[Tensor], filters: Sequence[Tensor]) -> list[Tensor]:
    """`grads` in the types and layouts of `filters`, each with a storage of its own."""
    dtypes = [f.dtype for f in filters]
    layouts = [
        torch.contiguous_format if f.is_contiguous() else suggest_memory_format(f) for f in filters
    ]
    result, pieces = _reorder(grads, dtypes, layouts)
    return _copy(result, dtypes, also=pieces)


def _reorder(
    tensors: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    layouts: Sequence[torch.memory_format],
) -> tuple[list[Tensor], set[int]]:
    """`tensors` in `layouts`, and which of them are now pieces of a larger one, already cast."""
    groups = defaultdict(list)
    for index, (tensor, dtype, layout) in enumerate(zip(tensors, dtypes, layouts, strict=True)):
        if not tensor.is_contiguous(memory_format=layout):
            groups[tensor.shape[1:], dtype, layout].append(index)
    result, pieces = list(tensors), set()
    for (_, dtype, layout), indices in groups.items():
        members = [tensors[index] for index in indices]
        joined = torch.cat(members) if len(members) > 1 else members[0]
        joined = joined.to(dtype, copy=True, memory_format=layout)
        if len(members) > 1:
            pieces.update(indices)
        for index, piece in zip(indices, joined.split([m.shape[0] for m in members]), strict=True):
            result[index] = piece
    return result, pieces


def _copy(tensors: list[Tensor], dtypes: Sequence[torch.dtype], also: set[int]) -> list[Tensor]:
    """Replace the tensors of another type than `dtypes`, and those at `also`, by copies."""
    groups = defaultdict(list)
    for index, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        if tensor.dtype != dtype or index in also:
            groups[tensor.dtype, dtype].append(index)
    for (_, dtype), indices in groups.items():
        sources = [tensors[index] for index in indices]
        for index, source in zip(indices, sources, strict=True):
            tensors[index] = torch.empty_like(source, dtype=dtype)
        torch._foreach_copy_([tensors[index] for index in indices], sources)
    return tensors
