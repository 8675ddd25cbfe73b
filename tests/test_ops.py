"""Each op, in each type: the torch one against autograd, and every one against its float64 twin."""

import pytest
import torch
import torch.nn.functional as F

from memdense.engine.ops.operands import (
    Moments,
    Norm,
    NormGrads,
    Pending,
    accumulator_dtype,
    zero_vectors,
)
from memdense.engine.ops.torch_ops import TorchOps
from memdense.engine.ops.triton_ops import TritonOps
from memdense_kernels import tiles
from support import CPU, assert_same, distance, pieces_of

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# rows, the slice's channels, the buffer's channels: every tile shape, whole and ragged.
SHAPES = [
    (2, slice(0, 1), 1),
    (300, slice(3, 15), 21),
    (128, slice(32, 64), 96),
    (77, slice(0, 150), 162),
]
SENTINEL = 77.0

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_shape = pytest.mark.parametrize(
    "shape", SHAPES, ids=lambda s: f"{s[0]}x{s[1].stop - s[1].start}"
)


def in_buffer(values, shape, device, dtype):
    """`values` as a slice of a wider, longer buffer, and that buffer."""
    rows, channels, width = shape
    buffer = torch.full((rows + 1, width), SENTINEL, device=device, dtype=dtype)
    buffer[:rows, channels] = values
    return buffer[:rows, channels], buffer


def assert_surroundings_untouched(view, buffer):
    view.fill_(SENTINEL)
    assert (buffer == SENTINEL).all()


def random_case(shape, dtype):
    """Three matrices that `dtype` holds exactly, and a float64 norm of the first."""
    rows, channels, _ = shape
    x, grad, stored = (
        (torch.randn(3, rows, channels.stop - channels.start) + 0.5).to(dtype).double()
    )
    var, mean = torch.var_mean(x, 0, correction=0)
    weight, bias = torch.randn(2, x.shape[1]).double()
    vectors = (v.to(accumulator_dtype(dtype)).double() for v in (weight, bias, mean, var))
    return x, grad, stored, Norm(*vectors, eps=1e-3, from_batch=True)


def moved(norm, device, dtype):
    return Norm(*(v.to(device, accumulator_dtype(dtype)) for v in norm[:4]), *norm[4:])


def assert_rounded_once(result, exact):
    """Right to the precision of its type, or of the sums behind it if that is coarser."""
    sums = torch.finfo(accumulator_dtype(result.dtype)).eps
    assert distance(result, exact) <= max(torch.finfo(result.dtype).eps / 2, 32 * sums)


@pytest.mark.parametrize("from_batch", [True, False])
def test_the_torch_ops_are_batch_norm_and_relu(from_batch):
    x, grad, _, norm = random_case(SHAPES[1], torch.float64)
    norm = norm._replace(from_batch=from_batch)
    leaves = [t.clone().requires_grad_() for t in (x, norm.weight, norm.bias)]
    running = (None, None) if from_batch else (norm.mean, norm.var)
    output = F.batch_norm(leaves[0], *running, *leaves[1:], from_batch, eps=norm.eps).relu()
    expected = [output, *torch.autograd.grad(output, leaves, grad)]

    norm_grads = NormGrads(*zero_vectors(x))
    with pieces_of(100):
        TorchOps().norm_relu_gradient(grad, x, norm, norm_grads, out=grad)
        results = [TorchOps().activate(x, norm, x.dtype), grad, *norm_grads]
    names = ("output", "input", "weight", "bias")
    assert_same(*(dict(zip(names, r, strict=True)) for r in (results, expected)), tolerance=1e-13)


@every_shape
@every_dtype
def test_measure_moments(target, ops, shape, dtype):
    values, _, _, norm = random_case(shape, dtype)
    x, _ = in_buffer(values, shape, target.device, dtype)
    moments = Moments(*(vector.fill_(torch.nan) for vector in zero_vectors(x)))
    ops.measure_moments(x, moments)
    assert_rounded_once(moments.mean, norm.mean)
    assert_rounded_once(moments.var, norm.var)


@every_shape
@every_dtype
@pytest.mark.parametrize("in_place", [False, True], ids=["apart", "in place"])
def test_norm_relu(target, ops, shape, dtype, in_place):
    values, _, _, norm = random_case(shape, dtype)
    x, x_buffer = in_buffer(values, shape, target.device, dtype)
    out, buffer = (x, x_buffer) if in_place else in_buffer(torch.nan, shape, target.device, dtype)
    ops.norm_relu(x, moved(norm, target.device, dtype), out)
    assert_rounded_once(out, TorchOps().activate(values, norm, torch.float64))
    assert_surroundings_untouched(out, buffer)


