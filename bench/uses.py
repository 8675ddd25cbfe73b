"""What people do with a DenseNet-121, for the table of docs/compatibility.md."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.ops import FrozenBatchNorm2d

Edit = Callable[[Any], object]


def mean_of(output: object) -> Tensor:
    """A loss for a tensor, or a list or dict of them."""
    return torch.stack([each.float().mean() for each in tree_leaves(output)]).sum()


def backward(model: nn.Module, x: Tensor) -> None:
    mean_of(model(x)).backward()
    model.zero_grad()


class Use(NamedTuple):
    action: str
    runs: str
    # It changes the model, or returns another one.
    edit: Edit = lambda _: None
    step: Callable[[nn.Module, Tensor], None] = backward
    # The most that memdense's peak may be: a share of that of torchvision, with or without
    # `memory_efficient`.
    share_of_memory_efficient: float | None = 0.5
    share_of_plain: float | None = None


def _each(kind: type[nn.Module], change: Callable[[Any], object]) -> Edit:
    """`change` edits every module of one kind, or returns another to put in its place."""

    def edit(model: nn.Module) -> None:
        for name, module in list(model.named_modules()):
            if type(module) is kind and isinstance(new := change(module), nn.Module):
                model.set_submodule(name, new)

    return edit


def _hook(*names: str) -> Edit:
    def edit(model: nn.Module) -> None:
        for name in names or dict(model.named_modules()):
            model.get_submodule(name).register_forward_hook(lambda *_: None)

    return edit


def _put(name: str, build: Callable[[], nn.Module]) -> Edit:
    return lambda model: model.set_submodule(name, build())


def _freeze_early_blocks(model: Any) -> None:
    model.features[:8].requires_grad_(False)


def _saliency(model: nn.Module, x: Tensor) -> None:
    x = x.detach().requires_grad_()
    torch.autograd.grad(model.eval()(x).sum(), x)


def _two_forwards(model: nn.Module, x: Tensor) -> None:
    (model(x).sum() + model(x[..., :160, :160]).sum()).backward()
    model.zero_grad()


def _autocast(model: nn.Module, x: Tensor) -> None:
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = model(x).sum()
    loss.backward()
    model.zero_grad()


def _gradient_penalty(model: nn.Module, x: Tensor) -> None:
    x = x.detach().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    grad.square().sum().backward()
    model.zero_grad()


def _func_grad(model: nn.Module, x: Tensor) -> None:
    model.eval()
    torch.func.grad(lambda images: model(images).sum())(x)


def _dropout(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "drop_rate"):
            module.drop_rate = 0.2  # type: ignore[assignment]


_FUSED = "Fused"
_LAST_LAYER = "features.denseblock4.denselayer16"
_EARLY_LAYER = "features.denseblock1.denselayer3"
_BLOCKS = [f"denseblock{number}" for number in range(1, 5)]
_NOT_LEAN: Any = {"share_of_memory_efficient": None}
_RECOMPUTED: Any = _NOT_LEAN | {"share_of_plain": 1 / 3}

USES = [
    Use("Train, with any BatchNorm options", _FUSED),
    Use("Freeze the stem and early blocks", _FUSED, _freeze_early_blocks),
    Use("Freeze the convolutions", _FUSED, _each(nn.Conv2d, lambda m: m.requires_grad_(False))),
    Use("Put BatchNorms in `eval()`", _FUSED, _each(nn.BatchNorm2d, nn.Module.eval)),
    Use(
        "Use torchvision's `FrozenBatchNorm2d`",
        _FUSED,
        _each(nn.BatchNorm2d, lambda norm: FrozenBatchNorm2d(norm.num_features)),
    ),
    Use("Take input gradients in eval mode", _FUSED, step=_saliency),
    Use("Run two forward passes before one backward", _FUSED, step=_two_forwards),
    Use("Use dropout", _FUSED, _dropout),
    Use("Use autocast", _FUSED, step=_autocast),
    Use(
        "Hook `features`, `norm5` or whole blocks",
        "Fused, but a hooked `norm5` is ordinary",
        _hook("features", "features.norm5", *(f"features.{name}" for name in _BLOCKS)),
    ),
    Use(
        "Wrap the children of `features` anew, as `IntermediateLayerGetter` does",
        "Fused, but the stem is ordinary",
        lambda model: IntermediateLayerGetter(model.features, {name: name for name in _BLOCKS}),
    ),
    Use(
        "Hook `conv2` in the last layer, for Grad-CAM",
        "That layer is ordinary",
        _hook(f"{_LAST_LAYER}.conv2"),
    ),
    Use(
        "Hook, prune or parametrise a module in an early layer, or put in one of your own",
        "That layer is ordinary",
        _hook(f"{_EARLY_LAYER}.conv2"),
    ),
    Use(
        "Hook a whole layer",
        "It is ordinary, and its block's earlier layers are recomputed",
        _hook(_LAST_LAYER),
    ),
    Use(
        "Dilate a convolution",
        "That layer is recomputed",
        _put(f"{_EARLY_LAYER}.conv2", lambda: nn.Conv2d(128, 32, 3, 1, 2, 2, bias=False)),
    ),
    Use(
        "Use GroupNorm throughout",
        "Recomputed",
        _each(nn.BatchNorm2d, lambda norm: nn.GroupNorm(8, norm.num_features)),
        **_RECOMPUTED,
    ),
    Use(
        "Use InstanceNorm throughout",
        "Recomputed",
        _each(nn.BatchNorm2d, lambda norm: nn.InstanceNorm2d(norm.num_features, affine=True)),
        **_RECOMPUTED,
    ),
    Use(
        "Use another of torch's activations throughout",
        "Recomputed",
        _each(nn.ReLU, lambda _: nn.SiLU()),
        **_RECOMPUTED,
    ),
    Use("Hook every module, as model summaries do", "Ordinary", _hook(), **_NOT_LEAN),
    Use(
        "Take second derivatives with `create_graph=True`",
        "Fused forward, ordinary backward",
        step=_gradient_penalty,
        **_NOT_LEAN,
    ),
    Use("Use `torch.func` or forward-mode AD", "Ordinary", step=_func_grad, **_NOT_LEAN),
]

# These have no figure of their own.
UNMEASURED = [
    ("`retain_graph`, `autograd.grad`, accumulation, deterministic mode, threads", _FUSED),
    ("Slice `features`; replace the classifier or `conv0`; give a convolution a bias", _FUSED),
    ("`deepcopy`, pickle, `torch.compile`, Lightning, Accelerate", _FUSED),
    ("Pass MONAI's `MetaTensor` or torchvision's `Image`", _FUSED),
    ("DDP, `DataParallel`, and FSDP2 at the root or by block", _FUSED),
    ("SyncBatchNorm, also on a CPU and with unequal or empty batches", _FUSED),
    ("Mix process groups, or synced and local norms, in a block", "Those layers are ordinary"),
    ("FSDP2 by layer", "Ordinary"),
    ("A tensor subclass or function mode of your own; selective checkpointing", "Ordinary"),
    ("TorchScript, `jit.trace`, FX feature extraction, `torch.export`, ONNX", "Ordinary"),
]
