"""Each op, in each type: the torch one against autograd, and every one against its float64 twin."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import memdense_kernels
from memdense._utils.geometry import Window
from memdense.engine.ops.backends.cpu_ops import CpuOps
from memdense.engine.ops.backends.torch_ops import TorchOps
from memdense.engine.ops.backends.triton_ops import TritonOps
from memdense.engine.ops.operands import DeferredGrad, NormGrads, zero_vectors
from memdense_kernels import tiles
from support import CPU, assert_same, chunks_of
from support.op_cases import (
    assert_rounded,
    assert_surroundings_untouched,
    every_dtype,
    exact_norm,
    in_buffer,
    moved,
    random_case,
    with_vectors,
    without_stats,
)

# rows, the slice's channels, the buffer's channels: every tile shape, whole and ragged.
SHAPES = [
    (2, slice(0, 1), 1),
    (300, slice(3, 15), 21),
    (128, slice(32, 64), 96),
    (77, slice(0, 150), 162),
]
every_shape = pytest.mark.parametrize(
    "shape", SHAPES, ids=lambda s: f"{s[0]}x{s[1].stop - s[1].start}"
)


def with_batch_stats(ops, x):
    """A norm with the batch stats of `x`."""
    ones = torch.ones(x.shape[1], device=x.device, dtype=torch.float64)
    norm = without_stats(moved(exact_norm(x.double(), ones, ones), x.device, x.dtype))
    ops.local_batch_stats(norm, x)
    return norm


@pytest.mark.parametrize("use_batch_stats", [True, False])
def test_the_torch_ops_are_batch_norm_and_relu(use_batch_stats):
    x, grad, _, norm = random_case(SHAPES[1], torch.float64)
    norm = norm._replace(use_batch_stats=use_batch_stats)
    leaves = [t.clone().requires_grad_() for t in (x, norm.weight, norm.bias)]
    running = (None, None) if use_batch_stats else (norm.mean, norm.var)
    output = F.batch_norm(leaves[0], *running, *leaves[1:], use_batch_stats, eps=norm.eps).relu()
    expected = [output, *torch.autograd.grad(output, leaves, grad)]

    norm_grads = NormGrads(*zero_vectors(x))
    with chunks_of(100):
        TorchOps().bn_relu_grad(grad, x, norm, norm_grads, out=grad)
        results = [TorchOps().activate(x, norm, x.dtype), grad, *norm_grads]
    names = ("output", "input", "weight", "bias")
    assert_same(*(dict(zip(names, r, strict=True)) for r in (results, expected)), tolerance=1e-13)


@every_shape
@every_dtype
@pytest.mark.parametrize("known", [0, 0.4], ids=["all new", "some known"])
def test_batch_stats(target, ops, shape, dtype, known):
    values, _, _, exact = random_case(shape, dtype)
    known = int(known * values.shape[1])
    x = in_buffer(values, shape, target.device, dtype)[0][:, known:]
    copy, buffer = in_buffer(77, shape, target.device, dtype)
    norm = moved(exact, target.device, dtype)
    earlier = with_vectors(norm, lambda vector: vector[:known]) if known else None
    norm = without_stats(norm)
    with chunks_of(1000):
        ops.local_batch_stats(norm, x, earlier, copy[:, known:])
    for result, expected in zip(norm[4:-1], exact[4:-1], strict=True):
        assert_rounded(result, expected)
    assert torch.equal(copy[:, known:], x)
    assert_surroundings_untouched(copy[:, known:], buffer)


@every_dtype
def test_copy_stats(target, ops, dtype):
    """A 16-bit model has 16-bit running stats."""
    weight, bias, mean, var = torch.rand(4, 300).add(0.1).to(target.device, dtype)
    norm = without_stats(
        moved(exact_norm(torch.ones(2, 300), weight.cpu(), bias.cpu()), target.device, dtype)
    )
    ops.copy_stats(norm._replace(weight=weight, bias=bias), mean, var)
    invstd = (var.double() + norm.eps).rsqrt()
    exact = (mean, var, invstd, weight * invstd, bias - mean * (weight * invstd))
    for result, expected in zip(norm[4:-1], exact, strict=True):
        assert_rounded(result, expected)


@every_shape
@every_dtype
@pytest.mark.parametrize("use_batch_stats", [True, False])
def test_bn_relu_grad(target, ops, shape, dtype, use_batch_stats):
    x, grad, _, norm = random_case((max(shape[0], 9), *shape[1:]), dtype)
    norm, shape = norm._replace(use_batch_stats=use_batch_stats), (len(x), *shape[1:])

    def run(ops, device, dtype):
        (data, _), (values, buffer) = (in_buffer(t, shape, device, dtype) for t in (x, grad))
        norm_grads = NormGrads(*zero_vectors(data))
        ops.bn_relu_grad(values, data, moved(norm, device, dtype), norm_grads, out=values)
        return buffer, values, *norm_grads

    buffer, *results = run(ops, target.device, dtype)
    for result, exact in zip(results, run(TorchOps(), CPU.device, torch.float64)[1:], strict=True):
        assert_rounded(result, exact, times=2)
    assert_surroundings_untouched(results[0], buffer)


@every_shape
@every_dtype
@pytest.mark.parametrize("in_place", [False, True], ids=["apart", "in place"])
def test_bn_relu(target, ops, shape, dtype, in_place):
    values, _, _, norm = random_case(shape, dtype)
    x, x_buffer = in_buffer(values, shape, target.device, dtype)
    out, buffer = (x, x_buffer) if in_place else in_buffer(torch.nan, shape, target.device, dtype)
    ops.bn_relu(x, moved(norm, target.device, dtype), out)
    assert_rounded(out, TorchOps().activate(values, norm, torch.float64))
    assert_surroundings_untouched(out, buffer)


@every_shape
@every_dtype
@pytest.mark.parametrize(
    ("accumulate", "use_batch_stats"), [(True, True), (False, True), (True, False)]
)
def test_bn_relu_backward(target, ops, shape, dtype, accumulate, use_batch_stats):
    x, grad, stored, norm = random_case(shape, dtype)
    norm = norm._replace(use_batch_stats=use_batch_stats)

    def run(ops, device, dtype, stored):
        (x_view, _), (grad_view, _) = (in_buffer(t, shape, device, dtype) for t in (x, grad))
        values, buffer = in_buffer(stored if accumulate else torch.nan, shape, device, dtype)
        sums = [vector.fill_(1) for _ in "12" for vector in zero_vectors(values)]
        arguments = (
            moved(norm, device, dtype),
            NormGrads(*sums[:2]),
            DeferredGrad(values, *sums[2:]),
        )
        ops.bn_relu_backward(grad_view, x_view, *arguments, accumulate=accumulate)
        return values, buffer, sums

    values, buffer, sums = run(ops, target.device, dtype, stored)
    dither = DeferredGrad.over(values).dither
    exact_values, _, exact_sums = run(TorchOps(), CPU.device, torch.float64, stored / dither)
    assert_rounded(values, exact_values * dither)
    for result, exact in zip(sums, exact_sums, strict=True):
        assert_rounded(result, exact)
    assert_surroundings_untouched(values, buffer)


@every_shape
@every_dtype
def test_apply_bn_correction(target, ops, shape, dtype):
    x, _, stored, norm = random_case(shape, dtype)
    (x_view, _), (values, buffer) = (in_buffer(t, shape, target.device, dtype) for t in (x, stored))
    offset, slope, *_ = moved(norm, target.device, dtype)
    deferred = DeferredGrad(values, offset * len(x), slope * len(x))
    ops.apply_bn_correction(deferred, x_view, out=values)
    exact = stored / deferred.dither - norm.weight - norm.bias * x
    assert_rounded(values, exact)
    assert_surroundings_untouched(values, buffer)


def as_images(matrix, size):
    return matrix.view(-1, *size, matrix.shape[-1])


@every_dtype
@pytest.mark.parametrize(
    ("size", "pool"),
    [
        *((size, (2,) * len(size)) for size in [(2, 2), (7, 5), (11,), (3, 4, 5), (4, 3, 2)]),
        *[((6, 9), (1, 2)), ((5, 4, 3), (2, 2, 1)), ((3, 5, 4), (1, 2, 2)), ((3, 2), (1, 1))],
    ],
    ids=str,
)
@pytest.mark.parametrize("accumulate", [False, True])
def test_average_pooling(target, ops, dtype, size, pool, accumulate):
    shape = (3 * math.prod(size), slice(8, 28), 32)
    x, grad, stored, norm = random_case(shape, dtype)
    grad = as_images(grad, size)[:, *(slice(step - 1, None, step) for step in pool)].contiguous()

    def run(ops, device, dtype, stored):
        views = (
            in_buffer(t, shape, device, dtype)[0] for t in (x, stored if accumulate else torch.nan)
        )
        images, values = (as_images(view, size) for view in views)
        on_device, deferred = moved(norm, device, dtype), DeferredGrad.over(values)
        norm_grads = NormGrads(*zero_vectors(values))
        ops.bn_relu_backward(
            grad.to(device, dtype),
            images,
            on_device,
            norm_grads,
            deferred,
            accumulate=accumulate,
            pool=pool,
        )
        return ops.activate(images, on_device, dtype, pool=pool), deferred, norm_grads

    average, deferred, norm_grads = run(ops, target.device, dtype, stored)
    exact = run(TorchOps(), CPU.device, torch.float64, stored / deferred.dither)
    assert_rounded(average, exact[0])
    assert_rounded(deferred.values, exact[1].values * deferred.dither)
    for result, expected in zip(
        (*deferred[1:], *norm_grads), (*exact[1][1:], *exact[2]), strict=True
    ):
        assert_rounded(result, expected)


@every_dtype
@pytest.mark.parametrize("use_batch_stats", [True, False])
@pytest.mark.parametrize(
    "steps", [(3, 2, 1, 1), (2, 2, 0, 1), (3, 1, 1, 1), (2, 3, 1, 1), (2, 1, 0, 2)], ids=str
)
def test_max_pooling_with_ties(target, ops, dtype, use_batch_stats, steps):
    """Eighths, so that many maxima tie, and no rounding makes or breaks a tie."""
    x = torch.randint(-8, 9, (2, 9, 8, 5)).double() / 8
    norm = exact_norm(x, *torch.randn(2, 5).double())._replace(use_batch_stats=use_batch_stats)
    norm = norm._replace(
        scale=torch.tensor([1, -2, 0, 0.5, 3]).double(), shift=torch.full((5,), 0.25).double()
    )
    window = Window(*((step, step) for step in steps))
    maxima = TorchOps().bn_relu_max_pool(x.clone(), norm, window)
    grad = torch.randint(-8, 9, maxima.shape).double() / 8

    def gradients(ops, device, dtype):
        data = x.to(device, dtype, copy=True)
        norm_grads = NormGrads(*zero_vectors(data))
        operands = (grad.to(device, dtype), data, moved(norm, device, dtype), norm_grads, window)
        return ops.bn_relu_max_pool_grad(*operands), *norm_grads

    data = x.to(target.device, dtype, copy=True)
    assert torch.equal(
        ops.bn_relu_max_pool(data, moved(norm, target.device, dtype), window).cpu(), maxima
    )
    exact = gradients(TorchOps(), CPU.device, torch.float64)
    for result, expected in zip(gradients(ops, target.device, dtype), exact, strict=True):
        assert_rounded(result, expected)


@every_dtype
@pytest.mark.parametrize("use_batch_stats", [True, False])
@pytest.mark.parametrize("elements", [500, 2**20], ids=["in tiles", "whole"])
def test_the_cpus_own_ops(dtype, use_batch_stats, elements):
    """Torch's BatchNorm kernels round a gradient before it is added, as in the plain model."""
    shape = SHAPES[1]
    x, grad, stored, norm = random_case(shape, dtype)
    norm = norm._replace(use_batch_stats=use_batch_stats)

    def run(ops, dtype, dither=1):
        views = (in_buffer(t, shape, CPU.device, dtype)[0] for t in (x, grad, stored / dither))
        data, incoming, values = views
        on_device, deferred = moved(norm, CPU.device, dtype), DeferredGrad.over(values)
        first, second = NormGrads(*zero_vectors(data)), NormGrads(*zero_vectors(data))
        activated = ops.activate(data, on_device, dtype)
        ops.bn_relu_backward(
            incoming, data, on_device, first, deferred, accumulate=True, activated=activated.clone()
        )
        ops.apply_bn_correction(deferred, data, out=values)
        ops.bn_relu_grad(incoming, data, on_device, second, out=incoming)
        return activated, values, incoming, *first, *second

    with chunks_of(elements):
        results = run(CpuOps("convolution"), dtype)
    exact = run(TorchOps(), torch.float64, DeferredGrad.over(x.to(dtype)).dither)
    for result, expected in zip(results, exact, strict=True):
        assert_rounded(result, expected, times=2)


