"""float32 and 16 bits, where a model is held to twice the plain model's error against float64."""

import copy
import statistics

import pytest
import torch
from torch import nn

import memdense
from memdense.engine.ops import operands
from memdense_kernels import tiles
from support import CPU, SMALL, chunks_of, distance, fused, in_float64, loss_of, model_pair, step

HALVES = [torch.bfloat16, torch.float16]


def joined(results, suffix):
    return torch.cat([t.double().flatten() for name, t in results.items() if name.endswith(suffix)])


def assert_as_accurate_as_plain(target, plain, efficient, shape, dtype, **options):
    """Take the median over several inputs: on any one, a flipped ReLU can favour either model."""
    ratios = {kind: [] for kind in ("output", ".grad", "running_mean", "running_var")}
    state = copy.deepcopy(plain.state_dict())
    for _ in range(5 if target.interpreted else 15):
        for model in (plain, efficient):
            model.load_state_dict(state)
            model.zero_grad()
        x = target.images(*shape, dtype=dtype)
        exact = step(in_float64(plain), x.double())
        theirs = step(plain, x, **options)
        with fused(target):
            ours = step(efficient, x, **options)
        assert [t.dtype for t in ours.values()] == [t.dtype for t in theirs.values()]
        for kind, values in ratios.items():
            errors = [distance(joined(r, kind), joined(exact, kind)) for r in (ours, theirs)]
            # Buffers are exact in eval mode.
            values.append(errors[0] / max(errors[1], torch.finfo(torch.float32).eps))
    medians = {kind: statistics.median(values) for kind, values in ratios.items()}
    assert all(median <= 2 for median in medians.values()), medians


def keep_relus_open(*models):
    """A ReLU that rounding flips in one model alone would drown the error under test."""
    for model in models:
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.bias.data = 6 * norm.weight.data.abs() + 0.1


def test_float32(target):
    models = model_pair(target, torch.float32)
    assert_as_accurate_as_plain(target, *models, (6, 3, 24, 24), torch.float32)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("how", ["autocast", "cast model"])
def test_16_bits(target, how, dtype, training):
    stored, autocast = (torch.float32, dtype) if how == "autocast" else (dtype, None)
    models = [model.train(training) for model in model_pair(target, stored)]
    assert_as_accurate_as_plain(target, *models, (6, 3, 24, 24), stored, autocast=autocast)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("growth_rate", [12, 32])
def test_real_widths_cut_into_chunks(fast_target, growth_rate, autocast):
    """cuDNN runs float64 channels-first, so this is the tight test of the layout that users get."""
    config = {"growth_rate": growth_rate, "block_config": (3, 2), "num_init_features": 64}
    models = model_pair(fast_target, torch.float32, **config, stem="cifar")
    keep_relus_open(*models)
    with chunks_of(2**13):
        shape = (3, 3, 13, 12)
        assert_as_accurate_as_plain(fast_target, *models, shape, torch.float32, autocast=autocast)


def test_a_float32_input_to_a_block_stays_float32_under_autocast(target):
    blocks = [model.features.denseblock1 for model in model_pair(target, torch.float32)]
    shape = (4, 6, 10, 10)
    assert_as_accurate_as_plain(target, *blocks, shape, torch.float32, autocast=torch.bfloat16)


def test_create_graph_costs_no_accuracy():
    plain, efficient = model_pair(CPU, torch.float32, **SMALL, stem="cifar")
    keep_relus_open(plain, efficient)
    x = CPU.images(8, 3, 64, 64, dtype=torch.float32)

    def gradient(model, x):
        grads = torch.autograd.grad(loss_of(model(x)), model.parameters(), create_graph=True)
        return torch.cat([grad.flatten() for grad in grads])

    exact = gradient(in_float64(plain), x.double())
    assert distance(gradient(efficient, x), exact) <= 2 * distance(gradient(plain, x), exact)


def test_backward_inside_autocast_gives_the_same_gradients(target):
    model = model_pair(target, torch.float32)[1].features[:-1]
    with fused(target):
        with torch.autocast(target.device.type, torch.bfloat16):
            loss = loss_of(model(target.images(2, 3, 16, 16, dtype=torch.float32)))
            inside = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
        assert all(map(torch.equal, inside, torch.autograd.grad(loss, model.parameters())))


def test_a_large_mean_with_a_small_variance(target):
    blocks = [model.features.denseblock1 for model in model_pair(target, torch.float32)]
    keep_relus_open(*blocks)
    x = 1000 + 0.1 * target.images(8, 6, 16, 16, dtype=torch.float32)
    exact = step(in_float64(blocks[0]), x.double())
    with fused(target):
        ours = step(blocks[1], x)
    # float32 holds these inputs to 6e-4 of their spread. E[x^2] - E[x]^2 would lose all of it.
    assert distance(ours["output"][:, 6:], exact["output"][:, 6:]) < 6e-4
    assert distance(joined(ours, ".grad"), joined(exact, ".grad")) < 6e-4


