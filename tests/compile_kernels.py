"""Compile, for a GPU that is not here, every kernel that real training steps launch.

Usage: `python compile_kernels.py 90`. Prints one JSON record per binary. Launches go through
Triton's own argument binding, so each binary is specialised as it would be on the card.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import memdense
from memdense.engine.ops import backends
from memdense.engine.ops.triton_ops import TritonOps


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_everything():
    x = torch.zeros(2, 3, 32, 32)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        # Widths and offsets of every alignment: multiples of 32, and k=12's 150 and 171.
        for model in (memdense.DenseNet121((2, 2), backend="triton"), odd_widths()):
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                output = model(x)
            output.sum().backward()
        backends._exercise(TritonOps(), x.device, dtype)
    odd_widths().eval()(x).sum().backward()
    odd_widths().half()(x.half()).sum().backward()
    for model in (memdense.DenseNet121((2, 2), backend="triton"), odd_widths()):
        model.double()(x.double()).sum().backward()


def odd_widths():
    return memdense.DenseNet(12, (2, 1), 150, stem="cifar", backend="triton")


def resources(binary):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.check_output(command, text=True)
    found = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "kernel": binary.name,
        "signature": binary.src.signature,
        "registers": found["REG"],
        "spilled_bytes": found["STACK"] + found["LOCAL"],
        "shared_bytes": binary.metadata.shared,
        "wide_loads": "ld.global.v4" in binary.asm["ptx"],
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    binaries, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        binary = run(kernel, *args, warmup=True, **kwargs)
        binaries[binary.hash] = binary

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(TritonOps, "refusal", return_value=None),
    ):
        launch_everything()
    print(json.dumps([resources(binary) for binary in binaries.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
