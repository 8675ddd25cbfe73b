"""The networks of the DenseNet paper, by name."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypedDict, Unpack

from ._utils.arguments import positive_int, require_bool
from ._utils.strides import Strides
from .densenet import DenseNet, StemKind
from .engine.ops.backends.select import Backend
from .engine.plan.keep_policy import Recompute
from .engine.plan.segments import Graphs
from .weights import ChannelOrder, Weights, load_initial_weights


class _Options(TypedDict, total=False):
    compression_rate: float
    in_channels: int
    spatial_dims: int
    strides: Strides
    efficient: bool
    backend: Backend
    recompute: Recompute
    graphs: Graphs


class _ImageNetOptions(_Options, total=False):
    bottleneck: bool
    stem: StemKind


class _ImageNetModel(DenseNet):
    """A DenseNet whose arguments default to one published network.

    `block_config` comes before `growth_rate` here, unlike in `DenseNet`. `weights="imagenet"`
    downloads torchvision's ImageNet weights, and a path loads that file as `load_weights` does,
    with its `channel_order` and `slice_axis`. Other keywords are those of `DenseNet`.
    """

    _depth: ClassVar[int]
    _block_config: ClassVar[tuple[int, ...]]
    _growth_rate: ClassVar[int] = 32
    _num_init_features: ClassVar[int] = 64

    def __init__(
        self,
        block_config: Sequence[int] | None = None,
        growth_rate: int | None = None,
        num_init_features: int | None = None,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
        *,
        weights: Weights | None = None,
        channel_order: ChannelOrder | None = None,
        slice_axis: int | None = None,
        **options: Unpack[_ImageNetOptions],
    ) -> None:
        super().__init__(
            self._growth_rate if growth_rate is None else growth_rate,
            self._block_config if block_config is None else block_config,
            self._num_init_features if num_init_features is None else num_init_features,
            bn_size,
            drop_rate,
            num_classes,
            **options,
        )
        if weights is not None:
            load_initial_weights(self, weights, f"DenseNet{self._depth}", channel_order, slice_axis)


class DenseNet121(_ImageNetModel):
    """Blocks of (6, 12, 24, 16) layers, growth rate 32."""

    _depth, _block_config = 121, (6, 12, 24, 16)


class DenseNet161(_ImageNetModel):
    """Blocks of (6, 12, 36, 24) layers, growth rate 48, a stem of 96 channels."""

    _depth, _block_config = 161, (6, 12, 36, 24)
    _growth_rate, _num_init_features = 48, 96


class DenseNet169(_ImageNetModel):
    """Blocks of (6, 12, 32, 32) layers, growth rate 32."""

    _depth, _block_config = 169, (6, 12, 32, 32)


class DenseNet201(_ImageNetModel):
    """Blocks of (6, 12, 48, 32) layers, growth rate 32."""

    _depth, _block_config = 201, (6, 12, 48, 32)


class DenseNet264(_ImageNetModel):
    """Blocks of (6, 12, 64, 48) layers, growth rate 32. It has no published weights."""

    _depth, _block_config = 264, (6, 12, 64, 48)


class DenseNetBC(DenseNet):
    """The paper's CIFAR networks: a 3x3 stem and three equal blocks, `depth` layers in all.

    `bottleneck=False` gives DenseNet-C, and with `compression_rate=1` the basic DenseNet. The stem
    has twice `growth_rate` channels with bottlenecks and 16 without. `weights` is a file to load as
    `load_weights` does, with its `channel_order` and `slice_axis`. Other keywords are those of
    `DenseNet`.
    """

    def __init__(
        self,
        depth: int = 100,
        growth_rate: int = 12,
        *,
        num_init_features: int | None = None,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 10,
        bottleneck: bool = True,
        weights: Weights | None = None,
        channel_order: ChannelOrder | None = None,
        slice_axis: int | None = None,
        **options: Unpack[_Options],
    ) -> None:
        require_bool("bottleneck", bottleneck)
        if num_init_features is None:
            num_init_features = 2 * positive_int("growth_rate", growth_rate) if bottleneck else 16
        super().__init__(
            growth_rate,
            (_layers_per_block(positive_int("depth", depth), bottleneck),) * 3,
            num_init_features,
            bn_size,
            drop_rate,
            num_classes,
            bottleneck=bottleneck,
            stem="cifar",
            **options,
        )
        if weights is not None:
            load_initial_weights(self, weights, "DenseNetBC", channel_order, slice_axis)


def _layers_per_block(depth: int, bottleneck: bool) -> int:
    # The stem, two transitions and the classifier make the 4.
    step = 6 if bottleneck else 3
    layers, rest = divmod(depth - 4, step)
    if rest or layers < 1:
        below = 4 + step * max(layers, 1)
        raise ValueError(
            f"depth must be 4 plus a positive multiple of {step}, such as {below} or "
            f"{below + step}, not {depth}"
        )
    return layers


_IMAGENET_MODELS = {
    "121": DenseNet121,
    "161": DenseNet161,
    "169": DenseNet169,
    "201": DenseNet201,
    "264": DenseNet264,
}


class ModelSpec(NamedTuple):
    """A network by the short name that the command line and checkpoints use, such as "bc-100"."""

    family: str  # "imagenet", "bc" or "basic".
    depth: int
    growth_rate: int | None = None

    @classmethod
    def parse(cls, name: str, growth_rate: int | None = None) -> "ModelSpec":
        short = name.lower().removeprefix("densenet").removeprefix("-")
        if short in _IMAGENET_MODELS:
            return cls("imagenet", int(short), growth_rate)
        if match := re.fullmatch(r"(bc|basic)-?(\d{1,4})", short):
            return cls(match[1], int(match[2]), growth_rate)
        raise ValueError(
            f"model must be {', '.join(_IMAGENET_MODELS)}, bc-DEPTH (such as bc-100) or "
            f"basic-DEPTH (such as basic-40) with a depth below 10000, not {name!r}"
        )

    @property
    def name(self) -> str:
        """The one spelling, among those that `parse` takes, that is stored."""
        return str(self.depth) if self.family == "imagenet" else f"{self.family}-{self.depth}"

    @property
    def title(self) -> str:
        family = "BC-" if self.family == "bc" else ""
        growth = "" if self.growth_rate is None else f" (k={self.growth_rate})"
        return f"DenseNet-{family}{self.depth}{growth}"

    @property
    def usual_size(self) -> int:
        return 224 if self.family == "imagenet" else 32

    def build(self, weights: str | None = None, **options: Any) -> DenseNet:
        if self.growth_rate is not None:
            options["growth_rate"] = self.growth_rate
        if self.family == "imagenet":
            options["weights"] = weights
            return _IMAGENET_MODELS[str(self.depth)](**options)
        if weights == "imagenet":
            raise ValueError(f"no {weights} weights exist for {self.title}; use model 121")
        if self.family == "basic":
            options |= {"bottleneck": False, "compression_rate": 1}
        return DenseNetBC(self.depth, weights=weights, **options)
