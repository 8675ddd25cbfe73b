"""`DenseBlock` and `Transition` in networks that users build themselves."""

import copy
import io

import pytest
import torch
from torch import nn
from torchvision.models import densenet

import memdense
from memdense import DenseBlock, Transition
from support import CPU, assert_same, assert_same_step, fused, randomise_norms, step


def network(dims=2, stride=2, bottleneck=True, **options):
    options["spatial_dims"] = dims
    first = DenseBlock(3, 2, 4, bottleneck=bottleneck, **options)
    between = Transition(first.out_channels, 5, stride, **options)
    last = DenseBlock(between.out_channels, 2, 3, 2, bottleneck=bottleneck, **options)
    return randomise_norms(nn.Sequential(first, between, last)).double()


def pair(**config):
    plain, efficient = network(**config, efficient=False), network(**config)
    efficient.load_state_dict(plain.state_dict())
    return plain, efficient


@pytest.mark.parametrize("bottleneck", [True, False])
@pytest.mark.parametrize("stride", [(2,), (1, 2), (2, 2), (2, 2, 1), (1, 1, 1)], ids=str)
def test_fused_by_default_and_equal_to_plain(stride, bottleneck):
    models = pair(dims=len(stride), stride=stride, bottleneck=bottleneck)
    x = CPU.images(2, 3, *(7, 6, 3)[: len(stride)])
    assert_same_step(CPU, *models, x)
    assert {row.route for row in memdense.explain(models[0])} == {"ordinary"}
    assert models[1](x).shape[1] == models[1][-1].out_channels == 11


def test_they_are_torchvisions_with_its_initial_values():
    torch.manual_seed(0)
    theirs = nn.Sequential(densenet._DenseBlock(2, 3, 4, 5, 0), densenet._Transition(13, 6))
    torch.manual_seed(0)
    ours = nn.Sequential(DenseBlock(3, 2, 5), Transition(13, 6))
    assert_same_step(CPU, theirs.double(), ours.double(), CPU.images(2, 3, 6, 6))


def test_convert_takes_both_forms():
    plain, efficient = pair()
    for model in (copy.deepcopy(plain), efficient):
        memdense.convert(model, recompute="never")
        assert model[0].recompute == "never"
        assert_same_step(CPU, copy.deepcopy(plain), model, CPU.images(2, 3, 6, 6))


def test_a_subclass_stays_fused_and_its_forward_runs():
    class Doubled(DenseBlock):
        def __init__(self, **options):
            super().__init__(3, 2, 4, **options)

        def forward(self, x):
            return 2 * super().forward(x)

    ours, plain = Doubled().double(), DenseBlock(3, 2, 4, efficient=False).double()
    plain.load_state_dict(ours.state_dict())
    x = CPU.images(2, 3, 5, 5)
    with fused(CPU):
        result = memdense.convert(nn.Sequential(ours))(x)
    assert_same({"y": result}, {"y": 2 * plain(x)})
    with pytest.raises(ValueError, match="Doubled is a subclass"):
        Doubled(efficient=False)


def test_they_pickle_script_and_slice():
    plain, efficient = pair(stride=(2, 1))
    torch.save(efficient, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(loaded[0], DenseBlock)
    x = CPU.images(2, 3, 6, 6)
    assert_same(step(loaded, x), step(copy.deepcopy(plain), x))
    assert_same({"y": torch.jit.script(efficient)(x)}, {"y": plain(x)})
    assert list(efficient[1][1:3]) == [efficient[1].relu, efficient[1][2]]


def test_the_models_are_built_of_them():
    features = memdense.DenseNetBC(10).features
    assert isinstance(features.denseblock1, DenseBlock)
    assert isinstance(features.transition1, Transition)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DenseBlock(0, 2, 4), "in_channels"),
        (lambda: DenseBlock(3, 0, 4), "num_layers"),
        (lambda: DenseBlock(3, 2, 4, spatial_dims=4), "spatial_dims"),
        (lambda: DenseBlock(3, 2, 4, recompute="no"), "recompute"),
        (lambda: Transition(3, 0), "out_channels"),
        (lambda: Transition(3, 2, 3), "stride must be 1 or 2"),
        (lambda: Transition(3, 2, (2, 2, 1)), "each of the 2 axes"),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
