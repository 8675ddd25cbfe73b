"""Triton kernels for BatchNorm + ReLU, alone and fused with pooling and with the convolutions.

Each kernel has a launcher, which fills the tensors that it is given. Every activation is
`[..., channels]`, and can be viewed as a `[rows, channels]` matrix whose channels are adjacent in
memory and whose rows are any distance apart. So a slice of a dense block's buffer is used where it
lies. The 1x1's input must start where its rows do, or a multiple of 8 channels later. Per-channel
vectors are contiguous. Arithmetic runs in the type of a norm's `scale`: float32, or float64 for
float64 data.
"""

from .batch_stats import batch_stats, copy_stats
from .bn_relu_backward import apply_bn_correction, bn_relu_backward, bn_relu_sums
from .bn_relu_forward import bn_relu
from .bn_relu_grad import bn_relu_grad
from .conv_dgrad import bn_relu_conv_dgrad
from .conv_forward import conv, has_conv
from .conv_wgrad import bn_relu_conv_wgrad, has_conv_backward
from .devices import card_of, refusal
from .fold import Folding, fold
from .gemm_backward import bn_relu_gemm_backward, has_gemm_backward
from .gemm_forward import bn_relu_gemm
from .gemm_persistent import bn_relu_gemm_stats
from .max_pool import Pooling, bn_relu_max_pool, bn_relu_max_pool_backward
from .operands import NormLike
from .stem_conv import stem_conv, stem_wgrad
from .tiles import MOST_INT32_ROWS, Card, suits_conv_backward

__all__ = [
    "MOST_INT32_ROWS",
    "Card",
    "Folding",
    "NormLike",
    "Pooling",
    "apply_bn_correction",
    "batch_stats",
    "bn_relu",
    "bn_relu_backward",
    "bn_relu_conv_dgrad",
    "bn_relu_conv_wgrad",
    "bn_relu_gemm",
    "bn_relu_gemm_backward",
    "bn_relu_gemm_stats",
    "bn_relu_grad",
    "bn_relu_max_pool",
    "bn_relu_max_pool_backward",
    "bn_relu_sums",
    "card_of",
    "conv",
    "copy_stats",
    "fold",
    "has_conv",
    "has_conv_backward",
    "has_gemm_backward",
    "refusal",
    "stem_conv",
    "stem_wgrad",
    "suits_conv_backward",
]
