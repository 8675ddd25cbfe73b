"""Choosing the ops for a call, and trying the kernels before `auto` relies on them."""

import functools
import warnings
from typing import Literal

import torch
from torch import Tensor

from .base import Ops
from .operands import Moments, Norm, NormGrads, Pending, accumulator_dtype, zero_vectors
from .torch_ops import TorchOps

Backend = Literal["auto", "torch", "triton"]


class FallbackWarning(UserWarning):
    """Results are unchanged, but memdense is using more memory or time than it could."""


def select_ops(backend: Backend, device: torch.device, dtype: torch.dtype) -> Ops:
    if backend == "triton":
        return _triton_ops(device)
    if backend == "auto" and device.type == "cuda":
        return checked_ops(device, dtype)
    return TorchOps()


def _triton_ops(device: torch.device) -> Ops:
    try:
        from .triton_ops import TritonOps
    except ImportError as error:
        reason: str | None = f"Triton cannot be imported ({error})"
    else:
        reason = TritonOps.refusal(device)
    if reason:
        raise RuntimeError(
            f"backend='triton' cannot run on {device}: {reason}. backend='torch' runs anywhere."
        )
    return TritonOps()


@functools.cache
def checked_ops(device: torch.device, dtype: torch.dtype) -> Ops:
    """The Triton ops if they build and agree with their twins here, or else the torch ops."""
    try:
        ops = _triton_ops(device)
        _require_agreement(ops, device, dtype)
    except torch.OutOfMemoryError:
        raise  # Says nothing about the kernels, so the next call tries them again.
    except Exception as error:  # A missing compiler or driver can surface as any type.
        warnings.warn(
            f"memdense's Triton kernels cannot be used for {dtype} on {device}, so its slower "
            f"torch ops run instead. {type(error).__name__}: {error}",
            FallbackWarning,
            stacklevel=2,
        )
        return TorchOps()
    return ops


def _require_agreement(ops: Ops, device: torch.device, dtype: torch.dtype) -> None:
    tolerance = max(torch.finfo(dtype).eps, 1000 * torch.finfo(accumulator_dtype(dtype)).eps)
    twins = _exercise(TorchOps(), device, dtype)
    for name, result in _exercise(ops, device, dtype).items():
        twin = twins[name].double()
        error = float((result - twin).norm() / twin.norm())
        if not error <= tolerance:
            raise ArithmeticError(f"the kernels' {name} is {error:.1e} away from the torch ops'")


def _exercise(ops: Ops, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Run every op on a strided slice that ends part-way through a tile, along both axes."""
    # A generator of its own leaves the user's random numbers as they were.
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(3, 70, 112, generator=generator, device="cpu", dtype=torch.float32)
    x, grad, values = (noise + 0.5).to(device, dtype)[..., 16:96]
    weight, bias = noise[0, :2, :80].to(device, accumulator_dtype(dtype))
    moments, norm_grads = Moments(*zero_vectors(x)), NormGrads(*zero_vectors(x))
    norm = Norm(weight, bias, *moments, eps=1e-5, from_batch=True)
    pending = Pending.over(values)

    ops.measure_moments(x, moments)
    output = ops.activate(x, norm, dtype)
    ops.norm_relu_backward(grad, x, norm, norm_grads, pending, accumulate=True)
    ops.settle_gradient(pending, x, moments.mean, out=values)
    ops.norm_relu_gradient(grad, x, norm, norm_grads, out=grad)
    return {
        "mean": moments.mean,
        "variance": moments.var,
        "output": output,
        "weight gradient": norm_grads.weight,
        "bias gradient": norm_grads.bias,
        "accumulated gradient": values,
        "input gradient": grad,
    }
