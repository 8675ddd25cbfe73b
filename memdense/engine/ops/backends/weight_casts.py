"""Converting many conv weights, or their gradients, in a few launches.

`_foreach_copy_` is one launch for tensors of one layout and one pair of types. To change the
layout, weights that differ only in `out_channels` are joined, reordered as one, and split again.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ...._utils.torch_private import suggest_memory_format

# By the weight's number of dimensions. torch has no such layout for 1-D.
_CHANNELS_LAST = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(conv_weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    dtypes = [dtype] * len(conv_weights)
    result, _ = _reorder(conv_weights, dtypes, [_CHANNELS_LAST[w.dim()] for w in conv_weights])
    # A view of flat parameters may be off a 16-byte boundary, where the GEMMs spill registers.
    return _copy(result, dtypes, also={n for n, w in enumerate(result) if w.data_ptr() % 16})


def match(grads: Sequence[Tensor], conv_weights: Sequence[Tensor]) -> list[Tensor]:
    """`grads` in the types and layouts of `conv_weights`, each with a storage of its own."""
    dtypes = [w.dtype for w in conv_weights]
    layouts = [
        torch.contiguous_format if w.is_contiguous() else suggest_memory_format(w)
        for w in conv_weights
    ]
    result, views = _reorder(grads, dtypes, layouts)
    return _copy(result, dtypes, also=views)


def _reorder(
    tensors: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    layouts: Sequence[torch.memory_format],
) -> tuple[list[Tensor], set[int]]:
    """`tensors` in `layouts`, and which of them are now views of a larger one, already cast."""
    groups = defaultdict(list)
    for index, (tensor, dtype, layout) in enumerate(zip(tensors, dtypes, layouts, strict=True)):
        if not tensor.is_contiguous(memory_format=layout):
            groups[tensor.shape[1:], dtype, layout].append(index)
    result, views = list(tensors), set()
    for (_, dtype, layout), indices in groups.items():
        members = [tensors[index] for index in indices]
        joined = torch.cat(members) if len(members) > 1 else members[0]
        joined = joined.to(dtype, copy=True, memory_format=layout)
        if len(members) > 1:
            views.update(indices)
        for index, view in zip(
            indices, joined.split_with_sizes([m.shape[0] for m in members]), strict=True
        ):
            result[index] = view
    return result, views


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
