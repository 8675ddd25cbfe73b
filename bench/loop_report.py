"""What the tensor-core kernels compile to: `python -m bench.loop_report 90`. It needs no GPU.

Their speed hangs on details that the interpreter cannot show: whether the main loop waits for a
load, how often it converts a layout, and how many programs fit on an SM.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import typer

import memdense
from memdense_kernels.tiles import REGISTERS_PER_SM

from .absent_gpu import SHARED_KIB, absent_gpu


class Report(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    programs_per_sm: int
    # In the main loop.
    prefetched_loads: int
    awaited_loads: int
    conversions: int
    # Anywhere.
    wide_loads: bool
    tensor_cores: bool


def report(binary: Any) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.check_output(command, text=True)
    found = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    ir, ptx, metadata = binary.asm["ttgir"], binary.asm["ptx"], binary.metadata
    loop = ir[ir.find("scf.for") : ir.rfind("scf.yield")]
    # Registers are handed out in eights, and the driver takes 1 KiB of shared memory per program.
    registers = 32 * metadata.num_warps * (found["REG"] + -found["REG"] % 8)
    shared_per_sm = 1024 * (SHARED_KIB[metadata.target.arch] + 1)
    return Report(
        found["REG"],
        found["STACK"] + found["LOCAL"],
        metadata.shared,
        min(REGISTERS_PER_SM // registers, shared_per_sm // (metadata.shared + 1024)),
        loop.count("async_copy"),
        loop.count("tt.load"),
        loop.count("convert_layout"),
        bool(re.search(r"ld\.global\.v4\.b32|ld\.global\.v2\.b64|cp\.async\.cg", ptx)),
        bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
    )


def densenet_reports(capability: int, growth_rate: int = 32) -> list[tuple[str, Report]]:
    """Each tensor-core binary of a bfloat16 training step, and of inference, at large sizes."""
    model = memdense.DenseNet121((2, 1), growth_rate, backend="triton")
    x = torch.zeros(2, 3, 832, 832)
    with absent_gpu(capability) as launches, torch.autocast("cpu", torch.bfloat16):
        model(x).sum().backward()
        with torch.no_grad():
            model.eval()(x)
    binaries = {launch.binary.hash: launch.binary for launch in launches}.values()
    reports = [(binary.name, report(binary)) for binary in binaries]
    return [(name, found) for name, found in reports if found.tensor_cores]


def main(capability: int, growth_rate: int = 32) -> None:
    for name, found in densenet_reports(capability, growth_rate):
        print(
            f"{name:22} {found.registers:3} registers, {found.spilled_bytes:3} bytes spilled, "
            f"{found.shared_bytes // 1024:3} KiB shared, {found.programs_per_sm} per SM; the loop "
            f"prefetches {found.prefetched_loads} loads, waits for {found.awaited_loads} and "
            f"converts {found.conversions} layouts"
        )


if __name__ == "__main__":
    typer.run(main)
