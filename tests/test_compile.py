"""The kernels build for real cards. No card is needed."""

import json
from pathlib import Path

import pytest

import memdense_kernels
from support import run_python

# What a block may use without opting in to more, on every card.
SHARED_MEMORY_LIMIT = 48 * 1024


def kernel_names():
    modules = (memdense_kernels.forward, memdense_kernels.backward, memdense_kernels.moments)
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


@pytest.mark.parametrize("capability", [75, 80, 86, 90], ids="sm_{}".format)
def test_every_launch_compiles_without_spills(capability):
    binaries = json.loads(run_python(Path(__file__).with_name("compile_kernels.py"), capability))
    assert {binary["kernel"] for binary in binaries} == kernel_names()
    assert [binary for binary in binaries if binary["spilled_bytes"]] == []
    assert [binary for binary in binaries if binary["shared_bytes"] > SHARED_MEMORY_LIMIT] == []
    for name in kernel_names() - {"merge_moments_kernel", "merge_sums_kernel"}:
        for element in ("*fp32", "*fp16", "*bf16"):
            own = [b for b in binaries if (b["kernel"], b["signature"].get("x")) == (name, element)]
            assert any(binary["wide_loads"] for binary in own), (name, element)
