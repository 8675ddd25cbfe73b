"""The step that `memdense compare`, `memdense fit` and the benchmarks measure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from .._utils.arguments import require_bool, require_choice
from .._utils.torch_private import tree_leaves
from ..engine.plan.container import configure, is_converted, settings_of
from ..engine.run.model_state import state_preserved
from .meters import peak_bytes, silence_profiler, steps_before_replay

Precision = Literal["float32", "bfloat16", "float16"]
OptimiserName = Literal["adamw", "sgd"]
MakeOptimiser = Callable[[list[nn.Parameter]], Optimizer]
Loss = Callable[[Any], Tensor]

_OPTIMISERS: dict[str, MakeOptimiser] = {
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=1e-4),
}
# Stands in for GradScaler: enough to keep float16 gradients from underflowing, too little to
# overflow them.
_FLOAT16_LOSS_SCALE = 128.0


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    precision: Precision = "float32"

    def forward(self, model: nn.Module) -> Tensor:
        """The logits. The 16-bit precisions mean autocast."""
        logits: Tensor = _forward(model, self.images, self.precision)
        return logits

    def gradients(self, model: nn.Module) -> tuple[Tensor, list[Tensor]]:
        """One forward and backward pass: the logits, and the gradients, taken off the model."""
        logits = self.forward(model)
        scale = _FLOAT16_LOSS_SCALE if self.precision == "float16" else 1.0
        (_cross_entropy(logits, self.labels) * scale).backward()
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        model.zero_grad()
        if scale != 1:
            torch._foreach_div_(grads, scale)
        return logits.detach(), grads

    def training_peak(self, model: nn.Module) -> int:
        """Bytes that one forward and backward pass needs, above the weights and the input."""
        return peak_memory(
            model, self.images, precision=self.precision, optimiser=None, weights_and_input=False
        )


def peak_memory(
    model: nn.Module,
    example: Tensor,
    *,
    precision: Precision = "float32",
    optimiser: OptimiserName | MakeOptimiser | None = "adamw",
    loss: Loss | None = None,
    training: bool = True,
    weights_and_input: bool = True,
) -> int:
    """The most bytes that a real step of `model` on the batch `example` holds at one time.

    Weights, buffers, the input, activations, gradients, the optimiser's state and any CUDA graphs
    all count. The model and torch's random state are left as they were.

    Args:
        precision: "bfloat16" and "float16" mean autocast.
        optimiser: "adamw", "sgd" (with momentum), None, or a function that makes one from a list
            of parameters.
        loss: Makes a scalar from the model's output. The default is cross-entropy on every tensor
            in the output.
        training: False measures inference: a forward pass in eval mode, with no optimiser.
        weights_and_input: False leaves out the weights, the buffers and the input.
    """
    require_bool("training", training)
    require_bool("weights_and_input", weights_and_input)
    require_measurable(model, example)
    with metered(model, example.device, precision, optimiser, loss, training=training) as meter:
        reading = meter.read(example.detach().clone().requires_grad_(example.requires_grad))
    return reading.total if weights_and_input else reading.state + reading.step


class PeakReading(NamedTuple):
    """The bytes at a step's peak."""

    weights: int  # With the buffers.
    state: int  # The optimiser's.
    input: int
    step: int  # All that the step itself allocates.

    @property
    def total(self) -> int:
        return sum(self)


