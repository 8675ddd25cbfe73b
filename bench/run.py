"""Measure peak memory and step time beside the peers, and store them under the device's type."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import nn

from memdense.catalog import Network
from memdense.engine.ops.backends import select_ops
from memdense.machine import describe_machine, find_device
from memdense.measure import median_seconds, peak_bytes, silence_profiler
from memdense.step import Batch

from .contenders import CONTENDERS, MEMDENSE
from .results import RESULTS, Row, missed_targets
from .workloads import Workload, workloads_for

_LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
_ROUNDS = {"cpu": 3, "cuda": 9}


def measure(workload: Workload, device: torch.device) -> list[Row]:
    """Every contender in both layouts, so that each can be shown at its best."""
    timed = workload.suite != "depth"
    calls: dict[str, Callable[[], object]] = {}
    rows: dict[str, Row] = {}
    for contender in workload.contenders:
        for layout in _LAYOUTS if timed else ["channels_last"]:
            key = f"{contender} {layout}"
            call = _prepare(workload, contender, _LAYOUTS[layout], device)
            try:
                # The first call builds kernels, and on CUDA allocates cuBLAS's lasting workspace.
                if timed or device.type == "cuda":
                    call()
                peak = peak_bytes(call, device)
            except torch.OutOfMemoryError:
                print(f"{key} does not fit: {workload[:5]}")
                continue
            calls[key] = call
            rows[key] = Row(*workload[:5], contender, layout, round(peak / 1e6, 2), None)
    if not timed:
        return list(rows.values())
    rounds = _ROUNDS[device.type] * (3 if workload.suite == "inference" else 1)
    seconds = median_seconds(calls, device, rounds)
    return [row._replace(step_ms=round(seconds[key] * 1e3, 2)) for key, row in rows.items()]


def _prepare(
    workload: Workload, contender: str, layout: torch.memory_format, device: torch.device
) -> Callable[[], object]:
    torch.manual_seed(0)
    model = CONTENDERS[contender](Network.parse(workload.model))
    model.to(device, memory_format=layout)  # type: ignore[call-overload]
    images = torch.randn(workload.batch, 3, workload.size, workload.size, device=device)
    labels = torch.randint(10, (workload.batch,), device=device)
    batch = Batch(images.contiguous(memory_format=layout), labels, workload.precision)
    if workload.suite == "inference":
        return partial(_infer, model.eval(), batch)
    return partial(batch.gradients, model)


@torch.inference_mode()
def _infer(model: nn.Module, batch: Batch) -> None:
    batch.forward(model)


def main(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    out: Annotated[Path, typer.Option(help="The data file to write.")] = RESULTS,
) -> None:
    """Replace this kind of device's figures, and keep the other kind's.

    The memory targets are set for the CPU: missing one there exits with 1.
    """
    silence_profiler()
    target = find_device(device)
    results: dict[str, Any] = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    out.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    workloads = workloads_for(target.type)
    for workload in workloads:
        measured = measure(workload, target)
        backend = select_ops("auto", target, getattr(torch, workload.precision)).name
        if target.type == "cuda" and backend != "triton":
            raise SystemExit(f"{MEMDENSE} is not running its kernels; see the warning above")
        print(*(" ".join(map(str, row)) for row in measured), sep="\n", flush=True)
        rows += measured
        results[target.type] = describe_machine(target) | {"rows": [row._asdict() for row in rows]}
        # A run that is cut short keeps what it has, but never in place of the published figures.
        if workload == workloads[-1] or out.resolve() != RESULTS.resolve():
            out.write_text(json.dumps(results, indent=1) + "\n")

    missed = missed_targets(rows)
    print(*missed or ["Every memory target is met."], sep="\n")
    if missed and target.type == "cpu":
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
