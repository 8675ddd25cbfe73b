"""The 3x3's and the stem's kernels against their float64 twins."""

import sys

import pytest
import torch

import memdense_kernels
from memdense._utils.geometry import Window
from memdense.engine.ops import aten
from memdense.engine.ops.backends.torch_ops import TorchOps
from memdense.engine.ops.operands import BnConv, NormGrads, zero_vectors
from memdense_kernels import tiles
from support import CPU, assert_same_step, model_pair
from support.op_cases import (
    assert_rounded,
    assert_surroundings_untouched,
    exact_norm,
    in_buffer,
    moved,
    with_vectors,
    without_stats,
)

# The images and their size; the 3x3's channels in and out.
LAYERS = {
    "k=32": ((2, 9, 11), 128, 32),
    "k=12": ((3, 8, 7), 48, 12),
    "k=48": ((1, 13, 12), 192, 48),
    "one pixel": ((5, 1, 1), 8, 4),
    "one line": ((2, 1, 37), 24, 20),
    "one column": ((2, 37, 1), 136, 8),
}
every_layer = pytest.mark.parametrize(("size", "channels", "growth"), LAYERS.values(), ids=LAYERS)
every_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def exactly(dtype, *shape, scale=1.0):
    """Float64 values that `dtype` holds."""
    return ((torch.randn(shape) + 0.3) * scale).to(dtype).double()


def conv_weight(dtype, out_channels, channels, *size):
    scale = (channels * torch.Size(size).numel()) ** -0.5
    return exactly(dtype, out_channels, *size, channels, scale=scale).movedim(-1, 1)


def norm_of(x, dtype):
    norm = exact_norm(x, *torch.randn(2, x.shape[-1]).double())
    return with_vectors(moved(norm, x.device, dtype), torch.Tensor.double)


def assert_stats_of(norm, x):
    exact = exact_norm(x.cpu().double(), norm.weight.cpu().double(), norm.bias.cpu().double())
    for result, expected in zip(norm[4:-1], exact[4:-1], strict=True):
        assert_rounded(result, expected)


@every_layer
@every_half
@pytest.mark.parametrize("with_stats", [True, False])
def test_3x3_forward(target, gemms, launched, size, channels, growth, dtype, with_stats):
    x, weight = exactly(dtype, *size, channels), conv_weight(dtype, growth, channels, 3, 3)
    shape = (x[..., 0].numel(), slice(6, 6 + growth), growth + 10)
    out, buffer = in_buffer(torch.nan, shape, target.device, dtype)
    buffer[:-1, :6] = earlier = exactly(dtype, shape[0], 6)
    norm = without_stats(moved(norm_of(buffer[:, :-4].cpu().double(), dtype), target.device, dtype))
    known = moved(norm_of(earlier, dtype), target.device, dtype)

    operands = (t.to(target.device, dtype) for t in (x, weight))
    gemms.convolve_into(*operands, out.view(*size, -1), norm if with_stats else None, known)
    assert launched == {"conv"}
    assert_rounded(out, aten.convolve(x, weight).flatten(0, -2))
    if with_stats:
        assert_stats_of(norm, buffer[:-1, :-4])
    assert torch.equal(buffer[:-1, :6].cpu().double(), earlier)
    assert_surroundings_untouched(buffer[:-1, :-4], buffer)


