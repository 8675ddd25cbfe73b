"""What the launchers take, other than plain tensors."""

from typing import Protocol

from torch import Tensor

# Planes, lines and columns of an image, or the last one or two of those.
Size = tuple[int, ...]


class Norm(Protocol):
    """One BatchNorm in one call, which computes `scale * x + shift`."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...
    @property
    def from_batch(self) -> bool: ...
    @property
    def mean(self) -> Tensor: ...
    @property
    def var(self) -> Tensor: ...
    @property
    def inverse_std(self) -> Tensor: ...
    @property
    def scale(self) -> Tensor: ...
    @property
    def shift(self) -> Tensor: ...


class NormGrads(Protocol):
    """Accumulators for the gradients of a BatchNorm's parameters."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor: ...


class Pending(Protocol):
    """The gradient of some `x`, as `values / dither - (offset + slope * x) / rows`."""

    @property
    def values(self) -> Tensor: ...
    @property
    def offset(self) -> Tensor: ...
    @property
    def slope(self) -> Tensor: ...
    @property
    def dither(self) -> float: ...
