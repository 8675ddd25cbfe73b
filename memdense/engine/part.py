"""A run of modules that the engine computes as one, and its result in the caller's terms."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from . import node
from .ops.backends import Backend, select_ops
from .running import Tracker, update_running
from .schedules.base import NormSpec, Schedule


@dataclass
class Weights:
    """The tensors and settings of a part's modules, as they are at this call."""

    filters: list[Tensor] = field(default_factory=list)
    specs: list[NormSpec] = field(default_factory=list)
    trackers: list[Tracker] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    schedule: Schedule
    weights: Weights
    dtype: torch.dtype
    # The convolution that the plain modules would make the output with, if they end in one.
    final_filters: Tensor | None = None

    def run(self, x: Tensor, backend: Backend) -> Tensor:
        """Compute the output and move the running statistics.

        `x` and the output are `[batch, channels, *positions]`; the output is stored channels-last.
        """
        weights = self.weights
        with torch.autocast(x.device.type, enabled=False):
            job = node.Job(self.schedule, select_ops(backend, x.device, self.dtype), self.dtype)
            result = node.run(job, x.movedim(1, -1), weights.filters, weights.specs)
            if result.rows == 1 and any(norm.from_batch for norm in result.norms):
                raise ValueError(
                    "batch statistics need more than 1 value per channel, which an input of shape "
                    f"{tuple(x.shape)} does not give; use a larger batch or input, or eval mode"
                )
            update_running(weights.trackers, result.norms, result.rows)
        return result.outputs[0].movedim(-1, 1)

    def plain_format(self, input_format: torch.memory_format) -> torch.memory_format:
        """The layout in which the plain modules would return the output."""
        if input_format == torch.contiguous_format and self.final_filters is not None:
            return suggest_memory_format(self.final_filters)
        return input_format

    def run_alone(self, x: Tensor, backend: Backend) -> Tensor:
        """`run`, with the output laid out as the plain modules would have it."""
        layout = self.plain_format(suggest_memory_format(x))
        return self.run(x, backend).contiguous(memory_format=layout)
