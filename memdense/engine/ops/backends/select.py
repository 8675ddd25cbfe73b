"""Choosing the ops for a call, and checking the kernels before `auto` relies on them."""

import functools
import os
import warnings
from typing import Any, Literal

import torch

from ....fallback import FallbackWarning
from ..base import Ops
from .cpu_ops import CpuOps, gemm_route
from .self_check import Disagreement, require_agreement
from .torch_ops import TorchOps

Backend = Literal["auto", "torch", "triton"]


def select_ops(backend: Backend, device: torch.device, dtype: torch.dtype) -> Ops:
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        if device.type == "cpu":
            return CpuOps(gemm_route(dtype))
        return TorchOps()
    gemms = _has_tensor_cores(dtype)
    if backend == "triton":
        return triton_candidates(device, gemms)[0]
    return checked_ops(device, dtype, gemms)


def _has_tensor_cores(dtype: torch.dtype) -> bool:
    """Whether a convolution in `dtype` may use them."""
    return allows_tf32() if dtype == torch.float32 else dtype != torch.float64


def allows_tf32() -> bool:
    """Whether cuDNN may round a float32 convolution's operands to TF32."""
    cudnn: Any = torch.backends.cudnn
    # NVIDIA's libraries read this variable themselves, and torch's switch does not show it.
    overridden = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    return bool(cudnn.enabled and cudnn.conv.fp32_precision == "tf32" and not overridden)


def triton_candidates(device: torch.device, gemms: bool) -> list[Ops]:
    """The Triton ops that suit `device`, fastest first."""
    try:
        from .gemm_ops import GemmOps
        from .triton_ops import TritonOps
    except ImportError as error:
        reason: str | None = f"Triton cannot be imported ({error})"
    else:
        reason = TritonOps.refusal(device)
    if reason:
        raise RuntimeError(
            f"backend='triton' cannot run on {device}: {reason}. backend='torch' runs anywhere."
        )
    card = GemmOps.card_of(device)
    # The interpreter multiplies any type, exactly.
    if card and (gemms or not card.tf32):
        return [GemmOps(card), TritonOps()]
    return [TritonOps()]


def checked_ops(device: torch.device, dtype: torch.dtype, gemms: bool) -> Ops:
    """The fastest ops that build, and agree with their torch twins, on this device."""
    return _choice(device, dtype, gemms).ops()


class _Choice:
    """The self-check's outcome for one device and type. Only agreement or disagreement is final."""

    def __init__(self, device: torch.device, dtype: torch.dtype, gemms: bool) -> None:
        self._device, self._dtype, self._gemms = device, dtype, gemms
        self._chosen: Ops = TorchOps()
        self._final, self._calls = False, 0
        self._warnings: set[str] = set()

    def ops(self) -> Ops:
        if self._final:
            return self._chosen
        if is_capturing(self._device):
            self._warn("their first-use check cannot run in a capture; run one step before it")
            return self._chosen
        # An error may pass, as a driver's does, or stay, as a missing compiler's does. Trying
        # again at calls 2, 4, 8 and so on recovers from the first, and costs the second little.
        if (self._calls + 1).bit_count() == 1:
            self._check()
        self._calls += 1
        return self._chosen

    def _check(self) -> None:
        try:
            # Each builds on the next, so they are tried from the simplest up.
            for ops in reversed(triton_candidates(self._device, self._gemms)):
                require_agreement(ops, self._device, self._dtype)
                self._chosen = ops
            self._final = True
        except torch.OutOfMemoryError:
            raise  # The caller's to handle, as it would be from any other operator.
        except Exception as error:  # A missing compiler or driver can surface as any type.
            self._final = isinstance(error, Disagreement)
            self._warn(f"{type(error).__name__}: {error}")

    def _warn(self, cause: str) -> None:
        torch_ops = self._chosen.name == "torch"
        lost, used = ("Triton", "torch ops") if torch_ops else ("GEMM", "convolutions")
        message = (
            f"memdense's {lost} kernels cannot be used for {self._dtype} on {self._device}, so "
            f"slower {used} run instead: {cause}"
        )
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, FallbackWarning, stacklevel=2)


_choice = functools.cache(_Choice)


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded in a CUDA graph, where the host may not wait."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
