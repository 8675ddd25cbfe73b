"""A run of modules that the engine computes as one, and its result in the caller's terms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from . import custom_ops, node
from .job import Job
from .ops.backends import Backend
from .running import Tracker, update_running
from .schedules.base import Outline, Schedule
from .statistics import NormSettings


class Weights:
    """The tensors and settings of a part's modules, as they are at this call."""

    def __init__(self) -> None:
        self.filters: list[Tensor] = []
        self.norms: list[NormSettings] = []
        self.weights: list[Tensor] = []
        self.biases: list[Tensor] = []
        self.running: list[Tensor] = []  # A mean and a variance for each norm in eval mode.
        self.trackers: list[Tracker] = []
        self.tracked: list[Tensor] = []  # A mean and a variance for each tracker.
        self.counters: list[Tensor] = []

    def parameters(self) -> list[Tensor]:
        return self.filters + self.weights + self.biases


@dataclass
class Part:
    schedule: Schedule
    weights: Weights
    input: Outline  # With its channels last.
    dtype: torch.dtype
    backend: Backend
    # The convolution that the plain modules would make the output with, if they end in one.
    final_filters: Tensor | None = None

    def output(self) -> Outline:
        return self.schedule.results(self.input, self.weights.filters, self.dtype)[0]

    def run(self, x: Tensor) -> Tensor:
        """Compute the output and move the running statistics.

        `x` and the output are `[batch, channels, *positions]`; the output is stored channels-last.
        """
        weights, rows = self.weights, self.schedule.rows(self.input)
        if rows == 1 and any(norm.from_batch for norm in weights.norms):
            raise ValueError(
                "batch statistics need more than 1 value per channel, which an input of shape "
                f"{tuple(x.shape)} does not give; use a larger batch or input, or eval mode"
            )
        compiling = torch.compiler.is_compiling()
        run = custom_ops.run if compiling else node.run
        parameters = weights.parameters()
        recording = torch.is_grad_enabled() and any(t.requires_grad for t in [x, *parameters])
        job = Job(self.schedule, tuple(weights.norms), self.dtype, self.backend, recording)
        masks = self.schedule.draw_masks(self.input)
        output, statistics = run(job, x.movedim(1, -1), parameters, weights.running, masks)
        if weights.trackers:
            update = custom_ops.run_update if compiling else update_running
            widths = [weight.shape[0] for weight in weights.weights]
            update(weights.trackers, widths, rows, statistics, weights.tracked, weights.counters)
        return output.movedim(-1, 1)

    def plain_format(self, input_format: torch.memory_format) -> torch.memory_format:
        """The layout in which the plain modules would return the output."""
        if input_format == torch.contiguous_format and self.final_filters is not None:
            return suggest_memory_format(self.final_filters)
        return input_format


def run_parts(parts: list[Part], x: Tensor) -> Tensor:
    """Parts hand each other channels-last tensors. The last output has the plain layout."""
    layout = suggest_memory_format(x)
    for part in parts:
        layout = part.plain_format(layout)
        x = part.run(x)
    return x.contiguous(memory_format=layout)