@every_shape
@every_dtype
@pytest.mark.parametrize(("accumulate", "from_batch"), [(True, True), (False, True), (True, False)])
def test_norm_relu_backward(target, ops, shape, dtype, accumulate, from_batch):
    x, grad, stored, norm = random_case(shape, dtype)
    norm = norm._replace(from_batch=from_batch)

    def run(ops, device, dtype, stored):
        (x_view, _), (grad_view, _) = (in_buffer(t, shape, device, dtype) for t in (x, grad))
        values, buffer = in_buffer(stored if accumulate else torch.nan, shape, device, dtype)
        sums = [vector.fill_(1) for _ in "12" for vector in zero_vectors(values)]
        arguments = (moved(norm, device, dtype), NormGrads(*sums[:2]), Pending(values, *sums[2:]))
        ops.norm_relu_backward(grad_view, x_view, *arguments, accumulate=accumulate)
        return values, buffer, sums

    values, buffer, sums = run(ops, target.device, dtype, stored)
    dither = Pending.over(values).dither
    exact_values, _, exact_sums = run(TorchOps(), CPU.device, torch.float64, stored / dither)
    assert_rounded_once(values, exact_values * dither)
    for result, exact in zip(sums, exact_sums, strict=True):
        assert_rounded_once(result, exact)
    assert_surroundings_untouched(values, buffer)


@every_shape
@every_dtype
def test_settle_gradient(target, ops, shape, dtype):
    x, _, stored, norm = random_case(shape, dtype)
    (x_view, _), (values, buffer) = (in_buffer(t, shape, target.device, dtype) for t in (x, stored))
    offset, slope, mean, *_ = moved(norm, target.device, dtype)
    pending = Pending(values, offset * len(x), slope * len(x))
    ops.settle_gradient(pending, x_view, mean, out=values)
    exact = stored / pending.dither - norm.weight - norm.bias * (x - norm.mean)
    assert_rounded_once(values, exact)
    assert_surroundings_untouched(values, buffer)


def test_reductions_over_many_tiles_per_program(target, ops, monkeypatch):
    if target.interpreted:
        monkeypatch.setattr(tiles, "_REDUCTION_PROGRAMS", 3)
    shape = (2_000 if target.interpreted else 300_001, slice(0, 24), 36)
    x, grad, _, norm = random_case(shape, torch.float32)
    x_view, grad_view = (in_buffer(t, shape, target.device, torch.float32)[0] for t in (x, grad))
    moments, norm_grads = Moments(*zero_vectors(x_view)), NormGrads(*zero_vectors(x_view))
    ops.measure_moments(x_view, moments)
    assert_rounded_once(moments.mean, norm.mean)
    assert_rounded_once(moments.var, norm.var)

    norm = norm._replace(bias=norm.weight.abs() * 8)  # Among so many, some ReLU would flip.
    on_device, exact_grads = moved(norm, target.device, torch.float32), NormGrads(*zero_vectors(x))
    ops.norm_relu_gradient(grad_view, x_view, on_device, norm_grads, out=grad_view)
    TorchOps().norm_relu_gradient(grad, x, norm, exact_grads, out=grad)
    assert_rounded_once(grad_view, grad)
    assert_rounded_once(norm_grads.bias, exact_grads.bias)


@pytest.mark.parametrize("rows", [1, 5_000_000])
def test_partial_results_are_capped_and_cover_every_row(rows):
    x = torch.empty(rows, 24, device="meta")
    parts, span = tiles.tile_for(x).parts(x)
    assert parts <= tiles.MAX_PARTS
    assert (parts - 1) * span < rows <= parts * span


def test_moments_of_a_large_mean_and_of_a_constant(target, ops):
    x = torch.stack([1e4 + 0.1 * torch.randn(3000), torch.full((3000,), 0.1)], 1).to(target.device)
    moments = Moments(*zero_vectors(x))
    ops.measure_moments(x, moments)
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
    moments = Moments(*zero_vectors(x))
    ops.measure_moments(x, moments)
    assert torch.equal(moments.var.isnan(), x.isnan().any(0))


def test_offsets_beyond_32_bits(target):
    if target.backend != "triton":
        pytest.skip("only the kernels compute offsets")
    # Uninitialised memory that is never touched costs a CPU nothing.
    torch.use_deterministic_algorithms(False)
    values, grad, _, norm = random_case((3, slice(0, 16), 16), torch.float16)
    x = torch.empty_strided((3, 16), (2**30, 1), device=target.device, dtype=torch.float16)
    x.copy_(values)
    moments, ops = Moments(*zero_vectors(x)), TritonOps()
    on_device = moved(norm, target.device, torch.float16)
    ops.measure_moments(x, moments)
    assert_rounded_once(moments.var, norm.var)
    assert_rounded_once(
        ops.activate(x, on_device, x.dtype), TorchOps().activate(values, norm, values.dtype)
    )
    near, out = x.contiguous(), grad.to(x)
    for data, result in ((near, out), (x, far := out.clone())):
        ops.norm_relu_gradient(result, data, on_device, NormGrads(*zero_vectors(x)), out=result)
    assert torch.equal(far, out)
