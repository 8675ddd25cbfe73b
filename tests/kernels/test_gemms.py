"""The fused 1x1 kernels against their float64 twins, with every tile and in every type."""

import pytest
import torch

from memdense.engine.ops.backends import weight_casts
from memdense.engine.ops.backends.gemm_ops import GemmOps
from memdense.engine.ops.backends.torch_ops import TorchOps
from memdense.engine.ops.operands import BnConv, DeferredGrad, NormGrads, zero_vectors
from support import CPU, SMALL, assert_same_step, chunks_of, distance, model_pair, step
from support.op_cases import (
    assert_rounded,
    assert_surroundings_untouched,
    exact_norm,
    in_buffer,
    moved,
    random_case,
    without_stats,
)

# rows, the slice's channels, the buffer's channels; then the bottleneck's width.
SHAPES = {
    "one channel": ((40, slice(0, 1), 1), 1),
    "k=12": ((301, slice(0, 150), 162), 48),
    "k=12, first block": ((70, slice(0, 36), 216), 48),
    "k=32": ((290, slice(0, 160), 256), 128),
    "odd": ((77, slice(3, 40), 41), 71),
    "odd, narrow": ((77, slice(3, 40), 41), 35),
    "k=48": ((130, slice(0, 96), 384), 192),
}
every_shape = pytest.mark.parametrize(("shape", "out_channels"), SHAPES.values(), ids=SHAPES)
every_type = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


def operand_type(dtype):
    return torch.float16 if dtype == torch.float32 else dtype  # TF32 has the same digits.


def image(matrix):
    return matrix[None, None]


def random_conv_weight(out_channels, x, dtype):
    return (torch.randn(out_channels, x.shape[1], 1, 1) / x.shape[1] ** 0.5).to(dtype).double()


@every_shape
@every_type
@pytest.mark.parametrize("keep", [True, False], ids=["keep", "drop"])
def test_forward(target, gemms, launched, shape, out_channels, dtype, keep):
    x, _, _, first = random_case(shape, dtype)
    first = first._replace(shift=first.shift.abs())
    conv_weight = random_conv_weight(out_channels, x, dtype)
    exact_z = TorchOps().bn_relu_conv(image(x), first, conv_weight)
    second = exact_norm(exact_z, *torch.randn(2, out_channels).double())

    data = image(in_buffer(x, shape, target.device, dtype)[0])
    norm = without_stats(moved(second, target.device, dtype))
    operands = (
        data,
        moved(first, target.device, dtype),
        conv_weight.to(target.device, dtype),
        norm,
    )
    activated, kept = gemms.bottleneck(*operands, compute_stats=True, keep=keep)
    again, z = gemms.bottleneck(*operands, compute_stats=False, keep=True)
    assert launched == {"bn_relu_gemm_stats", "bn_relu_gemm"}

    assert_rounded(z, exact_z, times=2, dtype=operand_type(dtype))
    # Backward relies on a recomputation that repeats forward exactly.
    assert torch.equal(again, activated)
    assert torch.equal(kept, z) if keep else kept is None
    stored = exact_norm(z.cpu().double(), second.weight, second.bias)
    for result, expected in zip(norm[4:-1], stored[4:-1], strict=True):
        assert_rounded(result, expected)
    assert_rounded(activated, TorchOps().activate(z.cpu().double(), stored, torch.float64))


@every_shape
@every_type
@pytest.mark.parametrize(("use_batch_stats", "trained"), [(True, True), (False, False)])
def test_backward(target, gemms, launched, shape, out_channels, dtype, use_batch_stats, trained):
    x, _, stored, first = random_case(shape, dtype)
    grad = random_case((shape[0], slice(0, out_channels), out_channels), dtype)[1]
    first = first._replace(use_batch_stats=use_batch_stats)
    conv_weight = random_conv_weight(out_channels, x, dtype)

    def run(ops, device, dtype, stored):
        (data, _), (values, buffer) = (in_buffer(t, shape, device, dtype) for t in (x, stored))
        norm_grads, deferred = NormGrads(*zero_vectors(data)), DeferredGrad.over(image(values))
        norm, weight = moved(first, device, dtype), conv_weight.to(device, dtype)
        bn_conv, dz = BnConv(norm, norm_grads, weight, trained), image(grad.to(device, dtype))
        wgrad = ops.bn_relu_conv_backward(dz, image(data), bn_conv, deferred)
        assert (wgrad is not None) == trained
        sums = [*norm_grads, *([deferred.offset, deferred.slope] if use_batch_stats else [])]
        assert use_batch_stats or not (deferred.offset.any() or deferred.slope.any())
        return deferred, buffer, sums + ([wgrad] if trained else [])

    deferred, buffer, sums = run(gemms, target.device, dtype, stored)
    exact, _, exact_sums = run(TorchOps(), CPU.device, torch.float64, stored / deferred.dither)
    aligned = out_channels % 4 == shape[2] % 4 == 0
    fits = dtype != torch.float32 or (out_channels <= 128 and gemms.card.large_smem and aligned)
    fits = fits and (out_channels <= 64 or out_channels % 2 == 0)
    assert launched == ({"bn_relu_gemm_backward"} if fits else set())
    assert_rounded(deferred.values, exact.values * deferred.dither, 2, operand_type(dtype))
    # A lone sum can cancel to almost nothing, so all are measured together.
    joined = (torch.cat([s.flatten().double().cpu() for s in each]) for each in (sums, exact_sums))
    assert distance(*joined) <= torch.finfo(operand_type(dtype)).eps
    if out_channels > 1:
        for result, expected in zip(sums, exact_sums, strict=True):
            assert_rounded(result, expected, times=3, dtype=operand_type(dtype))
    assert_surroundings_untouched(deferred.values, buffer)


