"""A dense block, and any transition after it, over one buffer that holds all its feature maps.

Backward has the buffer, the batch stats and any dropout masks, and recomputes from them each
bottleneck that was not kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import aten
from ..ops.base import Ops
from ..ops.operands import DeferredGrad, Norm
from .base import Gradients, Operands, TensorSpec, differentiable_bn
from .transition import TransitionSchedule


class LayerSpec(NamedTuple):
    """One dense layer. `first` and `last` index its block's norms and conv weights."""

    first: int
    last: int
    start: int  # It reads the buffer's channels up to here, and writes from here to `stop`.
    stop: int
    drop_rate: float
    drops_channels: bool  # Whole ones, and not single elements.

    @property
    def bottleneck(self) -> bool:
        return self.last != self.first

    def empty_mask(self, x: TensorSpec) -> Tensor:
        images, *size, _ = x.shape
        size = [1] * len(size) if self.drops_channels else size
        return x.like([images, *size, self.stop - self.start], torch.bool).empty()

    def drop(self, y: Tensor, keep: Tensor) -> Tensor:
        return y.mul_(keep).mul_(1 / (1 - self.drop_rate) if self.drop_rate < 1 else 0)


class _BlockBuffer:
    """A block's channels so far. Each one's batch stats are computed once, for all its readers."""

    def __init__(self, ops: Ops, like: Tensor, channels: int, padding: int) -> None:
        self.tensor = like.new_empty(*like.shape[:-1], channels + padding)
        if padding:
            self.tensor[..., channels:].zero_()
        self._ops, self._filled = ops, 0
        self._measured: Norm | None = None

    def append(self, new: Tensor, reader: Norm | None, conv_weight: Tensor | None = None) -> Tensor:
        """Add `new`, or its convolution, and fill the stats of the norm that reads it next.

        Returns the filled part.
        """
        start = self._filled
        stop = start + (new.shape[-1] if conv_weight is None else conv_weight.shape[0])
        target, known = self.tensor[..., start:stop], self._measured
        measured = known.channels if known else 0
        norm = reader if reader and reader.use_batch_stats else None
        # After a norm in eval mode, earlier channels lack their stats too.
        in_passing = norm if measured == start and new.is_contiguous() else None
        if conv_weight is not None:
            self._ops.convolve_into(new, conv_weight, target, in_passing, known)
        elif in_passing:
            self._ops.batch_stats(in_passing, new, known, copy=target)
        else:
            target.copy_(new)
        if norm and not in_passing:
            self._ops.batch_stats(norm, self.tensor[..., measured:stop], known)
        self._filled, self._measured = stop, norm or known
        return self.tensor[..., :stop]


