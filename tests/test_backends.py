"""Choosing a back end, and the check that `auto` makes of the kernels."""

import json
import warnings

import pytest
import torch

import memdense
import memdense_kernels
from memdense.engine.ops.backends import checked_ops, select_ops
from support import SMALL, counting_ops, run_python


@pytest.fixture
def kernel_device(target):
    if target.backend != "triton":
        pytest.skip("the check is of the kernels")
    checked_ops.cache_clear()
    yield target.device
    checked_ops.cache_clear()


def test_auto_is_triton_on_cuda_and_torch_elsewhere(device):
    model, x = memdense.DenseNet(**SMALL).to(device), torch.randn(2, 3, 16, 16, device=device)
    model(x)  # The first call may run the check, which uses both.
    with counting_ops() as counts:
        model(x).sum().backward()
    assert {backend for backend, _ in counts} == {"triton" if device.type == "cuda" else "torch"}


def test_auto_asks_for_the_check_on_cuda(monkeypatch):
    monkeypatch.setattr("memdense.engine.ops.backends.checked_ops", lambda *key: key)
    key = (torch.device("cuda", 1), torch.float16)
    assert select_ops("auto", *key) == key


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_sound_kernels_pass_once_and_draw_no_random_numbers(kernel_device, dtype):
    state = torch.get_rng_state()
    assert checked_ops(kernel_device, dtype).name == "triton"
    assert torch.equal(torch.get_rng_state(), state)
    with counting_ops() as counts:
        checked_ops(kernel_device, dtype)
    assert not counts


def fail_to_build(*args, **kwargs):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("launcher", "stand_in", "cause"),
    [
        ("norm_relu", fail_to_build, "Failed to find C compiler"),
        ("norm_relu", lambda x, norm, out: out.copy_(x.relu()), "output is"),
        ("measure_moments", lambda x, mean, var: mean.fill_(torch.nan), "mean is nan"),
        ("norm_relu_backward", lambda *args, **kwargs: None, "weight gradient is"),
        ("settle_gradient", lambda *args: None, "accumulated gradient is"),
    ],
)
def test_faulty_kernels_warn_once_and_give_way(
    kernel_device, monkeypatch, launcher, stand_in, cause
):
    monkeypatch.setattr(memdense_kernels, launcher, stand_in)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", memdense.FallbackWarning)
        names = [checked_ops(kernel_device, torch.float32).name for _ in range(2)]
    assert names == ["torch", "torch"]
    (warning,) = (w for w in caught if w.category is memdense.FallbackWarning)
    assert cause in str(warning.message)


def test_running_out_of_memory_does_not_condemn_the_kernels(kernel_device, monkeypatch):
    def no_memory(*args):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(memdense_kernels, "norm_relu", no_memory)
        checked_ops(kernel_device, torch.float32)
    assert checked_ops(kernel_device, torch.float32).name == "triton"


REFUSAL = """
import torch, memdense
memdense.DenseNetBC(10)(torch.randn(2, 3, 8, 8)).sum().backward()
model = memdense.DenseNet121((1, 1), backend="triton")
try:
    model(torch.randn(2, 3, 16, 16))
except RuntimeError as error:
    print(error)
assert not any(norm.num_batches_tracked for norm in model.modules() if hasattr(norm, "momentum"))
"""


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        ("", "TRITON_INTERPRET=1"),
        ("import sys; sys.modules['triton'] = None", "Triton cannot be imported"),
        ("import os, triton; os.environ['TRITON_INTERPRET'] = '1'", "after Triton was imported"),
    ],
    ids=["no interpreter", "no triton", "interpreter too late"],
)
def test_triton_says_why_it_cannot_run_while_auto_works(prelude, reason):
    assert reason in run_python("-c", prelude + REFUSAL)


IMPORT = """
import json, os, sys, warnings, torch
def settings():
    return repr([
        dict(os.environ), warnings.filters, torch.get_num_threads(), torch.get_default_dtype(),
        torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark,
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
    ])
before = settings()
import memdense
loaded = [name for name in ("triton", "torchvision", "typer", "kernels") if name in sys.modules]
print(json.dumps([settings() == before, torch.cuda.is_initialized(), loaded]))
"""


def test_importing_changes_nothing_and_loads_no_triton():
    assert json.loads(run_python("-c", IMPORT)) == [True, False, []]
