"""The data file's rows, and how they stand against the targets."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from memdense.measure.step import Precision

from .contenders import MEMDENSE, TIMM, TORCHVISION
from .workloads import TARGET_MB_PER_IMAGE, workloads_for

RESULTS = Path(__file__).with_name("results.json")
DEVICES = {"cpu": "CPU", "cuda": "GPU"}


def load_results(path: Path = RESULTS) -> dict[str, Any]:
    results: dict[str, Any] = json.loads(path.read_text())
    return results


def store(name: str, figures: object, path: Path = RESULTS) -> None:
    """Write the published data to `path`, with `figures` in place of those called `name`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(load_results() | {name: figures}, indent=1) + "\n")


class ResultRow(NamedTuple):
    suite: str
    model: str
    size: int
    batch: int
    precision: Precision
    contender: str
    layout: str
    mode: str  # "eager", "graphed" or "compiled".
    peak_mb: float | None
    step_ms: float | None


def rows_of(run: dict[str, Any], suite: str) -> list[ResultRow]:
    return [ResultRow(**row) for row in run["rows"] if row["suite"] == suite]


def best(
    rows: Iterable[ResultRow], workload: Sequence[object], contender: str, field: str
) -> float | None:
    """The contender's lowest figure in any layout and mode, if it was measured."""
    own = (row for row in rows if row[:5] == workload[:5] and row.contender == contender)
    return min(filter(None, (getattr(row, field) for row in own)), default=None)


def per_further_image(rows: Sequence[ResultRow], contender: str) -> float | None:
    """Megabytes that DenseNet-121 adds per image, from batch 16 to batch 32."""
    small, large = (
        best(rows, ("training", "121", 224, batch, "float32"), contender, "peak_mb")
        for batch in (16, 32)
    )
    return None if small is None or large is None else (large - small) / 16


def time_ratio(rows: Sequence[ResultRow], workload: Sequence[object]) -> float | None:
    """memdense's best time over the fastest peer's."""
    ours = best(rows, workload, MEMDENSE, "step_ms")
    peers = list(
        filter(None, (best(rows, workload, name, "step_ms") for name in (TORCHVISION, TIMM)))
    )
    return ours / min(peers) if ours and peers else None


def missed_speed_targets(rows: Sequence[ResultRow], device_type: str) -> list[str]:
    return [
        f"Missed: {each.suite}, {each.label}, takes {ratio:.2f} of the peer's time, above {limit}"
        for each in workloads_for(device_type)
        if (limit := each.target_ratio) and (ratio := time_ratio(rows, each)) and ratio > limit
    ]


def missed_memory_targets(rows: Sequence[ResultRow]) -> list[str]:
    """A line for each of memdense's figures, in either layout, that is above its target."""
    limits = {
        workload[:5]: best(rows, workload, TORCHVISION, "peak_mb")
        if workload.suite == "inference"
        else workload.target_mb
        for workload in (*workloads_for("cpu"), *workloads_for("cuda"))
    }
    missed = [
        f"Missed: {row[:5]}, {row.layout}, peaks at {row.peak_mb} MB, above {limit} MB"
        for row in rows
        if row.contender == MEMDENSE
        and (limit := limits.get(row[:5]))
        and (row.peak_mb or 0) > limit
    ]
    if (each := per_further_image(rows, MEMDENSE)) and each > TARGET_MB_PER_IMAGE:
        missed.append(f"Missed: each further image takes {each:.1f} MB")
    return missed
