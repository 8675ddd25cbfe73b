"""The models that cross to Keras and back. Those built in Keras take it as an argument, because
pytest's process reads these tables and must not import it.
"""

import torch
from torch import nn

import memdense
from support import SMALL, TINY


def small(**config):
    return memdense.DenseNet(**SMALL | {"num_classes": 5} | config)


def edited(path, **attributes):
    model = small()
    for name, value in attributes.items():
        setattr(model.get_submodule(path), name, value)
    return model


def with_head(*modules):
    return edited("", classifier=nn.Sequential(*modules) if modules else nn.Identity())


def partly_frozen():
    model = small()
    model.features[:4].requires_grad_(False).eval()
    model.features.transition1.requires_grad_(False)
    model.classifier.bias.requires_grad_(False)
    return model


def with_odd_norms():
    model = small()
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for number, norm in enumerate(norms, 1):
        norm.eps, norm.momentum = number / 100, number / 16
    return model


def torchvision_model(**config):
    from torchvision.models import DenseNet

    return DenseNet(**SMALL, num_classes=5, **config)


def timm_model(**config):
    from timm.models.densenet import DenseNet

    return DenseNet(4, (2, 1), num_classes=5, bn_size=2, **config)


def monai_model(dims, **config):
    from monai.networks.nets import DenseNet

    return DenseNet(dims, 2, 5, 6, 4, (2, 1), 2, **config)


class Doubled(memdense.DenseNet):
    def forward(self, x):
        return 2 * super().forward(x)


class Squashed(memdense.DenseNet):
    def forward(self, x):
        return torch.sigmoid(super().forward(x))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Custom(memdense.DenseNet):
    """It gives the pooled maps to `finish`, and keeps them as Grad-CAM does."""

    def __init__(self, finish, grad=True):
        super().__init__(**SMALL, num_classes=5)
        self.finish, self.grad, self.maps, self.history = finish, grad, None, []

    def forward(self, x):
        with torch.set_grad_enabled(self.grad):
            self.maps = self.features(x)
        self.history.append(self.maps)
        return self.classifier(self.finish(nn.functional.adaptive_avg_pool2d(self.maps, 1)))


def frozen_under_no_grad():
    model = Custom(lambda x: x.flatten(1), grad=False)
    model.features.requires_grad_(False)
    return model


def by_type(x):
    return (x.sigmoid() if isinstance(x, torch.Tensor) else x).flatten(1)


def through_a_view(x):
    nn.functional.relu(x.flatten(1), inplace=True)
    return x.flatten(1)


def hooked():
    model = small()
    model.features.denseblock1.register_forward_hook(lambda *arguments: None)
    return model


LAYER = "features.denseblock1.denselayer2"
WIDTH = 15  # Of `small()`'s last feature maps.

