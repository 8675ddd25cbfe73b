"""Triton kernels for BatchNorm + ReLU, alone and fused with pooling and with 1x1 convolutions.

Tensors in, tensors out: launchers fill what they are given. Every activation is a
`[rows, channels]` matrix whose channels are adjacent in memory and whose rows may be any distance
apart, so a slice of a dense block's buffer is used where it lies. Per-channel vectors are
contiguous. Arithmetic runs in the type of a norm's `scale`: float32, or float64 for float64 data.
"""

from .backward import norm_relu_backward, settle_gradient
from .forward import norm_relu
from .launch import card_of, refusal
from .max_pool import Pooling, norm_relu_max_pool, norm_relu_max_pool_backward
from .moments import fit_norm
from .product import norm_relu_product
from .product_backward import norm_relu_product_backward
from .tiles import Card, product_backward_tile

__all__ = [
    "Card",
    "Pooling",
    "card_of",
    "fit_norm",
    "norm_relu",
    "norm_relu_backward",
    "norm_relu_max_pool",
    "norm_relu_max_pool_backward",
    "norm_relu_product",
    "norm_relu_product_backward",
    "product_backward_tile",
    "refusal",
    "settle_gradient",
]
