"""`memdense.convert` on the ways in which people type a block, and on the models around one."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import memdense
from support import CPU, SMALL, assert_same, assert_same_step, step
from support.libraries import converted_pair


class Config:
    drop_rate = 0.0


def layer(channels, relu=nn.ReLU, paddings=(0, 1)):
    return nn.Sequential(
        *(nn.BatchNorm2d(channels), relu(), nn.Conv2d(channels, 4, 1, padding=paddings[0])),
        *(nn.BatchNorm2d(4), relu(), nn.Conv2d(4, 3, 3, padding=paddings[1])),
    )


class Block(nn.Module):
    """Its Sequential is only a list, and is never called."""

    def __init__(self, build=layer):
        super().__init__()
        self.net = nn.Sequential(*map(build, (3, 6, 9)))

    def forward(self, x):
        for each in self.net:
            x = torch.cat((x, each(x)), dim=1)
        return x


class Listed(Block):
    """It reaches its layers through a plain list."""

    def __init__(self, in_sequential=True):
        super().__init__()
        self.layers = list(self.net)
        if not in_sequential:
            del self.net
            for number, each in enumerate(self.layers):
                self.add_module(f"layer{number}", each)

    def forward(self, x):
        for each in self.layers:
            x = torch.cat(tensors=[x, F.dropout(each(x), Config.drop_rate)], dim=1)
        return x


def sharing_a_relu():
    relu = nn.ReLU(inplace=True)
    return Block(partial(layer, relu=lambda: relu))


def images():
    return CPU.images(2, 3, 4, 4)


STYLES = {
    "sequential as a list": (Block, "net"),
    "list of grandchildren": (Listed, "net"),
    "list of children": (partial(Listed, in_sequential=False), "the block"),
    "padding by name": (partial(Block, partial(layer, paddings=("valid", "same"))), "net"),
    "shared relu": (sharing_a_relu, "net"),
}


@pytest.mark.parametrize(("build", "name"), STYLES.values(), ids=STYLES)
def test_it_is_fused_as_one_block_with_no_warning(build, name):
    plain, model = converted_pair(CPU, build)
    for training in (True, True, False):
        assert_same_step(CPU, plain.train(training), model.train(training), images())
    assert [row[:2] for row in memdense.explain(model, images())] == [(name, "fused")]


@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning", "ignore:Using padding='same'")
@pytest.mark.parametrize(("size", "padding"), [(2, "same"), (3, "valid")])
def test_padding_by_name_that_is_not_half_the_kernel(size, padding):
    def build():
        block = Block()
        block.net[1][2] = nn.Conv2d(6, 4, size, padding=padding)
        block.net[1][5].padding = (1, 1) if padding == "same" else (2, 2)
        return block

    plain, model = converted_pair(CPU, build)
    assert_same(step(model, x := images()), step(plain, x))
    assert [row.route for row in memdense.explain(model, x)] == ["fused", "recomputed", "fused"]


def test_an_edited_list_of_layers_takes_effect():
    models = converted_pair(CPU, Listed)
    for _ in range(3):
        assert_same_step(CPU, *models, images())
        for model in models:
            model.layers.pop()


def test_a_compiled_block_follows_a_class_of_settings(monkeypatch):
    models, x = converted_pair(CPU, Listed), images()
    torch.compiler.reset()
    for model in models:  # torch 2.11 guards on no constant of a class, in any model.
        model.compile(backend="eager", fullgraph=True)
    for rate in (0.0, 1.0):
        monkeypatch.setattr(Config, "drop_rate", rate)
        assert_same(*(step(model, x) for model in models))


def test_the_forward_around_a_sequential_gets_the_blame():
    class Printing(Block):
        def forward(self, x):
            print(x.shape)
            return super().forward(x)

    with pytest.raises(ValueError, match="because the model uses `print`"):
        memdense.convert(Printing())


def test_lazy_modules_have_to_run_first():
    model = Block(lambda _: nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU(), nn.LazyConv2d(3, 1)))
    with pytest.raises(ValueError, match="call it on an input first"):
        memdense.convert(model)
    model(x := images().float())
    assert [row.route for row in memdense.explain(memdense.convert(model), x)] == ["fused"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_model_that_removes_its_hooks_when_deleted_keeps_them():
    class Hooking(Block):
        def __del__(self):
            self.handle.remove()

    model, seen = Hooking(), []
    model.handle = model.register_forward_hook(lambda *_: seen.append(1))
    memdense.convert(model)(x := images().float())
    gc.collect()
    model(x)
    assert seen == [1, 1]


def test_a_compiled_module_and_a_dict_that_holds_itself():
    model = torchvision.models.DenseNet(**SMALL)
    model.classifier = torch.compile(model.classifier, backend="eager")
    model.config = {}
    model.config["root"] = model.config
    rows = memdense.explain(memdense.convert(torch.compile(model, backend="eager")))
    assert {row.route for row in rows} == {"fused"}
