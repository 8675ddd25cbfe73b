"""One small DenseNet that takes any names, and so stands for the classes that people write."""

import torch
import torch.nn.functional as F
from torch import nn

# The path of each module, in the order stem, layer, transition, last norm, head. `b` and `n` count
# blocks and layers from 1, and `B` and `N` from 0. `i` counts all modules.
NAMINGS = {
    "gpleiss": (
        "features.conv0 features.norm0",
        "features.denseblock{b}.denselayer{n}.: norm1 conv1 norm2 conv2",
        "features.transition{b}.: norm conv",
        "features.norm_final classifier",
    ),
    "bamos": ("conv1 bn0", "dense{b}.{N}.: bn1 conv1 bn2 conv2", "trans{b}.: bn1 conv1", "bn1 fc"),
    "kuangliu": (
        "conv1 bn0",
        "dense{b}.{N}.: bn1 conv1 bn2 conv2",
        "trans{b}.: bn conv",
        "bn linear",
    ),
    "andreasveit": (
        "conv1 bn0",
        "block{b}.layer.{N}.: bn1 conv1 bn2 conv2",
        "trans{b}.: bn1 conv1",
        "bn1 fc",
    ),
    "pytorchcv": (
        "features.init_block.: conv bn",
        "features.stage{b}.unit{n}.: conv1.bn conv1.conv conv2.bn conv2.conv",
        "features.stage{next}.trans{next}.conv.: bn conv",
        "features.post_activ.bn output",
    ),
    "nested Sequentials": (
        "net.0.: 0 1",
        "net.blk{b}.net.{N}.: 0 2 3 5",
        "net.tran{b}.: 0 2",
        "net.last.0 net.last.4",
    ),
    "lists of blocks": (
        "stem stem_norm",
        "blocks.{B}.{N}.: first.norm first.conv second.norm second.conv",
        "transitions.{B}.: norm conv",
        "final_norm head",
    ),
    "lists of modules": (
        "conv norm",
        "block{b}.: norms.{N} squeezes.{N} middle_norms.{N} convs.{N}",
        "down{b}.: norm conv",
        "last fc",
    ),
    "one flat list": ("m.{i} m.{i}", "m.{i} m.{i} m.{i} m.{i}", "m.{i} m.{i}", "m.{i} m.{i}"),
}


class Named(nn.Module):
    """It computes what `memdense.DenseNet` does with these arguments, or with `cat([new, x])`."""

    def __init__(
        self,
        naming,
        new_first=False,
        *,
        growth_rate,
        block_config,
        num_init_features,
        bn_size,
        num_classes,
        stem="imagenet",
        bottleneck=True,
        compression_rate=0.5,
        bias=False,
    ):
        super().__init__()
        self.new_first, self.count = new_first, 0
        stem_names, layer_names, transition_names, end_names = NAMINGS.get(naming, naming)

        def conv(width, out, size, stride=1):
            return nn.Conv2d(width, out, size, stride, size // 2, bias=bias)

        width, middle = num_init_features, bn_size * growth_rate
        strided = [conv(3, width, 7, 2), nn.BatchNorm2d(width)]
        self._stem = self._add(stem_names, strided if stem == "imagenet" else [conv(3, width, 3)])
        self._stages = []
        for b, depth in enumerate(block_config, 1):
            layers, transition = [], None
            for n in range(1, depth + 1):
                modules = [nn.BatchNorm2d(width), conv(width, growth_rate, 3)]
                if bottleneck:
                    second = [nn.BatchNorm2d(middle), conv(middle, growth_rate, 3)]
                    modules[1:] = [conv(width, middle, 1), *second]
                layers.append(self._add(layer_names, modules, b, n))
                width += growth_rate
            if b < len(block_config):
                modules = [nn.BatchNorm2d(width), conv(width, int(width * compression_rate), 1)]
                transition, width = self._add(transition_names, modules, b), modules[1].out_channels
            self._stages.append((layers, transition))
        self._end = self._add(end_names, [nn.BatchNorm2d(width), nn.Linear(width, num_classes)])

    def _add(self, names, modules, b=0, n=0):
        start, _, names = names.rpartition(": ")
        for name, module in zip(names.split(), modules, strict=False):
            self.count += 1
            numbers = {"b": b, "B": b - 1, "next": b + 1, "n": n, "N": n - 1, "i": self.count}
            *path, last = (start + name).format(**numbers).split(".")
            parent = self
            for level in path:
                parent = parent._modules.setdefault(level, nn.Module())
            assert last not in parent._modules
            parent.add_module(last, module)
        return modules

    def forward(self, x):
        def through(modules, x):
            for module in modules:
                x = F.relu(module(x)) if isinstance(module, nn.BatchNorm2d) else module(x)
            return x

        x = through(self._stem, x)
        x = F.max_pool2d(x, 3, 2, 1) if len(self._stem) > 1 else x
        for layers, transition in self._stages:
            for layer in layers:
                x = torch.cat(
                    [through(layer, x), x] if self.new_first else [x, through(layer, x)], 1
                )
            x = F.avg_pool2d(through(transition, x), 2) if transition else x
        return self._end[1](through(self._end[:1], x).mean((2, 3)))
