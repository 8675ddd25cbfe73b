"""What a schedule is spared when a network has conv biases, or puts its new channels first.

The buffer always has a block's input first, so such a network's parameters are reordered to match.
A bias just before a norm cancels, so it only shifts that norm's running mean.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..._utils.channels import reversed_runs
from ..ops.operands import Norm, NormGrads, accumulator_dtype
from .stats import NormSpec, split_norms

# It takes a tensor, and the axis that has the first of the buffer's channels.
Reorder = Callable[[Tensor, int], Tensor]


class Variant(NamedTuple):
    # For each conv bias: its convolution, and the norm that it is folded into, if any.
    biases: tuple[tuple[int, int | None], ...] = ()
    # If new channels come first: the widths of the block's input and of each layer's output,
    widths: tuple[int, ...] = ()
    # and the norms that read the buffer. Their convolutions have the same indices.
    readers: tuple[int, ...] = ()

    @classmethod
    def from_json(cls, biases: Any, widths: Any, readers: Any) -> Self:
        return cls(tuple(map(tuple, biases)), tuple(widths), tuple(readers))

    def added(self, conv_biases: Sequence[Tensor]) -> dict[int, Tensor]:
        """By their convolutions, the biases that the schedule has to add."""
        pairs = zip(self.biases, conv_biases, strict=True)
        return {conv: bias for (conv, norm), bias in pairs if norm is None}

    def folded(self, conv_biases: Sequence[Tensor]) -> dict[int, Tensor]:
        """The others, by their norms."""
        pairs = zip(self.biases, conv_biases, strict=True)
        return {norm: bias for (_, norm), bias in pairs if norm is not None}

    def to_buffer(self, device: torch.device) -> Reorder:
        positions = reversed_runs(self.widths[::-1], device)
        index = cache(lambda channels: positions[:channels] - (len(positions) - channels))
        return lambda tensor, axis: tensor.index_select(axis, index(tensor.shape[axis]))

    def to_modules(self, device: torch.device) -> Reorder:
        channels = reversed_runs(self.widths, device)
        return lambda tensor, axis: tensor.index_select(axis, channels[-tensor.shape[axis] :])

    def arranged(
        self, conv_weights: Sequence[Tensor], *vectors: Sequence[Tensor]
    ) -> list[Sequence[Tensor]]:
        """The conv weights, and each kind of the norms' `vectors`, in the buffer's order."""
        if not self.widths:
            return [conv_weights, *vectors]
        reorder, readers = self.to_buffer(conv_weights[0].device), set(self.readers)
        return [
            [reorder(t, min(t.dim() - 1, 1)) if n in readers else t for n, t in enumerate(tensors)]
            for tensors in (conv_weights, *vectors)
        ]

    def arranged_running(
        self, norms: Sequence[NormSpec], running: Sequence[Tensor], conv_biases: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The mean and the variance of each norm in eval mode, as the schedule needs them."""
        if not (running and (self.widths or self.biases)):
            return running
        reorder = self.to_buffer(running[0].device) if self.widths else None
        folded, arranged = self.folded(conv_biases), list[Tensor]()
        numbers = [number for number, norm in enumerate(norms) if not norm.use_batch_stats]
        for number, mean, var in zip(numbers, running[::2], running[1::2], strict=True):
            if reorder and number in self.readers:
                mean, var = reorder(mean, 0), reorder(var, 0)
            if number in folded:
                mean = mean.to(accumulator_dtype(mean.dtype)) - folded[number]
            arranged += [mean, var]
        return arranged

    def module_stats(
        self, norms: Sequence[NormSpec], stats: Tensor, conv_biases: Sequence[Tensor]
    ) -> Tensor:
        """Rows 0 and 1 of `stats`, the means and the variances, as the modules would see them."""
        folded = self.folded(conv_biases)
        if not (self.widths or folded):
            return stats
        stats = stats[:2].clone()
        if folded:
            means = split_norms(stats[0], norms)
            torch._foreach_add_([means[n] for n in folded], [b.detach() for b in folded.values()])
        if self.widths:
            reorder = self.to_modules(stats.device)
            pairs = stats.split_with_sizes(_padded(norms, stats), 1)
            for number in self.readers:
                pairs[number].copy_(reorder(pairs[number], 1))
        return stats

    def with_bias_terms(self, norms: list[Norm], conv_biases: Sequence[Tensor]) -> list[Norm]:
        """The same values, in a form that autograd can follow back to the folded biases."""
        for number, bias in self.folded(conv_biases).items():
            norm = norms[number]
            slope = 0 if norm.use_batch_stats else norm.weight * norm.invstd
            norms[number] = norm._replace(bias=norm.bias + slope * (bias - bias.detach()))
        return norms

    def bias_grad(
        self,
        number: int,
        norms: Sequence[Norm],
        grads: Sequence[NormGrads],
        added: dict[int, Tensor],
    ) -> Tensor | None:
        """That of the `number`th conv bias. None if no gradient has reached it."""
        conv, norm = self.biases[number]
        if norm is None:
            return added.get(conv)
        return None if norms[norm].use_batch_stats else norms[norm].scale * grads[norm].bias

    def restore_grads(self, wgrads: list[Tensor | None], grads: Sequence[NormGrads]) -> None:
        """Put gradients back into the modules' order."""
        if not self.widths:
            return
        reorder = self.to_modules(grads[0].weight.device)
        for number in self.readers:
            if (wgrad := wgrads[number]) is not None:
                wgrads[number] = reorder(wgrad, 1)
            for vector in grads[number]:
                vector.copy_(reorder(vector, 0))


def _padded(norms: Sequence[NormSpec], stats: Tensor) -> list[int]:
    channels = [norm.channels for norm in norms]
    return [*channels, stats.shape[1] - sum(channels)]