@every_type
def test_the_channels_that_wide_loads_take_along_count_for_nothing(target, gemms, dtype):
    """In forward they have not been written yet."""
    shape = (70, slice(0, 37), 48)
    x, _, _, norm = random_case(shape, dtype)
    (data, buffer), norm = (
        in_buffer(x, shape, target.device, dtype),
        moved(norm, target.device, dtype),
    )
    buffer[:, 37:] = torch.nan
    conv_weight = random_conv_weight(37, x, dtype).to(data)

    def run(data):
        second = without_stats(norm)
        return gemms.bottleneck(
            image(data), norm, conv_weight, second, compute_stats=True, keep=False
        )[0]

    assert torch.equal(run(data), run(data.contiguous()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
def test_an_infinity_in_eval_mode_gives_no_gradient_that_is_finite_and_wrong(target, gemms):
    x, grad, _, norm = random_case((40, slice(0, 16), 16), torch.float16)
    norm = norm._replace(use_batch_stats=False, scale=norm.scale.abs())
    x[7, 3] = -torch.inf
    conv_weight = random_conv_weight(16, x, torch.float16)

    def run(ops, device, dtype):
        data = image(x.to(device, dtype))
        deferred = DeferredGrad.over(torch.zeros_like(data))
        operands = (NormGrads(*zero_vectors(data)), conv_weight.to(data), False)
        bn_conv = BnConv(moved(norm, device, dtype), *operands)
        ops.bn_relu_conv_backward(image(grad.to(data)), data, bn_conv, deferred)
        return deferred.values[0, 0].cpu().double() / deferred.dither

    result, exact = run(gemms, target.device, torch.float16), run(TorchOps(), "cpu", torch.float64)
    assert result[:7].isfinite().all() and result[8:].isfinite().all()
    assert (result - exact)[result.isfinite()].abs().max() < 0.02


def test_conv_weights_off_a_16_byte_boundary_are_copied(device):
    conv_weight = torch.randn(35, device=device).half()[3:].view(4, 8, 1, 1)
    (converted,) = weight_casts.to_channels_last([conv_weight], torch.float16)
    assert converted.data_ptr() % 16 == 0 and torch.equal(converted, conv_weight)


def test_tf32_is_rounded_and_not_cut(target, gemms):
    """Cut off, these operands would lose 1.5 parts in 1,024. A GPU's NaN has every bit set."""
    x = torch.full((1, 1, 40, 32), 1 + 0.75 * 2**-10, device=target.device)
    x[0, 0, 7, 3:4].view(torch.int32).fill_(2**31 - 1)
    ones = torch.ones(32, device=target.device)
    norm = exact_norm(x, ones, ones)._replace(scale=ones, shift=0 * ones)
    conv_weight = x[0, 0, 0].expand(32, 32).contiguous().view(32, 32, 1, 1)
    activated, z = gemms.bottleneck(x, norm, conv_weight, norm, compute_stats=False, keep=True)
    assert z[0, 0, 7].isnan().all() and activated[0, 0, 7].isnan().all()
    assert (z[0, 0, 8:] - 32 * (1 + 2**-10) ** 2).abs().max() < 1e-4


def test_moments_of_a_gemm_with_a_large_mean(target, gemms):
    x = (1000 + torch.randint(-2, 3, (1, 1, 700, 1))).to(target.device, torch.float32)
    ones = torch.ones(1, device=target.device)
    first = exact_norm(x, ones, ones)._replace(scale=ones, shift=0 * ones)
    second = without_stats(first)
    gemms.bottleneck(x, first, ones.view(1, 1, 1, 1), second, compute_stats=True, keep=False)
    assert distance(second.var, x.double().var(correction=0)) < 1e-4


def test_a_whole_model_runs_the_gemms(target, gemms, launched):
    _, model = model_pair(target, torch.float32)
    step(model, target.images(2, 3, 16, 16, dtype=torch.float32), autocast=torch.bfloat16)
    assert launched >= {"bn_relu_gemm_stats", "bn_relu_gemm", "bn_relu_gemm_backward", "conv"}


@pytest.mark.parametrize("elements", [150, 2**20], ids=["in chunks", "whole"])
@pytest.mark.parametrize("recompute", ["always", "never"])
def test_an_older_card_uses_library_gemms(target, launched, monkeypatch, recompute, elements):
    monkeypatch.setattr(GemmOps, "card_of", staticmethod(lambda device: None))
    models = model_pair(target, **SMALL | {"block_config": (2, 1)}, recompute=recompute)
    with chunks_of(elements):
        assert_same_step(target, *models, target.images(2, 3, 20, 16))
    assert not launched


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_conv_weights_converted_together_keep_their_values(device, layout, dtype):
    shapes = [(4, 8, 3, 3), (8, 6, 1, 1), (5, 8, 3, 3), (6, 3, 7, 7), (8, 10, 1, 1)]
    conv_weight = [torch.randn(shape, device=device).to(memory_format=layout) for shape in shapes]
    converted = weight_casts.to_channels_last(conv_weight, dtype)
    matched = weight_casts.match(converted, conv_weight)
    for original, there, back in zip(conv_weight, converted, matched, strict=True):
        assert there.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(there, original.to(dtype)) and there.dtype == dtype
        assert back.is_contiguous(memory_format=layout) and back.dtype == torch.float32
        assert torch.equal(back, there.float())
        assert back.untyped_storage().nbytes() == back.nbytes