@pytest.mark.parametrize("route", ["mm", "onednn"])
@pytest.mark.parametrize("rows", [3, 40, 200, 700])
def test_every_route_of_the_cpus_1x1(route, rows):
    x, grad, weight = (
        torch.randn(1, 1, rows, 20),
        torch.randn(1, 1, rows, 8),
        torch.randn(8, 20, 1, 1),
    )

    def run(ops, x, grad, weight):
        return ops.convolve(x, weight), *ops.conv_backward(grad, x, weight, needs_wgrad=True)

    exact = run(TorchOps(), x.double(), grad.double(), weight.double())
    for result, expected in zip(run(CpuOps(route), x, grad, weight), exact, strict=True):
        assert result.shape == expected.shape
        assert_rounded(result, expected)


def test_reductions_over_many_tiles_per_program(target, ops, monkeypatch):
    if target.interpreted:
        monkeypatch.setattr(tiles, "_REDUCTION_PROGRAMS", 3)
    shape = (2_000 if target.interpreted else 300_001, slice(0, 24), 36)
    x, grad, _, norm = random_case(shape, torch.float32)
    x_view, grad_view = (in_buffer(t, shape, target.device, torch.float32)[0] for t in (x, grad))
    moments, norm_grads = with_batch_stats(ops, x_view), NormGrads(*zero_vectors(x_view))
    assert_rounded(moments.mean, norm.mean)
    assert_rounded(moments.var, norm.var)

    norm = exact_norm(x, norm.weight, norm.weight.abs() * 8)  # Among so many, a ReLU would flip.
    on_device, exact_grads = moved(norm, target.device, torch.float32), NormGrads(*zero_vectors(x))
    ops.bn_relu_grad(grad_view, x_view, on_device, norm_grads, out=grad_view)
    TorchOps().bn_relu_grad(grad, x, norm, exact_grads, out=grad)
    assert_rounded(grad_view, grad)
    assert_rounded(norm_grads.bias, exact_grads.bias)


