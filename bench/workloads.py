"""What is measured, and the figures that memdense aims to stay under."""

from typing import NamedTuple

from memdense.measure.step import Precision
from memdense.models import ModelSpec

from .contenders import (
    CHECKPOINTED,
    KEEPING,
    MEMDENSE,
    MEMORY_EFFICIENT,
    NO_GRAPHS,
    TIMM,
    TORCHVISION,
)

MEMORY_PEERS = (TORCHVISION, MEMORY_EFFICIENT, CHECKPOINTED, MEMDENSE)


class Workload(NamedTuple):
    """The suites "training", "inference" and "depth" are for memory, the others for speed."""

    suite: str
    model: str
    size: int
    batch: int
    precision: Precision = "float32"
    contenders: tuple[str, ...] = MEMORY_PEERS
    target_mb: float | None = None
    target_ratio: float | None = None  # Of memdense's time to the fastest peer's.

    @property
    def races(self) -> bool:
        return self.suite.endswith("speed")

    @property
    def is_plain_loop(self) -> bool:
        """Whether it runs as users write it: nothing compiled, captured or tuned by hand."""
        return self.suite.endswith("loop speed")

    @property
    def is_tuned(self) -> bool:
        """Whether each contender also runs at its best, with `cudnn.benchmark`."""
        return self.races and not self.is_plain_loop

    @property
    def infers(self) -> bool:
        return self.suite.startswith("inference")

    @property
    def timed(self) -> bool:
        return self.races or self[:5] == HEADLINE[:5]

    @property
    def label(self) -> str:
        precision = "" if self.precision == "float32" else f", {self.precision}"
        return f"{ModelSpec.parse(self.model).title}, {self.size} px, batch {self.batch}{precision}"


# DenseNet-121 at 224 px, from batch 16 to batch 32.
TARGET_MB_PER_IMAGE = 9
HEADLINE = Workload("training", "121", 224, 32, target_mb=340)


def _race(
    task: str,
    model: str,
    size: int,
    batch: int,
    ratio: float | None,
    precision: Precision = "float32",
) -> Workload:
    peers = (TORCHVISION,) if model.startswith("bc") else (TORCHVISION, TIMM)
    ours = (MEMDENSE, KEEPING) if task == "training" else (MEMDENSE,)
    return Workload(f"{task} speed", model, size, batch, precision, peers + ours, None, ratio)


def _loop(task: str, batch: int, speed_up: float, precision: Precision) -> Workload:
    contenders = (TORCHVISION, MEMDENSE, NO_GRAPHS)
    return Workload(
        f"{task} loop speed", "121", 224, batch, precision, contenders, None, 1 / speed_up
    )


# The races in which memdense aims at half the time of a compiled peer.
COMPILED_RACES = [
    _race("training", "121", 224, 64, 0.5, "bfloat16"),
    _race("training", "121", 224, 256, 0.5, "bfloat16"),
    _race("inference", "121", 224, 1, 0.5, "bfloat16"),
    _race("inference", "121", 224, 256, 0.5, "bfloat16"),
]
_MEMORY = [
    Workload("training", "121", 224, 16),
    HEADLINE,
    Workload("training", "201", 224, 16, target_mb=280),
    Workload("training", "121", 1024, 2, target_mb=500),
    Workload("training", "bc-100", 32, 64, target_mb=180),
    Workload("training", "121", 224, 32, "bfloat16"),
    Workload("training", "161", 173, 2),
    *(
        Workload("inference", model, size, batch, contenders=(TORCHVISION, MEMDENSE))
        for model, size, batch in (
            ("121", 224, 1),
            ("121", 224, 16),
            ("121", 1024, 1),
            ("bc-100", 32, 64),
        )
    ),
    *(Workload("depth", f"bc-{depth}", 32, 32) for depth in (100, 160, 250)),
    # Beyond depth 250 the peers that grow quadratically outgrow an ordinary machine.
    *(
        Workload("depth", f"bc-{depth}", 32, 32, contenders=(CHECKPOINTED, MEMDENSE))
        for depth in (502, 1000)
    ),
]
_BY_DEVICE = {
    "cpu": [
        _race("training", "121", 224, 16, 1.0),
        _race("training", "bc-100", 32, 64, 1.0),
        _race("training", "121", 1024, 1, 1.1),
        _race("training", "201", 199, 5, 1.1),
        _race("training", "169", 160, 5, 1.15),
        _race("training", "161", 173, 2, 1.1),
        _race("training", "bc-100", 37, 2, 1.1),
        _race("training", "121", 64, 2, 1.1),
        _race("training", "121", 32, 2, 1.1),
        _race("training", "121", 224, 8, None, "bfloat16"),
        _race("inference", "121", 224, 1, 0.9),
        _race("inference", "121", 224, 16, 0.9),
        _race("inference", "121", 1024, 1, 1.1),
        _race("inference", "161", 173, 2, 1.1),
        _race("inference", "bc-100", 32, 64, 1.1),
        _race("inference", "bc-100", 32, 1, 1.1),
        _race("inference", "121", 64, 1, 1.0),
        _race("inference", "121", 224, 8, None, "bfloat16"),
    ],
    "cuda": [
        _loop("training", 32, 4, "bfloat16"),
        _loop("training", 64, 3, "bfloat16"),
        _loop("training", 32, 2.8, "float32"),
        _loop("inference", 1, 8, "bfloat16"),
        *COMPILED_RACES,
        Workload("training", "121", 224, 256, "bfloat16", target_mb=1150),
        _race("training", "121", 224, 64, 1.0),
        _race("training", "bc-100", 32, 256, 1.0, "bfloat16"),
        _race("training", "201", 224, 64, 1.0, "bfloat16"),
        _race("training", "121", 1024, 8, 1.0, "bfloat16"),
        _race("training", "161", 173, 2, None, "bfloat16"),
    ],
}


def workloads_for(device_type: str) -> list[Workload]:
    return [*_BY_DEVICE[device_type], *_MEMORY]
