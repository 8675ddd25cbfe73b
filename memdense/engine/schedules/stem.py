"""The stem: convolution, BatchNorm, ReLU and max pooling, keeping only its input."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..ops import library
from ..ops.base import Ops
from ..ops.library import Window
from ..ops.operands import Norm, as_rows
from .base import Forward, Gradients, NormSpec, Schedule, differentiable_norm_relu


@dataclass(frozen=True)
class Stem(Schedule):
    conv: Window
    pool: Window

    def _convolve(self, x: Tensor, filters: Tensor) -> Tensor:
        return library.convolve(library.pack(x, filters.dtype), filters, self.conv)

    def forward(
        self, ops: Ops, x: Tensor, filters: Sequence[Tensor], specs: Sequence[NormSpec]
    ) -> Forward:
        y = self._convolve(x, filters[0])
        norm = specs[0].of(y, ops)
        ops.norm_relu(y, norm, out=y)
        pooled, _ = library.max_pool(y, self.pool)
        return Forward((pooled,), (x,), [norm], len(as_rows(y)))

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        filters: Sequence[Tensor],
        norms: Sequence[Norm],
        out: Gradients,
    ) -> Tensor | None:
        assert grads[0] is not None
        # Ordered so that no more than two tensors of the size of `y` exist at a time.
        y = self._convolve(kept[0], filters[0])
        positions = library.max_pool(ops.activate(y, norms[0], y.dtype), self.pool)[1]
        grad = library.max_pool_backward(library.pack(grads[0]), y, positions, self.pool)
        del positions
        ops.norm_relu_gradient(grad, y, norms[0], out.norms[0], out=grad)
        del y

        x = library.pack(kept[0], filters[0].dtype)
        if (filter_grad := out.filters[0]) is not None:
            filter_grad += library.filter_gradient(grad, x, filters[0], self.conv)
        return library.input_gradient(grad, x, filters[0], self.conv) if out.input_wanted else None

    def source(self, kept: Sequence[Tensor]) -> Tensor:
        return kept[0]

    def differentiable(
        self, x: Tensor, kept: Sequence[Tensor], filters: Sequence[Tensor], norms: Sequence[Norm]
    ) -> tuple[Tensor, ...]:
        active = differentiable_norm_relu(self._convolve(x, filters[0]), norms[0])
        return (library.max_pool(active, self.pool)[0],)
