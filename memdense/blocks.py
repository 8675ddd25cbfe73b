"""The dense block and the transition that users build networks from. Stored pickles name them."""

from collections import OrderedDict
from typing import Any

from torch import nn

from . import layers
from ._utils.arguments import fraction, positive_int, require_bool
from ._utils.dimensions import kinds_for
from ._utils.strides import Stride, checked_stride, int_if_uniform
from ._utils.torch_private import copy_to_script_wrapper
from .efficient import EfficientBlock, EfficientTransition
from .engine.ops.backends.select import Backend
from .engine.plan.container import Efficient, configure, options_of
from .engine.plan.keep_policy import Recompute
from .engine.plan.segments import EngineOptions, Graphs
from .fallback import Warned


class DenseBlock(EfficientBlock):
    """Returns its input followed by every layer's new channels, `out_channels` in all.

    Args:
        in_channels: Channels of the input.
        num_layers: Layers, each of which reads the input and all earlier layers' channels.
        growth_rate: Channels that each layer adds.

    The other arguments are those of `DenseNet`.
    """

    def __init__(
        self,
        in_channels: int,
        num_layers: int,
        growth_rate: int,
        bn_size: int = 4,
        drop_rate: float = 0,
        *,
        bottleneck: bool = True,
        spatial_dims: int = 2,
        efficient: bool = True,
        backend: Backend = "auto",
        recompute: Recompute = "auto",
        graphs: Graphs = "auto",
    ) -> None:
        in_channels = positive_int("in_channels", in_channels)
        growth_rate = positive_int("growth_rate", growth_rate)
        out_channels = in_channels + positive_int("num_layers", num_layers) * growth_rate
        bn_size = positive_int("bn_size", bn_size)
        drop_rate = fraction("drop_rate", drop_rate, excluding=1)
        require_bool("bottleneck", bottleneck)
        kinds = kinds_for(spatial_dims)
        super().__init__(
            layers.BottleneckLayer(kinds, channels, growth_rate, bn_size, drop_rate)
            if bottleneck
            else layers.BasicLayer(kinds, channels, growth_rate, drop_rate)
            for channels in range(in_channels, out_channels, growth_rate)
        )
        self.in_channels, self.out_channels = in_channels, out_channels
        _set_up(self, efficient, EngineOptions(backend, recompute, graphs))


class Transition(EfficientTransition):
    """BatchNorm, ReLU, a 1x1 convolution and average pooling.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        stride: The pooling's window and stride: 1 or 2, or one of those for each axis.

    The other arguments are those of `DenseNet`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: Stride = 2,
        *,
        spatial_dims: int = 2,
        efficient: bool = True,
        backend: Backend = "auto",
        recompute: Recompute = "auto",
        graphs: Graphs = "auto",
    ) -> None:
        in_channels = positive_int("in_channels", in_channels)
        out_channels = positive_int("out_channels", out_channels)
        kinds = kinds_for(spatial_dims)
        window = int_if_uniform(checked_stride("stride", stride, spatial_dims))
        super().__init__(layers.transition_children(kinds, in_channels, out_channels, window))
        self.in_channels, self.out_channels = in_channels, out_channels
        _set_up(self, efficient, EngineOptions(backend, recompute, graphs))

    @copy_to_script_wrapper
    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        # A Sequential would hand the slice's children to this class's constructor.
        children: Any = OrderedDict(list(self._modules.items())[index])
        part = EfficientTransition(children)
        configure(part, self._prefix, options_of(self), self._warned)
        return part


_PLAIN: dict[type[Efficient], type[nn.Module]] = {
    DenseBlock: layers.DenseBlock,
    Transition: layers.Transition,
}


def _set_up(container: Efficient, efficient: bool, options: EngineOptions) -> None:
    require_bool("efficient", efficient)
    options.check()
    if efficient:
        configure(container, "", options, Warned())
    elif type(container) in _PLAIN:
        container.__class__ = _PLAIN[type(container)]  # type: ignore[assignment]
    else:
        raise ValueError(
            f"{type(container).__name__} is a subclass, and so cannot take efficient=False. To "
            "have both forms, keep a memdense block as a child of your module instead"
        )
