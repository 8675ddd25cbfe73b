"""Signals and volumes go through the schedules and kernels that images do."""

import pytest
import torch
from torch import nn

import memdense
from support import (
    CPU,
    SMALL,
    assert_same,
    assert_same_step,
    chunks_of,
    distance,
    fused,
    model_pair,
    step,
)

# Odd sides, so that each pooling drops a position.
SHAPES = {1: (3, 3, 45), 3: (2, 3, 11, 19, 12)}
every_dimension = pytest.mark.parametrize("dims", SHAPES)


@every_dimension
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_equals_the_plain_model(target, dims, training):
    models = (m.train(training) for m in model_pair(target, **SMALL, spatial_dims=dims))
    assert_same_step(target, *models, target.images(*SHAPES[dims]))


@every_dimension
@pytest.mark.parametrize("bottleneck", [True, False])
@pytest.mark.parametrize("elements", [1, 300])
def test_work_cut_into_chunks(fast_target, dims, bottleneck, elements):
    config = SMALL | {"stem": "cifar", "bottleneck": bottleneck, "spatial_dims": dims}
    x = fast_target.images(2, 3, *(5, 4, 7)[:dims])
    with chunks_of(elements):
        assert_same_step(fast_target, *model_pair(fast_target, **config), x)


@every_dimension
def test_the_plain_model_is_monais(dims):
    from monai.networks.nets import DenseNet

    theirs = DenseNet(dims, 3, 5, 6, 4, (2, 2), 2).double()
    ours = memdense.DenseNet(**SMALL, num_classes=5, spatial_dims=dims, efficient=False).double()
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    x = CPU.images(*SHAPES[dims])
    result, expected = step(ours, x), step(theirs, x)
    assert_same(result, dict(zip(result, expected.values(), strict=True)))


@every_dimension
def test_second_derivatives_and_dropout(dims):
    _, model = model_pair(CPU, **SMALL | {"block_config": (1, 1)}, spatial_dims=dims, drop_rate=0.3)

    def logits(x):
        torch.manual_seed(1)
        return model(x)

    x = CPU.images(2, 3, *(9, 5, 13)[-dims:]).requires_grad_()
    with fused(CPU):
        assert torch.autograd.gradcheck(logits, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(logits, x, fast_mode=True)


@every_dimension
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_lower_precisions(fast_target, dims, autocast):
    plain, efficient = model_pair(fast_target, torch.float32, **SMALL, spatial_dims=dims)
    x = fast_target.images(4, 3, *(32, 24, 400 if dims == 1 else 24)[-dims:], dtype=torch.float32)
    with fused(fast_target):
        ours = step(efficient, x, autocast)
    theirs = step(plain, x, autocast)
    exact = step(plain.double(), x.double())["output"]
    assert distance(ours["output"], exact) <= 2 * distance(theirs["output"], exact) + 1e-6


@pytest.mark.parametrize("input_layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize("model_layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_a_volume_that_is_contiguous_in_the_plain_model_is_so_here(
    device, input_layout, model_layout
):
    models = model_pair(CPU, torch.float32, **SMALL, spatial_dims=3)
    plain, efficient = (m.to(device, memory_format=model_layout).features for m in models)
    x = torch.randn(2, 3, 32, 32, 32, device=device).contiguous(memory_format=input_layout)
    for end in (4, 5, 6, 8):
        assert efficient[:end](x).is_contiguous() >= plain[:end](x).is_contiguous(), end


@every_dimension
def test_compiles_as_one_graph(dims):
    plain, efficient = model_pair(CPU, **SMALL, spatial_dims=dims)
    torch.compiler.reset()
    efficient.compile(backend="aot_eager", fullgraph=True)
    x = CPU.images(*SHAPES[dims])
    assert_same(step(efficient, x), step(plain, x))


def test_every_model_takes_it():
    with torch.device("meta"):
        assert type(memdense.DenseNet121(spatial_dims=3).features.conv0) is nn.Conv3d
        assert memdense.DenseNetBC(10, spatial_dims=1)(torch.empty(2, 3, 8)).shape == (2, 10)
    with pytest.raises(ValueError, match="spatial_dims must be one of 1, 2, 3"):
        memdense.DenseNet121(spatial_dims=4)


@pytest.mark.parametrize(
    ("dims", "shape", "message"),
    [
        (3, (2, 3, 32, 32), r"5 dimensions \(batch, 3, height, width, depth\).*spatial_dims=2"),
        (3, (3, 32, 32, 32), r"one volume use x.unsqueeze\(0\)"),
        (3, (2, 32, 32, 32, 3), r"permute\(0, 4, 1, 2, 3\)"),
        (3, (2, 3, 4, 32, 32), "4x32x32.*5x5x5"),
        (1, (1, 3, 8), "one 8 signal.*13 or more"),
    ],
)
def test_a_bad_input_is_named(dims, shape, message):
    with pytest.raises(ValueError, match=message):
        memdense.DenseNet(**SMALL, spatial_dims=dims)(torch.zeros(shape))
