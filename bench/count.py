"""Count what a training step of DenseNet-121 would launch on an H100. It needs no GPU.

These are counts, not timings: nothing runs. `counting.py` has the rules.
"""

from collections import Counter
from typing import Annotated, Any, NamedTuple

import torch
import triton
import typer

from memdense.measure.meters import allocation_history, silence_profiler
from memdense.measure.step import Batch
from memdense.models import ModelSpec

from .absent_gpu import absent_gpu, run_self_check
from .contenders import CONTENDERS, MEMDENSE, MEMORY_EFFICIENT, TORCHVISION
from .counting import Counted, count
from .results import store

_BATCHES = (64, 256)


class Step(NamedTuple):
    counted: list[Counted]
    binaries: int  # That Triton builds if the step is the first.
    peak_bytes: int  # Without cuDNN's workspaces.


def count_step(contender: str, images: int) -> Step:
    """A step under bfloat16 autocast."""
    network = ModelSpec.parse("121")
    # The peers run channels-last, at their best. memdense runs as users build it.
    ours = contender == MEMDENSE
    layout = torch.contiguous_format if ours else torch.channels_last
    model = network.build(backend="triton") if ours else CONTENDERS[contender](network)
    model.to(memory_format=layout)
    pixels = torch.empty(images, 3, 224, 224, memory_format=layout)
    batch = Batch(pixels, torch.zeros(images, dtype=torch.long), "bfloat16")
    with absent_gpu(90) as launches:
        counted: list[Counted] = []
        history = allocation_history(
            lambda: counted.extend(count(lambda: batch.gradients(model), launches))
        )
        if ours:
            run_self_check(torch.bfloat16)
    return Step(counted, len({launch.binary.hash for launch in launches}), max(history))


def main(detail: Annotated[bool, typer.Option(help="List each operator's share.")] = False) -> None:
    silence_profiler()
    rows: list[dict[str, Any]] = []
    for images in _BATCHES:
        for contender in (TORCHVISION, MEMORY_EFFICIENT, MEMDENSE):
            counted, binaries, peak_bytes = count_step(contender, images)
            launches = Counter(each.name for each in counted)
            megabytes = dict.fromkeys(launches, 0.0)
            for each in counted:
                megabytes[each.name] += each.bytes / images / 1e6
            rows.append(
                {
                    "contender": contender,
                    "batch": images,
                    "mb_per_image": round(sum(megabytes.values()), 1),
                    "launches": len(counted),
                    "binaries": binaries,
                    "peak_mb": round(peak_bytes / 1e6),
                }
            )
            print("Counted, not timed:", rows[-1])
            for name in sorted(launches, key=lambda name: -megabytes[name]) if detail else ():
                print(f"{name:>36} {launches[name]:5} launches {megabytes[name]:6.1f} MB per image")
    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    store("counts", {"versions": versions, "rows": rows})


if __name__ == "__main__":
    typer.run(main)