# These go to Keras and back, and take a training step in both. A `spatial_dims` case is one more
# line, as inputs follow the stem. TensorFlow pools 3-D maps only in float32: see `IN_FLOAT32`.
TRAINED = {
    "imagenet stem": lambda: small(in_channels=1),
    "basic layers": lambda: small(bottleneck=False, stem="cifar", compression_rate=0.7),
    "odd norms": with_odd_norms,
    "partly frozen": partly_frozen,
    "1-D": lambda: small(spatial_dims=1),
}
ROUND_TRIPS = TRAINED | {
    "dropout": lambda: small(drop_rate=0.25, efficient=False),
    "basic dropout": lambda: small(drop_rate=0.25, bottleneck=False, block_config=(1,)),
    "sigmoid head": lambda: with_head(nn.Dropout(0.5), nn.Linear(WIDTH, 3), nn.Sigmoid()),
    "no head": with_head,
    "3-D": lambda: small(spatial_dims=3),
    "strides per axis": lambda: small(strides=[(2, 1), (1, 2), (2, 1)]),
    "edited stem": lambda: edited("features", conv0=nn.Conv2d(3, 6, (3, 5), (2, 1), (1, 3))),
    "dilated": lambda: edited(f"{LAYER}.conv2", dilation=(2, 2), padding=(2, 2)),
    "other activation": lambda: edited(LAYER, relu2=nn.GELU()),
}
TO_KERAS = ROUND_TRIPS | {
    "subclass": lambda: Squashed(**TINY),
    "view": lambda: Custom(lambda x: x.view(x.size(0), -1)),
    "reshape": lambda: Custom(lambda x: x.reshape((x.shape[0], -1))),
    "frozen under no_grad": frozen_under_no_grad,
    "channels last": lambda: small(drop_rate=0.25).to(memory_format=torch.channels_last),
    "torchvision": lambda: torchvision_model(drop_rate=0.1, memory_efficient=True),
    "timm": lambda: timm_model(stem_type="deep", global_pool="max", drop_rate=0.1),
    "converted": lambda: memdense.convert(timm_model()),
    "MONAI 1-D": lambda: monai_model(1, dropout_prob=0.1),
    "MONAI 3-D": lambda: monai_model(3, dropout_prob=0.1),
}
IN_FLOAT32 = {"3-D", "MONAI 3-D"}

# Each key is part of the error's message.
REFUSED_MODULES = {
    "features.denseblock1 (DenseBlock): it has a hook": hooked,
    "features.norm0 (BatchNorm2d): its forward": lambda: edited("features.norm0", forward=abs),
    f"{LAYER}.norm1 (GroupNorm)": lambda: edited(LAYER, norm1=nn.GroupNorm(2, 10)),
    "norm5 (BatchNorm2d): Keras has no cumulative": lambda: edited("features.norm5", momentum=None),
    "norm5 (BatchNorm2d): its mode": lambda: edited("features.norm5", training=False),
    "pool0 (MaxPool2d): it has ceil_mode=True": lambda: edited("features.pool0", ceil_mode=True),
    "pool0 (MaxPool2d): max pooling with padding": lambda: edited("features", relu0=nn.SiLU()),
    "conv0 (Conv2d): it has padding_mode": lambda: edited("features.conv0", padding_mode="reflect"),
    "classifier.0 (Linear): it is torch.float64": lambda: with_head(nn.Linear(WIDTH, 2).double()),
    "classifier.0 (Linear): its parameters": lambda: with_head(*[nn.Linear(WIDTH, WIDTH)] * 2),
    "classifier.0 (Softmax)": lambda: with_head(nn.Softmax(0)),
    "classifier.0 (Branching)": lambda: with_head(Branching()),
    "the model (Branching)": Branching,
    "the model (Custom): it computes something else": lambda: Custom(by_type),
    "(Custom): it computes something else than its trace": lambda: Custom(through_a_view),
    "conv0 (Conv2d): it runs under torch.no_grad": lambda: Custom(
        lambda x: x.flatten(1), grad=False
    ),
    "the model (Custom): its forward cannot": lambda: Custom(lambda x: x.view(len(x), -1)),
    "(Custom): its forward cannot be traced": lambda: Custom(lambda x: x.view(int(x.shape[0]), -1)),
    "the model (size)": lambda: Custom(lambda x: x.view(x.size(1), -1)),
    "features.conv0 (Conv2d): `strides": lambda: edited("features.conv0", dilation=(2, 2)),
    "features.conv0 (Conv2d): it is on the meta device": lambda: small().to("meta"),
    "the model (mul)": lambda: Doubled(**TINY),
}


def application(keras, blocks=(1, 1, 1, 1), **options):
    """The named networks differ only in `blocks`, which this function of theirs takes."""
    from keras.src.applications.densenet import DenseNet

    return DenseNet(list(blocks), weights=None, **{"input_shape": (37, 40, 3)} | options)


def on_base(keras, *head):
    return keras.Sequential([application(keras, include_top=False), *head])


