"""The data file's rows, and how they stand against the targets."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from memdense.step import Precision

from .contenders import MEMDENSE, TORCHVISION
from .workloads import TARGET_MB_PER_IMAGE, workloads_for

RESULTS = Path(__file__).with_name("results.json")


class Row(NamedTuple):
    suite: str
    model: str
    size: int
    batch: int
    precision: Precision
    contender: str
    layout: str
    peak_mb: float
    step_ms: float | None


def best(
    rows: Iterable[Row], workload: Sequence[object], contender: str, field: str
) -> float | None:
    """The lower figure of the contender's two layouts, if it was measured."""
    own = (row for row in rows if row[:5] == workload[:5] and row.contender == contender)
    return min((getattr(row, field) for row in own), default=None)


def per_further_image(rows: Sequence[Row], contender: str) -> float | None:
    """Megabytes that DenseNet-121 adds per image, from batch 16 to batch 32."""
    small, large = (
        best(rows, ("training", "121", 224, batch, "float32"), contender, "peak_mb")
        for batch in (16, 32)
    )
    return None if small is None or large is None else (large - small) / 16


def missed_targets(rows: Sequence[Row]) -> list[str]:
    """A line for each of memdense's figures, in either layout, that is above its target."""
    limits = {
        workload[:5]: best(rows, workload, TORCHVISION, "peak_mb")
        if workload.suite == "inference"
        else workload.target_mb
        for workload in workloads_for("cpu")
    }
    missed = [
        f"Missed: {row[:5]}, {row.layout}, peaks at {row.peak_mb} MB, above {limit} MB"
        for row in rows
        if row.contender == MEMDENSE and (limit := limits.get(row[:5])) and row.peak_mb > limit
    ]
    if (each := per_further_image(rows, MEMDENSE)) and each > TARGET_MB_PER_IMAGE:
        missed.append(f"Missed: each further image takes {each:.1f} MB")
    return missed
