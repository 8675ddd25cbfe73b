"""A stage: a dense block and any transition after it, over one shared buffer.

Backward has the buffer, the statistics and any dropout masks, and recomputes from them each
bottleneck that was not kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import library
from ..ops.base import Ops
from ..ops.operands import Norm, Pending, Unit
from .base import Gradients, Operands, Outline, differentiable_norm
from .transition import Transition


class Layer(NamedTuple):
    """One dense layer. `first` and `last` index the stage's norms and filters."""

    first: int
    last: int
    start: int  # It reads the buffer's channels up to here, and writes from here to `stop`.
    stop: int
    drop_rate: float
    drops_channels: bool  # Whole ones, and not single elements.

    @property
    def bottleneck(self) -> bool:
        return self.last != self.first

    def draw_mask(self, x: Outline) -> Tensor:
        images, *size, _ = x.shape
        size = [1] * len(size) if self.drops_channels else size
        mask = x.like([images, *size, self.stop - self.start], torch.bool).empty()
        return mask.bernoulli_(1 - self.drop_rate)

    def drop(self, y: Tensor, keep: Tensor) -> Tensor:
        return y.mul_(keep).mul_(1 / (1 - self.drop_rate) if self.drop_rate < 1 else 0)


class _Buffer:
    """A block's channels so far. Each is measured once, for all the norms that read it."""

    def __init__(self, ops: Ops, like: Tensor, width: int) -> None:
        self.tensor = like.new_empty(*like.shape[:-1], width)
        self._ops, self._filled = ops, 0
        self._fitted: Norm | None = None

    def append(self, new: Tensor, reader: Norm | None) -> Tensor:
        """Add `new`, fit the norm that reads it next, and return all that is there now."""
        start, stop = self._filled, self._filled + new.shape[-1]
        target, known = self.tensor[..., start:stop], self._fitted
        measured = known.width if known else 0
        fit = reader if reader and reader.from_batch else None
        if fit and measured == start and new.is_contiguous():
            self._ops.fit_to_batch(fit, new, known, copy=target)
        else:
            target.copy_(new)
            if fit:
                self._ops.fit_to_batch(fit, self.tensor[..., measured:stop], known)
        self._filled, self._fitted = stop, fit or known
        return self.tensor[..., :stop]


