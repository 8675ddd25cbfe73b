"""Choosing the ops for a call, and trying the kernels before `auto` relies on them."""

import functools
import warnings
from typing import Any, Literal

import torch

from .base import Ops
from .cpu_ops import CpuOps, has_exact_onednn
from .torch_ops import TorchOps
from .trial import require_agreement

Backend = Literal["auto", "torch", "triton"]


class FallbackWarning(UserWarning):
    """Results are unchanged, but memdense is using more memory or time than it could."""


def select_ops(backend: Backend, device: torch.device, dtype: torch.dtype) -> Ops:
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        if device.type == "cpu":
            return CpuOps(matrices=dtype == torch.float32 and has_exact_onednn())
        return TorchOps()
    products = _has_tensor_cores(dtype)
    if backend == "triton":
        return triton_candidates(device, products)[0]
    return checked_ops(device, dtype, products)


def _has_tensor_cores(dtype: torch.dtype) -> bool:
    """Whether a convolution in `dtype` may use them. For float32 that is torch's TF32 switch."""
    if dtype != torch.float32:
        return dtype != torch.float64
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.enabled and cudnn.conv.fp32_precision == "tf32")


def triton_candidates(device: torch.device, products: bool) -> list[Ops]:
    """The Triton ops that suit `device`, fastest first."""
    try:
        from .product_ops import ProductOps
        from .triton_ops import TritonOps
    except ImportError as error:
        reason: str | None = f"Triton cannot be imported ({error})"
    else:
        reason = TritonOps.refusal(device)
    if reason:
        raise RuntimeError(
            f"backend='triton' cannot run on {device}: {reason}. backend='torch' runs anywhere."
        )
    card = ProductOps.card_of(device)
    # The interpreter multiplies any type, exactly.
    if card and (products or not card.tf32):
        return [ProductOps(card), TritonOps()]
    return [TritonOps()]


@functools.cache
def checked_ops(device: torch.device, dtype: torch.dtype, products: bool) -> Ops:
    """The fastest ops that build, and agree with their torch twins, on this device."""
    chosen: Ops = TorchOps()
    try:
        # Each builds on the next, so they are tried from the simplest up.
        for ops in reversed(triton_candidates(device, products)):
            require_agreement(ops, device, dtype)
            chosen = ops
    except torch.OutOfMemoryError:
        raise  # Says nothing about the kernels, so the next call tries them again.
    except Exception as error:  # A missing compiler or driver can surface as any type.
        lost, used = ("Triton", "torch ops") if chosen.name == "torch" else ("1x1", "convolutions")
        warnings.warn(
            f"memdense's {lost} kernels cannot be used for {dtype} on {device}, so slower {used} "
            f"run instead. {type(error).__name__}: {error}",
            FallbackWarning,
            stacklevel=2,
        )
    return chosen
