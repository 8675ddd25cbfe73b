"""A stage: a dense block and the transition after it, over one shared buffer.

Either half may be missing. Backward keeps the buffer, the statistics and any dropout masks, and
recomputes each layer's bottleneck from them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import library
from ..ops.base import Ops
from ..ops.operands import Moments, Norm, Pending, as_rows, zero_vectors
from .base import Forward, Gradients, NormSpec, Schedule, differentiable_norm_relu


class Layer(NamedTuple):
    """One dense layer. `first` and `last` index the stage's norms and filters."""

    first: int
    last: int
    writes: slice  # Its channels of the buffer. It reads all those before them.
    drop_rate: float

    @property
    def bottleneck(self) -> bool:
        return self.last != self.first

    def drop(self, y: Tensor, keep: Tensor) -> Tensor:
        return y.mul_(keep).mul_(1 / (1 - self.drop_rate) if self.drop_rate < 1 else 0)


class _SharedMoments:
    """The batch moments of a buffer. Each channel is measured once, when a norm first needs it."""

    def __init__(self, ops: Ops, buffer: Tensor) -> None:
        self.moments = Moments(*zero_vectors(buffer))
        self._ops, self._buffer, self._measured = ops, buffer, 0

    def norm(self, spec: NormSpec) -> Norm:
        if spec.running:
            return spec.using(spec.running)
        new = slice(self._measured, len(spec.weight))
        self._ops.measure_moments(self._buffer[..., new], self.moments.channels(new))
        self._measured = new.stop
        return spec.using(self.moments.channels(slice(new.stop)))


@dataclass(frozen=True)
class Stage(Schedule):
    """Outputs are the transition's result, if there is one, and then the buffer.

    The buffer is an output so that second derivatives can flow back through it.
    """

    input_width: int
    layers: tuple[Layer, ...]
    transition: bool

    def forward(
        self, ops: Ops, x: Tensor, filters: Sequence[Tensor], specs: Sequence[NormSpec]
    ) -> Forward:
        width = self.layers[-1].writes.stop if self.layers else self.input_width
        buffer = x.new_empty(*x.shape[:-1], width)
        buffer[..., : self.input_width] = x
        shared = _SharedMoments(ops, buffer)
        norms: list[Norm] = []
        masks: list[Tensor] = []
        for layer in self.layers:
            norms.append(shared.norm(specs[layer.first]))
            earlier = buffer[..., : layer.writes.start]
            y = ops.norm_relu_conv(earlier, norms[-1], filters[layer.first])
            if layer.bottleneck:
                norms.append(specs[layer.last].of(y, ops))
                ops.norm_relu(y, norms[-1], out=y)
                y = library.convolve(y, filters[layer.last])
            if layer.drop_rate:
                masks.append(torch.empty_like(y, dtype=torch.bool).bernoulli_(1 - layer.drop_rate))
                layer.drop(y, masks[-1])
            buffer[..., layer.writes] = y
            del y

        outputs: tuple[Tensor, ...] = (buffer,)
        if self.transition:
            norms.append(shared.norm(specs[-1]))
            outputs = (ops.norm_relu_conv(buffer, norms[-1], filters[-1], pooled=True), buffer)
        return Forward(outputs, (buffer, shared.moments.mean, *masks), norms, len(as_rows(buffer)))

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        filters: Sequence[Tensor],
        norms: Sequence[Norm],
        out: Gradients,
    ) -> Tensor | None:
        buffer, mean, *masks = kept
        buffer = library.pack(buffer)  # A saved-tensor hook may have changed its layout.
        pending = Pending.over(torch.empty_like(buffer))
        if (buffer_grad := grads[-1]) is None:
            pending.values.zero_()
        else:
            torch.mul(buffer_grad, pending.dither, out=pending.values)

        def settled(channels: slice) -> Tensor:
            x = buffer[..., channels]
            grad = x.new_empty(x.shape)
            ops.settle_gradient(pending.channels(channels), x, mean[channels], grad)
            return grad

        def reader_backward(grad: Tensor, index: int, *, pooled: bool = False) -> None:
            """Go back through the norm and convolution at `index`, which read the buffer."""
            channels = slice(len(norms[index].weight))
            ops.norm_relu_conv_backward(
                grad,
                buffer[..., channels],
                norms[index],
                filters[index],
                norm_grads=out.norms[index],
                filter_grad=out.filters[index],
                pending=pending.channels(channels),
                pooled=pooled,
            )

        if self.transition and grads[0] is not None:
            reader_backward(library.pack(grads[0]), -1, pooled=True)
        for layer in reversed(self.layers):
            if not out.wanted_up_to(layer.last):
                break
            grad = settled(layer.writes).to(filters[layer.last].dtype)
            if layer.drop_rate:
                layer.drop(grad, masks.pop())
            if layer.bottleneck:
                grad = _bottleneck_gradient(ops, grad, layer, buffer, filters, norms, out)
            reader_backward(grad, layer.first)
            del grad
        return settled(slice(self.input_width)) if out.input_wanted else None

    def source(self, kept: Sequence[Tensor]) -> Tensor:
        return kept[0][..., : self.input_width]

    def differentiable(
        self, x: Tensor, kept: Sequence[Tensor], filters: Sequence[Tensor], norms: Sequence[Norm]
    ) -> tuple[Tensor, ...]:
        def norm_relu_conv(y: Tensor, index: int) -> Tensor:
            active = differentiable_norm_relu(y, norms[index])
            return library.convolve(active.to(filters[index].dtype), filters[index])

        masks = iter(kept[2:])
        for layer in self.layers:
            y = norm_relu_conv(x, layer.first)
            if layer.bottleneck:
                y = norm_relu_conv(y, layer.last)
            x = torch.cat([x, layer.drop(y, next(masks)) if layer.drop_rate else y], -1)
        return (library.average_pool(norm_relu_conv(x, -1)), x) if self.transition else (x,)


def _bottleneck_gradient(
    ops: Ops,
    grad: Tensor,
    layer: Layer,
    buffer: Tensor,
    filters: Sequence[Tensor],
    norms: Sequence[Norm],
    out: Gradients,
) -> Tensor:
    """Recompute a layer's 1x1 output `z`, and take `grad` back through the 3x3 and norm to it."""
    z = ops.norm_relu_conv(
        buffer[..., : layer.writes.start], norms[layer.first], filters[layer.first]
    )
    norm, last_filters = norms[layer.last], filters[layer.last]
    # This is the peak of a training step. The 3x3's input is gone before its gradient is made.
    if (filter_grad := out.filters[layer.last]) is not None:
        filter_grad += library.filter_gradient(grad, ops.activate(z, norm, z.dtype), last_filters)
    grad = library.input_gradient(grad, z, last_filters)
    ops.norm_relu_gradient(grad, z, norm, out.norms[layer.last], out=grad)
    return grad
