"""The kernels build for real cards. No card is needed."""

import json
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest

import memdense_kernels
from bench.absent_gpu import SHARED_KIB
from support import run_python

CONV_BACKWARD = {"conv_wgrad_kernel", "conv_dgrad_kernel"}
GEMMS = {
    *(
        "gemm_persistent_kernel",
        "gemm_forward_kernel",
        "gemm_backward_kernel",
        "conv_forward_kernel",
    ),
    *("stem_forward_kernel", "stem_wgrad_kernel", *CONV_BACKWARD),
}


def kernel_names():
    modules = pkgutil.iter_modules(memdense_kernels.__path__, "memdense_kernels.")
    names = {name for module in modules for name in vars(import_module(module.name))}
    return {name for name in names if name.endswith("_kernel")}


@pytest.fixture(scope="module")
def compiled():
    """Each card's binaries, compiled two cards at a time."""
    script = Path(__file__).with_name("compile_kernels.py")
    with ThreadPoolExecutor(2) as pool:
        yield {card: pool.submit(run_python, script, card) for card in SHARED_KIB}


@pytest.mark.parametrize("card", SHARED_KIB, ids="sm_{}".format)
def test_every_launch_compiles_well(compiled, card):
    binaries = json.loads(compiled[card].result())
    expected = kernel_names() - (CONV_BACKWARD if card != 90 else set())
    expected -= GEMMS | {"fold_kernel"} if card < 80 else set()
    assert {binary["kernel"] for binary in binaries} == expected
    assert [b for b in binaries if b["spilled_bytes"]] == []
    assert [b for b in binaries if b["shared_bytes"] > 1024 * SHARED_KIB[card]] == []
    assert [b for b in binaries if b["kernel"] in GEMMS and not b["tensor_cores"]] == []

    aligned = [b for b in binaries if b.get("ALIGN", 8 * (b["kernel"] in GEMMS)) == 8]
    assert [b for b in binaries if b.get("X_ALIGN") == 8 and not b["wide_loads"]] == []
    # The persistent GEMM's epilogue, with its loads of two vectors, lies inside its loop.
    prefetching = GEMMS - {"gemm_persistent_kernel"}
    assert [b for b in aligned if b["kernel"] in prefetching and b["awaited_loads"]] == []
    # A layer's slice may start off a 16-byte boundary.
    aligned = [binary for binary in aligned if binary["on_boundary"]]
    assert [b for b in aligned if not b["wide_loads"]] == []
    for name in expected - {"merge_stats_kernel", "merge_sums_kernel", "fold_kernel"}:
        assert {"*fp16", "*bf16"} <= {b["element"] for b in aligned if b["kernel"] == name}
