"""Device functions that the kernels share: BatchNorm's formulas, rounding and `tl.dot`.

A tile is `[rows, channels]` and a vector `[channels]`. Vectors are float32 or wider, and tiles are
widened to match.
"""

import triton
import triton.language as tl

from .devices import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def fma(x: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """`x * scale + shift`, rounded once in every kernel, so all agree on where a ReLU is open."""
    # The interpreter rounds the product too, unless it is wide enough to be exact.
    wide: tl.constexpr = tl.float64 if _INTERPRETED else scale.dtype
    return tl.fma(x.to(scale.dtype).to(wide), scale.to(wide), shift.to(wide)).to(scale.dtype)


@triton.jit
def affine(x: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return fma(x, scale[None, :], shift[None, :])


@triton.jit
def relu(normed: tl.tensor) -> tl.tensor:
    # By default NaN is dropped, which would hide an overflow from GradScaler.
    return tl.maximum(normed, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def relu_backward(grad: tl.tensor, normed: tl.tensor) -> tl.tensor:
    return tl.where(normed <= 0, 0.0, grad.to(normed.dtype))


@triton.jit
def bn_correction(
    mean: tl.tensor,
    invstd: tl.tensor,
    scale: tl.tensor,
    weight_sum: tl.tensor,
    bias_sum: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """BatchNorm's input gradient is `scale * d - (offset + slope * x) / rows`: those two terms."""
    slope = scale * invstd * weight_sum
    return scale * bias_sum - slope * mean, slope


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`value` rounded to the nearest of `dtype`."""
    if _INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates to bfloat16 where a GPU rounds to nearest even.
        value = value.to(tl.float32)
        bits = value.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(value == value, rounded, value)
    return value.to(dtype)


@triton.jit
def operand(value: tl.tensor, dtype: tl.constexpr, TF32: tl.constexpr) -> tl.tensor:
    """`value` as `dot` takes it."""
    value = narrow(value, dtype)
    if TF32 and dtype == tl.float32:
        # Tensor cores ignore the last 13 bits. Unless rounded first, every product would shrink.
        bits = (value.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
        value = tl.where(value == value, bits.to(tl.float32, bitcast=True), value)
    if _INTERPRETED and dtype != tl.float64:
        value = value.to(tl.float32)  # The interpreter cannot multiply bfloat16.
    return value


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        # Tensor cores add in an order that only the inner axis decides. NumPy's depends on which
        # operand is which, so it gets the digits to make that count for nothing.
        product = tl.dot(left.to(tl.float64), right.to(tl.float64), out_dtype=tl.float64)
        result = (total.to(tl.float64) + product).to(total.dtype)
    else:
        result = tl.dot(left, right, total, input_precision="tf32", out_dtype=total.dtype)
    return result


@triton.jit
def identity_matrix(SIZE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, SIZE)
    return operand(tl.where(index[:, None] == index[None, :], 1.0, 0.0), dtype, False)
