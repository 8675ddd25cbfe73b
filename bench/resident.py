"""What the first training step at a new shape leaves resident on a CPU, beside its tensors.

That is mostly the code that oneDNN generates for each shape of convolution. It needs Linux.
"""

import ctypes
import gc
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from memdense.measure.machine import describe_machine

from .contenders import MEMDENSE, TORCHVISION
from .results import store
from .run import build
from .workloads import Workload

TARGET_MB = 40
# The first only loads the libraries.
_SHAPES = ((32, 2), (128, 4), (224, 16), (160, 3))
_CPU = torch.device("cpu")


def _resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _most_left_mb(contender: str) -> int:
    left = []
    for size, images in _SHAPES:
        before = _resident_bytes()
        workload = Workload("training", "121", size, images)
        model, batch = build(workload, contender, torch.channels_last, _CPU)
        batch.gradients(model)
        del model, batch
        left.append(_resident_bytes() - before)
    return round(max(left[1:]) / 1e6)


def main() -> None:
    rows = []
    for contender in (TORCHVISION, MEMDENSE):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            left = process.submit(_most_left_mb, contender).result()
        rows.append({"contender": contender, "left_mb": left})
        print(rows[-1])
    print(f"The target of {TARGET_MB} MB is {'met' if left <= TARGET_MB else 'missed'}.")
    store("resident", describe_machine(_CPU) | {"rows": rows})


if __name__ == "__main__":
    main()
