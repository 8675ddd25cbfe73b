"""Pretrained ImageNet weights: torchvision's, as timm publishes them on the Hugging Face Hub."""

from torch import Tensor

from .densenet import DenseNet

_PUBLISHED_DEPTHS = (121, 161, 169, 201)
_STEM = "features.conv0.weight"
_HEAD = ("classifier.weight", "classifier.bias")


def load_imagenet(model: DenseNet, depth: int) -> None:
    """Load the weights of DenseNet-`depth` into `model`, or raise and leave it unchanged.

    A model with another number of classes keeps its own head. A one-channel model gets the sum of
    the RGB filters, which treats a grey image as the original treats three copies of it.
    """
    own, weights = model.state_dict(), _download(depth)
    if len(own[_HEAD[0]]) != len(weights[_HEAD[0]]):
        weights |= {key: own[key] for key in _HEAD}
    if own[_STEM].shape[1] == 1:
        weights[_STEM] = weights[_STEM].sum(1, keepdim=True)

    for key in own | weights:
        ours, theirs = _describe(own.get(key)), _describe(weights.get(key))
        if ours != theirs:
            raise ValueError(
                f"no ImageNet weights exist for this variant of DenseNet-{depth}: {key} is {ours} "
                f"in the model and {theirs} in the weights. Change only num_classes, drop_rate or "
                "in_channels (1 or 3), or pass weights=None"
            )
    model.load_state_dict(weights)


def _describe(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"of shape {tuple(tensor.shape)}"


def _download(depth: int) -> dict[str, Tensor]:
    if depth not in _PUBLISHED_DEPTHS:
        published = ", ".join(f"DenseNet{number}" for number in _PUBLISHED_DEPTHS)
        raise ValueError(
            f"no ImageNet weights exist for DenseNet{depth}, only for {published}; "
            "pass weights=None"
        )
    # Imported here to keep `import memdense` quick.
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    repository = f"timm/densenet{depth}.tv_in1k"
    try:
        path = hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise OSError(
            f"the ImageNet weights ({repository}) are not in the local cache and could not be "
            "downloaded from huggingface.co. If this machine is offline, load them once with a "
            f"connection or copy the cache (HF_HOME) from another, or pass weights=None. {error}"
        ) from error
    return load_file(path)
