"""Train DenseNets in a fraction of the memory, with the same results."""

from .blocks import DenseBlock, Transition
from .conversion import convert
from .densenet import DenseNet
from .engine.explanation import explain
from .engine.functional import bn_relu
from .fallback import FallbackWarning
from .fit import max_batch_size
from .keras import from_keras, to_keras
from .measure.step import peak_memory
from .models import DenseNet121, DenseNet161, DenseNet169, DenseNet201, DenseNet264, DenseNetBC
from .weights import load_weights

__all__ = [
    "DenseBlock",
    "DenseNet",
    "DenseNet121",
    "DenseNet161",
    "DenseNet169",
    "DenseNet201",
    "DenseNet264",
    "DenseNetBC",
    "FallbackWarning",
    "Transition",
    "bn_relu",
    "convert",
    "explain",
    "from_keras",
    "load_weights",
    "max_batch_size",
    "peak_memory",
    "to_keras",
]
