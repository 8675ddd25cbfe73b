"""The check that `backend="auto"` makes on first use: the kernels against the torch ops."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from ...._utils.geometry import Window
from ..base import Ops
from ..operands import BnConv, DeferredGrad, Norm, NormGrads, accumulator_dtype, zero_vectors
from .torch_ops import TorchOps

# Several tiles of rows, and both axes end part-way through one.
_POSITIONS, _CHANNELS = (3, 15, 13), 80
# Channels in and out, which between them take every shape of tile. The first is DenseNet-121's.
_GEMM_SHAPES = ((_CHANNELS, 128), (36, 48), (70, 48))
_WIDE_GEMM = (_CHANNELS, 192)  # Only its backward pass has a tile of its own.
_STEM_CONV = Window((7, 7), (2, 2), (3, 3), (1, 1))
_POOL = (2, 2)
_STEM_POOLING = Window((3, 3), (2, 2), (1, 1), (1, 1))


class Disagreement(ArithmeticError):
    """The kernels ran, and gave other results than the torch ops."""


def require_agreement(ops: Ops, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless `ops` build here and give their twins' results."""
    gemms = bool(ops.gemm_variants())
    # TF32 has float16's digits.
    rounding = torch.finfo(torch.float16 if gemms and dtype == torch.float32 else dtype).eps
    tolerance = max(2 * rounding, 1000 * torch.finfo(accumulator_dtype(dtype)).eps)
    # The first call may come under the user's autocast.
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        for case in _cases(ops, dtype):
            # A CPU may round a 16-bit 3x3 after each tap.
            twin_dtype = torch.float32 if case is _exercise_convs else dtype
            twins = case(TorchOps(), _Samples(torch.device("cpu"), twin_dtype))
            for variant in ops.gemm_variants() or [ops]:
                for name, result in case(variant, _Samples(device, dtype)).items():
                    twin = twins[name].double()
                    error = float((result.cpu() - twin).norm() / twin.norm())
                    if not error <= tolerance:
                        message = f"the kernels' {name} is {error:.1e} from the torch ops'"
                        raise Disagreement(message)


def exercise(ops: Ops, device: torch.device, dtype: torch.dtype) -> None:
    """Make the check's launches, and compare nothing."""
    for case, variant in product(_cases(ops, dtype), ops.gemm_variants() or [ops]):
        case(variant, _Samples(device, dtype))


def _cases(ops: Ops, dtype: torch.dtype) -> list[Callable[[Ops, "_Samples"], dict[str, Tensor]]]:
    """Those of the tensor-core kernels if `ops` have them, or else that of the other kernels."""
    if not ops.gemm_variants():
        return [_exercise_norms]
    return [_exercise_convs, _exercise_gemms] if dtype.itemsize == 2 else [_exercise_gemms]