@pytest.mark.parametrize("rows", [1, 5_000_000])
def test_partial_results_are_capped_and_cover_every_row(rows):
    x = torch.empty(rows, 24, device="meta")
    splits, rows_per_split, *_ = tiles.tile_for(x).splits(x)
    assert splits <= tiles.MAX_SPLITS
    assert (splits - 1) * rows_per_split < rows <= splits * rows_per_split


@pytest.mark.parametrize("elements", [700, 2**20], ids=["in tiles", "whole"])
def test_moments_of_a_large_mean_and_of_a_constant(target, ops, elements):
    x = torch.stack([1e4 + 0.1 * torch.randn(3000), torch.full((3000,), 0.1)], 1).to(target.device)
    with chunks_of(elements):
        moments = with_batch_stats(ops, x)
    var, mean = torch.var_mean(x.double(), 0, correction=0)
    torch.testing.assert_close(moments.mean.double(), mean, rtol=1e-7, atol=0)
    torch.testing.assert_close(moments.var.double(), var, rtol=1e-3, atol=1e-14)
    assert (moments.var >= 0).all()


@every_dtype
def test_nan_is_passed_on(target, ops, dtype):
    values, _, _, norm = random_case(SHAPES[1], dtype)
    values[5, 2] = torch.nan
    x = values.to(target.device, dtype)
    assert torch.equal(ops.activate(x, moved(norm, target.device, dtype), dtype).isnan(), x.isnan())
    window = Window((3, 3), (2, 2), (1, 1), (1, 1))
    maxima = ops.bn_relu_max_pool(
        as_images(x.clone(), (2, 3)), moved(norm, target.device, dtype), window
    )
    assert maxima.isnan().nonzero().tolist() == [[0, 0, 1, 2]]
    assert torch.equal(with_batch_stats(ops, x).var.isnan(), x.isnan().any(0))


