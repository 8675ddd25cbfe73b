"""Loading weights: ImageNet's, and files as other libraries and training scripts write them."""

from .channel_order import ChannelOrder
from .loading import LoadedWeights, Weights, load_initial_weights, load_weights

__all__ = ["ChannelOrder", "LoadedWeights", "Weights", "load_initial_weights", "load_weights"]
