"""Modules that the engine cannot fuse, but that may safely run again in backward.

Backward runs copies that were taken in forward, since a user may switch modes, add hooks or swap
parameters in between, and running statistics must move only once.
"""

from collections.abc import Sequence
from itertools import chain, repeat

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..stock import Inspector
from .guards import ORDINARY_TYPES
from .known import REPEATABLE, full_name
from .pieces import Piece

_DROPOUTS = {None: F.dropout, 1: F.dropout1d, 2: F.dropout2d, 3: F.dropout3d}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def can_replay(piece: Piece) -> bool:
    modules = [inner for _, module in piece.calls or () for inner in module.modules()]
    acting = [module for module in modules if type(module) not in (nn.Identity, nn.Sequential)]
    is_stock = Inspector().is_stock
    return (
        len(acting) > 0
        and not getattr(acting[0], "inplace", False)  # It would write to the input.
        and all(full_name(type(module)) in REPEATABLE and is_stock(module) for module in modules)
        and all(type(tensor) in ORDINARY_TYPES for tensor in _parameters(piece))
    )


def replay(piece: Piece, maps: Sequence[Tensor]) -> Tensor:
    """The piece's own result on the concatenation of `maps`. Only they are kept for backward."""
    live = [module for _, module in piece.calls or ()]
    # The compiler records the call once, and copies nothing.
    compiling = torch.compiler.is_compiling()
    turns = None if compiling else chain([live], repeat([_copy(module) for module in live]))
    count = len(maps)

    def run(*tensors: Tensor) -> Tensor:
        x = tensors[0] if count == 1 else torch.cat(tensors[:count], 1)
        for module in live if turns is None else next(turns):
            x = module(x)
        return x

    # As arguments the parameters are checked for changes, like any tensor that autograd saves.
    tensors = (*maps, *_parameters(piece))
    result = checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)
    rate, axes = piece.dropout
    return _DROPOUTS[axes](result, rate) if rate else result


def _parameters(piece: Piece) -> list[Tensor]:
    return [tensor for _, module in piece.calls or () for tensor in module.parameters()]


def _copy(module: nn.Module) -> nn.Module:
    """It has the same parameters, buffers of its own, and no hooks."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    vars(twin).update({k: value for k, value in vars(module).items() if k not in _BOOKKEEPING})
    twin._parameters.update(module._parameters)
    twin._buffers.update({k: b if b is None else b.clone() for k, b in module._buffers.items()})
    twin._modules.update({k: _copy(m) for k, m in module._modules.items() if m is not None})
    return twin