def test_offsets_beyond_32_bits(target):
    if target.backend != "triton":
        pytest.skip("only the kernels compute offsets")
    # Uninitialised memory that is never touched costs a CPU nothing.
    torch.use_deterministic_algorithms(False)
    values, grad, _, norm = random_case((3, slice(0, 16), 16), torch.float16)
    x = torch.empty_strided((3, 16), (2**30, 1), device=target.device, dtype=torch.float16)
    x.copy_(values)
    ops = TritonOps()
    on_device = moved(norm, target.device, torch.float16)
    assert_rounded(with_batch_stats(ops, x).var, norm.var)
    assert_rounded(
        ops.activate(x, on_device, x.dtype), TorchOps().activate(values, norm, values.dtype)
    )
    near, out = x.contiguous(), grad.to(x)
    for data, result in ((near, out), (x, far := out.clone())):
        ops.bn_relu_grad(result, data, on_device, NormGrads(*zero_vectors(x)), out=result)
    assert torch.equal(far, out)


@pytest.mark.parametrize("large", ["rows", "stride"])
def test_the_kernels_refuse_a_size_that_32_bits_would_wrap(target, large):
    if target.backend != "triton":
        pytest.skip("torch's operators count in 64 bits")
    row = torch.zeros(1, 8, device=target.device, dtype=torch.float16)
    torch.use_deterministic_algorithms(False)  # Memory that is never touched costs a CPU nothing.
    x = row.expand(2**31, 8) if large == "rows" else row.new_empty_strided((2, 8), (2**31, 1))
    norm = SimpleNamespace(scale=row[0], shift=row[0])
    with pytest.raises(ValueError, match=r"fewer than 2\^31.*2,147,483,648.*backend='torch'"):
        memdense_kernels.bn_relu(x, norm, x)
