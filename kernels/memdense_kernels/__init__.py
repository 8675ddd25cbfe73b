"""Triton kernels for BatchNorm + ReLU. Tensors in, tensors out: launchers fill what they are given.

Every activation is a `[rows, channels]` matrix whose channels are adjacent in memory and whose rows
may be any distance apart, so a slice of a dense block's buffer is used where it lies. Per-channel
vectors are contiguous. Arithmetic runs in the type of `mean`: float32, or float64 for float64 data.
"""

from .backward import norm_relu_backward, settle_gradient
from .forward import norm_relu
from .launch import refusal
from .moments import measure_moments

__all__ = ["measure_moments", "norm_relu", "norm_relu_backward", "refusal", "settle_gradient"]