@dataclass(frozen=True)
class BlockSchedule:
    """Results are the transition's output if there is one, the buffer, and the kept bottlenecks.

    The buffer is differentiable so that second derivatives can flow back through it.
    """

    layers: tuple[LayerSpec, ...]
    pool: aten.Pool  # The transition's. Empty if there is none.
    keep_from: int  # This layer and those after it keep their bottleneck's output.
    lean: bool = False  # Whether its backward pass should spend time to save memory.
    owns_grad: bool = False  # Whether nothing else holds its output's gradient.

    @classmethod
    def from_json(cls, *fields: Any) -> Self:
        layers, pool, *others = fields
        return cls(tuple(map(LayerSpec._make, layers)), tuple(pool), *others)

    @property
    def transition(self) -> bool:
        return len(self.pool) > 0

    @property
    def outputs(self) -> int:
        return 2 if self.transition else 1

    @property
    def in_channels(self) -> int:
        return self.layers[0].start

    @property
    def out_channels(self) -> int:
        return self.layers[-1].stop

    def _padding(self, dtype: torch.dtype) -> int:
        """Zeroed channels that make each row a multiple of 16 bytes, for a GPU's widest loads.

        Without a transition the buffer is the output, and has none.
        """
        return -self.out_channels % (16 // dtype.itemsize) if self.transition else 0

    def results(
        self, x: TensorSpec, conv_weights: Sequence[Tensor], dtype: torch.dtype
    ) -> list[TensorSpec]:
        images, *size, _ = x.shape
        results = [x.like([images, *size, self.out_channels + self._padding(x.dtype)])]
        if self.transition:
            results[:0] = TransitionSchedule(self.pool).results(x, conv_weights, dtype)
        kept = [layer for layer in self.layers[self.keep_from :] if layer.bottleneck]
        return results + [
            x.like([images, *size, conv_weights[k.first].shape[0]], dtype) for k in kept
        ]

    def rows(self, x: TensorSpec) -> int:
        return prod(x.shape[:-1])

    def empty_masks(self, x: TensorSpec) -> list[Tensor]:
        return [layer.empty_mask(x) for layer in self.layers if layer.drop_rate]

    def draw_masks(self, masks: list[Tensor]) -> list[Tensor]:
        rates = [layer.drop_rate for layer in self.layers if layer.drop_rate]
        return [mask.bernoulli_(1 - rate) for mask, rate in zip(masks, rates, strict=True)]

    def forward(self, ops: Ops, x: Tensor, operands: Operands) -> list[Tensor]:
        conv_weights, norms, masks = operands.conv_weights, operands.norms, iter(operands.masks)
        buffer = _BlockBuffer(ops, x, self.out_channels, self._padding(x.dtype))
        readers = [*norms, None]
        inputs = buffer.append(x, readers[0])
        bottlenecks: list[Tensor] = []
        for number, layer in enumerate(self.layers):
            first, last = layer.first, layer.last
            if layer.bottleneck:
                compute_stats, keep = norms[last].use_batch_stats, number >= self.keep_from
                y, z = ops.bottleneck(
                    inputs,
                    norms[first],
                    conv_weights[first],
                    norms[last],
                    compute_stats=compute_stats,
                    keep=keep,
                )
                if z is not None:
                    bottlenecks.append(z)
            else:
                y = ops.bn_relu_conv(inputs, norms[first], conv_weights[first])
            conv_weight = conv_weights[last] if layer.bottleneck else None
            if layer.drop_rate or last in operands.conv_biases:
                y = y if conv_weight is None else aten.convolve(y, conv_weight)
                y, conv_weight = operands.add_bias(y, last), None
            if layer.drop_rate:
                layer.drop(y, next(masks))
            inputs = buffer.append(y, readers[last + 1], conv_weight)
            del y

        results = [buffer.tensor, *bottlenecks]
        if self.transition:
            pooled = ops.bn_relu_conv(inputs, norms[-1], conv_weights[-1], pool=self.pool)
            results.insert(0, operands.add_bias(pooled, len(conv_weights) - 1))
        return results

    def to_save(self, x: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return results[self.outputs - 1 :]

    def backward(
        self,
        ops: Ops,
        grads: list[Tensor | None],
        saved: Sequence[Tensor],
        operands: Operands,
        out: Gradients,
    ) -> Tensor | None:
        # A saved-tensor hook may have changed the layouts.
        buffer, *bottlenecks = (t if t.is_contiguous() else aten.pack(t) for t in saved)
        masks = list(operands.masks)
        bn_convs = out.bn_convs(operands)

        buffer_grad = grads[-1]
        if self.owns_grad and buffer_grad is not None and buffer_grad.stride() == buffer.stride():
            deferred = DeferredGrad.over(buffer_grad)
        else:
            deferred = DeferredGrad.over(buffer.new_empty(buffer.shape))
        if buffer_grad is not None:
            torch.mul(buffer_grad, deferred.dither, out=deferred.values)
        if self.transition and grads[0] is not None:
            out.sum_for_bias(grads[0], len(bn_convs) - 1, operands)
            out.wgrads[-1] = ops.bn_relu_conv_backward(
                aten.pack(grads[0]),
                buffer[..., : self.out_channels],
                bn_convs[-1],
                deferred.sliced(slice(self.out_channels)),
                accumulate=buffer_grad is not None,
                pool=self.pool,
            )
        del buffer_grad
        grads.clear()

        reader = max(operands.norms, key=lambda norm: norm.use_batch_stats)

        def finished(channels: slice) -> Tensor:
            x = buffer[..., channels]
            grad = x.new_empty(*x.shape)
            ops.finish_grad(deferred.sliced(channels), x, grad, reader)
            return grad

        first_needed = out.first_needed()
        for number, layer in reversed(list(enumerate(self.layers))):
            if layer.last < first_needed:
                break
            first, last = bn_convs[layer.first], bn_convs[layer.last]
            inputs, inputs_grad = buffer[..., : layer.start], deferred.sliced(slice(layer.start))
            grad = finished(slice(layer.start, layer.stop))
            if grad.dtype != last.conv_weight.dtype:
                grad = grad.to(last.conv_weight.dtype)
            if layer.drop_rate:
                layer.drop(grad, masks.pop())
            out.sum_for_bias(grad, layer.last, operands)
            if not layer.bottleneck:
                out.wgrads[layer.first] = ops.bn_relu_conv_backward(
                    grad, inputs, first, inputs_grad
                )
                continue

            z, own = bottlenecks.pop() if number >= self.keep_from else None, [grad]
            del grad
            out.wgrads[layer.first], out.wgrads[layer.last] = ops.layer_backward(
                own, inputs, z, first, last, inputs_grad, lean=self.lean
            )
        return finished(slice(self.in_channels)) if out.needs_dx else None

    def saved_input(self, saved: Sequence[Tensor]) -> Tensor:
        return saved[0][..., : self.in_channels]

    def differentiable(self, x: Tensor, operands: Operands) -> tuple[Tensor, ...]:
        conv_weights, norms, masks = operands.conv_weights, operands.norms, iter(operands.masks)

        def bn_relu_conv(y: Tensor, index: int) -> Tensor:
            activated = differentiable_bn(y, norms[index]).relu()
            y = aten.convolve(activated.to(conv_weights[index].dtype), conv_weights[index])
            return operands.add_bias(y, index)

        for layer in self.layers:
            y = bn_relu_conv(x, layer.first)
            if layer.bottleneck:
                y = bn_relu_conv(y, layer.last)
            x = torch.cat([x, layer.drop(y, next(masks)) if layer.drop_rate else y], -1)
        if not self.transition:
            return (x,)
        (pooled,) = TransitionSchedule(self.pool).differentiable(x, operands)
        return pooled, F.pad(x, (0, self._padding(x.dtype)))
