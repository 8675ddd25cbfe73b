"""A fused group: consecutive modules that the engine computes as one autograd node."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._utils.torch_private import suggest_memory_format
from ..schedules.base import TensorSpec
from ..schedules.block import BlockSchedule
from ..schedules.norm import NormSchedule
from ..schedules.spec import GroupSpec
from ..schedules.stem import StemSchedule

Format = tuple[torch.memory_format, torch.dtype]


@dataclass
class FusedGroup:
    """The stem, dense layers with any transition after them, a transition, or a BatchNorm."""

    spec: GroupSpec
    input: TensorSpec  # With its channels last.
    params: list[Tensor]  # As `GroupSpec` orders them.
    running: list[Tensor]  # A mean and a variance for each norm in eval mode.
    tracked: list[Tensor]  # The same for each norm that moves them.
    counters: list[Tensor]  # Those norms' `num_batches_tracked`.
    frozen_dtype: torch.dtype | None  # A FrozenBatchNorm2d widens its result to this.

    @property
    def conv_weights(self) -> Sequence[Tensor]:
        return self.spec.split(self.params)[0]

    @property
    def rows(self) -> int:
        """How many values each channel's batch stats are taken over."""
        return self.spec.schedule.rows(self.input)

    @property
    def returns_buffer(self) -> bool:
        """Whether the output is a block's buffer, which backward reads again."""
        schedule = self.spec.schedule
        return isinstance(schedule, BlockSchedule) and not schedule.transition

    @property
    def reversed_widths(self) -> Sequence[int]:
        """The runs of the output's channels, if the plain modules give them in reverse order."""
        return self.spec.variant.widths if self.returns_buffer else ()

    @property
    def segments(self) -> int:
        """How many it stands for."""
        block = self.spec.schedule
        return len(block.layers) + block.transition if isinstance(block, BlockSchedule) else 1

    def output(self) -> TensorSpec:
        return self.spec.schedule.results(self.input, self.conv_weights, self.spec.dtype)[0]

    def empty_input(self) -> Tensor:
        """`[batch, channels, *positions]`, in the layout and type that need no further copy."""
        is_stem = isinstance(self.spec.schedule, StemSchedule)
        dtype = self.spec.dtype if is_stem else self.input.dtype
        return self.input.like(self.input.shape, dtype).empty().movedim(-1, 1)

    def plain_format(self, given: Format) -> Format:
        """The layout and type of the plain modules' output, for an input in `given`."""
        (layout, dtype), schedule = given, self.spec.schedule
        if isinstance(schedule, NormSchedule):
            return given
        if not self.returns_buffer:  # The plain modules end in a convolution and a pooling.
            if layout == torch.contiguous_format:
                layout = suggest_memory_format(self.conv_weights[-1])
            widened = self.frozen_dtype if isinstance(schedule, StemSchedule) else None
            dtype = torch.promote_types(self.spec.dtype, widened or self.spec.dtype)
            pools = not (isinstance(schedule, StemSchedule) and schedule.pool is None)
            volumes = pools and len(self.input.shape) == 5
            if volumes and self.input.device.type == "cpu" and torch.is_autocast_enabled("cpu"):
                dtype = torch.promote_types(dtype, torch.float32)  # As the CPU's 3-D pooling does.
        # Whether torch's 3-D operators keep this layout depends on the device and the size.
        return torch.contiguous_format if layout == torch.channels_last_3d else layout, dtype

    def rereads_more_than_plain(self, x: Tensor) -> bool:
        """Whether backward reads the input `x` where the plain modules' backward would not."""
        if isinstance(self.spec.schedule, BlockSchedule):  # It copies `x` into its buffer.
            return False
        if isinstance(self.spec.schedule, StemSchedule):
            # A convolution reads its input for wgrad only, and under autocast reads a cast copy.
            return not (self.conv_weights[0].requires_grad and x.dtype == self.spec.dtype)
        # A BatchNorm reads it for its weight's gradient, and for the batch stats' share of `dx`.
        (bn_weight,), (norm,) = self.spec.split(self.params)[1], self.spec.norms
        return not (bn_weight.requires_grad or (norm.use_batch_stats and x.requires_grad))