class _Samples:
    """The same operands on any device: sixteenths, so that no rounding can flip a ReLU."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        # A generator of its own leaves the user's random numbers as they were.
        self._generator = torch.Generator().manual_seed(0)

    def dense(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        whole = torch.randint(-24, 40, shape, generator=self._generator, device="cpu")
        return whole.to(self._device, dtype or self._dtype) / 16

    def buffer_slice(self, channels: int = _CHANNELS) -> Tensor:
        return self.dense(*_POSITIONS, channels + 32)[..., 16:-16]

    def norm(self, channels: int) -> Norm:
        weight, bias, *vectors = self.dense(7, channels, dtype=accumulator_dtype(self._dtype))
        return Norm(weight, bias, 1e-5, True, *vectors)

    def conv_weight(self, out_channels: int, channels: int, side: int) -> Tensor:
        """Channels-last, as `cast_conv_weights` leaves it."""
        return (self.dense(out_channels, side, side, channels) / 64).movedim(-1, 1)

    def bn_conv(self, out_channels: int, channels: int, side: int) -> BnConv:
        norm, conv_weight = self.norm(channels), self.conv_weight(out_channels, channels, side)
        return BnConv(norm, NormGrads(*zero_vectors(norm.scale)), conv_weight, needs_wgrad=True)


def _exercise_norms(ops: Ops, samples: _Samples) -> dict[str, Tensor]:
    x, norm, measured = samples.buffer_slice(), samples.norm(_CHANNELS), samples.norm(_CHANNELS)
    copy, deferred = samples.buffer_slice(), DeferredGrad.over(samples.buffer_slice())
    norm_grads = NormGrads(*zero_vectors(x))

    ops.local_batch_stats(measured, x, copy=copy)
    running = samples.norm(_CHANNELS)
    ops.copy_stats(running, norm.mean, norm.var.abs() + 1)
    results = {
        "shift in eval mode": running.shift,
        "mean": measured.mean,
        "variance": measured.var,
        "shift": measured.shift,
        "copy": copy,
    }
    results["output"] = ops.activate(x, norm, x.dtype)
    results["average"] = average = ops.activate(x, norm, x.dtype, pool=_POOL)
    results["maximum"] = maximum = ops.bn_relu_max_pool(x.clone(), norm, _STEM_POOLING)
    for grad, pool in ((samples.dense(*average.shape), _POOL), (samples.buffer_slice(), ())):
        ops.bn_relu_backward(grad, x, norm, norm_grads, deferred, accumulate=not pool, pool=pool)
    results |= {"weight gradient": norm_grads.weight, "bias gradient": norm_grads.bias}
    ops.apply_bn_correction(deferred, x, out=deferred.values)
    results["input gradient"] = deferred.values
    results["finished gradient"] = grad = samples.dense(*x.shape)
    ops.bn_relu_grad(grad, x, norm, NormGrads(*zero_vectors(x)), out=grad)
    results["gradient of the maximum"] = ops.bn_relu_max_pool_grad(
        samples.dense(*maximum.shape), x.clone(), norm, NormGrads(*zero_vectors(x)), _STEM_POOLING
    )
    return results


def _exercise_gemms(ops: Ops, samples: _Samples) -> dict[str, Tensor]:
    cases = [(_gemm_forward, shape) for shape in _GEMM_SHAPES]
    cases += [(_gemm_backward, shape) for shape in (*_GEMM_SHAPES, _WIDE_GEMM)]
    return {
        f"{name} at {channels} by {out_channels} channels": result
        for case, (channels, out_channels) in cases
        for name, result in case(ops, samples, channels, out_channels).items()
    }


def _gemm_forward(
    ops: Ops, samples: _Samples, channels: int, out_channels: int
) -> dict[str, Tensor]:
    x, conv_weight = samples.buffer_slice(channels), samples.conv_weight(out_channels, channels, 1)
    first, second, measured = map(samples.norm, (channels, out_channels, out_channels))
    _, z = ops.bottleneck(x, first, conv_weight, measured, compute_stats=True, keep=True)
    activated, _ = ops.bottleneck(x, first, conv_weight, second, compute_stats=False, keep=False)
    assert z is not None
    return {
        "GEMM": z,
        "GEMM's mean": measured.mean,
        "GEMM's variance": measured.var,
        "GEMM's activation": activated,
    }


def _gemm_backward(
    ops: Ops, samples: _Samples, channels: int, out_channels: int
) -> dict[str, Tensor]:
    x, grad = samples.buffer_slice(channels), samples.dense(*_POSITIONS, out_channels)
    deferred = DeferredGrad.over(samples.buffer_slice(channels))
    bn_conv = samples.bn_conv(out_channels, channels, 1)
    wgrad = ops.bn_relu_conv_backward(grad, x, bn_conv, deferred)
    assert wgrad is not None
    return {
        "wgrad": wgrad,
        "gradient of the GEMM's input": deferred.values,
        "gradient of the GEMM's norm": bn_conv.norm_grads.weight,
        "correction of the GEMM's input": deferred.offset,
    }


def _exercise_convs(ops: Ops, samples: _Samples) -> dict[str, Tensor]:
    """DenseNet-121's 3x3 and stem."""
    first, last = samples.bn_conv(128, _CHANNELS, 1), samples.bn_conv(32, 128, 3)
    z, grad = samples.dense(*_POSITIONS, 128), samples.dense(*_POSITIONS, 32)
    y, measured = samples.buffer_slice(32), samples.norm(32)
    ops.convolve_into(z, last.conv_weight, y, measured, None)
    dz, wgrad = ops.bottleneck_grad(grad, samples.buffer_slice(), z, first, last)
    assert wgrad is not None

    images, stem_norm = samples.dense(*_POSITIONS, 3), samples.norm(64)
    stem = (samples.conv_weight(64, 3, 7), _STEM_CONV)
    convolved = ops.stem_conv(images, *stem, stem_norm)
    return {
        "3x3": y,
        "3x3's variance": measured.var,
        "3x3's wgrad": wgrad,
        "3x3's dgrad": dz,
        "gradient of the 3x3's norm": last.norm_grads.weight,
        "stem": convolved,
        "stem's variance": stem_norm.var,
        "stem's wgrad": ops.stem_wgrad(samples.dense(*convolved.shape), images, *stem),
    }
