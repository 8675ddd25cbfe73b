"""On sm_90 the kernels compile to the loops that were timed on an H100. No card is needed.

`make test-loops` runs this under the oldest Triton too.
"""

import json

from support import run_python

# For DenseNet-121: the loads that are prefetched, the most layout conversions in the main loop,
# and the fewest programs on an SM.
TIMED = {
    "stem_forward_kernel": (1, 1, 2),
    "stem_wgrad_kernel": (2, 0, 2),
    "gemm_persistent_kernel": (16, 1, 1),
    "gemm_forward_kernel": (4, 2, 3),
    "gemm_backward_kernel": (3, 2, 2),
    "conv_forward_kernel": (2, 0, 3),
    "conv_wgrad_kernel": (3, 2, 2),
    "conv_dgrad_kernel": (2, 0, 2),
}
REPORT = """
import json, triton
from bench.loop_report import densenet_reports
print(json.dumps([triton.__version__, [(n, r._asdict()) for n, r in densenet_reports(90)]]))
"""


def test_the_main_loops_are_those_that_were_timed():
    version, reports = json.loads(run_python("-c", REPORT))
    assert {name for name, _ in reports} == set(TIMED)
    for name, found in reports:
        prefetched, conversions, programs = TIMED[name]
        if name == "gemm_forward_kernel" and version.startswith("3.6"):
            conversions = 4  # It moves the norm's two vectors in two steps each.
        assert (found["awaited_loads"], found["spilled_bytes"]) == (0, 0), (name, found)
        assert found["prefetched_loads"] == prefetched, (name, found)
        assert found["conversions"] <= conversions, (name, found)
        assert found["programs_per_sm"] >= programs, (name, found)
