"""What is measured, and the memory that memdense aims to stay under."""

from typing import NamedTuple

from memdense.step import Precision

from .contenders import CHECKPOINTED, CONTENDERS, MEMDENSE, TORCHVISION


class Workload(NamedTuple):
    suite: str
    model: str
    size: int
    batch: int
    precision: Precision = "float32"
    target_mb: float | None = None
    contenders: tuple[str, ...] = tuple(CONTENDERS)


# DenseNet-121 at 224 px, from batch 16 to batch 32.
TARGET_MB_PER_IMAGE = 11

_TRAINING = [
    Workload("training", "121", 224, 16),
    Workload("training", "121", 224, 32, target_mb=410),
    Workload("training", "201", 224, 16, target_mb=280),
    Workload("training", "121", 1024, 2, target_mb=500),
    Workload("training", "bc-100", 32, 64, target_mb=180),
    Workload("training", "121", 224, 32, "bfloat16"),
    Workload("training", "161", 173, 2),
]
_CUDA_TRAINING = [
    Workload("training", "121", 224, 64, "bfloat16"),
    Workload("training", "121", 224, 256, "bfloat16"),
]
_INFERENCE = [
    Workload("inference", model, size, batch, contenders=(TORCHVISION, MEMDENSE))
    for model, size, batch in (
        ("121", 224, 1),
        ("121", 224, 16),
        ("121", 1024, 1),
        ("bc-100", 32, 64),
    )
]
# Beyond depth 250 the peers that grow quadratically outgrow an ordinary machine.
_DEPTH = [
    *(Workload("depth", f"bc-{depth}", 32, 32) for depth in (100, 160, 250)),
    *(
        Workload("depth", f"bc-{depth}", 32, 32, contenders=(CHECKPOINTED, MEMDENSE))
        for depth in (502, 1000)
    ),
]


def workloads_for(device_type: str) -> list[Workload]:
    return [*_TRAINING, *(_CUDA_TRAINING if device_type == "cuda" else ()), *_INFERENCE, *_DEPTH]