def transfer_model(keras):
    base = application(keras, include_top=False)
    base.trainable = False
    x = images = keras.Input((37, 40, 3))
    for layer in [
        base,
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(8, "relu"),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(3, "sigmoid", use_bias=False),
    ]:
        x = layer(x)
    return keras.Model(images, x)


def fine_tuned(keras):
    """The base's weights train, while its statistics and its dropout are held."""
    base = memdense.to_keras(small(drop_rate=0.5).double())
    images = keras.Input((37, 40, 3))
    return keras.Model(images, keras.layers.Dropout(0.5)(base(images, training=False)))


def around(keras, *middle):
    """A one-layer DenseNet's stem and block, with `middle` as the layer."""
    new = x = keras.layers.Conv2D(4, 3)(images := keras.Input((8, 8, 3)))
    for layer in middle:
        new = layer(new)
    return keras.Model(images, keras.layers.Concatenate(name="join")([x, new]))


def after(keras, layer, **arguments):
    base = memdense.to_keras(memdense.DenseNet(**TINY | {"block_config": (1,)}))
    return keras.Model(base.input, layer(base.output, **arguments))


def alone(keras, *layers):
    return keras.Sequential([keras.Input((8, 8, 3)), *layers], name="net")


FROM_KERAS = {
    "softmax": lambda keras: application(keras, (2, 1, 3, 1), classes=7),
    "grey logits": lambda keras: application(
        keras, input_shape=(37, 40, 1), classes=2, classifier_activation=None
    ),
    "no top": lambda keras: application(keras, include_top=False),
    "average pooling": lambda keras: application(keras, include_top=False, pooling="avg"),
    "max pooling": lambda keras: on_base(
        keras, keras.layers.GlobalMaxPooling2D(), keras.layers.Flatten(), keras.layers.Dense(3)
    ),
    "transfer": transfer_model,
    "fine-tuned": fine_tuned,
}

REFUSED_LAYERS = {
    "scale (Rescaling)": lambda k: alone(k, k.layers.Rescaling(2, name="scale")),
    "flat (Flatten): it must come after": lambda k: alone(k, k.layers.Flatten(name="flat")),
    "net (Sequential): it has no dense block": lambda k: alone(k, k.layers.Conv2D(2, 1)),
    "stem (Conv2D): its padding": lambda k: alone(k, k.layers.Conv2D(2, 3, 2, "same", name="stem")),
    "stem (Conv2D): it has data_format": lambda k: alone(
        k, k.layers.Conv2D(2, 1, data_format="channels_first", name="stem")
    ),
    "pad (ZeroPadding2D)": lambda k: alone(
        k, k.layers.ZeroPadding2D(((0, 1), (0, 1)), name="pad"), k.layers.Conv2D(2, 3)
    ),
    "pool (MaxPooling2D): max pooling with padding": lambda k: alone(
        k, k.layers.ZeroPadding2D(1), k.layers.MaxPooling2D(3, name="pool")
    ),
    "early (Conv2D): a DenseNet has BatchNorm2d": lambda k: around(
        k, k.layers.Conv2D(2, 1, name="early")
    ),
    "join (Concatenate): it ends where a DenseNet has ReLU": lambda k: around(
        k, k.layers.BatchNormalization()
    ),
    "(Softmax): it is an operation": lambda k: after(k, k.ops.softmax),
    "not a layer. Pass the base alone": lambda k: after(k, lambda x: x / 255),
    "head (Dense): its variables are float64": lambda k: after(
        k, k.layers.Dense(2, dtype="float64", name="head")
    ),
    "head (Dense): its activation, elu": lambda k: after(k, k.layers.Dense(2, "elu", name="head")),
    "head (Dense): torch has no module": lambda k: after(
        k, k.layers.Dense(2, lora_rank=1, name="head")
    ),
    "drop (Dropout): it is called with training=True": lambda k: after(
        k, k.layers.Dropout(0.5, name="drop"), training=True
    ),
}
