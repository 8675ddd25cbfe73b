from functools import partial

import pytest

import memdense_kernels
from memdense.engine.ops.backends.gemm_ops import GemmOps

TENSOR_CORE_LAUNCHERS = [
    *("bn_relu_gemm", "bn_relu_gemm_stats", "bn_relu_gemm_backward"),
    *("conv", "bn_relu_conv_wgrad", "bn_relu_conv_dgrad", "fold", "stem_conv", "stem_wgrad"),
]


@pytest.fixture(params=[1, 1000], ids=["large tiles", "small tiles"])
def gemms(request, target):
    """With one SM, a program also takes several tiles in turn."""
    card = target.backend == "triton" and GemmOps.card_of(target.device)
    if not card:
        pytest.skip("no gemms on this target")
    return GemmOps(card._replace(num_sms=request.param, tf32=True))


@pytest.fixture
def launched(monkeypatch):
    """The names of the convolutions' launchers that have been called."""
    names = set()

    def spy(launcher, *args, **kwargs):
        names.add(launcher.__name__)
        return launcher(*args, **kwargs)

    for name in TENSOR_CORE_LAUNCHERS:
        monkeypatch.setattr(memdense_kernels, name, partial(spy, getattr(memdense_kernels, name)))
    return names
