"""Loading weights: ImageNet's, and files as other libraries and training scripts write them."""

from .loading import LoadedWeights, Weights, load_initial_weights, load_weights

__all__ = ["LoadedWeights", "Weights", "load_initial_weights", "load_weights"]