@pytest.mark.parametrize("width", [6, 8], ids=["plain kernel", "GEMM kernel"])
def test_a_norms_weight_gradient_under_a_large_mean(target, width):
    """The error of six numbers depends much on the weights, so each draw has a model of its own."""

    def gradient(block, x, grad):
        output = block(x.to(block.denselayer1.norm1.weight))
        return torch.autograd.grad(output, block.denselayer1.norm1.weight, grad.to(output))[0]

    ratios = []
    for _ in range(21):
        models = model_pair(target, torch.float32, **SMALL | {"num_init_features": width})
        plain, efficient = (model.features.denseblock1 for model in models)
        keep_relus_open(plain, efficient)
        x = 100 + target.images(4, width, 16, 16, dtype=torch.float32)
        grad = target.images(4, width + 8, 16, 16)
        exact, theirs = gradient(in_float64(plain), x, grad), gradient(plain, x, grad)
        with fused(target):
            ours = gradient(efficient, x, grad)
        ratios.append(distance(ours, exact) / distance(theirs, exact))
    assert statistics.median(ratios) <= 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
def test_an_overflow_reaches_the_gradient_scaler(target):
    _, model = model_pair(target, torch.float32)
    # Only the first block is trained, so the overflow has to cross the fused path to be seen.
    optimiser = torch.optim.SGD(model.features.denseblock1.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(target.device.type, init_scale=2.0**40)
    with fused(target):
        with torch.autocast(target.device.type, torch.float16):
            loss = loss_of(model(target.images(2, 3, 16, 16, dtype=torch.float32)))
        scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def weight_gradient_errors(target, **options):
    """bfloat16 errors in a block's first two conv weights, over 262,144 rows.

    `conv1` reads the gradient that `norm2` corrects, and `conv2` the one that waits in the buffer.
    """
    torch.manual_seed(0)
    model = memdense.DenseNet(**SMALL | {"num_init_features": 8}, **options)
    block = model.features.denseblock1.to(target.device)
    exact = memdense.DenseNet(**SMALL | {"num_init_features": 8}, efficient=False)
    exact = exact.features.denseblock1.to(target.device, torch.float64)
    keep_relus_open(block)
    exact.load_state_dict(block.state_dict())
    x = target.images(16, 8, 128, 128, dtype=torch.bfloat16)
    grad = torch.randn(16, 16, 128, 128).to(target.device, torch.bfloat16)
    grad[:, :12] = 0  # The first layer is reached only through the second's norm.

    exact(x.double()).backward(grad.double())
    with torch.autocast(target.device.type, torch.bfloat16):
        output = block(x)
    output.backward(grad)
    names = ("denselayer1.conv1.weight", "denselayer1.conv2.weight")
    return [distance(block.get_parameter(n).grad, exact.get_parameter(n).grad) for n in names]


@pytest.fixture
def large_tiles(target, monkeypatch):
    if target.interpreted:  # It takes milliseconds per tile, whatever the tile's size.
        monkeypatch.setattr(tiles, "_TILES", [tiles.Tile(rows=2**14, channels=16)])
        large = tiles.Tile(rows=2**14, channels=16, out_channels=16)
        for name in ("gemm_forward", "gemm_persistent", "gemm_backward"):
            monkeypatch.setattr(f"memdense_kernels.{name}.{name}_tile", lambda *_: large)
        for name in ("conv_forward", "conv_wgrad", "conv_dgrad"):
            wide = large._replace(rows=2**13)  # A Triton tensor has at most 2^20 elements.
            monkeypatch.setattr(f"memdense_kernels.{name}.{name}_tile", lambda *_, t=wide: t)


def test_the_batch_correction_survives_bfloat16_rounding(target, large_tiles):
    with fused(target, ordinary_norms=4):  # Those of the float64 reference.
        ours = weight_gradient_errors(target, backend=target.backend)
    assert max(ours) <= 2 * max(weight_gradient_errors(target, efficient=False))
    assert max(ours) < 0.1


def test_that_size_is_large_enough_to_lose_an_undithered_correction(
    target, large_tiles, monkeypatch
):
    monkeypatch.setattr(operands, "_DITHER", 1.0)
    conv1, conv2 = weight_gradient_errors(target, backend=target.backend)
    assert conv2 > 0.1
    # The kernels correct `norm2`'s gradient before they round it, so it needs no dither.
    assert (conv1 < 0.1) if target.backend == "triton" else (conv1 > 0.1)
