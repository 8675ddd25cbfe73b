"""The efficient model against the plain one in float64: outputs, gradients and buffers."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

import memdense
from support import (
    CPU,
    SMALL,
    TINY,
    assert_same,
    assert_same_step,
    chunks_of,
    fused,
    loss_of,
    model_pair,
    state_of,
    step,
    with_norms,
)

pytestmark = pytest.mark.usefixtures("replayed")

VARIANTS = {
    "imagenet": SMALL,
    "bc": SMALL | {"stem": "cifar"},
    "basic": SMALL | {"stem": "cifar", "bottleneck": False, "compression_rate": 1},
    "compressed": SMALL | {"bottleneck": False, "compression_rate": 0.7},
    "grey": SMALL | {"in_channels": 1},
    "one block": SMALL | {"block_config": (3,)},
    "all kept": SMALL | {"recompute": "never"},
    "none kept": SMALL | {"recompute": "always"},
    "wide bottleneck": SMALL | {"block_config": (1, 1), "bn_size": 33},
    "one channel wide": SMALL | {"growth_rate": 1, "num_init_features": 1, "bn_size": 1},
}


def norms_of(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_variants(target, config, training):
    plain, efficient = (model.train(training) for model in model_pair(target, **config))
    size = (7, 6) if config.get("stem") else (27, 22)
    assert_same_step(
        target, plain, efficient, target.images(3, config.get("in_channels", 3), *size)
    )


@pytest.mark.parametrize("elements", [1, 150, 700], ids=["rows", "bands", "images"])
@pytest.mark.parametrize("variant", ["bc", "basic"])
def test_work_cut_into_chunks(target, variant, elements):
    plain, efficient = model_pair(target, **VARIANTS[variant] | {"block_config": (1, 1)})
    with chunks_of(elements):
        assert_same_step(target, plain, efficient, target.images(3, 3, 7, 3))


def test_random_shapes_and_configurations(target, replayed):
    @settings(
        max_examples=6 if target.interpreted else 80 if target == CPU and not replayed else 15
    )
    @given(
        config=st.fixed_dictionaries(
            {
                "growth_rate": st.integers(1, 13),
                "block_config": st.lists(st.integers(1, 3), min_size=1, max_size=3),
                "num_init_features": st.integers(4, 20),
                "bn_size": st.integers(1, 4),
                "compression_rate": st.sampled_from([0.5, 0.7, 1]),
                "bottleneck": st.booleans(),
                "in_channels": st.integers(1, 4),
                "stem": st.sampled_from(["imagenet", "cifar"]),
                "recompute": st.sampled_from(["auto", "always", "never"]),
            }
        ),
        batch=st.integers(1, 4),
        margins=st.tuples(st.integers(0, 7), st.integers(0, 7)),
        layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
        elements=st.sampled_from([2**20] if target.interpreted else [64, 1000, 2**20]),
        random=st.randoms(use_true_random=False),
    )
    def check(config, batch, margins, layout, elements, random):
        torch.manual_seed(0)
        plain, efficient = model_pair(target, **config)
        for pair in zip(norms_of(plain), norms_of(efficient), strict=True):
            mode, eps = random.random() < 0.8, random.choice([1e-5, 1e-3])
            momentum = random.choice([0.1, 0.7, None])
            for norm in pair:
                norm.train(mode).eps, norm.momentum = eps, momentum
        # The last block sees at least 2x2 positions.
        side = 2 ** len(config["block_config"]) * (4 if config["stem"] == "imagenet" else 1)
        x = target.images(batch, config["in_channels"], side + margins[0], side + margins[1])
        with chunks_of(elements):
            assert_same_step(target, plain, efficient, x.contiguous(memory_format=layout))

    check()


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.eager_only
def test_densenet121_with_imagenet_weights(fast_target, imagenet_weights, training):
    plain = memdense.DenseNet121(weights="imagenet", efficient=False)
    efficient = memdense.DenseNet121(weights="imagenet", backend=fast_target.backend)
    for model in (plain, efficient):
        model.to(fast_target.device, torch.float64).train(training)
    assert_same_step(fast_target, plain, efficient, fast_target.images(2, 3, 128, 96))


def test_twenty_optimiser_steps_stay_together(target):
    models = model_pair(target, **SMALL | {"block_config": (1, 1)})
    batches = [target.images(4, 3, 16, 16) for _ in range(2)]
    labels = torch.arange(4, device=target.device)

    def train(model):
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
        losses = []
        for number in range(20):
            optimiser.zero_grad()
            losses.append(F.cross_entropy(model(batches[number % 2]), labels))
            losses[-1].backward()
            optimiser.step()
        return {"losses": torch.stack(losses)} | model.state_dict()

    expected = train(models[0])
    with fused(target):
        assert_same(train(models[1]), expected)
    assert expected["losses"][-1] < expected["losses"][0] / 2


@pytest.mark.eager_only
@pytest.mark.parametrize("stem", ["imagenet", "cifar"])
def test_gradcheck(target, stem):
    _, model = model_pair(target, **TINY | {"stem": stem, "drop_rate": 0.25})
    parameters = dict(model.named_parameters())
    x = target.images(2, 3, *((15, 16) if stem == "imagenet" else (4, 5))).requires_grad_()

    def logits(x, *values):
        torch.manual_seed(1)  # The same dropout masks at every evaluation.
        return functional_call(model, dict(zip(parameters, values, strict=True)), x)

    with fused(target):
        assert torch.autograd.gradcheck(
            logits,
            (x, *parameters.values()),
            fast_mode=target.id != "cpu-torch",
            check_undefined_grad=not target.interpreted,
        )


@pytest.mark.parametrize(
    "options",
    [{"affine": False}, {"track_running_stats": False}, {"momentum": None}],
    ids=lambda options: next(iter(options)),
)
def test_norm_options_over_several_steps(target, options):
    plain, efficient = model_pair(target, **SMALL | {"block_config": (1, 1)})
    for model in (plain, efficient):
        with_norms(model, lambda norm: nn.BatchNorm2d(norm.num_features, **options))
    for training in (True, True, False):
        x = target.images(3, 3, 16, 16)
        assert_same_step(target, plain.train(training), efficient.train(training), x)


@pytest.mark.parametrize(
    "frozen",
    [("conv",), ("norm",), ("0.", "denseblock1.denselayer1"), ("0.", "block1", "transition1.norm")],
    ids=["convolutions", "norms", "first layer", "first block"],
)
def test_frozen_parameters(target, frozen):
    plain, efficient = model_pair(target)
    for model in (plain, efficient):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in frozen))
    assert_same_step(target, plain, efficient, target.images(2, 3, 16, 16), input_grad=False)


def test_backward_stops_at_the_first_trained_layer(target):
    _, model = model_pair(target, **SMALL | {"block_config": (3,)})
    model.requires_grad_(False).features.denseblock1.denselayer3.requires_grad_(True)
    with fused(target) as counts:
        step(model, target.images(2, 3, 16, 16), input_grad=False)
    assert counts[target.backend, "layer_backward"] == 1


def test_statistics_are_measured_once_per_channel(target, ops, monkeypatch):
    _, model = model_pair(target, **SMALL | {"stem": "cifar", "bottleneck": False})
    widths, original = [], type(ops).local_batch_stats

    def spy(self, norm, x, *args, **kwargs):
        widths.append(x.shape[-1])
        original(self, norm, x, *args, **kwargs)

    monkeypatch.setattr(type(ops), "local_batch_stats", spy)
    step(model, target.images(2, 3, 6, 6))
    assert widths == [6, 4, 4, 7, 4, 15]  # `norm5` runs on its own.


def test_forwards_of_different_shapes_and_modes_before_one_backward(target):
    plain, efficient = model_pair(target)
    first, second = target.images(2, 3, 16, 16), target.images(3, 3, 20, 17)

    def run(model):
        loss = loss_of(model(first))
        with torch.no_grad():
            between = model.eval()(second)
        (loss + loss_of(model.train()(second))).backward()
        return {"between": between} | state_of(model)

    expected = run(plain)
    with fused(target):
        assert_same(run(efficient), expected)


def test_eval_backward_uses_the_statistics_of_its_forward(target):
    plain, efficient = model_pair(target)
    x = target.images(2, 3, 16, 16)
    loss_of(plain.eval()(x)).backward()
    loss_of(plain.train()(x * 3)).backward()
    with fused(target):
        (loss_of(efficient.eval()(x)) + loss_of(efficient.train()(x * 3))).backward()
    assert_same(state_of(efficient), state_of(plain))


def test_backward_twice_over_one_graph(target):
    plain, efficient = model_pair(target)
    x = target.images(2, 3, 16, 16)
    for model in (plain, efficient):
        with fused(target) if model is efficient else nullcontext():
            loss = loss_of(model(x))
            loss.backward(retain_graph=True)
            loss.backward()
    assert_same(state_of(efficient), state_of(plain))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", ["denseblock1", "transition1"])
def test_a_block_or_transition_alone(target, name, layout):
    plain, efficient = (model.features.get_submodule(name) for model in model_pair(target))
    x = target.images(2, 6 if name == "denseblock1" else 14, 5, 4).contiguous(memory_format=layout)
    assert_same_step(target, plain, efficient, x)

    output = efficient(x.requires_grad_())
    assert output.is_contiguous(memory_format=layout)
    grad = torch.randn_like(output)
    before = x.detach().clone(), grad.clone()
    output.backward(grad)
    assert torch.equal(x, before[0])
    assert torch.equal(grad, before[1])


def test_sliced_input_and_a_gradient_of_stride_zero(target):
    x = target.images(4, 5, 34, 18)[::2, 1:4, ::2, 1:]
    plain, efficient = (model.features[:-1] for model in model_pair(target))
    plain(x).sum().backward()
    with fused(target):
        efficient(x).sum().backward()
    assert_same(state_of(efficient), state_of(plain))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("elements", [800, 2**20], ids=["in groups", "whole"])
def test_without_autograd(target, mode, training, elements):
    plain, efficient = (model.train(training) for model in model_pair(target))
    x = target.images(3, 3, 16, 16)
    with mode(), chunks_of(elements):
        expected = {"output": plain(x)} | state_of(plain)
        with fused(target):
            assert_same({"output": efficient(x)} | state_of(efficient), expected)


def test_gradients_repeat_bit_for_bit(target):
    _, model = model_pair(target, torch.float32)
    x = target.images(4, 3, 32, 32, dtype=torch.float32)
    with fused(target):
        first, second = (torch.autograd.grad(loss_of(model(x)), model.parameters()) for _ in "12")
    assert all(map(torch.equal, first, second))


def test_changing_a_weight_before_backward_is_an_error(target):
    _, model = model_pair(target)
    loss = loss_of(model(target.images(2, 3, 16, 16)))
    with torch.no_grad():
        model.features.denseblock2.denselayer1.conv1.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
def test_in_eval_mode_an_unused_nan_spoils_no_input_gradient(target):
    x = target.images(3, 3, 16, 16)
    x[0, 0, 5, 5] = torch.nan
    x.requires_grad_()
    models = (model.eval() for model in model_pair(target))
    expected, result = ({"x": torch.autograd.grad(m(x)[1:].sum(), x)[0]} for m in models)
    assert_same(result, expected)


def test_a_buffer_whose_rows_are_padded(target):
    """13 channels in float64 are no multiple of 16 bytes. Second derivatives reach the padding."""
    models = model_pair(target, **SMALL | {"num_init_features": 5, "block_config": (2, 1)})
    x = target.images(2, 3, 20, 16)
    assert_same_step(target, *models, x)

    def penalty_grads(model):
        (grad,) = torch.autograd.grad(
            model(x.requires_grad_()).square().sum(), x, create_graph=True
        )
        grads = torch.autograd.grad(grad.square().sum(), model.features.parameters())
        return {f"{number}.grad": grad for number, grad in enumerate(grads)}

    assert_same(penalty_grads(models[1]), penalty_grads(models[0]))
