"""The training step that `memdense compare` and the benchmarks measure."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .measure import peak_bytes

Precision = Literal["float32", "bfloat16", "float16"]

# Stands in for GradScaler: enough to keep float16 gradients from underflowing, too little to
# overflow them.
_FLOAT16_LOSS_SCALE = 128.0


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    precision: Precision = "float32"

    def forward(self, model: nn.Module) -> Tensor:
        """The logits. The 16-bit precisions mean autocast."""
        dtype = None if self.precision == "float32" else getattr(torch, self.precision)
        with torch.autocast(self.images.device.type, dtype, enabled=dtype is not None):
            logits: Tensor = model(self.images)
        return logits

    def gradients(self, model: nn.Module) -> tuple[Tensor, list[Tensor]]:
        """One forward and backward pass: the logits, and the gradients, taken off the model."""
        logits = self.forward(model)
        scale = _FLOAT16_LOSS_SCALE if self.precision == "float16" else 1.0
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        (F.cross_entropy(wide, self.labels) * scale).backward()
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        model.zero_grad()
        if scale != 1:
            torch._foreach_div_(grads, scale)
        return logits.detach(), grads

    def training_peak(self, model: nn.Module) -> int:
        """Bytes that one forward and backward pass needs, above the weights and the input."""
        return peak_bytes(lambda: self.gradients(model), self.images.device)
