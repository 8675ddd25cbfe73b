import os
import re
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

# Triton reads this as it is imported, which torchvision may do, so it comes first.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from hypothesis import HealthCheck, settings
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction

import memdense
from memdense.engine.ops.backends.torch_ops import TorchOps
from memdense.engine.ops.backends.triton_ops import TritonOps
from memdense_kernels import tiles
from memdense_kernels.devices import INTERPRETED
from memdense_kernels.launch import forget_layouts
from support import CPU, TARGETS
from support.graph_twin import twin_graphs

_RARE = "monai|pytorchcv|segmentation_models_pytorch|torchcam|torchinfo|torchxrayvision"
_TILE_TABLES = {"stem_conv": "stem_tile"} | {
    module: f"{module}_tile"
    for module in (
        "fold",
        "conv_forward",
        "conv_wgrad",
        "conv_dgrad",
        "gemm_forward",
        "gemm_backward",
    )
}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """It patches `triton.language` anew at each device function, which takes most of its time."""
    call = InterpretedFunction.__call__

    def quick(function, *args, **kwargs):
        if function.fn.__module__.startswith("memdense_kernels"):
            return function.rewrite()(*args, **kwargs)  # The launch has patched all that ours use.
        return call(function, *args, **kwargs)

    # Outside debug mode, the outcome of its check for integer overflow is thrown away.
    unchecked = mock.patch.object(
        TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None
    )
    with (
        mock.patch.object(InterpretedFunction, "__call__", quick),
        unchecked if INTERPRETED else nullcontext(),
    ):
        yield


@pytest.fixture(autouse=True)
def _taller_tiles(request, monkeypatch):
    """The interpreter's time goes by the number of tiles. Tests that take `gemms` get real ones."""

    def taller(choose, *args):
        tile = choose(*args)
        return tile and tile._replace(rows=8 * tile.rows)

    for module, name in (
        _TILE_TABLES.items() if INTERPRETED and "gemms" not in request.fixturenames else ()
    ):
        taller_tile = partial(taller, getattr(tiles, name))
        monkeypatch.setattr(sys.modules[f"memdense_kernels.{module}"], name, taller_tile)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Away from CI, skip a file that needs one of the rarer libraries where that is missing."""
    report = yield
    missing = report.failed and re.search(f"No module named '({_RARE})'", str(report.longrepr))
    if missing and not os.environ.get("CI"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


def pytest_collection_modifyitems(items):
    """The twin of CUDA graphs records only torch's own operators on the CPU."""

    def is_possible(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        other = item.get_closest_marker("cuda") or given.get("target", CPU) != CPU
        return not (given.get("replayed") and (other or item.get_closest_marker("eager_only")))

    items[:] = filter(is_possible, items)


@pytest.fixture(params=[False, True], ids=["eager", "replayed"])
def replayed(request):
    """Run a test a second time, with every call that can be, the first too, replayed as graphs."""
    with twin_graphs(at_once=True) if request.param else nullcontext():
        yield request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    """Seeded, without TF32, and with new memory full of NaN so that a stale read shows."""
    torch.manual_seed(0)
    forget_layouts()  # A test may patch the tables of tiles.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[pytest.param(t, id=t.id, marks=t.marks) for t in TARGETS])
def target(request):
    """Each device and back end in turn."""
    chosen = request.param
    if chosen.backend == "triton" and (reason := TritonOps.refusal(chosen.device)):
        pytest.skip(reason)
    return chosen


@pytest.fixture
def fast_target(target):
    """The same, less Triton's interpreter, for work that would take it many minutes."""
    if target.interpreted:
        pytest.skip("too large for the interpreter")
    return target


@pytest.fixture
def ops(target):
    return TritonOps() if target.backend == "triton" else TorchOps()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def imagenet_weights():
    """Fetch DenseNet-121's weights. Away from CI, a machine that is offline skips these tests."""
    try:
        memdense.DenseNet121(weights="imagenet")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