def test_more_partial_stats_than_one_round_merges(target, gemms, monkeypatch):
    """Each tile leaves one. The mean is large, and differs from round to round."""
    monkeypatch.setattr(sys.modules["memdense_kernels.batch_stats"], "MERGE_TILE", tiles.Tile(4, 8))
    x = (200 + torch.arange(1400) // 100 + torch.randn(1400)).half().view(1, 40, 35, 1)
    x = x.expand(-1, -1, -1, 8).contiguous().to(target.device)
    weight = x.new_zeros(4, 3, 3, 8)
    weight[:, 1, 1, 0] = 1
    out = x.new_empty(1, 40, 35, 4)
    norm = without_stats(moved(norm_of(x[..., :4].cpu().double(), x.dtype), x.device, x.dtype))
    gemms.convolve_into(x, weight.movedim(-1, 1), out, norm, None)
    assert torch.equal(out, x[..., :4])
    assert_stats_of(norm, out)


@every_layer
@every_half
@pytest.mark.parametrize(
    ("kept", "use_batch_stats", "trained"),
    [(True, True, True), (False, True, False), (False, False, True)],
    ids=["kept", "frozen", "eval"],
)
def test_3x3_backward(
    target, gemms, launched, size, channels, growth, dtype, kept, use_batch_stats, trained
):
    x, grad = exactly(dtype, *size, 16), exactly(dtype, *size, growth)
    weights = conv_weight(dtype, channels, 16, 1, 1), conv_weight(dtype, growth, channels, 3, 3)
    first = norm_of(x, dtype)
    data, on_device = x.to(target.device, dtype), moved(first, target.device, dtype)
    operands = (
        data,
        on_device,
        weights[0].to(data),
        moved(norm_of(weights[1][..., 0, 0], dtype), data.device, dtype),
    )
    z = gemms.bottleneck(*operands, compute_stats=False, keep=True)[1]
    stored = z.cpu().double()
    second = norm_of(stored, dtype)._replace(use_batch_stats=use_batch_stats)

    def run(ops, device, dtype, z):
        norms = [moved(norm, device, dtype) for norm in (first, second)]
        bn_convs = [
            BnConv(norm, NormGrads(*zero_vectors(norm.scale)), weight.to(device, dtype), trained)
            for norm, weight in zip(norms, weights, strict=True)
        ]
        dz, wgrad = ops.bottleneck_grad(grad.to(device, dtype), x.to(device, dtype), z, *bn_convs)
        assert (wgrad is not None) == trained
        return [dz, *bn_convs[1].norm_grads, *([wgrad] if trained else [])]

    results = run(gemms, target.device, dtype, z if kept else None)
    fused = growth in (4, 8, 12, 32) and gemms.card.capability == 90 and not gemms.card.slow_mma
    assert launched - {"bn_relu_gemm"} == (
        {"bn_relu_conv_wgrad", "bn_relu_conv_dgrad"} if fused else set()
    )
    assert torch.equal(z.cpu().double(), stored)
    for result, exact in zip(
        results, run(TorchOps(), CPU.device, torch.float64, stored), strict=True
    ):
        assert_rounded(result, exact, times=1 if fused else 2, dtype=dtype)


# The input's shape with its channels last, the output channels, the stride and the padding.
STEMS = {
    "colour": ((2, 18, 21, 3), 64, (2, 2), 3),
    "grey": ((3, 15, 14, 1), 96, (2, 2), 3),
    "two channels, unpadded": ((1, 19, 16, 2), 6, (2, 2), 0),
    "tiny": ((3, 1, 2, 4), 24, (2, 2), 3),
    "grey volume": ((2, 7, 8, 9, 1), 8, (2, 2, 2), 3),
    "thin volume": ((1, 9, 8, 3, 1), 8, (2, 2, 1), 3),
    "video": ((1, 3, 8, 7, 3), 8, (1, 2, 2), 3),
}


@pytest.mark.parametrize(("shape", "out_channels", "stride", "padding"), STEMS.values(), ids=STEMS)
@pytest.mark.parametrize(
    ("given", "dtype"), [(torch.float32, torch.bfloat16), (torch.float16,) * 2], ids=str
)
def test_stem(target, gemms, launched, shape, out_channels, stride, padding, given, dtype):
    axes = len(stride)
    window = Window((7,) * axes, stride, (padding,) * axes, (1,) * axes)
    x, weight = exactly(dtype, *shape), conv_weight(dtype, out_channels, shape[-1], *window.size)
    exact = TorchOps().stem_conv(x, weight, window)
    grad = exactly(dtype, *exact.shape)

    data = x.to(target.device, given)
    if given != dtype:  # As users' batches lie.
        data = data.movedim(-1, 1).contiguous().movedim(1, -1)
    norm = without_stats(moved(norm_of(exact, dtype), target.device, dtype))
    y = gemms.stem_conv(data, weight.to(target.device, dtype), window, norm)
    wgrad = gemms.stem_wgrad(grad.to(y), data, weight.to(y), window)
    assert launched == ({"fold", "stem_conv", "stem_wgrad"} if axes == 2 else {"fold"})
    assert_rounded(y, exact)
    assert_stats_of(norm, y)
    assert_rounded(wgrad, TorchOps().stem_wgrad(grad, x, weight, window), dtype=dtype)
    assert torch.equal(gemms.stem_conv(data, weight.to(y), window), y)
    assert_rounded(gemms.stem_conv(data, weight.to(y), window, lean=True), exact)


def test_folding_an_input_whose_offsets_pass_32_bits(target, gemms):
    torch.use_deterministic_algorithms(False)  # Memory that is never touched costs a CPU nothing.
    x = torch.empty_strided(
        (4, 2, 2, 1), (2**30 - 8, 2, 1, 1), dtype=torch.half, device=target.device
    )
    x.copy_(torch.arange(16).view(x.shape))
    folded = memdense_kernels.fold(
        x, memdense_kernels.Folding((1, 1), (2, 2), (2, 2), (0, 0)), x.dtype
    )
    assert folded.flatten().tolist() == list(range(16))


@pytest.mark.parametrize("recompute", ["always", "never"])
def test_a_whole_model_runs_them(target, launched, recompute):
    if not target.interpreted:
        pytest.skip("only the interpreter's GEMMs take float64")
    config = {"growth_rate": 4, "block_config": (2, 1), "num_init_features": 6}
    models = model_pair(target, **config, recompute=recompute)
    assert_same_step(target, *models, target.images(2, 3, 21, 18))
    assert launched >= {
        "stem_conv",
        "stem_wgrad",
        "conv",
        "bn_relu_conv_wgrad",
        "bn_relu_conv_dgrad",
    }