@dataclass(frozen=True)
class Stage:
    """Results are the transition's output if there is one, the buffer, and the kept bottlenecks.

    The buffer is differentiable so that second derivatives can flow back through it.
    """

    layers: tuple[Layer, ...]
    transition: bool
    keep_from: int  # This layer and those after it keep their bottleneck's output.

    @property
    def outputs(self) -> int:
        return 2 if self.transition else 1

    @property
    def input_width(self) -> int:
        return self.layers[0].start

    @property
    def width(self) -> int:
        return self.layers[-1].stop

    def results(self, x: Outline, filters: Sequence[Tensor], dtype: torch.dtype) -> list[Outline]:
        images, *size, _ = x.shape
        results = [x.like([images, *size, self.width])]
        if self.transition:
            results[:0] = Transition().results(x, filters, dtype)
        kept = [layer for layer in self.layers[self.keep_from :] if layer.bottleneck]
        return results + [x.like([images, *size, filters[k.first].shape[0]], dtype) for k in kept]

    def rows(self, x: Outline) -> int:
        return prod(x.shape[:-1])

    def draw_masks(self, x: Outline) -> list[Tensor]:
        return [layer.draw_mask(x) for layer in self.layers if layer.drop_rate]

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        filters, norms, masks = operands.filters, operands.norms, iter(operands.masks)
        buffer = _Buffer(ops, x, self.width)
        readers = [*norms, None]
        earlier = buffer.append(x, readers[0])
        bottlenecks: list[Tensor] = []
        for number, layer in enumerate(self.layers):
            first, last = layer.first, layer.last
            if layer.bottleneck:
                fit, keep = norms[last].from_batch, number >= self.keep_from
                y, z = ops.bottleneck(
                    earlier, norms[first], filters[first], norms[last], fit=fit, keep=keep
                )
                if z is not None:
                    bottlenecks.append(z)
                y = library.convolve(y, filters[last])
            else:
                y = ops.norm_relu_conv(earlier, norms[first], filters[first])
            if layer.drop_rate:
                layer.drop(y, next(masks))
            earlier = buffer.append(y, readers[last + 1])
            del y

        results = [buffer.tensor, *bottlenecks]
        if self.transition:
            results.insert(0, ops.norm_relu_conv(earlier, norms[-1], filters[-1], pooled=True))
        return results

    def kept(self, x: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return results[self.outputs - 1 :]

    def backward(
        self,
        ops: Ops,
        grads: Sequence[Tensor | None],
        kept: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        # A saved-tensor hook may have changed the layouts.
        buffer, *bottlenecks = (t if t.is_contiguous() else library.pack(t) for t in kept)
        masks = list(operands.masks)
        fields = (operands.norms, out.norms, operands.filters, out.filters_wanted)
        units = [Unit(*unit) for unit in zip(*fields, strict=True)]

        pending = Pending.over(buffer.new_empty(buffer.shape))
        if (buffer_grad := grads[-1]) is not None:
            torch.mul(buffer_grad, pending.dither, out=pending.values)
        if self.transition and grads[0] is not None:
            out.filters[-1] = ops.norm_relu_conv_backward(
                library.pack(grads[0]),
                buffer,
                units[-1],
                pending,
                accumulate=buffer_grad is not None,
                pooled=True,
            )

        reader = max(operands.norms, key=lambda norm: norm.from_batch)

        def settled(channels: slice) -> Tensor:
            x = buffer[..., channels]
            grad = x.new_empty(x.shape)
            ops.finish_gradient(pending.channels(channels), x, grad, reader)
            return grad

        first_wanted = out.first_wanted()
        for number, layer in reversed(list(enumerate(self.layers))):
            if layer.last < first_wanted:
                break
            first, last = units[layer.first], units[layer.last]
            earlier, owed = buffer[..., : layer.start], pending.channels(slice(layer.start))
            grad = settled(slice(layer.start, layer.stop))
            if grad.dtype != last.filters.dtype:
                grad = grad.to(last.filters.dtype)
            if layer.drop_rate:
                layer.drop(grad, masks.pop())
            if not layer.bottleneck:
                out.filters[layer.first] = ops.norm_relu_conv_backward(grad, earlier, first, owed)
                continue

            if number >= self.keep_from:
                grad, out.filters[layer.last] = _through_kept(ops, grad, bottlenecks[-1], last)
            else:
                grad, out.filters[layer.last] = _through_recomputed(
                    ops, grad, earlier, first, last, bottlenecks
                )
            out.filters[layer.first] = ops.bottleneck_backward(
                grad, bottlenecks.pop(), last, earlier, first, owed
            )
            del grad
        return settled(slice(self.input_width)) if out.input_wanted else None

    def source(self, kept: Sequence[Tensor]) -> Tensor:
        return kept[0][..., : self.input_width]

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        filters, norms, masks = operands.filters, operands.norms, iter(operands.masks)

        def norm_relu_conv(y: Tensor, index: int) -> Tensor:
            active = differentiable_norm(y, norms[index]).relu()
            return library.convolve(active.to(filters[index].dtype), filters[index])

        for layer in self.layers:
            y = norm_relu_conv(x, layer.first)
            if layer.bottleneck:
                y = norm_relu_conv(y, layer.last)
            x = torch.cat([x, layer.drop(y, next(masks)) if layer.drop_rate else y], -1)
        return (*Transition().differentiable(x, operands), x) if self.transition else (x,)


def _through_kept(ops: Ops, grad: Tensor, z: Tensor, last: Unit) -> tuple[Tensor, Tensor | None]:
    """The gradients of a layer's 3x3, given its bottleneck `z`."""
    active = ops.activate(z, last.norm, z.dtype) if last.filters_wanted else z
    return ops.conv_gradients(grad, active, last.filters, last.filters_wanted)


def _through_recomputed(
    ops: Ops, grad: Tensor, x: Tensor, first: Unit, last: Unit, bottlenecks: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The same from the layer's input `x`. The bottleneck is left on `bottlenecks`."""
    active, z = ops.bottleneck(x, first.norm, first.filters, last.norm, fit=False, keep=True)
    assert z is not None
    bottlenecks.append(z)
    # This is the peak of a step, so the 3x3's input is gone before its gradient is made.
    filter_grad = (
        library.filter_gradient(grad, active, last.filters) if last.filters_wanted else None
    )
    del active
    return ops.conv_gradients(grad, z, last.filters, filters_wanted=False)[0], filter_grad
