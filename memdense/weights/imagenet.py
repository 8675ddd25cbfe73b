"""Pretrained ImageNet weights: torchvision's, as timm publishes them on the Hugging Face Hub."""

from pathlib import Path

_PUBLISHED = ("DenseNet121", "DenseNet161", "DenseNet169", "DenseNet201")


def download_imagenet(name: str) -> Path:
    """The cached file of weights for the model class `name`."""
    if name not in _PUBLISHED:
        raise ValueError(
            f"no ImageNet weights exist for {name}, only for {', '.join(_PUBLISHED)}; "
            "pass a path or weights=None"
        )
    # Imported here to keep `import memdense` quick.
    from huggingface_hub import hf_hub_download

    repository = f"timm/{name.lower()}.tv_in1k"
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise OSError(
            f"the ImageNet weights ({repository}) are not in the local cache and could not be "
            "downloaded from huggingface.co. If this machine is offline, load them once with a "
            f"connection or copy the cache (HF_HOME) from another, or pass weights=None. {error}"
        ) from error