class StepMeter:
    """Runs real steps of a model that it is free to change."""

    def __init__(
        self, model: nn.Module, precision: Precision, make: MakeOptimiser | None, loss: Loss
    ) -> None:
        self._model, self._precision = model, precision
        self._make, self._loss = make, loss
        self.weights = sum(t.nbytes for t in chain(model.parameters(), model.buffers()))
        self.reset()

    def reset(self) -> None:
        """Start again with a new optimiser, as is needed after a step that failed."""
        self._optimiser = made = self._make(_trainable(self._model)) if self._make else None
        held = {p for group in made.param_groups for p in group["params"]} if made else set()
        if held - set(self._model.parameters()):
            raise ValueError(
                "the optimiser holds parameters other than the copies that it was given, and a "
                "step would change them. Build its groups inside the function"
            )

    def read(self, x: Tensor) -> PeakReading:
        """The peak of a step that is not the first."""
        optimiser = self._optimiser
        # A first step makes the optimiser's state. On CUDA it also builds and tries kernels for
        # this shape, and allocates cuBLAS's workspace, which is never freed.
        warm_up = int(x.is_cuda or bool(optimiser and not optimiser.state))
        converted = filter(is_converted, self._model.modules())
        if any(settings_of(module)[0].graphs != "never" for module in converted):
            warm_up = max(warm_up, steps_before_replay(x.device))
        for _ in range(warm_up):
            self._step(x, optimiser)
        step = peak_bytes(partial(self._step, x, optimiser), x.device)
        kept = tree_leaves(list(optimiser.state.values())) if optimiser else []
        state = sum(t.nbytes for t in kept if isinstance(t, Tensor) and t.device == x.device)
        return PeakReading(self.weights, state, x.nbytes, step)

    def activations(self, x: Tensor) -> int:
        """The peak of a forward and a backward pass that add to existing gradients."""
        # Held here, so that the pass frees nothing older than itself.
        grads = {p: torch.zeros_like(p) for p in _trainable(self._model)}
        for parameter, grad in grads.items():
            parameter.grad = grad
        return peak_bytes(partial(self._step, x, None), x.device)

    def _step(self, x: Tensor, optimiser: Optimizer | None) -> None:
        try:
            output = _forward(self._model, x, self._precision)
            if torch.is_grad_enabled():
                loss = self._loss(output)  # A training loop holds both until its next step.
                loss.backward()
            if optimiser:
                optimiser.step()
        finally:
            x.grad = None
            self._model.zero_grad()


@contextmanager
def metered(
    model: nn.Module,
    device: torch.device,
    precision: Precision,
    optimiser: OptimiserName | MakeOptimiser | None,
    loss: Loss | None = None,
    *,
    training: bool = True,
    graphs: bool = True,
) -> Iterator[StepMeter]:
    """A meter for `model`, whose state is restored afterwards. `graphs=False` keeps it eager."""
    require_choice("precision", precision, get_args(Precision))
    if optimiser is not None and not callable(optimiser):
        require_choice("optimiser", optimiser, (*_OPTIMISERS, None))
        make: MakeOptimiser | None = _OPTIMISERS[optimiser]
    else:
        make = optimiser
    if training and not _trainable(model):
        raise ValueError("the model has nothing to train: none of its parameters requires grad")
    silence_profiler()
    # Leaving inference mode also turns gradients on, whatever the caller has set.
    with (
        torch.inference_mode(False),
        state_preserved(model, device),
        torch.inference_mode(not training),
    ):
        # A model in training mode may have some norms in eval mode on purpose.
        if not (training and model.training):
            model.train(training)
        for module in model.modules():
            if is_converted(module) and not graphs:
                options, prefix, warned = settings_of(module)
                configure(module, prefix, options._replace(graphs="never"), warned)
        yield StepMeter(model, precision, make if training else None, loss or _any_loss)


def require_measurable(model: object, example: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("a step would wait for the other processes; pass model.module instead")
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        raise ValueError("the model has lazy modules with no weights yet; call it once first")
    if not isinstance(example, Tensor):
        raise TypeError(f"example must be a batch as a torch.Tensor, not {type(example).__name__}")
    if example.dim() == 0 or example.numel() == 0:
        raise ValueError(f"example must be a batch of one or more, not of {tuple(example.shape)}")
    if example.device.type not in ("cpu", "cuda"):
        raise ValueError(f"memory can be measured on the CPU or CUDA, not on {example.device}")


def _forward(model: nn.Module, x: Tensor, precision: Precision) -> Any:
    dtype = None if precision == "float32" else getattr(torch, precision)
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        return model(x)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)


def _any_loss(output: object) -> Tensor:
    losses = [
        _cross_entropy(t, torch.zeros_like(t[:, 0], dtype=torch.long)) if t.dim() > 1 else t.mean()
        for t in tree_leaves(output)
        if isinstance(t, Tensor) and t.requires_grad
    ]
    if not losses:
        raise ValueError(
            f"the model's output, a {type(output).__name__}, holds no tensor that requires grad; "
            "pass loss=, a function that makes a scalar from it"
        )
    return sum(losses[1:], losses[0])


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
